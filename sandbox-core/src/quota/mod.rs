//! Quotas: caps on what one tenant has running.
//!
//! The wrapper in `driver` calls [`Quota::admit`] before each spawn, which waits until the `ledger` shows room.

mod driver;
mod ledger;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ledger::{Ledger, Reservation};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{ByteSize, Error, ErrorKind, Limits, Result};

const DEFAULT_WAIT: Duration = Duration::from_secs(60);
const MAX_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);
/// Nothing announces a sandbox that expires, or that another process ends, so a waiting spawn polls.
const RECOUNT_INTERVAL: Duration = Duration::from_millis(500);
/// How often a queued spawn that is past its deadline checks whether the head of the queue is blocked.
const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Allows for rounding: tenths of a core do not add up exactly in floating point.
const CPUS_TOLERANCE: f64 = 1e-6;

/// Caps one tenant's live sandboxes, on the backends given to [`Backend::with_quota`](crate::Backend::with_quota).
///
/// A spawn that does not fit waits, in order of arrival, and fails as
/// [`QuotaExceeded`](ErrorKind::QuotaExceeded) at the deadline. Clones share the queue. Where a
/// backend has labels, the tenant's sandboxes from other processes count too, but two processes
/// that spawn at one moment can both take the last place.
///
/// ```
/// # use sandkit_core::{ByteSize, Quota};
/// let quota = Quota::new("acme").sandboxes(8).memory(ByteSize::gib(16)).cpus(4.0);
/// ```
#[derive(Debug, Clone)]
pub struct Quota {
    tenant: String,
    sandboxes: Option<usize>,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    wait: Duration,
    ledger: Arc<Ledger>,
}

impl Quota {
    /// A quota for `tenant`, with no caps yet. The tenant's sandboxes get a label whose key is `sandkit.tenant.TENANT`.
    pub fn new(tenant: impl Into<String>) -> Self {
        Self {
            tenant: tenant.into(),
            sandboxes: None,
            memory: None,
            cpus: None,
            wait: DEFAULT_WAIT,
            ledger: Arc::default(),
        }
    }

    /// Caps the number of live sandboxes.
    #[must_use]
    pub fn sandboxes(mut self, limit: usize) -> Self {
        self.sandboxes = Some(limit);
        self
    }

    /// Caps the sum of the sandboxes' memory limits. Each spec must then set a memory limit.
    #[must_use]
    pub fn memory(mut self, limit: ByteSize) -> Self {
        self.memory = Some(limit);
        self
    }

    /// Caps the sum of the sandboxes' CPU limits. Each spec must then set a CPU limit.
    #[must_use]
    pub fn cpus(mut self, limit: f64) -> Self {
        self.cpus = Some(limit);
        self
    }

    /// Sets how long a spawn may wait for room: a minute unless set. With zero, a spawn that does not fit fails at
    /// once.
    #[must_use]
    pub fn wait(mut self, limit: Duration) -> Self {
        self.wait = limit.min(MAX_WAIT);
        self
    }

    /// Waits in the queue until a sandbox with these `limits` fits, and reserves room for it.
    async fn admit(&self, limits: Limits) -> Result<Reservation> {
        self.validate(&limits)?;
        let deadline = Instant::now() + self.wait;
        let _head_of_queue = self.wait_for_head_of_queue(deadline).await?;
        loop {
            let changed = self.ledger.changed.notified();
            let live = self.ledger.live_sandboxes(&self.label_key()).await?;
            let Some(cap) = self.exceeded_cap(live.values().chain([&limits])) else {
                return self.ledger.reserve(limits);
            };
            if Instant::now() >= deadline {
                return Err(self.no_room_error(&cap));
            }
            tracing::debug!(tenant = ?self.tenant, cap, "the spawn waits for room in its quota");
            let _blocked = self.ledger.mark_blocked(cap);
            timeout_at(deadline, timeout(RECOUNT_INTERVAL, changed)).await.ok();
        }
    }

    /// Past `deadline`, fails only if the spawn at the head is blocked by a cap, and not if it is merely counting.
    async fn wait_for_head_of_queue(&self, deadline: Instant) -> Result<MutexGuard<'_, ()>> {
        let mut queued = pin!(self.ledger.queue.lock());
        loop {
            let next_check = deadline.max(Instant::now() + QUEUE_POLL_INTERVAL);
            if let Ok(guard) = timeout_at(next_check, &mut queued).await {
                return Ok(guard);
            }
            if let Some(cap) = self.ledger.blocking_cap() {
                return Err(self.no_room_error(&cap));
            }
        }
    }

    /// Refuses a sandbox that could never be admitted.
    fn validate(&self, limits: &Limits) -> Result<()> {
        let tenant = &self.tenant;
        if tenant.is_empty() || self.cpus.is_some_and(f64::is_nan) {
            return Err(Error::invalid("a quota needs a tenant's name, and a number for `cpus`"));
        }
        let unset_error = |option: &str| {
            Error::invalid(format!(
                "the quota of `{tenant}` caps `{option}`, and the spec sets none"
            ))
            .with_fix(format!("set `{option}`"))
        };
        if self.memory.is_some() && limits.memory.is_none() {
            return Err(unset_error("memory"));
        }
        if self.cpus.is_some() && limits.cpus.is_none() {
            return Err(unset_error("cpus"));
        }
        if let Some(cap) = self.exceeded_cap([limits].into_iter()) {
            let message = format!("this sandbox alone passes the cap of `{tenant}` on {cap}");
            return Err(Error::new(ErrorKind::QuotaExceeded, message));
        }
        Ok(())
    }

    /// Describes the first cap that `sandboxes` together would exceed.
    fn exceeded_cap<'a>(&self, sandboxes: impl Iterator<Item = &'a Limits>) -> Option<String> {
        let mut count = 0;
        let mut memory = 0_u64;
        let mut cpus = 0.0;
        for limits in sandboxes {
            count += 1;
            memory = memory.saturating_add(limits.memory.map_or(0, ByteSize::as_u64));
            cpus += limits.cpus.unwrap_or(0.0);
        }
        if let Some(cap) = self.sandboxes
            && count > cap
        {
            return Some(format!("sandboxes ({cap})"));
        }
        if let Some(cap) = self.memory
            && memory > cap.as_u64()
        {
            return Some(format!("memory ({cap})"));
        }
        if let Some(cap) = self.cpus
            && cpus > cap + CPUS_TOLERANCE
        {
            return Some(format!("cpus ({cap})"));
        }
        None
    }

    /// The key of the tenant's label. The tenant's name is in the key, so that one sandbox can be under several quotas.
    fn label_key(&self) -> String {
        format!("sandkit.tenant.{}", self.tenant)
    }

    fn no_room_error(&self, cap: &str) -> Error {
        let wait = humantime::format_duration(self.wait);
        let message = format!("`{}` is at its cap on {cap}, and no room came in {wait}", self.tenant);
        Error::new(ErrorKind::QuotaExceeded, message)
            .with_retry_safe(true)
            .with_fix("tear one of its sandboxes down, or wait longer")
    }
}
