//! Enforces a memory limit on a runtime that has a kernel of its own.
//!
//! The host's killer sees only that runtime, and would end the whole sandbox. A cgroup that stalls
//! instead fails the runtime's own system calls. So the keeper watches, and has the agent kill
//! before the cgroup's cap is reached.

use std::fs;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::link::Link;
use sandkit_protocol::plan::MemoryWatch;
use sandkit_protocol::wire::Request;

/// More than a workload can fill, in bytes a millisecond.
const FASTEST_GROWTH: u64 = 4 << 20;
const LOOK_EVERY_MILLIS: std::ops::RangeInclusive<u64> = 5..=200;
/// How long a victim may go on growing, and how long its memory may take to reach the host.
const DYING: Duration = Duration::from_millis(20);
const FREEING: Duration = Duration::from_secs(2);
/// Growth after a kill that shows another hog at work.
const REGROWTH: i64 = 16 << 20;

pub(super) async fn enforce(watch: &MemoryWatch, link: &Link) -> ! {
    loop {
        let excess = excess(watch);
        if excess > 0 {
            link.ask(&Request::FreeMemory(excess.unsigned_abs()), Duration::MAX)
                .await;
            await_effect(watch).await;
            continue;
        }
        let (least, most) = LOOK_EVERY_MILLIS.into_inner();
        sleep(Duration::from_millis(
            (excess.unsigned_abs() / FASTEST_GROWTH).clamp(least, most),
        ))
        .await;
    }
}

async fn await_effect(watch: &MemoryWatch) {
    sleep(DYING).await;
    let (start, undecided) = (Instant::now(), 1..excess(watch) + REGROWTH);
    while undecided.contains(&excess(watch)) && start.elapsed() < FREEING {
        sleep(Duration::from_millis(*LOOK_EVERY_MILLIS.start())).await;
    }
}

/// How far it is over. The workload's pages are shared memory, and the runtime's own are private.
fn excess(watch: &MemoryWatch) -> i64 {
    let text = fs::read_to_string(watch.statistics.as_path()).unwrap_or_default();
    let number = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok())
    };
    let private = number("anon ").or(number("rss ")).unwrap_or(0);
    let used = number("shmem ").unwrap_or(0) + private.saturating_sub(watch.allowance);
    used.checked_signed_diff(watch.limit).unwrap_or(i64::MIN / 2)
}
