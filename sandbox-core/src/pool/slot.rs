//! One slot of a pool: a task that starts a sandbox, keeps it healthy, and hands it to one taker.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_support::{Backoff, lock};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::factory::{SandboxFactory, ping};
use crate::{ErrorKind, Result, Sandbox};

/// The delays between one slot's attempts to start a sandbox.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
/// Each health check restarts the lifetime, so several checks must fit in one lifetime.
const MIN_CHECKS_PER_LIFETIME: u32 = 3;

/// The channel on which a claimed slot sends its sandbox. If the slot drops it, the taker tries another slot.
type Taker = oneshot::Sender<Result<Sandbox>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Starting,
    Ready,
    Checking,
}

/// The pool's handle on a [`SlotTask`]. Dropping the handle makes the task discard its sandbox.
pub(super) struct Slot {
    claim_sender: oneshot::Sender<Taker>,
    stage: Arc<Mutex<Stage>>,
}

impl Slot {
    /// Starts a slot's task, which starts a sandbox of its own unless it is given one.
    pub(super) fn spawn(
        sandbox: Option<Sandbox>,
        factory: &Arc<SandboxFactory>,
        is_closed: watch::Receiver<bool>,
    ) -> Self {
        let stage = if sandbox.is_some() {
            Stage::Ready
        } else {
            Stage::Starting
        };
        let stage = Arc::new(Mutex::new(stage));
        let (claim_sender, claim_receiver) = oneshot::channel();
        let task = SlotTask {
            factory: Arc::clone(factory),
            claim_receiver,
            stage: Arc::clone(&stage),
            is_closed,
        };
        tokio::spawn(task.run(sandbox));
        Self { claim_sender, stage }
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.claim_sender.is_closed()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.stage() == Stage::Ready
    }

    pub(super) fn stage(&self) -> Stage {
        *lock(&self.stage)
    }

    /// Waits for the slot's sandbox. Returns `None` if the sandbox turns out to be dead or expired.
    pub(super) async fn claim(self) -> Result<Option<Sandbox>> {
        let (taker, delivery) = oneshot::channel();
        self.claim_sender.send(taker).ok();
        delivery.await.ok().transpose()
    }
}

struct SlotTask {
    factory: Arc<SandboxFactory>,
    claim_receiver: oneshot::Receiver<Taker>,
    stage: Arc<Mutex<Stage>>,
    is_closed: watch::Receiver<bool>,
}

/// What a slot does after it has stopped holding a sandbox.
#[derive(PartialEq)]
enum NextStep {
    Replace,
    End,
}

/// Completes when the pool is shut down or dropped.
async fn pool_closed(is_closed: &mut watch::Receiver<bool>) {
    is_closed.wait_for(|is_closed| *is_closed).await.ok();
}

impl SlotTask {
    async fn run(mut self, mut sandbox: Option<Sandbox>) {
        let factory = Arc::clone(&self.factory);
        let created_at = Instant::now();
        let mut delay = factory.delay_after_take();
        let mut backoff = RETRY_BACKOFF;
        // A replacement keeps the deadline. Otherwise a check that keeps failing would never let the pool go idle.
        let mut idle_deadline = None;
        loop {
            if let Some(sandbox) = sandbox.take() {
                let deadline = *idle_deadline.get_or_insert_with(|| Instant::now() + factory.options.idle);
                if self.hold_until_taken(sandbox, deadline).await == NextStep::End {
                    return;
                }
            }
            let permit = async {
                sleep(delay).await;
                factory.refill_permits.acquire().await
            };
            let _permit = tokio::select! {
                biased;
                () = pool_closed(&mut self.is_closed) => return,
                taker = &mut self.claim_receiver => return self.start_for_taker(taker.ok()).await,
                permit = permit => permit,
            };
            delay = backoff.next_delay();
            tracing::debug!("refilling the pool");
            let error = match factory.start_unless(pool_closed(&mut self.is_closed)).await {
                Ok(started) => {
                    sandbox = Some(started);
                    continue;
                }
                Err(error) => error,
            };
            match self.claim_receiver.try_recv() {
                Ok(taker) => return drop(taker.send(Err(error))),
                Err(TryRecvError::Closed) => return,
                Err(TryRecvError::Empty) => {}
            }
            tracing::warn!(kind = ?error.kind(), error = ?error.log_text(), "a pool could not start a sandbox");
            *lock(&factory.refill_error) = Some(error);
            factory.slots_changed.notify_waiters();
            if idle_deadline.unwrap_or(created_at + factory.options.idle) <= Instant::now() {
                return;
            }
            tracing::debug!(?delay, "the pool will retry the refill");
        }
    }

