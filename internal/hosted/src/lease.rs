//! Keeps a sandbox for as long as its owner lives, and no longer than its lifetime.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::{EndCause, Error, ErrorKind, Result, SandboxId};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::CleanupGuard;

/// An end that is later than the lifetime's by more than this is another client's extension.
const ROUNDING: Duration = Duration::from_secs(3);

/// In whole seconds, as a service takes it.
pub fn seconds_until(end: SystemTime) -> u64 {
    (end.duration_since(SystemTime::now()).unwrap_or_default() + Duration::from_millis(500))
        .as_secs()
        .max(1)
}

/// The error for a sandbox that has ended, and whose lifetime was to end at `expires_at`.
pub fn gone(id: &SandboxId, expires_at: SystemTime) -> Error {
    let error = |why: &str| Error::new(ErrorKind::Gone, format!("{id} has ended: {why}"));
    if expires_at < SystemTime::now() + Duration::from_secs(1) {
        return error("its lifetime ran out").with_end_cause(EndCause::Expired);
    }
    error("it was torn down, or its lease ran out")
}

/// A sandbox that its service ends at a time that can be moved.
#[async_trait]
pub trait Leased: Send + Sync + 'static {
    /// Has it end at the time that `choose` makes of its present end.
    async fn move_end(&self, choose: &(dyn Fn(SystemTime) -> SystemTime + Sync)) -> Result<()>;

    /// Ends it now. One that has ended is a success.
    async fn kill(&self) -> Result<()>;
}

/// The owner's hold on a sandbox. Dropping it ends the sandbox.
#[derive(Debug)]
pub struct Lease {
    renewal: JoinSet<()>,
    kill: CleanupGuard,
}

impl Lease {
    /// Keeps moving the sandbox's end to `length` from now, up to `expires_at`, which may be moved later.
    pub fn hold(sandbox: Arc<dyn Leased>, length: Duration, expires_at: watch::Sender<SystemTime>) -> Self {
        let mut renewal = JoinSet::new();
        renewal.spawn(renew(Arc::clone(&sandbox), length, expires_at));
        Self {
            renewal,
            kill: CleanupGuard::new("clean up", async move { sandbox.kill().await }),
        }
    }

    /// Lets the caller set an end that stays.
    pub async fn stop_renewing(&mut self) {
        self.renewal.shutdown().await;
    }

    /// Leaves the sandbox to run until its present end.
    pub fn release(self) {
        self.kill.disarm();
    }

    /// Ends the sandbox now.
    pub async fn end(self) {
        self.kill.run().await;
    }
}

async fn renew(sandbox: Arc<dyn Leased>, length: Duration, expires_at: watch::Sender<SystemTime>) {
    let remaining = || {
        expires_at
            .borrow()
            .duration_since(SystemTime::now())
            .unwrap_or_default()
    };
    let next_end = |present: SystemTime| {
        if present > *expires_at.borrow() + ROUNDING {
            expires_at.send_replace(present);
        }
        (SystemTime::now() + length).min(*expires_at.borrow())
    };
    let mut pause = length / 3;
    loop {
        tokio::time::sleep(pause.min(remaining())).await;
        // A stalled request must not use up the lease.
        pause = match tokio::time::timeout(length / 3, sandbox.move_end(&next_end)).await {
            Ok(Ok(())) => length / 3,
            Ok(Err(error)) if error.kind() == ErrorKind::Gone => return,
            failed => {
                tracing::warn!(?failed, "a sandbox's lease was not renewed");
                length / 20
            }
        };
        if remaining().is_zero() {
            return drop(sandbox.kill().await);
        }
    }
}
