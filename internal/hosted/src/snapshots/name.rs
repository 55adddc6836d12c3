//! The name under which a service stores a snapshot. This format is frozen.
//!
//! A service keeps nothing about a snapshot but its name, so the name holds what a list must show, and what the
//! workload must not be able to change. A name is `sandkit1-FLAGS-CREATED-SOURCE`, as in
//! `sandkit1-msp-1798203916831762-abc`. Everything after the prefix is the local part of the snapshot's id.
//!
//! | Part | Meaning |
//! |---|---|
//! | `sandkit1-` | sandkit took the snapshot, and the format has version 1 |
//! | `FLAGS` | The letters below that apply, in that order |
//! | `CREATED` | When the snapshot was taken, in microseconds since 1970 |
//! | `SOURCE` | The local part of the source sandbox's id, which may contain `-` |
//!
//! | Flag | Meaning |
//! |---|---|
//! | `m` or `f` | A snapshot of memory, or of files only |
//! | `t` | Temporary: taken for a fork, and left out of lists |
//! | `s` | The source allowed privilege escalation (setuid) |
//! | `p` | The source had the public network |
//! | `d` | The source had the **direct** network. In a VM's label (`vendor/label.rs`), `d` means *detached* |
//! | `r` and a number | The source's `memory`, in mebibytes |
//! | `c` and a number | The source's `cpus`, in thousandths |
//!
//! A reader passes over a flag that it does not know.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::driver::SnapshotRequest;
use sandkit_core::{ByteSize, Network, Result, SandboxId, SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind, Spec};

/// The start of every snapshot's name.
pub const NAME_PREFIX: &str = "sandkit1-";

const MEMORY: char = 'm';
const FILES: char = 'f';
const TEMPORARY: char = 't';
const PRIVILEGE_ESCALATION: char = 's';
const PUBLIC_NETWORK: char = 'p';
const DIRECT_NETWORK: char = 'd';
const MEMORY_MIB: char = 'r';
const MILLI_CPUS: char = 'c';

/// The name under which the service stores the snapshot `id`.
pub fn stored_name(id: &SnapshotId) -> String {
    format!("{NAME_PREFIX}{}", id.local())
}

/// The id for a snapshot of `source`.
pub(super) fn encode_id(
    backend: &str,
    source: &SandboxInfo,
    request: &SnapshotRequest,
    created_at: SystemTime,
) -> Result<SnapshotId> {
    let mut flags = String::new();
    flags.push(if request.kind == SnapshotKind::Memory {
        MEMORY
    } else {
        FILES
    });
    if request.temporary {
        flags.push(TEMPORARY);
    }
    if source.privilege_escalation {
        flags.push(PRIVILEGE_ESCALATION);
    }
    match source.network {
        Network::Public => flags.push(PUBLIC_NETWORK),
        Network::Direct => flags.push(DIRECT_NETWORK),
        _ => {}
    }
    if let Some(memory) = source.limits.memory {
        flags += &format!("{MEMORY_MIB}{}", memory.as_u64().div_ceil(1 << 20));
    }
    if let Some(cpus) = source.limits.cpus {
        flags += &format!("{MILLI_CPUS}{:.0}", cpus * 1000.0);
    }
    let micros = created_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
    SnapshotId::new(backend, &format!("{flags}-{micros}-{}", source.id.local()))
}

/// What `name` says of a snapshot. `None` if sandkit did not take the snapshot.
pub(super) fn decode(backend: &str, name: &str) -> Option<SnapshotInfo> {
    let local_id = name.strip_prefix(NAME_PREFIX)?;
    let (flags, rest) = local_id.split_once('-')?;
    let (micros, source_id) = rest.split_once('-')?;

    let mut source = SandboxInfo::new(SandboxId::new(backend, source_id).ok()?, &Spec::new());
    source.privilege_escalation = flags.contains(PRIVILEGE_ESCALATION);
    source.network = if flags.contains(PUBLIC_NETWORK) {
        Network::Public
    } else if flags.contains(DIRECT_NETWORK) {
        Network::Direct
    } else {
        Network::None
    };
    source.limits.memory = number_after(MEMORY_MIB, flags).map(|mib| ByteSize::mib(mib.into()));
    source.limits.cpus = number_after(MILLI_CPUS, flags).map(|milli| f64::from(milli) / 1000.0);
    let kind = if flags.contains(MEMORY) {
        SnapshotKind::Memory
    } else {
        SnapshotKind::Files
    };
    let mut info = SnapshotInfo::new(SnapshotId::new(backend, local_id).ok()?, kind, source);
    info.created_at = UNIX_EPOCH.checked_add(Duration::from_micros(micros.parse().ok()?))?;
    Some(info)
}

fn number_after(flag: char, flags: &str) -> Option<u32> {
    let (_, rest) = flags.split_once(flag)?;
    rest.split(char::is_alphabetic).next()?.parse().ok()
}

pub(super) fn is_temporary(id: &SnapshotId) -> bool {
    let flags = id.local().split('-').next();
    flags.is_some_and(|flags| flags.contains(TEMPORARY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_version_1_opens_and_any_other_is_passed_over() {
        let info = decode("e2b", "sandkit1-msp-1798203916831762-abc").unwrap();
        assert_eq!(info.id.as_str(), "e2b-snap-msp-1798203916831762-abc");
        assert_eq!(info.kind, SnapshotKind::Memory);
        assert!(!is_temporary(&info.id));
        assert_eq!(info.source.id.as_str(), "e2b-abc");
        assert_eq!(info.source.network, Network::Public);
        assert!(info.source.privilege_escalation);
        for name in ["prepared", "sandkit2-f-1-abc", "sandkit1-f-1", "sandkit1-f-soon-abc"] {
            assert!(decode("e2b", name).is_none(), "{name}");
        }
    }

    #[test]
    fn the_size_is_in_the_name() {
        let spec = Spec::new().memory(ByteSize::mib(600)).cpus(0.75);
        let source = SandboxInfo::new(SandboxId::new("modal", "abc").unwrap(), &spec);
        let request = SnapshotRequest::new(SnapshotKind::Files);
        let name = stored_name(&encode_id("modal", &source, &request, UNIX_EPOCH).unwrap());
        assert_eq!(name, "sandkit1-fr600c750-0-abc");
        assert_eq!(decode("modal", &name).unwrap().source.limits, source.limits);
    }

    #[test]
    fn the_flag_d_is_the_direct_network_and_the_source_may_have_hyphens() {
        let spec = Spec::new().network(Network::Direct);
        let source = SandboxInfo::new(SandboxId::new("daytona", "a-t-m").unwrap(), &spec);
        let created_at = UNIX_EPOCH + Duration::from_micros(7);
        let mut request = SnapshotRequest::new(SnapshotKind::Files);
        request.temporary = true;
        let id = encode_id("daytona", &source, &request, created_at).unwrap();
        assert_eq!(stored_name(&id), "sandkit1-ftd-7-a-t-m");
        assert!(is_temporary(&id));

        let info = decode("daytona", &stored_name(&id)).unwrap();
        assert_eq!(info.kind, SnapshotKind::Files);
        assert_eq!(info.created_at, created_at);
        assert_eq!(info.source.id, source.id);
        assert_eq!(info.source.network, Network::Direct);
        assert!(!info.source.detached);
    }
}
