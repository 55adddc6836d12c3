//! A sandbox's network policy, which Daytona accepts first and applies later.

use reqwest::Method;
use reqwest::header::{ETAG, HeaderValue, IF_MATCH};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::hosted::{Policy, long};
use sandkit_remote::http::{Repeat, poll};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;

#[derive(Deserialize)]
struct State {
    applied: Option<Rules>,
    desired: Option<Rules>,
    applied_revision: Option<u64>,
    desired_revision: u64,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Rules {
    block_all: bool,
    allow_cidrs: Vec<String>,
    allow_domains: Option<Vec<String>>,
}

fn policy(rules: Option<Rules>) -> Policy {
    rules
        .filter(|rules| rules.block_all)
        .map_or(Policy::Open, |rules| Policy::Only {
            domains: rules.allow_domains.unwrap_or_default(),
            blocks: rules.allow_cidrs,
        })
}

pub(crate) fn rules(policy: &Policy) -> Value {
    match policy {
        Policy::Open => json!({"block_all": false}),
        Policy::Only { domains, blocks } => {
            json!({"block_all": true, "allow_cidrs": blocks, "allow_domains": (!domains.is_empty()).then_some(domains)})
        }
    }
}

fn path(id: &str) -> String {
    format!("/sandboxes/{id}/network-policy")
}

async fn read(api: &Api, id: &str) -> Result<(State, Option<HeaderValue>)> {
    let reply = api.send(api.request(Method::GET, &path(id)), Repeat::Always).await?;
    let tag = reply.headers().get(ETAG).cloned();
    Ok((api.http.json(reply, api.deadline).await?, tag))
}

pub(crate) async fn get(api: &Api, id: &str) -> Result<Policy> {
    Ok(policy(read(api, id).await?.0.applied))
}

pub(crate) async fn set(api: &Api, id: &str, wanted: &Policy) -> Result<()> {
    let (state, tag) = read(api, id).await?;
    if policy(state.desired) != *wanted {
        let tag = tag.ok_or_else(|| api.http.malformed("the network policy has no ETag"))?;
        api.send(
            api.request(Method::PUT, &path(id))
                .header(IF_MATCH, tag)
                .json(&rules(wanted)),
            Repeat::IfRefused,
        )
        .await?;
    }
    let is_applied = || async {
        let (state, _) = read(api, id).await?;
        if let Some(why) = state.error {
            let message = format!(
                "Daytona could not apply the network policy: {}",
                api.http.printable(&why)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // One that was always open has no revision.
        let is_unset = state.applied_revision.is_none() && *wanted == Policy::Open;
        Ok((is_unset || state.applied_revision == Some(state.desired_revision)).then_some(()))
    };
    poll("the network policy to be applied", long(api.deadline), is_applied).await
}
