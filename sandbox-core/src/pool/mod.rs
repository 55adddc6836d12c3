//! A pool of sandboxes that are started before they are needed.
//!
//! The pool is a queue of slots. Each `slot` is a task that holds one sandbox, which it gets from the shared `factory`.

mod factory;
mod options;
mod slot;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use factory::{SandboxFactory, shut_down_error};
pub use options::PoolOptions;
use sandkit_support::lock;
use slot::{Slot, Stage};
use tokio::sync::watch;

use crate::{Backend, Error, ErrorKind, Result, Sandbox};

/// Every waiting sandbox may be dead. A take tries all of those, and then this many new ones.
const EXTRA_TAKE_ATTEMPTS: usize = 3;

/// Keeps sandboxes ready, and replaces each one that is taken. Clones share the pool.
///
/// A sandbox is handed out once and never comes back, so none serves two users. Dropping the last handle tears the
/// waiting sandboxes down in the background.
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
pub struct Pool(Arc<PoolState>);

struct PoolState {
    factory: Arc<SandboxFactory>,
    /// Oldest first.
    slots: Mutex<VecDeque<Slot>>,
    /// Each slot's task holds a receiver until the task ends, so `shutdown` can wait for all of them.
    is_closed: watch::Sender<bool>,
}

impl Backend {
    /// Starts a pool, and returns once its first sandbox is ready.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for invalid options, and any error from spawning, preparing or
    /// checking the first sandbox.
    pub async fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let started = async {
            options.validate()?;
            let factory = Arc::new(SandboxFactory::new(self.clone(), options));
            let is_closed = watch::Sender::new(false);
            let first = Slot::spawn(Some(factory.start().await?), &factory, is_closed.subscribe());
            let pool = Pool(Arc::new(PoolState {
                factory,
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
    /// Takes a prepared sandbox, after checking that it still answers. If none is ready, waits for one.
    ///
    /// The caller owns the sandbox as if it came from [`Backend::spawn`], and its lifetime counts from now.
    ///
    /// # Errors
    ///
    /// [`Gone`](ErrorKind::Gone) after [`shutdown`](Self::shutdown), [`Unreachable`](ErrorKind::Unreachable) if every
    /// sandbox dies before it can be taken, and any error from spawning or preparing the sandbox that this call waits
    /// for.
    pub async fn take(&self) -> Result<Sandbox> {
        let taken = async {
            for _ in 0..self.0.factory.options.size + EXTRA_TAKE_ATTEMPTS {
                if let Some(sandbox) = self.claim_first_ready().await? {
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
            .map_err(|error: Error| error.during(self.0.factory.backend.name(), "take"))
    }

    /// The number of sandboxes that are ready to be taken.
    pub fn ready(&self) -> usize {
        lock(&self.0.slots).iter().filter(|slot| slot.is_ready()).count()
    }

    /// Fills the pool, and waits until no sandbox is still starting.
    ///
    /// # Errors
    ///
    /// The error of the first start that fails, after which the pool keeps trying in the background.
    pub async fn fill(&self) -> Result<()> {
        let factory = &self.0.factory;
        lock(&factory.refill_error).take();
        let filled = async {
            self.top_up(&mut lock(&self.0.slots));
            loop {
                let changed = factory.slots_changed.notified();
                self.ensure_open()?;
                if !self.has_starting_slot() {
                    return Ok(());
                }
                changed.await;
                if let Some(error) = lock(&factory.refill_error).take() {
                    return Err(error);
                }
            }
        };
        filled
            .await
            .map_err(|error: Error| error.during(factory.backend.name(), "fill"))
    }

    /// Tears down every sandbox that was not taken, and waits for that. Safe to call again.
    ///
    /// # Errors
    ///
    /// The first error from tearing down any of the pool's sandboxes.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.is_closed.send_replace(true);
        lock(&self.0.slots).clear();
        self.0.is_closed.closed().await;
        match lock(&self.0.factory.teardown_error).take() {
            Some(error) => Err(error.during(self.0.factory.backend.name(), "shutdown")),
            None => Ok(()),
        }
    }

    fn has_starting_slot(&self) -> bool {
        lock(&self.0.slots)
            .iter()
            .any(|slot| slot.is_alive() && slot.stage() == Stage::Starting)
    }

    fn ensure_open(&self) -> Result<()> {
        if *self.0.is_closed.borrow() {
            Err(shut_down_error())
        } else {
            Ok(())
        }
    }

    /// Claims the best slot, but switches to another slot if that one is ready first. Returns `None` if the claimed
    /// sandbox is dead.
    async fn claim_first_ready(&self) -> Result<Option<Sandbox>> {
        let slot = self.remove_best_slot()?;
        if slot.is_ready() {
            return slot.claim().await;
        }
        let other_ready = async {
            loop {
                let changed = self.0.factory.slots_changed.notified();
                if self.ready() > 0 {
                    return self.remove_best_slot();
                }
                changed.await;
            }
        };
        let other = tokio::select! {
            biased;
            claimed = slot.claim() => return claimed,
            other = other_ready => other?,
        };
        other.claim().await
    }

    /// Removes the oldest ready slot, or else the oldest slot, and starts a replacement.
    fn remove_best_slot(&self) -> Result<Slot> {
        let mut slots = lock(&self.0.slots);
        self.ensure_open()?;
        slots.retain(Slot::is_alive);
        let best = slots.iter().position(Slot::is_ready).unwrap_or(0);
        let slot = slots.remove(best).unwrap_or_else(|| self.spawn_empty_slot());
        self.top_up(&mut slots);
        Ok(slot)
    }

    fn top_up(&self, slots: &mut VecDeque<Slot>) {
        slots.retain(Slot::is_alive);
        slots.resize_with(self.0.factory.options.size, || self.spawn_empty_slot());
    }

    fn spawn_empty_slot(&self) -> Slot {
        Slot::spawn(None, &self.0.factory, self.0.is_closed.subscribe())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("backend", &self.0.factory.backend)
            .field("ready", &self.ready())
            .finish()
    }
}
