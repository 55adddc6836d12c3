//! In a VM, puts each reaper, and so its commands, in the cgroup that has the CPU limit.
//!
//! The agent stays outside that cgroup. When the host stalls the VM, the stall counts as CPU time used, and the
//! cgroup is throttled until that time is paid back. A throttled agent could not answer pings.

use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;

use rustix::process::Pid;

/// The cgroup's `cgroup.procs`, which stays open since no path in the sandbox leads to it.
static PROCS_FILE: OnceLock<File> = OnceLock::new();

/// Makes every later reaper join the cgroup whose `cgroup.procs` is at `procs_path`.
pub(crate) fn use_cgroup(procs_path: &str) -> io::Result<()> {
    let procs_file = File::options().write(true).open(procs_path)?;
    PROCS_FILE.get_or_init(|| procs_file);
    Ok(())
}

/// Moves `reaper` into the cgroup, if there is one.
pub(super) fn join_if_present(reaper: Pid) -> io::Result<()> {
    match PROCS_FILE.get() {
        Some(mut procs_file) => procs_file.write_all(reaper.to_string().as_bytes()),
        None => Ok(()),
    }
}
