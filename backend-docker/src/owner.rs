//! Identifies the process that created a container, so that `gc` can tell when that process has died.
//!
//! The identifier is `BOOT_ID/PID_NAMESPACE PID START_TIME`. The start time tells a reused pid from the original.

use std::fs;

/// Indexes into the fields of `/proc/PID/stat` that follow the program's name.
const STATE_FIELD: usize = 0;
const START_TIME_FIELD: usize = 19;

/// This process's identifier, or an empty string on a system with no `/proc`.
pub(crate) fn this_process() -> String {
    identify(&std::process::id().to_string()).unwrap_or_default()
}

/// Whether the process with this identifier is known to be dead. A process on another machine is never known to be
/// dead.
pub(crate) fn is_dead(identifier: &str) -> bool {
    let mut words = identifier.split(' ');
    let Some(owner_scope) = words.next() else { return false };
    let Some(pid) = words.next() else { return false };
    // Where `hidepid` hides other users' processes, it hides pid 1 too.
    let sees_all_processes = fs::exists("/proc/1").unwrap_or(false);
    if !sees_all_processes || pid_scope().as_deref() != Some(owner_scope) {
        return false;
    }
    identify(pid).as_deref() != Some(identifier)
}

/// `BOOT_ID/PID_NAMESPACE`. A pid means the same process only within one such scope.
fn pid_scope() -> Option<String> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{}/{}", boot_id.trim(), namespace.display()))
}

/// Returns `None` if there is no such process, or if it is a zombie.
fn identify(pid: &str) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(") ")?;
    let fields: Vec<_> = after_name.split(' ').collect();
    if fields[STATE_FIELD] == "Z" {
        return None;
    }
    let start_time = fields.get(START_TIME_FIELD)?;
    Some(format!("{} {pid} {start_time}", pid_scope()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_or_unknown_process_is_not_dead() {
        for identifier in [this_process().as_str(), "", "another-boot/pid:[1] 1 1"] {
            assert!(!is_dead(identifier), "{identifier}");
        }
    }
}
