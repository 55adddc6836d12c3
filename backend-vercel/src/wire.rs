//! Sandboxes, sessions, tags and network policies as Vercel writes them.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result};
use sandkit_remote::hosted::{Labels, Machine, Policy};
use sandkit_remote::http::segment;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_TAGS: usize = 5;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Deserialize)]
pub(crate) struct Found {
    pub(crate) sandbox: Sandbox,
    pub(crate) session: Option<Session>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sandbox {
    pub(crate) name: String,
    status: Option<String>,
    tags: Option<Labels>,
    image: Option<String>,
    pub(crate) network_policy: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Session {
    id: String,
    pub(crate) status: String,
    /// In milliseconds, as all times are.
    timeout: u64,
    requested_at: u64,
    started_at: Option<u64>,
    vcpus: Option<f64>,
    memory: Option<u64>,
    pub(crate) network_policy: Option<Value>,
}

impl Sandbox {
    pub(crate) fn labels(&self) -> Labels {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        self.tags
            .iter()
            .flatten()
            .map(|(key, value)| (decode(key), decode(value)))
            .collect()
    }

    pub(crate) fn has_stopped(&self) -> bool {
        matches!(self.status.as_deref(), Some("stopped" | "failed" | "aborted"))
    }
}

impl Found {
    /// `local` turns the service's times into this machine's.
    pub(crate) fn into_machine(self, local: impl Fn(SystemTime) -> SystemTime) -> Result<Option<Machine>> {
        let Some(session) = self.session.filter(|session| session.status == "running") else {
            return Ok(None);
        };
        let mut limits = Limits::default();
        (limits.cpus, limits.memory) = (
            session.vcpus,
            session.memory.map(|size| ByteSize::bytes(size.saturating_mul(1 << 20))),
        );
        let end = session
            .started_at
            .unwrap_or(session.requested_at)
            .saturating_add(session.timeout);
        let ends_at = local(UNIX_EPOCH.checked_add(Duration::from_millis(end)).unwrap_or(UNIX_EPOCH));
        let (labels, door) = (self.sandbox.labels(), segment(&session.id)?.into());
        Ok(Some(Machine {
            id: self.sandbox.name,
            door,
            labels,
            ends_at,
            image: self.sandbox.image,
            limits,
        }))
    }
}

/// Escaped, since Vercel does not say which characters a tag may have.
pub(crate) fn tags(labels: &Labels) -> Result<Labels> {
    if labels.len() > MAX_TAGS {
        let message = format!(
            "Vercel keeps {MAX_TAGS} tags and sandkit needs one, so a sandbox can have {} labels",
            MAX_TAGS - 1
        );
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    let encode = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    Ok(labels.iter().map(|(key, value)| (encode(key), encode(value))).collect())
}

pub(crate) fn rules(policy: &Policy) -> Value {
    match policy {
        Policy::Open => json!({"mode": "allow-all"}),
        Policy::Only { domains, blocks } if domains.is_empty() && blocks.is_empty() => json!({"mode": "deny-all"}),
        Policy::Only { domains, blocks } => {
            let allow: BTreeMap<_, _> = domains.iter().map(|domain| (domain, json!([]))).collect();
            json!({"allow": allow, "subnets": {"allow": blocks}})
        }
    }
}

/// A policy is read back either as it was written, or in a form of its own.
pub(crate) fn policy(rules: &Value) -> Policy {
    let texts = |either: [&Value; 2]| -> Vec<String> {
        let each = |list: &Value| match list {
            Value::Object(named) => named.keys().cloned().collect(),
            _ => Vec::deserialize(list).unwrap_or_default(),
        };
        either.into_iter().flat_map(each).collect()
    };
    if rules["mode"] == "allow-all" {
        return Policy::Open;
    }
    Policy::Only {
        domains: texts([&rules["allow"], &rules["allowedDomains"]]),
        blocks: texts([&rules["subnets"]["allow"], &rules["allowedCIDRs"]]),
    }
}
