//! Enforces a memory limit on a runtime that has a kernel of its own.
//!
//! The host's killer sees only that runtime, and would end the whole sandbox. So the cgroup stalls
//! whatever passes the limit, and the agent kills the largest process instead.

use std::fs;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::link::Link;
use crate::plan::Brake;
use crate::wire::Request;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The agent needs a little memory too, and what it is lent the hog may take first.
const LEND_EVERY: Duration = Duration::from_millis(40);
const LEND_STEP: u64 = 2 << 20;
/// How long freed memory may take to reach the host.
const FREEING: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(20);

impl Brake {
    /// Returns only when the sandbox cannot be brought back under its limit.
    pub(super) async fn enforce(&self, link: &Link) {
        let mut lent = 0;
        self.lend(lent);
        loop {
            sleep(LOOK_EVERY).await;
            if !self.is_stalled() {
                continue;
            }
            let recovered = tokio::select! {
                recovered = self.recover(link) => recovered,
                () = self.lend_while_stalled(&mut lent) => false,
            };
            if !recovered {
                return;
            }
            lent = 0;
        }
    }

    async fn recover(&self, link: &Link) -> bool {
        while link.ask(&Request::KillLargest, PATIENCE).await {
            let start = Instant::now();
            while start.elapsed() < FREEING {
                if self.is_below_limit() && self.lend(0) {
                    return true;
                }
                sleep(LEND_EVERY / 4).await;
            }
        }
        false
    }

    async fn lend_while_stalled(&self, lent: &mut u64) {
        loop {
            if self.is_stalled() {
                *lent = (*lent + LEND_STEP).min(self.loan);
                self.lend(*lent);
            }
            sleep(LEND_EVERY).await;
        }
    }

    /// Moves the point of stalling to `bytes` over the limit, and says whether the kernel agreed.
    pub(super) fn lend(&self, bytes: u64) -> bool {
        let file = if self.unified { "memory.high" } else { "memory.limit_in_bytes" };
        fs::write(self.cgroup.as_path().join(file), self.limit.saturating_add(bytes).to_string()).is_ok()
    }

    fn is_stalled(&self) -> bool {
        if self.unified {
            self.pinned() > self.number("memory.high", "")
        } else {
            self.number("memory.oom_control", "under_oom ") > 0
        }
    }

    fn is_below_limit(&self) -> bool {
        self.pinned().saturating_add(4 * LEND_STEP) < self.limit
    }

    /// The memory that cannot be had back by dropping cached files.
    fn pinned(&self) -> u64 {
        let used = self.number(if self.unified { "memory.current" } else { "memory.usage_in_bytes" }, "");
        used.saturating_sub(self.number("memory.stat", "active_file ") + self.number("memory.stat", "inactive_file "))
    }

    fn number(&self, file: &str, prefix: &str) -> u64 {
        let text = fs::read_to_string(self.cgroup.as_path().join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(prefix)?.parse().ok()).unwrap_or(0)
    }
}
