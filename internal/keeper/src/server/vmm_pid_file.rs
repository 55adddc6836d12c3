//! Notes the VMM's pid in the sandbox's folder, so that a sweep can kill the VMM.
//!
//! A jailed VMM that is paused or still booting outlives a keeper that is killed.

use std::fs;
use std::io;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

/// Holds `[pid, identity]`. The name carries the format's version.
const PID_FILE: &str = "straggler.v1.json";
/// The index of `starttime` among the fields of `/proc/PID/stat` that follow the program's name.
const START_TIME_FIELD: usize = 19;

/// The host's boot id and the process's start time, which tell the process from a later one with the same pid.
fn identity(pid: u32) -> io::Result<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let start_time = after_name.split_whitespace().nth(START_TIME_FIELD);
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(boot_id + start_time.ok_or(io::ErrorKind::InvalidData)?)
}

pub(super) fn write(folder: &Path, pid: u32) -> io::Result<()> {
    fs::write(folder.join(PID_FILE), serde_json::to_vec(&(pid, identity(pid)?))?)
}

/// Kills the VMM that is noted in `folder`, if that VMM still runs.
pub(super) fn kill_vmm(folder: &Path) {
    if let Some(pid) = running_vmm(folder) {
        // The VMM may have exited this moment.
        kill_process(pid, Signal::KILL).ok();
    }
}

fn running_vmm(folder: &Path) -> Option<Pid> {
    let json = fs::read(folder.join(PID_FILE)).ok()?;
    let (pid, noted_identity): (u32, String) = serde_json::from_slice(&json).ok()?;
    if identity(pid).ok()? != noted_identity {
        return None;
    }
    Pid::from_raw(pid.try_into().ok()?)
}
