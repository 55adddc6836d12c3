//! Counts what one tenant has running, and holds the state of the queue of spawns that wait for room.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use sandkit_support::lock;
use tokio::sync::Notify;

use crate::candidates::SharedDriver;
use crate::driver::ListRequest;
use crate::id::random_name;
use crate::{Filter, Limits, Result};

/// The state that all clones of a quota share.
#[derive(Default)]
pub(super) struct Ledger {
    /// Held by the spawn at the head of the queue. Tokio's mutex is fair, so its waiters are the rest of the queue.
    pub(super) queue: tokio::sync::Mutex<()>,
    /// Notified when a sandbox is torn down or a reservation ends.
    pub(super) changed: Notify,
    /// The cap for which the head of the queue is waiting, if it is.
    blocking_cap: Mutex<Option<String>>,
    /// By reservation id, the sandboxes that no backend lists: those still starting, and those without labels.
    reservations: Mutex<BTreeMap<String, Limits>>,
    /// The backends whose listings are counted, oldest first.
    backends: Mutex<Vec<SharedDriver>>,
}

impl Ledger {
    pub(super) fn add_backend(&self, backend: &SharedDriver) {
        let mut backends = lock(&self.backends);
        if !backends.iter().any(|known| Arc::ptr_eq(known, backend)) {
            backends.push(Arc::clone(backend));
        }
    }

    /// The limits of each of the tenant's sandboxes, by sandbox id or else by reservation id.
    ///
    /// A backend whose handles have all been dropped is forgotten, once it lists no sandbox that the others do not.
    pub(super) async fn live_sandboxes(&self, label_key: &str) -> Result<BTreeMap<String, Limits>> {
        // The reservations are read first, so that a sandbox whose spawn returns meanwhile cannot be missed.
        let mut sandboxes = lock(&self.reservations).clone();
        let mut backends = Vec::new();
        for backend in lock(&self.backends).iter().rev() {
            let has_handles = Arc::strong_count(backend) > 1;
            backends.push((Arc::clone(backend), has_handles));
        }
        for (backend, has_handles) in backends {
            let mut has_unique_sandbox = false;
            let mut listing = backend.list(ListRequest::new(Filter::all())).await?.items;
            while let Some(info) = listing.try_next().await? {
                if let Some(reservation_id) = info.labels.get(label_key) {
                    sandboxes.remove(reservation_id);
                    has_unique_sandbox |= sandboxes.insert(info.id.to_string(), info.limits).is_none();
                }
            }
            if !has_handles && !has_unique_sandbox {
                lock(&self.backends).retain(|known| !Arc::ptr_eq(known, &backend));
            }
        }
        Ok(sandboxes)
    }

    /// Counts a sandbox with these `limits` until the result is dropped.
    pub(super) fn reserve(self: &Arc<Self>, limits: Limits) -> Result<Reservation> {
        let id = random_name()?;
        lock(&self.reservations).insert(id.clone(), limits);
        Ok(Reservation {
            ledger: Arc::clone(self),
            id,
        })
    }

    /// Tells the rest of the queue that its head is waiting for room under `cap`, until the result is dropped.
    pub(super) fn mark_blocked(&self, cap: String) -> BlockedGuard<'_> {
        *lock(&self.blocking_cap) = Some(cap);
        BlockedGuard(self)
    }

    pub(super) fn blocking_cap(&self) -> Option<String> {
        lock(&self.blocking_cap).clone()
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger")
            .field("blocking_cap", &self.blocking_cap)
            .field("reservations", &self.reservations)
            .finish_non_exhaustive()
    }
}

/// Undoes [`Ledger::mark_blocked`] when dropped.
pub(super) struct BlockedGuard<'a>(&'a Ledger);

impl Drop for BlockedGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.blocking_cap).take();
    }
}

/// The room held for a sandbox that no backend lists. Dropping the reservation frees the room.
pub(super) struct Reservation {
    ledger: Arc<Ledger>,
    /// Also the value of the sandbox's tenant label, so that a sandbox that is reserved and listed counts once.
    pub(super) id: String,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.ledger.reservations).remove(&self.id);
        self.ledger.changed.notify_waiters();
    }
}
