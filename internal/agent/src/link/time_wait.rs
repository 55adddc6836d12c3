//! Waits out TCP's TIME_WAIT state, in which gVisor cannot save a connection of the link.
//!
//! gVisor ignores a reset in that state, and does not list a socket that has been closed. So only the time tells.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::Instant;

/// gVisor's 60 s, and a margin for its timers.
const TIME_WAIT: Duration = Duration::from_secs(63);

#[derive(Default)]
pub(super) struct TimeWait {
    last_start: Cell<Option<Instant>>,
}

impl TimeWait {
    /// Notes that a socket may have entered the state just now.
    pub(super) fn start(&self) {
        self.last_start.set(Some(Instant::now()));
    }

    /// Returns once every noted socket has left the state.
    pub(super) async fn wait(&self) {
        if let Some(start) = self.last_start.get() {
            tokio::time::sleep_until(start + TIME_WAIT).await;
        }
    }
}
