//! Starts, checks and discards a pool's sandboxes. All of a pool's slots share one factory.

use std::sync::Mutex;
use std::time::Duration;

use sandkit_support::lock;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};

use super::PoolOptions;
use crate::internal::escaped;
use crate::{Backend, Capability, Command, Error, ErrorKind, Result, Sandbox};

/// Refills share the host with the sandboxes that are in use.
const MAX_CONCURRENT_REFILLS: usize = 4;
const MIN_DELAY_AFTER_TAKE: Duration = Duration::from_millis(25);
const MAX_DELAY_AFTER_TAKE: Duration = Duration::from_millis(100);
/// A cancelled spawn cleans up only in the background, so a shutdown gives a spawn this long to finish.
const UNWANTED_SPAWN_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct SandboxFactory {
    pub(super) backend: Backend,
    pub(super) options: PoolOptions,
    /// Notified when a slot becomes ready, fails to start a sandbox, or ends.
    pub(super) slots_changed: Notify,
    pub(super) refill_permits: Semaphore,
    /// The first failed teardown, which `Pool::shutdown` reports.
    pub(super) teardown_error: Mutex<Option<Error>>,
    /// The latest failed refill, which `Pool::fill` reports.
    pub(super) refill_error: Mutex<Option<Error>>,
    last_spawn_duration: Mutex<Duration>,
}

impl SandboxFactory {
    pub(super) fn new(backend: Backend, options: PoolOptions) -> Self {
        Self {
            backend,
            options,
            slots_changed: Notify::new(),
            refill_permits: Semaphore::new(MAX_CONCURRENT_REFILLS),
            teardown_error: Mutex::default(),
            refill_error: Mutex::default(),
            last_spawn_duration: Mutex::default(),
        }
    }

    /// How long the pool's own work waits after a take, so that the taker's first calls go first. The delay follows the
    /// time of a spawn, because those calls are slow where a spawn is.
    pub(super) fn delay_after_take(&self) -> Duration {
        (*lock(&self.last_spawn_duration) / 2).clamp(MIN_DELAY_AFTER_TAKE, MAX_DELAY_AFTER_TAKE)
    }

    /// Spawns, prepares and checks a sandbox.
    pub(super) async fn start(&self) -> Result<Sandbox> {
        self.start_unless(std::future::pending()).await
    }

    /// Like [`start`](Self::start), but discards the sandbox and fails if `cancelled` completes first.
    pub(super) async fn start_unless(&self, cancelled: impl Future<Output = ()>) -> Result<Sandbox> {
        let spawn = self.backend.spawn(self.options.spec.clone());
        let started = Instant::now();
        tokio::pin!(spawn, cancelled);
        let (sandbox, is_wanted) = tokio::select! {
            biased;
            () = &mut cancelled => {
                let spawned = timeout(UNWANTED_SPAWN_TIMEOUT, spawn).await.map_err(|_| shut_down_error())?;
                (spawned?, false)
            }
            spawned = &mut spawn => (spawned?, true),
        };
        *lock(&self.last_spawn_duration) = started.elapsed();
        let prepared = tokio::select! {
            prepared = self.prepare(&sandbox), if is_wanted => prepared,
            () = cancelled, if is_wanted => Err(shut_down_error()),
            else => Err(shut_down_error()),
        };
        if let Err(error) = prepared {
            self.discard(&sandbox).await;
            return Err(error);
        }
        tracing::debug!(sandbox = %sandbox.id(), elapsed = ?started.elapsed(), "the pool has prepared a sandbox");
        Ok(sandbox)
    }

    async fn prepare(&self, sandbox: &Sandbox) -> Result<()> {
        if let Some(preparation) = &self.options.preparation {
            preparation(sandbox.clone()).await?;
        }
        if self.options.check.is_none() {
            warm_up(&sandbox.internal()).await;
        }
        self.check_health(sandbox).await
    }

    /// Restarts the sandbox's lifetime, and runs the pool's check.
    pub(super) async fn check_health(&self, sandbox: &Sandbox) -> Result<()> {
        self.restart_lifetime(sandbox, Instant::now()).await?;
        let Some(command) = self.options.check.clone() else {
            return ping(sandbox).await;
        };
        let output = sandbox.exec(command).await?;
        if output.success() {
            return Ok(());
        }
        let last_stderr_line = escaped(output.stderr_text().lines().last().unwrap_or_default());
        let message = format!("the pool's check failed ({}) {last_stderr_line}", output.outcome);
        Err(Error::new(ErrorKind::NotReady, message))
    }

    /// Makes the lifetime count from `start`, so that waiting in the pool does not use it up.
    pub(super) async fn restart_lifetime(&self, sandbox: &Sandbox, start: Instant) -> Result<()> {
        let remaining = self.options.spec.get_lifetime().saturating_sub(start.elapsed());
        if !sandbox.capabilities().supports(Capability::Lifetime) || remaining.is_zero() {
            return Ok(());
        }
        match sandbox.extend_lifetime(remaining).await {
            // A backend's `max_lifetime` may shorten the default lifetime, but not one that the spec sets.
            Err(error) if error.kind() == ErrorKind::LimitExceeded && !self.options.spec.sets_lifetime() => Ok(()),
            extended => extended.map(drop),
        }
    }

    pub(super) async fn discard(&self, sandbox: &Sandbox) {
        if let Err(error) = sandbox.teardown().await {
            tracing::warn!(sandbox = %sandbox.id(), error = ?error.log_text(), "cannot tear down a pool's sandbox");
            lock(&self.teardown_error).get_or_insert(error);
        }
    }
}

/// Runs a shell and a program, so that the taker does not pay for the sandbox's first command. That one is many times
/// slower than the rest, because the loader and the C library are not yet in the cache of the sandbox's file system.
///
/// A failure is ignored: an image need not have a shell, and the health check finds a dead sandbox.
async fn warm_up(sandbox: &Sandbox) {
    let command = Command::new("/bin/sh").args(["-c", "exec true"]);
    if let Err(error) = sandbox.exec(command.timeout(PING_TIMEOUT)).await {
        tracing::debug!(sandbox = %sandbox.id(), error = ?error.log_text(), "cannot warm a pool's sandbox up");
    }
}

/// Checks that the sandbox still answers.
pub(super) async fn ping(sandbox: &Sandbox) -> Result<()> {
    match timeout(PING_TIMEOUT, sandbox.internal().files().stat("/")).await {
        Ok(reply) => reply.map(drop),
        Err(_) => Err(Error::new(ErrorKind::Unreachable, "the sandbox does not answer")),
    }
}

pub(super) fn shut_down_error() -> Error {
    Error::new(ErrorKind::Gone, "the pool has been shut down")
}
