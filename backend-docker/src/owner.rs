//! Names the process that made a container, so that `gc` can tell when it has died.

use std::fs;

/// `BOOT/PID_NAMESPACE PID START_TIME`, or nothing where the system has no `/proc`.
pub(crate) fn this_process() -> String {
    describe(&std::process::id().to_string()).unwrap_or_default()
}

/// False too when that cannot be known from here.
pub(crate) fn is_dead(owner: &str) -> bool {
    let mut words = owner.split(' ');
    let (Some(its_machine), Some(pid)) = (words.next(), words.next()) else {
        return false;
    };
    // Where /proc hides other users' processes, it hides the first one too.
    let sees_all = fs::exists("/proc/1").unwrap_or(false);
    sees_all && machine().is_some_and(|machine| machine == its_machine) && describe(pid).is_none_or(|now| now != owner)
}

fn machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!(
        "{}/{}",
        boot.trim(),
        fs::read_link("/proc/self/ns/pid").ok()?.display()
    ))
}

fn describe(pid: &str) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let started = fields.get(19).filter(|_| fields[0] != "Z")?;
    Some(format!("{} {pid} {started}", machine()?))
}
