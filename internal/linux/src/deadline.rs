//! A wall-clock deadline that can be extended, such as the end of a sandbox's lifetime.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

/// Tokio's timer does not run while the host is suspended, so the wall clock is read at least this often.
const MAX_SLEEP: Duration = Duration::from_secs(5);

/// A time that can only move later.
#[derive(Debug)]
pub struct Deadline(Cell<SystemTime>);

impl Deadline {
    /// A deadline that expires at `at`.
    pub fn new(at: SystemTime) -> Self {
        Self(Cell::new(at))
    }

    /// When the deadline expires.
    pub fn at(&self) -> SystemTime {
        self.0.get()
    }

    /// Moves the deadline so that at least `remaining` is left.
    pub fn extend(&self, remaining: Duration) {
        if let Some(requested) = SystemTime::now().checked_add(remaining) {
            self.0.set(self.at().max(requested));
        }
    }

    /// Waits until the deadline has passed, following any extension.
    pub async fn expired(&self) {
        while let Ok(remaining) = self.at().duration_since(SystemTime::now()) {
            tokio::time::sleep(remaining.min(MAX_SLEEP)).await;
        }
    }
}
