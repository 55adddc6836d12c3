//! The options of a pool.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Command, Error, Result, Sandbox, Spec};

const MAX_SIZE: usize = 4096;
const DEFAULT_CHECK_EVERY: Duration = Duration::from_secs(30);
const DEFAULT_IDLE: Duration = Duration::from_secs(600);
const MAX_IDLE: Duration = Duration::from_secs(366 * 24 * 3600);

type Preparation = dyn Fn(Sandbox) -> BoxFuture<'static, Result<()>> + Send + Sync;

/// Options for [`Backend::pool`](crate::Backend::pool).
#[derive(Clone)]
pub struct PoolOptions {
    pub(super) spec: Spec,
    pub(super) size: usize,
    pub(super) preparation: Option<Arc<Preparation>>,
    pub(super) check: Option<Command>,
    pub(super) check_every: Duration,
    pub(super) idle: Duration,
    allows_detached: bool,
}

impl PoolOptions {
    /// Keeps `size` sandboxes of `spec` ready. With [`Spec::snapshot`], they start from a prepared state.
    pub fn new(spec: Spec, size: usize) -> Self {
        Self {
            spec,
            size,
            preparation: None,
            check: None,
            check_every: DEFAULT_CHECK_EVERY,
            idle: DEFAULT_IDLE,
            allows_detached: false,
        }
    }

    /// Runs `preparation` on each sandbox before the sandbox counts as ready. If it fails, the sandbox is torn down.
    #[must_use]
    pub fn prepare<F>(mut self, preparation: impl Fn(Sandbox) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.preparation = Some(Arc::new(move |sandbox| preparation(sandbox).boxed()));
        self
    }

    /// Sets a health check: a waiting sandbox in which `command` fails is replaced. Without a check, a sandbox only has
    /// to answer.
    #[must_use]
    pub fn check(mut self, command: Command) -> Self {
        self.check = Some(command);
        self
    }

    /// Sets how often a waiting sandbox is checked: every 30 s unless set, and at least three times in a lifetime.
    #[must_use]
    pub fn check_every(mut self, interval: Duration) -> Self {
        self.check_every = interval;
        self
    }

    /// Tears down a sandbox that has waited this long without being taken: 10 minutes unless set. The next take fills
    /// the pool again.
    #[must_use]
    pub fn idle(mut self, limit: Duration) -> Self {
        self.idle = limit.min(MAX_IDLE);
        self
    }

    /// Makes the sandboxes [detached](Spec::detached), with `lifetime`, which a taker can extend. If this process dies,
    /// the waiting sandboxes stay for up to that long, so keep it short.
    #[must_use]
    pub fn detached(mut self, lifetime: Duration) -> Self {
        self.spec = self.spec.detached().lifetime(lifetime);
        self.allows_detached = true;
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        if !(1..=MAX_SIZE).contains(&self.size) {
            return Err(Error::invalid(format!("a pool's size must be from 1 to {MAX_SIZE}")));
        }
        if self.check_every.is_zero() || self.idle.is_zero() {
            return Err(Error::invalid(
                "a pool's `check_every` and `idle` must be more than zero",
            ));
        }
        if self.spec.is_persistent() || (self.spec.is_detached() && !self.allows_detached) {
            return Err(Error::invalid(
                "a pool's sandboxes cannot be `detached` or `persistent`: those that wait would outlive it",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for PoolOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolOptions")
            .field("spec", &self.spec)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