    /// Starts a sandbox without the delay or the permit of a refill, because a taker is waiting for it.
    async fn start_for_taker(mut self, taker: Option<Taker>) {
        let Some(mut taker) = taker else { return };
        tracing::debug!("the pool has no sandbox ready, and starts one for the taker");
        let cancelled = async {
            tokio::select! {
                () = pool_closed(&mut self.is_closed) => {}
                () = taker.closed() => {}
            }
        };
        let started = self.factory.start_unless(cancelled).await;
        if let Err(Ok(undelivered)) = taker.send(started) {
            self.factory.discard(&undelivered).await;
        }
    }

    /// Checks `sandbox` at intervals, until it is taken, fails a check or has waited too long, or the pool closes.
    async fn hold_until_taken(&mut self, sandbox: Sandbox, idle_deadline: Instant) -> NextStep {
        let factory = Arc::clone(&self.factory);
        let max_interval = factory.options.spec.get_lifetime() / MIN_CHECKS_PER_LIFETIME;
        let interval = factory.options.check_every.min(max_interval);
        let next_step = loop {
            *lock(&self.stage) = Stage::Ready;
            factory.slots_changed.notify_waiters();
            tokio::select! {
                biased;
                () = pool_closed(&mut self.is_closed) => break NextStep::End,
                taker = &mut self.claim_receiver => {
                    self.hand_over(sandbox, taker.ok()).await;
                    return NextStep::End;
                }
                () = sleep_until(idle_deadline) => {
                    tracing::debug!(sandbox = %sandbox.id(), "a pool's sandbox has waited too long");
                    break NextStep::End;
                }
                () = sleep(interval) => {}
            }
            *lock(&self.stage) = Stage::Checking;
            let health = tokio::select! {
                () = pool_closed(&mut self.is_closed) => break NextStep::End,
                health = factory.check_health(&sandbox) => health,
            };
            if let Err(error) = health {
                tracing::warn!(sandbox = %sandbox.id(), error = ?error.log_text(), "a pool replaces a sandbox");
                break NextStep::Replace;
            }
        };
        *lock(&self.stage) = Stage::Starting;
        if next_step == NextStep::End {
            self.refuse_claims();
        }
        factory.discard(&sandbox).await;
        next_step
    }

    /// Closes the slot to takers. A taker whose claim has just arrived tries another slot.
    fn refuse_claims(&mut self) {
        self.claim_receiver.close();
        drop(self.claim_receiver.try_recv());
    }

    /// Gives `sandbox` to `taker` if the sandbox still answers, and otherwise discards it.
    async fn hand_over(&self, sandbox: Sandbox, taker: Option<Taker>) {
        let is_alive = ping(&sandbox).await.is_ok();
        let taken_at = Instant::now();
        // The taker is sent to or dropped here, so that it does not wait for the teardown of a dead sandbox.
        let is_delivered = taker.is_some_and(|taker| is_alive && taker.send(Ok(sandbox.clone())).is_ok());
        if !is_delivered {
            return self.factory.discard(&sandbox).await;
        }
        tracing::debug!(sandbox = %sandbox.id(), "took a sandbox from the pool");
        sleep(self.factory.delay_after_take()).await;
        // `Gone` is no failure: the taker may have ended the sandbox already.
        if let Err(error) = self.factory.restart_lifetime(&sandbox, taken_at).await
            && error.kind() != ErrorKind::Gone
        {
            let error = error.log_text();
            tracing::warn!(sandbox = %sandbox.id(), ?error, "a taken sandbox's lifetime counts from its last check");
        }
    }
}

/// Wakes `Pool::fill`, which must not wait for a slot that has ended.
impl Drop for SlotTask {
    fn drop(&mut self) {
        self.refuse_claims();
        self.factory.slots_changed.notify_waiters();
    }
}
