//! The end of a sandbox's lifetime.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

pub struct Deadline(Cell<SystemTime>);

impl Deadline {
    pub fn new(at: SystemTime) -> Self {
        Self(Cell::new(at))
    }

    pub fn at(&self) -> SystemTime {
        self.0.get()
    }

    /// Makes at least `remaining` remain.
    pub fn extend(&self, remaining: Duration) {
        self.0.update(|at| {
            SystemTime::now()
                .checked_add(remaining)
                .map_or(at, |wanted| wanted.max(at))
        });
    }

    pub async fn passed(&self) {
        // Short naps, because the timer does not run while the machine is suspended.
        while let Ok(left) = self.at().duration_since(SystemTime::now()) {
            tokio::time::sleep(left.min(Duration::from_secs(5))).await;
        }
    }
}
