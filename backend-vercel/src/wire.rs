//! Sandboxes, sessions, tags and network policies in Vercel's JSON.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result, Spec};
use sandkit_remote::http::{ServerClock, path_segment};
use sandkit_remote::vendor::{FirewallPolicy, Labels, Size, Vm};
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_TAGS: usize = 5;
const MEMORY_PER_CPU_MIB: u32 = 2048;
const ESCAPED_IN_TAGS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MEBIBYTE: u64 = 1 << 20;

/// A sandbox with its latest session.
#[derive(Deserialize)]
pub(crate) struct SandboxDetail {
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
    network_policy: Option<Value>,
}

/// One run of a sandbox's VM. Durations are in milliseconds, and times in milliseconds since 1970.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Session {
    id: String,
    status: String,
    /// How long after its start the session ends.
    timeout: u64,
    requested_at: u64,
    started_at: Option<u64>,
    vcpus: Option<f64>,
    #[serde(rename = "memory")]
    memory_mib: Option<u64>,
    network_policy: Option<Value>,
}

impl Sandbox {
    /// The tags, without the escaping that [`encode_tags`] adds.
    pub(crate) fn labels(&self) -> Labels {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let tags = self.tags.iter().flatten();
        tags.map(|(key, value)| (decode(key), decode(value))).collect()
    }

    pub(crate) fn has_stopped(&self) -> bool {
        matches!(self.status.as_deref(), Some("stopped" | "failed" | "aborted"))
    }
}

impl SandboxDetail {
    /// `None` unless the sandbox has a running session.
    pub(crate) fn into_running_vm(self, clock: ServerClock) -> Result<Option<Vm>> {
        let Some(session) = self.session.filter(|session| session.status == "running") else {
            return Ok(None);
        };
        let mut limits = Limits::default();
        limits.cpus = session.vcpus;
        limits.memory = session
            .memory_mib
            .map(|size| ByteSize::bytes(size.saturating_mul(MEBIBYTE)));
        let started_at = session.started_at.unwrap_or(session.requested_at);
        let deadline = Duration::from_millis(started_at.saturating_add(session.timeout));
        let policy = session.network_policy.as_ref().or(self.sandbox.network_policy.as_ref());
        Ok(Some(Vm {
            firewall: policy.map(decode_firewall),
            labels: self.sandbox.labels(),
            id: self.sandbox.name,
            endpoint: path_segment(&session.id)?.into(),
            deadline: UNIX_EPOCH.checked_add(deadline).map(|time| clock.to_local(time)),
            image: self.sandbox.image,
            limits,
            ..Vm::default()
        }))
    }
}

/// What only Vercel refuses in a spec.
pub(crate) fn refusals(spec: &Spec) -> Vec<Error> {
    let max_labels = MAX_TAGS - 1;
    if spec.get_labels().len() <= max_labels {
        return Vec::new();
    }
    let message =
        format!("Vercel keeps {MAX_TAGS} tags and sandkit needs one, so a sandbox can have {max_labels} labels");
    vec![Error::new(ErrorKind::LimitExceeded, message)]
}

/// A VM has one CPU or an even number of them, and a fixed amount of memory for each.
pub(crate) fn round_size(size: Size) -> Size {
    let cpus_for_memory = size.memory_mib().map(|mib| mib.div_ceil(MEMORY_PER_CPU_MIB.into()));
    let Some(least_cpus) = cpus_for_memory.max(size.whole_cpus().map(u64::from)) else {
        return size;
    };
    let cpus = if least_cpus <= 1 {
        1
    } else {
        least_cpus.next_multiple_of(2)
    };
    let cpus = u32::try_from(cpus).unwrap_or(u32::MAX);
    Size {
        memory: Some(ByteSize::mib(u64::from(cpus) * u64::from(MEMORY_PER_CPU_MIB))),
        cpus: Some(cpus.into()),
    }
}

/// Labels as tags. They are percent-encoded, since Vercel does not say which characters a tag may have.
pub(crate) fn encode_tags(labels: &Labels) -> Labels {
    let encode = |text: &str| utf8_percent_encode(text, ESCAPED_IN_TAGS).to_string();
    labels.iter().map(|(key, value)| (encode(key), encode(value))).collect()
}

pub(crate) fn encode_firewall(policy: &FirewallPolicy) -> Value {
    let FirewallPolicy::AllowOnly { domains, cidr_blocks } = policy else {
        return json!({"mode": "allow-all"});
    };
    if domains.is_empty() && cidr_blocks.is_empty() {
        return json!({"mode": "deny-all"});
    }
    let domains: BTreeMap<_, _> = domains.iter().map(|domain| (domain, json!([]))).collect();
    json!({"allow": domains, "subnets": {"allow": cidr_blocks}})
}

/// Vercel returns a policy either as [`encode_firewall`] wrote it, or with `allowedDomains` and `allowedCIDRs`.
fn decode_firewall(policy: &Value) -> FirewallPolicy {
    if policy["mode"] == "allow-all" {
        return FirewallPolicy::AllowAll;
    }
    FirewallPolicy::AllowOnly {
        domains: [strings_in(&policy["allow"]), strings_in(&policy["allowedDomains"])].concat(),
        cidr_blocks: [
            strings_in(&policy["subnets"]["allow"]),
            strings_in(&policy["allowedCIDRs"]),
        ]
        .concat(),
    }
}

/// The keys of an object, or the strings in an array.
fn strings_in(value: &Value) -> Vec<String> {
    match value {
        Value::Object(object) => object.keys().cloned().collect(),
        _ => Vec::deserialize(value).unwrap_or_default(),
    }
}
