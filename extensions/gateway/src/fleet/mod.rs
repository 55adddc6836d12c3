//! The gateway's sandboxes: whose they are, and how many there may be.

mod hosted;
mod launch;
mod record;
mod snapshots;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub(crate) use hosted::{Hosted, Live};
pub(crate) use launch::Order;
pub(crate) use record::{Lifecycle, OnTimeout, Place, Record, now};
use sandkit_core::Result;
use sandkit_core::internal::blocking;
pub(crate) use snapshots::Saved;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::failure::{Answer, Failure};
use crate::keys::Owner;
use crate::store::Store;
use crate::{Gateway, lock};

/// An id is all that guards a public port, so it cannot be guessed.
const ID_BYTES: usize = 12;

pub(crate) fn is_id(text: &str) -> bool {
    text.len() == ID_BYTES * 2 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What each `Idempotency-Key` has made, or is making.
type Attempts = HashMap<(Owner, String), Arc<OnceCell<Arc<Hosted>>>>;

pub(crate) struct Fleet {
    pub(crate) settings: Gateway,
    pub(crate) stopping: CancellationToken,
    /// Changes to sandboxes, which finish even if their client leaves.
    pub(crate) changes: TaskTracker,
    store: Store,
    sandboxes: Mutex<HashMap<String, Arc<Hosted>>>,
    /// How many sandboxes each owner has, or is starting.
    seats: Arc<Mutex<HashMap<Owner, usize>>>,
    attempts: Mutex<Attempts>,
    snapshots: tokio::sync::Mutex<Vec<Saved>>,
}

/// One sandbox's place within its owner's limit.
pub(crate) struct Seat(Arc<Mutex<HashMap<Owner, usize>>>, Owner);

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.0).entry(self.1.clone()).and_modify(|taken| *taken -= 1);
    }
}

impl Fleet {
    pub(crate) async fn open(settings: Gateway, store: Store) -> Result<Arc<Self>> {
        let (records, snapshots, store) = blocking(|| Ok((store.load::<Record>()?, store.load()?, store))).await?;
        let fleet = Self {
            settings,
            stopping: CancellationToken::new(),
            changes: TaskTracker::new(),
            store,
            sandboxes: Mutex::default(),
            seats: Arc::default(),
            attempts: Mutex::default(),
            snapshots: snapshots.into(),
        };
        fleet.try_templates().await?;
        for record in records {
            if let Some(hosted) = Hosted::find_again(&fleet, record).await? {
                if !fleet.settings.has_internet {
                    hosted.go_offline().await?;
                }
                lock(&fleet.sandboxes).insert(hosted.read(|record| record.id.clone()), hosted);
            }
        }
        Ok(Arc::new(fleet))
    }

    pub(crate) fn start_timers(self: &Arc<Self>) {
        self.all().into_iter().for_each(|hosted| hosted.start_timer(self));
    }

    /// Notes which commands run, for the next gateway.
    pub(crate) async fn close(&self) -> Result<()> {
        let saved = self
            .all()
            .into_iter()
            .map(async |hosted| hosted.save_commands(self).await);
        let outcome = futures_util::future::join_all(saved).await.into_iter().collect();
        self.store.release();
        outcome
    }

    pub(crate) fn all(&self) -> Vec<Arc<Hosted>> {
        lock(&self.sandboxes).values().cloned().collect()
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<Hosted>> {
        lock(&self.sandboxes).get(id).cloned()
    }

    /// Another owner's looks like none at all.
    pub(crate) fn owned(&self, owner: &Owner, id: &str) -> Answer<Arc<Hosted>> {
        self.find(id)
            .filter(|hosted| hosted.read(|record| record.owner == *owner))
            .ok_or_else(|| no_such(id))
    }

    /// Does `create` once for each key, for as long as its sandbox lasts.
    pub(crate) async fn once(
        &self,
        key: (Owner, String),
        create: impl Future<Output = Answer<Arc<Hosted>>>,
    ) -> Answer<Arc<Hosted>> {
        let attempt = {
            let mut attempts = lock(&self.attempts);
            attempts.retain(|_, made| Arc::strong_count(made) > 1 || made.get().is_some_and(|one| !one.has_ended()));
            Arc::clone(attempts.entry(key).or_default())
        };
        attempt.get_or_try_init(|| create).await.cloned()
    }

    fn take_seat(&self, owner: &Owner, limit: usize) -> Answer<Seat> {
        let mut seats = lock(&self.seats);
        let taken = seats.entry(owner.clone()).or_default();
        if *taken >= limit {
            return Err(Failure::too_many(format!(
                "this key has reached its limit of {limit} sandboxes: kill one"
            )));
        }
        *taken += 1;
        Ok(Seat(Arc::clone(&self.seats), owner.clone()))
    }
}

pub(crate) fn no_such(id: &str) -> Failure {
    Failure::not_found(format!("sandbox {id:?} was not found"))
}
