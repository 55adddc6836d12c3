//! Limits processes and threads in gVisor, whose `pids` cgroup charges only some forks.
//!
//! `RLIMIT_NPROC` is exact there, but counts each user apart. A watch catches what several add up to.

use std::io;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use sandkit_linux::descendants;

const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) fn limit_each_user(limit: u32) -> io::Result<()> {
    // A command's first process counts as the agent's, even after it has become another user.
    let most = Some(u64::from(limit) - 1);
    Ok(setrlimit(
        Resource::Nproc,
        Rlimit {
            current: most,
            maximum: most,
        },
    )?)
}

/// Kills the newest processes that do not fit in `limit`, for ever.
pub(super) async fn limit_all_users(limit: u32, adopters: impl Fn() -> Vec<Pid>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        if rustix::system::sysinfo().procs <= limit.try_into().unwrap_or(u16::MAX) {
            continue;
        }
        let (mut workload, mut tasks) = (descendants::all_below(&adopters()), 0);
        workload.sort_unstable_by_key(|pid| pid.as_raw_pid());
        for pid in workload {
            tasks += descendants::numbered(&format!("/proc/{pid}/task")).count();
            if tasks > limit as usize {
                kill_process(pid, Signal::KILL).ok();
            }
        }
    }
}
