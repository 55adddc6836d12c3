//! Counts the time for which sandkit has held the workload still, which no command's timeout includes.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A stopwatch that runs while a snapshot or a diff has the workload frozen.
#[derive(Default)]
pub(crate) struct HeldTime {
    finished_holds: Cell<Duration>,
    held_since: Cell<Option<Instant>>,
}

impl HeldTime {
    pub(crate) fn start(&self) {
        self.held_since.update(|since| since.or(Some(Instant::now())));
    }

    pub(crate) fn stop(&self) {
        self.finished_holds.set(self.total());
        self.held_since.set(None);
    }

    fn total(&self) -> Duration {
        self.finished_holds.get() + self.held_since.get().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Waits until `duration` has passed outside of holds.
    pub(crate) async fn sleep(&self, duration: Duration) {
        let started = Instant::now();
        let held_before = self.total();
        loop {
            let charged = started
                .elapsed()
                .saturating_sub(self.total().saturating_sub(held_before));
            match duration.checked_sub(charged) {
                Some(remaining) if !remaining.is_zero() => tokio::time::sleep(remaining).await,
                _ => return,
            }
        }
    }
}
