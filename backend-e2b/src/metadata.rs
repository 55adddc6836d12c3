//! Interprets E2B's description of a sandbox, in whose metadata sandkit stores its descriptor.

use std::time::{Duration, SystemTime};

use sandkit_core::{ByteSize, Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, Spec};
use sandkit_e2b_protocol::control::{MIN_RETENTION_SECONDS, SandboxDetail, State};
use sandkit_remote::descriptor::SandboxDescriptor;

use crate::{NAME, network};

/// The metadata key whose value is the descriptor.
pub(crate) const DESCRIPTOR_KEY: &str = "sandkit";
/// The metadata key whose random value finds a sandbox after the response to its creation was lost.
pub(crate) const NONCE_KEY: &str = "sandkit_nonce";
/// How far rounding to whole seconds can put a deadline past the sandbox's expiry. A later deadline is an extension.
pub(crate) const MAX_ROUNDING: Duration = Duration::from_secs(2);

const MIN_RETENTION: Duration = Duration::from_secs(MIN_RETENTION_SECONDS);
/// The expiry in the descriptor of a sandbox that sandkit did not start.
const UNKNOWN_EXPIRY: SystemTime = SystemTime::UNIX_EPOCH;
const MEBIBYTE: u64 = 1 << 20;

pub(crate) fn metadata_value<'a>(detail: &'a SandboxDetail, key: &str) -> Option<&'a str> {
    detail.metadata.as_ref()?.get(key).map(String::as_str)
}

/// The sandbox's stored descriptor. A sandbox that sandkit did not start gets the defaults of E2B's SDK.
pub(crate) fn descriptor_of(detail: &SandboxDetail) -> Result<SandboxDescriptor> {
    if let Some(json) = metadata_value(detail, DESCRIPTOR_KEY) {
        return SandboxDescriptor::from_json(json.as_bytes());
    }
    let spec = Spec::new()
        .user("user")
        .workdir("/home/user")
        .allow_privilege_escalation()
        .network(Network::Public)
        .detached();
    let mut descriptor = SandboxDescriptor::new(&spec, detail.access.template_id.clone(), Duration::ZERO);
    descriptor.created_at = detail.started_at.into();
    descriptor.expires_at = UNKNOWN_EXPIRY;
    Ok(descriptor)
}

/// The sandbox's current state: its descriptor, updated with what only E2B knows.
pub(crate) fn sandbox_info(descriptor: &SandboxDescriptor, detail: &SandboxDetail) -> Result<SandboxInfo> {
    let mut info = descriptor.initial_info(sandbox_id(&detail.access.sandbox_id)?);
    info.labels = detail.metadata.clone().unwrap_or_default();
    info.labels.retain(|key, _| key != DESCRIPTOR_KEY && key != NONCE_KEY);
    info.paused = detail.state == State::Paused;
    if let Some(network) = network::decode(detail, &descriptor.network) {
        info.network = network;
    }
    info.default_limits.memory = size_if_known(detail.memory_mb);
    info.default_limits.disk = size_if_known(detail.disk_size_mb);
    info.default_limits.cpus = Some(detail.cpu_count.into());

    let deadline = match deadline_of(detail) {
        Some(deadline) => deadline,
        None if descriptor.expires_at == UNKNOWN_EXPIRY => SystemTime::now() + MIN_RETENTION,
        None => descriptor.expires_at,
    };
    // With an owner, the deadline is usually just the end of the lease, and says nothing about the expiry.
    if info.detached || deadline > descriptor.expires_at + MAX_ROUNDING {
        info.expires_at = deadline;
    }
    Ok(info)
}

/// When the sandbox's lease or lifetime runs out. `None` for a paused sandbox for which E2B reports no such time.
///
/// E2B keeps a paused sandbox for at least an hour. So sandkit asks for an hour more than it wants, and subtracts that
/// hour here.
pub(crate) fn deadline_of(detail: &SandboxDetail) -> Option<SystemTime> {
    if detail.state == State::Running {
        return Some(detail.end_at.into());
    }
    let deleted_at = SystemTime::from(detail.expires_at?);
    let is_from_sandkit = metadata_value(detail, DESCRIPTOR_KEY).is_some();
    if is_from_sandkit {
        deleted_at.checked_sub(MIN_RETENTION)
    } else {
        Some(deleted_at)
    }
}

/// Whether the sandbox is paused and past its deadline. Such a sandbox has ended, though E2B has not yet deleted it.
pub(crate) fn is_overdue(detail: &SandboxDetail) -> bool {
    detail.state == State::Paused && deadline_of(detail).is_some_and(|deadline| deadline < SystemTime::now())
}

/// Converts E2B's id to a `SandboxId`. E2B's id comes from the server and goes into URLs, so this validates it.
pub(crate) fn sandbox_id(e2b_id: &str) -> Result<SandboxId> {
    SandboxId::new(NAME, e2b_id).map_err(|_| Error::new(ErrorKind::Protocol, "the service gave a malformed id"))
}

fn size_if_known(mebibytes: u64) -> Option<ByteSize> {
    match mebibytes {
        0 => None,
        _ => Some(ByteSize::bytes(mebibytes.saturating_mul(MEBIBYTE))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_of_version_1_opens_and_a_newer_one_is_refused() {
        let stored = include_str!("../tests/record-v1.json");
        let descriptor = SandboxDescriptor::from_json(stored.as_bytes()).unwrap();
        let info = descriptor.initial_info(sandbox_id("abc").unwrap());
        assert_eq!((&*info.image, &*info.env["A"], info.detached), ("base", "1", false));
        assert_eq!(info.network, Network::allow(["example.com"]));
        let newer = SandboxDescriptor::from_json(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes());
        assert_eq!(newer.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
}
