//! Keeps a sandbox for as long as its owner lives, and no longer than its lifetime.
//!
//! A service ends a sandbox at a deadline. The owner keeps moving that deadline to one lease from now, so the sandbox
//! outlives a dead owner by one lease at most.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::{EndCause, Error, ErrorKind, Result, SandboxId};
use sandkit_support::{CleanupGuard, LogFailure};
use tokio::sync::watch;
use tokio::task::JoinSet;

const RENEWALS_PER_LEASE: u32 = 3;
/// After a failed renewal, the next attempt comes after the lease's length divided by this.
const RETRIES_PER_LEASE: u32 = 20;

/// The time until `deadline` as a service takes it: rounded to whole seconds, and at least 1.
pub fn seconds_until(deadline: SystemTime) -> u64 {
    let remaining = deadline.duration_since(SystemTime::now()).unwrap_or_default();
    (remaining + Duration::from_millis(500)).as_secs().max(1)
}

/// The error for a sandbox that has ended. Few services state a cause, so it is otherwise inferred from `expires_at`.
pub(crate) fn gone_error(id: &SandboxId, expires_at: SystemTime, stated_cause: Option<String>) -> Error {
    let error = |cause: &str| Error::new(ErrorKind::Gone, format!("{id} has ended: {cause}"));
    if expires_at < SystemTime::now() + Duration::from_secs(1) {
        return error("its lifetime ran out").with_end_cause(EndCause::Expired);
    }
    error(
        stated_cause
            .as_deref()
            .unwrap_or("it was torn down, or its lease ran out"),
    )
}

/// A sandbox that its service ends at a deadline, which can be moved.
#[async_trait]
pub trait LeasedSandbox: Send + Sync + 'static {
    /// Names the sandbox in the log.
    fn id(&self) -> &SandboxId;

    /// Moves the deadline to one lease from now, but never past the sandbox's expiry.
    async fn renew(&self) -> Result<()>;

    /// Ends and deletes the sandbox. Succeeds if the sandbox has ended already.
    async fn delete(&self) -> Result<()>;
}

/// The owner's lease on a sandbox. Dropping the lease deletes the sandbox.
#[derive(Debug)]
pub struct Lease {
    /// Holds the one task that renews. A `JoinSet` aborts its tasks when it is dropped.
    renewal: JoinSet<()>,
    delete_on_drop: CleanupGuard,
}

impl Lease {
    /// Starts to renew a lease of this `length`. The sandbox is deleted at `expires_at`, which may move later.
    pub fn start(sandbox: Arc<dyn LeasedSandbox>, length: Duration, expires_at: watch::Receiver<SystemTime>) -> Self {
        let mut renewal = JoinSet::new();
        renewal.spawn(keep_renewing(Arc::clone(&sandbox), length, expires_at));
        Self {
            renewal,
            delete_on_drop: CleanupGuard::new("delete the sandbox", async move { sandbox.delete().await }),
        }
    }

    /// Stops the renewals, so that none overwrites a deadline that the caller sets next.
    pub async fn stop_renewing(&mut self) {
        self.renewal.shutdown().await;
    }

    /// Gives up the lease, and leaves the sandbox to run until its current deadline.
    pub fn release(self) {
        self.delete_on_drop.disarm();
    }

    /// Deletes the sandbox, and waits until that is done.
    pub async fn delete_sandbox(self) {
        self.delete_on_drop.run().await;
    }
}

/// Renews the lease until the sandbox is gone, or deletes the sandbox when it expires.
async fn keep_renewing(sandbox: Arc<dyn LeasedSandbox>, length: Duration, expires_at: watch::Receiver<SystemTime>) {
    let remaining_lifetime = || {
        let expires_at = *expires_at.borrow();
        expires_at.duration_since(SystemTime::now()).unwrap_or_default()
    };
    let id = sandbox.id();
    let interval = length / RENEWALS_PER_LEASE;
    let retry_delay = length / RETRIES_PER_LEASE;
    let mut delay = interval;
    loop {
        tokio::time::sleep(delay.min(remaining_lifetime())).await;
        // The timeout keeps a stalled request from using up the lease.
        delay = match tokio::time::timeout(interval, sandbox.renew()).await {
            Ok(Ok(())) => {
                tracing::debug!(sandbox = %id, "renewed the lease");
                interval
            }
            Ok(Err(error)) if error.kind() == ErrorKind::Gone => return,
            Ok(Err(error)) => {
                tracing::warn!(sandbox = %id, %error, ?retry_delay, "cannot renew the lease");
                retry_delay
            }
            Err(_) => {
                tracing::warn!(sandbox = %id, ?retry_delay, "cannot renew the lease: no answer in {interval:?}");
                retry_delay
            }
        };
        if remaining_lifetime().is_zero() {
            tracing::debug!(sandbox = %id, "the sandbox has expired");
            sandbox.delete().await.log_failure("delete the expired sandbox");
            return;
        }
    }
}

