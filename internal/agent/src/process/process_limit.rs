//! Limits the number of processes and threads on gVisor, whose `pids` cgroup counts only some forks.
//!
//! `RLIMIT_NPROC` is exact there, but counts each user separately. A periodic check enforces the total.

use std::io;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use sandkit_linux::descendants;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Sets `RLIMIT_NPROC`, which every command inherits.
pub(super) fn limit_each_user(limit: u32) -> io::Result<()> {
    // One less, since a command's first process is charged to the agent's user even after it has changed user.
    let maximum = Some(u64::from(limit) - 1);
    Ok(setrlimit(
        Resource::Nproc,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?)
}

/// Keeps killing the newest processes that do not fit in `limit`. Never returns.
pub(super) async fn limit_all_users(limit: u32, workload_roots: impl Fn() -> Vec<Pid>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if rustix::system::sysinfo().procs <= limit.try_into().unwrap_or(u16::MAX) {
            continue;
        }
        let mut workload = descendants::list_below(&workload_roots());
        let mut tasks = 0;
        workload.sort_unstable_by_key(|pid| pid.as_raw_pid());
        for pid in workload {
            tasks += descendants::pids_in(&format!("/proc/{pid}/task")).count();
            if tasks > limit as usize {
                kill_process(pid, Signal::KILL).ok();
            }
        }
    }
}
