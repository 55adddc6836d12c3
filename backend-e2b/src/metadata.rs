//! Interprets E2B's description of a sandbox, in whose metadata sandkit stores its descriptor.

use std::time::{Duration, SystemTime};

use sandkit_core::{ByteSize, Limits, Network, Result, Spec};
use sandkit_e2b_protocol::control::{MIN_RETENTION_SECONDS, SandboxDetail, State};
use sandkit_remote::descriptor::SandboxDescriptor;
use sandkit_remote::vendor::{LABEL_KEY, Vm};

use crate::network;
use crate::server::Server;

/// The metadata key whose random value finds a sandbox after the response to its creation was lost.
pub(crate) const NONCE_KEY: &str = "sandkit_nonce";

const MIN_RETENTION: Duration = Duration::from_secs(MIN_RETENTION_SECONDS);
/// How long after its expiry a sandbox may stop running.
const MAX_EVICTION_DELAY: Duration = Duration::from_secs(5);
const MEBIBYTE: u64 = 1 << 20;

pub(crate) fn metadata_value<'a>(detail: &'a SandboxDetail, key: &str) -> Option<&'a str> {
    detail.metadata.as_ref()?.get(key).map(String::as_str)
}

/// Fails if the sandbox's descriptor is corrupt, or from a newer sandkit.
pub(crate) fn to_vm(server: &Server, detail: SandboxDetail) -> Result<Vm> {
    let stored = match metadata_value(&detail, LABEL_KEY) {
        Some(json) => Some(SandboxDescriptor::from_json(json.as_bytes())?),
        None => None,
    };
    let mut labels = detail.metadata.clone().unwrap_or_default();
    labels.retain(|key, _| key != LABEL_KEY && key != NONCE_KEY);
    let mut limits = Limits::default();
    limits.memory = size_if_known(detail.memory_mb);
    limits.disk = size_if_known(detail.disk_size_mb);
    limits.cpus = Some(detail.cpu_count.into());
    Ok(Vm {
        endpoint: server.envd_url(&detail.access),
        labels,
        deadline: deadline_of(&detail, stored.as_ref()),
        is_foreign: stored.is_none(),
        descriptor: Some(stored.unwrap_or_else(|| foreign_descriptor(&detail))),
        is_paused: detail.state == State::Paused,
        firewall: network::decode(&detail),
        image: None,
        limits,
        id: detail.access.sandbox_id,
        access_token: detail.access.envd_access_token,
        daemon_version: detail.access.envd_version,
    })
}

/// Whether the sandbox is paused and past its deadline. Such a sandbox has ended, though E2B has not yet deleted it.
pub(crate) fn is_overdue(vm: &Vm) -> bool {
    vm.is_paused && vm.deadline.is_some_and(|deadline| deadline < SystemTime::now())
}

/// A sandbox that sandkit did not start has the defaults of E2B's SDK.
fn foreign_descriptor(detail: &SandboxDetail) -> SandboxDescriptor {
    let spec = Spec::new()
        .user("user")
        .workdir("/home/user")
        .allow_privilege_escalation()
        .network(Network::Public)
        .detached();
    let mut descriptor = SandboxDescriptor::new(&spec, detail.access.template_id.clone(), Duration::ZERO);
    descriptor.created_at = detail.started_at.into();
    descriptor
}

/// When the sandbox's lease or lifetime runs out. `None` for a paused sandbox for which E2B reports no such time.
fn deadline_of(detail: &SandboxDetail, stored: Option<&SandboxDescriptor>) -> Option<SystemTime> {
    if detail.state == State::Running {
        return Some(detail.end_at.into());
    }
    let deleted_at = SystemTime::from(detail.expires_at?);
    let Some(descriptor) = stored else {
        return Some(deleted_at);
    };
    // E2B keeps a paused sandbox for at least an hour, so sandkit asks for an hour more than it wants.
    let deadline = deleted_at.checked_sub(MIN_RETENTION)?;
    if detail.paused_retention_seconds != Some(MIN_RETENTION_SECONDS) {
        return Some(deadline);
    }
    // sandkit did not pause this sandbox, and `deadline` is when it stopped running. Either it expired after a
    // snapshot, or another program paused it. In the second case it keeps the rest of its lifetime, or one more lease.
    let stopped_at = deadline;
    let end_of_lease = descriptor.lease.map_or(deleted_at, |lease| stopped_at + lease);
    // The descriptor has only the first expiry. A sandbox that ran past that was extended, and its end is unknown.
    let was_extended = stopped_at > descriptor.expires_at + MAX_EVICTION_DELAY;
    if was_extended {
        return Some(end_of_lease);
    }
    Some(descriptor.expires_at.min(end_of_lease).max(stopped_at))
}

fn size_if_known(mebibytes: u64) -> Option<ByteSize> {
    match mebibytes {
        0 => None,
        _ => Some(ByteSize::bytes(mebibytes.saturating_mul(MEBIBYTE))),
    }
}

#[cfg(test)]
mod tests {
    use sandkit_core::{ErrorKind, SandboxId};

    use super::*;

    #[test]
    fn a_descriptor_of_version_1_opens_and_a_newer_one_is_refused() {
        let stored = include_str!("../tests/record-v1.json");
        let descriptor = SandboxDescriptor::from_json(stored.as_bytes()).unwrap();
        let info = descriptor.initial_info(SandboxId::new("e2b", "abc").unwrap());
        assert_eq!((&*info.image, &*info.env["A"], info.detached), ("base", "1", false));
        assert_eq!(info.network, Network::allow(["example.com"]));
        let newer = SandboxDescriptor::from_json(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes());
        assert_eq!(newer.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
}
