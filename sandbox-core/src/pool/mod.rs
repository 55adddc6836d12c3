//! Sandboxes that are started before they are asked for.

mod options;
mod slot;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

pub use options::PoolOptions;
use slot::{Nursery, Slot, Stage};
use tokio::sync::watch;

use crate::{Backend, Error, ErrorKind, Result, Sandbox, lock};

/// Keeps sandboxes ready, and replaces each one that is taken. Clones share the pool.
///
/// A sandbox is handed out once and never comes back, so none serves two users. Dropping the last
/// handle tears the waiting ones down in the background.
///
/// ```no_run
/// # use sandkit_core::*;
/// # async fn example(backend: Backend) -> Result<()> {
/// let pool = backend.pool(PoolOptions::new(Spec::image("python:3.12"), 4)).await?;
/// let sandbox = pool.take().await?;
/// sandbox.exec(Command::shell("python -V")).await?;
/// sandbox.teardown().await?;
/// pool.shutdown().await
/// # }
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    nursery: Arc<Nursery>,
    /// Oldest first.
    slots: Mutex<VecDeque<Slot>>,
    /// Each slot's task holds a receiver until it has ended.
    is_closed: watch::Sender<bool>,
}

fn shut_down() -> Error {
    Error::new(ErrorKind::Gone, "the pool has been shut down")
}

impl Backend {
    /// Starts a pool, and returns once its first sandbox is ready. If that one fails, so does this.
    pub async fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let started = async {
            options.validate()?;
            let (nursery, is_closed) = (Arc::new(Nursery::new(self.clone(), options)), watch::Sender::new(false));
            let first = Slot::holding(nursery.start().await?, &nursery, is_closed.subscribe());
            let pool = Pool(Arc::new(Inner {
                nursery,
                slots: VecDeque::from([first]).into(),
                is_closed,
            }));
            pool.top_up(&mut lock(&pool.0.slots));
            Ok(pool)
        };
        started.await.map_err(|error: Error| error.during(self.name(), "pool"))
    }
}

impl Pool {
    /// A prepared sandbox that has just answered. If none is ready, this waits for one of its own,
    /// and fails as its spawn or its preparation does.
    ///
    /// It is the caller's as if from [`Backend::spawn`], and its lifetime counts from now.
    pub async fn take(&self) -> Result<Sandbox> {
        let taken = async {
            // All that wait may be dead, but hardly the new ones too.
            for _ in 0..self.0.nursery.options.size + 3 {
                if let Some(sandbox) = self.soonest().await? {
                    return Ok(sandbox);
                }
            }
            Err(Error::new(
                ErrorKind::Unreachable,
                "each of the pool's sandboxes ends before it can be taken",
            ))
        };
        taken
            .await
            .map_err(|error: Error| error.during(self.0.nursery.backend.name(), "take"))
    }

    /// How many are waiting to be taken.
    pub fn ready(&self) -> usize {
        lock(&self.0.slots).iter().filter(|slot| slot.is_ready()).count()
    }

    /// Fills the pool, and waits until no sandbox is still starting, or until a start fails. The pool then keeps trying.
    pub async fn fill(&self) -> Result<()> {
        let nursery = &self.0.nursery;
        nursery.take_failure();
        let filled = async {
            self.top_up(&mut lock(&self.0.slots));
            loop {
                let changed = nursery.changed.notified();
                self.refuse_if_closed()?;
                if !lock(&self.0.slots)
                    .iter()
                    .any(|slot| slot.is_alive() && slot.stage() == Stage::Starting)
                {
                    return Ok(());
                }
                changed.await;
                nursery.take_failure().map_or(Ok(()), Err)?;
            }
        };
        filled
            .await
            .map_err(|error: Error| error.during(nursery.backend.name(), "fill"))
    }

    /// Tears down every sandbox that was not taken, and waits for that. Later takes are
    /// [`Gone`](ErrorKind::Gone). Safe to call again.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.is_closed.send_replace(true);
        lock(&self.0.slots).clear();
        self.0.is_closed.closed().await;
        let failure = lock(&self.0.nursery.failed_teardown).take();
        failure.map_or(Ok(()), |error| {
            Err(error.during(self.0.nursery.backend.name(), "shutdown"))
        })
    }

    fn refuse_if_closed(&self) -> Result<()> {
        if *self.0.is_closed.borrow() {
            Err(shut_down())
        } else {
            Ok(())
        }
    }

    /// Claims the best slot, and turns to another that is ready before it.
    async fn soonest(&self) -> Result<Option<Sandbox>> {
        let slot = self.next_slot()?;
        if slot.is_ready() {
            return slot.claim().await;
        }
        let other = async {
            loop {
                let changed = self.0.nursery.changed.notified();
                if self.ready() > 0 {
                    return self.next_slot();
                }
                changed.await;
            }
        };
        let other = tokio::select! {
            biased;
            claimed = slot.claim() => return claimed,
            other = other => other?,
        };
        other.claim().await
    }

    fn next_slot(&self) -> Result<Slot> {
        let mut slots = lock(&self.0.slots);
        self.refuse_if_closed()?;
        slots.retain(Slot::is_alive);
        let best = slots.iter().position(Slot::is_ready).unwrap_or(0);
        let slot = slots.remove(best).unwrap_or_else(|| self.empty_slot());
        self.top_up(&mut slots);
        Ok(slot)
    }

    fn top_up(&self, slots: &mut VecDeque<Slot>) {
        slots.retain(Slot::is_alive);
        slots.resize_with(self.0.nursery.options.size, || self.empty_slot());
    }

    fn empty_slot(&self) -> Slot {
        Slot::empty(&self.0.nursery, self.0.is_closed.subscribe())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("backend", &self.0.nursery.backend)
            .field("ready", &self.ready())
            .finish()
    }
}
