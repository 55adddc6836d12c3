//! A sandbox's firewall policy. Daytona first accepts a policy as *desired*, and later reports it as *applied*.

use reqwest::Method;
use reqwest::header::{ETAG, HeaderValue, IF_MATCH};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::http::{RetryPolicy, poll_until};
use sandkit_remote::vendor::FirewallPolicy;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;

#[derive(Deserialize)]
struct PolicyState {
    applied: Option<Rules>,
    desired: Option<Rules>,
    applied_revision: Option<u64>,
    desired_revision: u64,
    /// Why the desired policy could not be applied.
    error: Option<String>,
}

impl PolicyState {
    fn has_applied(&self, desired: &FirewallPolicy) -> bool {
        match self.applied_revision {
            Some(revision) => revision == self.desired_revision,
            // A sandbox whose network has always been open has no revision.
            None => *desired == FirewallPolicy::AllowAll,
        }
    }
}

#[derive(Deserialize)]
struct Rules {
    block_all: bool,
    allow_cidrs: Vec<String>,
    allow_domains: Option<Vec<String>>,
}

pub(crate) async fn get_firewall(api: &Api, id: &str) -> Result<FirewallPolicy> {
    let (state, _) = read_state(api, id).await?;
    Ok(decode_firewall(state.applied))
}

/// Sets the policy unless it is already the desired one, and waits until Daytona has applied it.
pub(crate) async fn set_firewall(api: &Api, id: &str, policy: &FirewallPolicy) -> Result<()> {
    let (state, etag) = read_state(api, id).await?;
    if decode_firewall(state.desired) != *policy {
        let etag = etag.ok_or_else(|| api.http.malformed("the network policy has no ETag"))?;
        let request = api
            .request(Method::PUT, &policy_path(id))
            .header(IF_MATCH, etag)
            .json(&encode_firewall(policy));
        api.send(request, RetryPolicy::IfUnavailable).await?;
    }
    let check_applied = || async {
        let (state, _) = read_state(api, id).await?;
        if let Some(cause) = &state.error {
            let message = format!(
                "Daytona could not apply the network policy: {}",
                api.http.sanitize(cause)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if state.has_applied(policy) {
            Ok(Some(()))
        } else {
            Ok(None)
        }
    };
    poll_until("the network policy to be applied", api.long_timeout(), check_applied).await
}

/// The policy's state, and the ETag that a change must quote.
async fn read_state(api: &Api, id: &str) -> Result<(PolicyState, Option<HeaderValue>)> {
    let request = api.request(Method::GET, &policy_path(id));
    let response = api.send(request, RetryPolicy::Idempotent).await?;
    let etag = response.headers().get(ETAG).cloned();
    Ok((api.read_json(response).await?, etag))
}

fn policy_path(id: &str) -> String {
    format!("/sandboxes/{id}/network-policy")
}

pub(crate) fn encode_firewall(policy: &FirewallPolicy) -> Value {
    match policy {
        FirewallPolicy::AllowAll => json!({"block_all": false}),
        FirewallPolicy::AllowOnly { domains, cidr_blocks } => {
            let domains = if domains.is_empty() { None } else { Some(domains) };
            json!({"block_all": true, "allow_cidrs": cidr_blocks, "allow_domains": domains})
        }
    }
}

fn decode_firewall(rules: Option<Rules>) -> FirewallPolicy {
    match rules {
        Some(rules) if rules.block_all => FirewallPolicy::AllowOnly {
            domains: rules.allow_domains.unwrap_or_default(),
            cidr_blocks: rules.allow_cidrs,
        },
        _ => FirewallPolicy::AllowAll,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLOSED: FirewallPolicy = FirewallPolicy::AllowOnly {
        domains: Vec::new(),
        cidr_blocks: Vec::new(),
    };

    #[test]
    fn a_policy_is_read_back_as_it_was_written_and_no_policy_is_open() {
        let allow_list = FirewallPolicy::AllowOnly {
            domains: vec!["example.com".into()],
            cidr_blocks: vec!["192.0.2.0/24".into()],
        };
        for policy in [CLOSED, allow_list] {
            let rules = Rules::deserialize(encode_firewall(&policy)).unwrap();
            assert_eq!(decode_firewall(Some(rules)), policy);
        }
        assert_eq!(decode_firewall(None), FirewallPolicy::AllowAll);
    }

    #[test]
    fn a_restriction_counts_as_applied_only_at_the_desired_revision() {
        let state = |applied: Option<u64>| {
            PolicyState::deserialize(json!({"applied_revision": applied, "desired_revision": 2})).unwrap()
        };
        assert!(state(Some(2)).has_applied(&CLOSED));
        assert!(!state(Some(1)).has_applied(&CLOSED));
        assert!(!state(None).has_applied(&CLOSED));
        assert!(state(None).has_applied(&FirewallPolicy::AllowAll));
        assert!(!state(Some(1)).has_applied(&FirewallPolicy::AllowAll));
    }
}
