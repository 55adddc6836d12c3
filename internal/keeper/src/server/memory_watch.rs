//! Enforces a memory limit on gVisor, whose workload the host's kernel cannot see.
//!
//! The host's OOM killer sees only runsc, and would end the whole sandbox. A cgroup that throttles
//! instead makes runsc's own system calls fail. So the keeper polls the cgroup's usage, and has the
//! agent kill a process before the cgroup's hard limit is reached.

use std::fs;
use std::time::{Duration, Instant};

use sandkit_protocol::plan::MemoryWatch;
use sandkit_protocol::wire::Request;
use tokio::time::sleep;

use super::agent_link::AgentLink;
use super::log::log;

/// More than any workload can allocate, in bytes a millisecond.
const MAX_GROWTH_RATE: u64 = 4 << 20;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a killed process may go on allocating.
const KILL_DELAY: Duration = Duration::from_millis(20);
/// How long a killed process's memory may take to return to the host.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// This much growth after a kill shows that another process is allocating too.
const REGROWTH_BYTES: i64 = 16 << 20;

/// Enforces `watch`, if the plan has one, until the future is dropped.
pub(super) async fn enforce(watch: Option<&MemoryWatch>, link: &AgentLink) -> ! {
    let Some(watch) = watch else {
        loop {
            std::future::pending::<()>().await;
        }
    };
    loop {
        let excess = bytes_over_limit(watch);
        if excess > 0 {
            log!("the workload is {excess} bytes over its memory limit: asking the agent to kill a process");
            link.request(&Request::FreeMemory(excess.unsigned_abs()), Duration::MAX)
                .await;
            wait_for_release(watch).await;
        } else {
            let time_to_limit = Duration::from_millis(excess.unsigned_abs() / MAX_GROWTH_RATE);
            sleep(time_to_limit.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        }
    }
}

/// Waits until usage is within the limit or grows again, so that one excess costs only one process.
async fn wait_for_release(watch: &MemoryWatch) {
    sleep(KILL_DELAY).await;
    let started = Instant::now();
    let still_releasing = 1..bytes_over_limit(watch) + REGROWTH_BYTES;
    while still_releasing.contains(&bytes_over_limit(watch)) && started.elapsed() < RELEASE_TIMEOUT {
        sleep(MIN_POLL_INTERVAL).await;
    }
}

/// Negative while there is room. The host counts the workload's pages as shared memory, and runsc's own as private.
fn bytes_over_limit(watch: &MemoryWatch) -> i64 {
    let memory_stat = fs::read_to_string(watch.stat_file.as_path()).unwrap_or_default();
    let counter = |name: &str| {
        memory_stat
            .lines()
            .find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok())
    };
    // cgroup v2 says `anon`, and v1 says `rss`.
    let private = counter("anon ").or(counter("rss ")).unwrap_or(0);
    let used = counter("shmem ").unwrap_or(0) + private.saturating_sub(watch.runtime_overhead);
    used.checked_signed_diff(watch.limit).unwrap_or(i64::MIN / 2)
}
