//! A process that may outlive a keeper that was killed: a jailed monitor, paused or still booting.

use std::fs;
use std::io;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

/// The name holds its version.
const NOTE: &str = "straggler.v1.json";

/// The machine's boot and the process's start, which tell it from a later one of the same number.
fn identity(pid: u32) -> io::Result<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let started = status
        .rsplit(')')
        .next()
        .and_then(|fields| fields.split_whitespace().nth(19));
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")? + started.ok_or(io::ErrorKind::InvalidData)?)
}

pub(super) fn note(folder: &Path, pid: u32) -> io::Result<()> {
    fs::write(folder.join(NOTE), serde_json::to_vec(&(pid, identity(pid)?))?)
}

/// Kills the one noted in `folder`, if it still runs.
pub(super) fn kill(folder: &Path) {
    let noted = fs::read(folder.join(NOTE))
        .ok()
        .and_then(|json| serde_json::from_slice::<(u32, String)>(&json).ok());
    let alive = noted.filter(|(pid, noted)| identity(*pid).is_ok_and(|found| found == *noted));
    if let Some(pid) = alive.and_then(|(pid, _)| Pid::from_raw(pid.try_into().ok()?)) {
        kill_process(pid, Signal::KILL).ok();
    }
}