/// Tokio's clock is paused in these tests, while `SystemTime` hardly moves.
#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Mutex;

    use sandkit_support::lock;
    use tokio::time::{Instant, sleep};

    use super::*;

    const LENGTH: Duration = Duration::from_secs(60);
    const HOUR: Duration = Duration::from_secs(3600);

    enum Fault {
        Fail(ErrorKind),
        Stall,
    }

    struct FakeSandbox {
        id: SandboxId,
        started: Instant,
        /// What happens to the next renewals. Later renewals succeed.
        faults: Mutex<VecDeque<Fault>>,
        /// When each renewal was attempted, in seconds since the start.
        attempts: Mutex<Vec<u64>>,
        deletions: Mutex<u32>,
    }

    #[async_trait]
    impl LeasedSandbox for FakeSandbox {
        fn id(&self) -> &SandboxId {
            &self.id
        }

        async fn renew(&self) -> Result<()> {
            lock(&self.attempts).push(self.started.elapsed().as_secs());
            let fault = lock(&self.faults).pop_front();
            match fault {
                Some(Fault::Fail(kind)) => Err(Error::new(kind, "injected")),
                Some(Fault::Stall) => std::future::pending().await,
                None => Ok(()),
            }
        }

        async fn delete(&self) -> Result<()> {
            *lock(&self.deletions) += 1;
            Ok(())
        }
    }

    fn leased(lifetime: Duration, faults: Vec<Fault>) -> (Arc<FakeSandbox>, Lease) {
        let sandbox = Arc::new(FakeSandbox {
            id: SandboxId::new("fake", "one").unwrap(),
            started: Instant::now(),
            faults: Mutex::new(faults.into()),
            attempts: Mutex::default(),
            deletions: Mutex::default(),
        });
        let (_, expires_at) = watch::channel(SystemTime::now() + lifetime);
        let lease = Lease::start(sandbox.clone(), LENGTH, expires_at);
        (sandbox, lease)
    }

    #[tokio::test(start_paused = true)]
    async fn it_is_renewed_three_times_in_its_length() {
        let (sandbox, _lease) = leased(HOUR, vec![]);
        sleep(Duration::from_secs(61)).await;
        assert_eq!(*lock(&sandbox.attempts), [20, 40, 60]);
        assert_eq!(*lock(&sandbox.deletions), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_or_stalled_renewal_is_retried_soon() {
        let (sandbox, _lease) = leased(HOUR, vec![Fault::Fail(ErrorKind::Unreachable), Fault::Stall]);
        sleep(Duration::from_secs(70)).await;
        assert_eq!(*lock(&sandbox.attempts), [20, 23, 46, 66]);
    }

    #[tokio::test(start_paused = true)]
    async fn renewals_stop_when_the_sandbox_is_gone() {
        let (sandbox, _lease) = leased(HOUR, vec![Fault::Fail(ErrorKind::Gone)]);
        sleep(HOUR).await;
        assert_eq!(*lock(&sandbox.attempts), [20]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_sandbox_is_deleted() {
        let (sandbox, _lease) = leased(Duration::ZERO, vec![]);
        sleep(HOUR).await;
        assert_eq!(*lock(&sandbox.attempts), [0]);
        assert_eq!(*lock(&sandbox.deletions), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_released_lease_neither_renews_nor_deletes() {
        let (sandbox, lease) = leased(HOUR, vec![]);
        lease.release();
        sleep(HOUR).await;
        assert!(lock(&sandbox.attempts).is_empty());
        assert_eq!(*lock(&sandbox.deletions), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_dropped_lease_deletes_the_sandbox_and_stops_renewing() {
        let (sandbox, lease) = leased(HOUR, vec![]);
        drop(lease);
        sleep(HOUR).await;
        assert!(lock(&sandbox.attempts).is_empty());
        assert_eq!(*lock(&sandbox.deletions), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_has_stopped_renewing_can_still_delete() {
        let (sandbox, mut lease) = leased(HOUR, vec![]);
        lease.stop_renewing().await;
        sleep(HOUR).await;
        lease.delete_sandbox().await;
        assert!(lock(&sandbox.attempts).is_empty());
        assert_eq!(*lock(&sandbox.deletions), 1);
    }
}
