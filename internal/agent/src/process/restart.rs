//! Decides whether, and how soon, a command starts again.

use std::cell::Cell;
use std::time::Duration;

use sandkit_protocol::wire::{Outcome, RestartPolicy};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// The delay stays short, since a pause or a snapshot waits for a command that is about to start.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// One command's restarts.
pub(super) struct Restarts {
    policy: Cell<Option<RestartPolicy>>,
    count: Cell<u32>,
}

impl Restarts {
    pub(super) fn new(policy: Option<RestartPolicy>) -> Self {
        Self {
            policy: Cell::new(policy),
            count: Cell::new(0),
        }
    }

    /// Makes the next exit the last.
    pub(super) fn cancel(&self) {
        self.policy.set(None);
    }

    /// Counts a restart and returns the delay before it, if one is due after `outcome`.
    pub(super) fn delay_after(&self, outcome: Outcome) -> Option<Duration> {
        let policy = self.policy.get()?;
        let is_due = match outcome {
            Outcome::Exited(0) => policy.after_success,
            Outcome::Exited(_) | Outcome::Signalled(_) | Outcome::OutOfMemory => true,
            _ => false,
        };
        let count = self.count.get();
        if !is_due || policy.max_restarts.is_some_and(|max| count >= max) {
            return None;
        }
        self.count.set(count.saturating_add(1));
        Some(FIRST_DELAY.saturating_mul(count.saturating_add(1)).min(MAX_DELAY))
    }
}
