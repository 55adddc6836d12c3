//! Waits for a change on a service by asking again and again.

use std::time::{Duration, Instant};

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::Backoff;

const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

/// Calls `check` until it returns a value or fails. `awaited` reads like "the sandbox to start".
///
/// # Errors
///
/// `Unreachable` after `timeout`, or the error from `check`.
pub async fn poll_until<T, F: Future<Output = Result<Option<T>>>>(
    awaited: &str,
    timeout: Duration,
    check: impl Fn() -> F,
) -> Result<T> {
    let started = Instant::now();
    let polling = async {
        let mut backoff = POLL_BACKOFF;
        loop {
            if let Some(value) = check().await? {
                return Ok(value);
            }
            let delay = backoff.next_delay();
            tracing::debug!(elapsed = ?started.elapsed(), ?delay, "still waiting for {awaited}");
            tokio::time::sleep(delay).await;
        }
    };
    let timed_out = |_| {
        let message = format!("waited {timeout:?} for {awaited}");
        Error::new(ErrorKind::Unreachable, message).with_fix("raise `request_timeout`")
    };
    tokio::time::timeout(timeout, polling).await.map_err(timed_out)?
}
