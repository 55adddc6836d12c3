//! One place in a pool: a task that starts a sandbox, keeps it well, and gives it away once.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{PoolOptions, shut_down};
use crate::{Backend, Capability, Error, ErrorKind, Result, Sandbox, lock};

/// Background starts share the host with the sandboxes that are in use.
const STARTING_AT_ONCE: usize = 4;
const LEAST_GIVING_WAY: Duration = Duration::from_millis(25);
const MOST_GIVING_WAY: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A spawn that is cancelled cleans up only in the background, so a shutdown first lets it finish.
const FINISH_WITHIN: Duration = Duration::from_secs(30);
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// What a pool's slots share.
pub(super) struct Nursery {
    pub(super) backend: Backend,
    pub(super) options: PoolOptions,
    pub(super) changed: Notify,
    pub(super) failed_teardown: Mutex<Option<Error>>,
    failed_start: Mutex<Option<Error>>,
    last_spawn_took: Mutex<Duration>,
    turns: Semaphore,
}

impl Nursery {
    pub(super) fn new(backend: Backend, options: PoolOptions) -> Self {
        let (changed, failed_teardown, failed_start, last_spawn_took) = Default::default();
        let turns = Semaphore::new(STARTING_AT_ONCE);
        Self {
            backend,
            options,
            changed,
            failed_teardown,
            failed_start,
            last_spawn_took,
            turns,
        }
    }

    /// How long the work that follows a take waits, so that the taker's first calls go first. Where
    /// a spawn is slow, so are they.
    fn giving_way(&self) -> Duration {
        (*lock(&self.last_spawn_took) / 2).clamp(LEAST_GIVING_WAY, MOST_GIVING_WAY)
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        lock(&self.failed_start).take()
    }

    pub(super) async fn start(&self) -> Result<Sandbox> {
        self.start_unless(std::future::pending()).await
    }

    async fn start_unless(&self, closed: impl Future<Output = ()>) -> Result<Sandbox> {
        let (spawn, began) = (self.backend.spawn(self.options.spec.clone()), Instant::now());
        tokio::pin!(spawn, closed);
        let (sandbox, is_wanted) = tokio::select! {
            biased;
            () = &mut closed => (timeout(FINISH_WITHIN, spawn).await.map_err(|_| shut_down())??, false),
            spawned = &mut spawn => (spawned?, true),
        };
        *lock(&self.last_spawn_took) = began.elapsed();
        let prepared = tokio::select! {
            prepared = self.prepare(&sandbox), if is_wanted => prepared,
            () = closed, if is_wanted => Err(shut_down()),
            else => Err(shut_down()),
        };
        if prepared.is_err() {
            self.discard(&sandbox).await;
        }
        prepared.map(|()| sandbox)
    }

    async fn prepare(&self, sandbox: &Sandbox) -> Result<()> {
        if let Some(preparation) = &self.options.preparation {
            preparation(sandbox.clone()).await?;
        }
        self.check(sandbox).await
    }

    async fn check(&self, sandbox: &Sandbox) -> Result<()> {
        self.renew(sandbox, Instant::now()).await?;
        let Some(command) = self.options.check.clone() else {
            return answers(sandbox).await;
        };
        let output = sandbox.exec(command).await?;
        if output.success() {
            return Ok(());
        }
        let said = output.stderr_text();
        let said = crate::internal::escaped(said.lines().last().unwrap_or_default());
        Err(Error::new(
            ErrorKind::NotReady,
            format!("the pool's check failed ({}) {said}", output.outcome),
        ))
    }

    /// Makes the lifetime count from `start`, so that waiting does not use it up.
    async fn renew(&self, sandbox: &Sandbox, start: Instant) -> Result<()> {
        let remaining = self.options.spec.get_lifetime().saturating_sub(start.elapsed());
        if sandbox.capabilities().supports(Capability::Lifetime) && !remaining.is_zero() {
            match sandbox.extend_lifetime(remaining).await {
                // A backend's ceiling may shorten the default, and no lifetime that was chosen.
                Err(error) if error.kind() == ErrorKind::LimitExceeded && !self.options.spec.sets_lifetime() => {}
                extended => drop(extended?),
            }
        }
        Ok(())
    }

    async fn discard(&self, sandbox: &Sandbox) {
        if let Err(error) = sandbox.teardown().await {
            lock(&self.failed_teardown).get_or_insert(error);
        }
    }
}

async fn answers(sandbox: &Sandbox) -> Result<()> {
    let silent = |_| Error::new(ErrorKind::Unreachable, "the sandbox does not answer");
    timeout(ANSWER_WITHIN, sandbox.files().stat("/"))
        .await
        .map_err(silent)?
        .map(drop)
}

/// Where a claimed slot sends its sandbox. Dropped, it sends the taker on to the next slot.
type Taker = oneshot::Sender<Result<Sandbox>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Starting,
    Ready,
    Checking,
}

pub(super) struct Slot {
    claim: oneshot::Sender<Taker>,
    stage: Arc<Mutex<Stage>>,
}

impl Slot {
    pub(super) fn empty(nursery: &Arc<Nursery>, is_closed: watch::Receiver<bool>) -> Self {
        Self::tending(None, nursery, is_closed)
    }

    pub(super) fn holding(sandbox: Sandbox, nursery: &Arc<Nursery>, is_closed: watch::Receiver<bool>) -> Self {
        Self::tending(Some(sandbox), nursery, is_closed)
    }

    fn tending(sandbox: Option<Sandbox>, nursery: &Arc<Nursery>, is_closed: watch::Receiver<bool>) -> Self {
        let stage = Arc::new(Mutex::new(if sandbox.is_some() {
            Stage::Ready
        } else {
            Stage::Starting
        }));
        let (claim, claimed) = oneshot::channel();
        let tender = Tender {
            nursery: Arc::clone(nursery),
            claimed,
            stage: Arc::clone(&stage),
            is_closed,
        };
        tokio::spawn(tender.run(sandbox));
        Self { claim, stage }
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.claim.is_closed()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.stage() == Stage::Ready
    }

    pub(super) fn stage(&self) -> Stage {
        *lock(&self.stage)
    }

    /// `None` if its sandbox turns out to be dead or expired.
    pub(super) async fn claim(self) -> Result<Option<Sandbox>> {
        let (taker, delivery) = oneshot::channel();
        self.claim.send(taker).ok();
        delivery.await.ok().transpose()
    }
}

struct Tender {
    nursery: Arc<Nursery>,
    claimed: oneshot::Receiver<Taker>,
    stage: Arc<Mutex<Stage>>,
    is_closed: watch::Receiver<bool>,
}

/// Also when the pool is dropped.
async fn closed(is_closed: &mut watch::Receiver<bool>) {
    is_closed.wait_for(|is_closed| *is_closed).await.ok();
}

impl Tender {
    async fn run(mut self, mut sandbox: Option<Sandbox>) {
        let nursery = Arc::clone(&self.nursery);
        // A successor keeps the expiry, or a check that keeps failing would never let the pool go idle.
        let (mut pause, mut expiry, made_at) = (nursery.giving_way(), None, Instant::now());
        loop {
            if let Some(sandbox) = sandbox.take() {
                let expiry = *expiry.get_or_insert_with(|| Instant::now() + nursery.options.idle);
                if !self.keep(sandbox, expiry).await {
                    return;
                }
            }
            let turn = async {
                sleep(pause).await;
                nursery.turns.acquire().await
            };
            let _turn = tokio::select! {
                biased;
                () = closed(&mut self.is_closed) => return,
                taker = &mut self.claimed => return self.start_for(taker.ok()).await,
                turn = turn => turn,
            };
            pause = (pause * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
            match nursery.start_unless(closed(&mut self.is_closed)).await {
                Ok(started) => sandbox = Some(started),
                Err(error) => {
                    match self.claimed.try_recv() {
                        Ok(taker) => return drop(taker.send(Err(error))),
                        Err(TryRecvError::Closed) => return,
                        Err(TryRecvError::Empty) => {}
                    }
                    tracing::warn!(%error, "a pool could not start a sandbox");
                    *lock(&nursery.failed_start) = Some(error);
                    nursery.changed.notify_waiters();
                    if expiry.unwrap_or(made_at + nursery.options.idle) <= Instant::now() {
                        return;
                    }
                }
            }
        }
    }

    async fn start_for(mut self, taker: Option<Taker>) {
        let Some(mut taker) = taker else { return };
        let unwanted = async {
            tokio::select! {
                () = closed(&mut self.is_closed) => {}
                () = taker.closed() => {}
            }
        };
        let started = self.nursery.start_unless(unwanted).await;
        if let Err(Ok(unwanted)) = taker.send(started) {
            self.nursery.discard(&unwanted).await;
        }
    }

    /// Returns whether the sandbox failed its check, and needs a successor.
    async fn keep(&mut self, sandbox: Sandbox, expiry: Instant) -> bool {
        let nursery = Arc::clone(&self.nursery);
        let interval = nursery.options.check_every.min(nursery.options.spec.get_lifetime() / 3);
        let failure = loop {
            *lock(&self.stage) = Stage::Ready;
            nursery.changed.notify_waiters();
            tokio::select! {
                biased;
                () = closed(&mut self.is_closed) => break None,
                taker = &mut self.claimed => {
                    self.hand_over(sandbox, taker.ok()).await;
                    return false;
                }
                () = sleep_until(expiry) => break None,
                () = sleep(interval) => {}
            }
            *lock(&self.stage) = Stage::Checking;
            tokio::select! {
                () = closed(&mut self.is_closed) => break None,
                checked = nursery.check(&sandbox) => if let Err(error) = checked { break Some(error) },
            }
        };
        *lock(&self.stage) = Stage::Starting;
        match &failure {
            Some(error) => tracing::warn!(%error, id = %sandbox.id(), "a pool replaces a sandbox"),
            None => self.stop_taking_claims(),
        }
        nursery.discard(&sandbox).await;
        failure.is_some()
    }

    /// A taker that has just come goes on to the next slot.
    fn stop_taking_claims(&mut self) {
        self.claimed.close();
        drop(self.claimed.try_recv());
    }

    async fn hand_over(&self, sandbox: Sandbox, taker: Option<Taker>) {
        let (answered, taken_at) = (answers(&sandbox).await, Instant::now());
        if taker
            .filter(|_| answered.is_ok())
            .is_none_or(|taker| taker.send(Ok(sandbox.clone())).is_err())
        {
            return self.nursery.discard(&sandbox).await;
        }
        sleep(self.nursery.giving_way()).await;
        // Its user may have ended it already.
        if let Some(error) = self
            .nursery
            .renew(&sandbox, taken_at)
            .await
            .err()
            .filter(|error| error.kind() != ErrorKind::Gone)
        {
            tracing::warn!(%error, id = %sandbox.id(), "a taken sandbox's lifetime counts from its last check");
        }
    }
}

/// `fill` looks again whenever a slot ends.
impl Drop for Tender {
    fn drop(&mut self) {
        self.stop_taking_claims();
        self.nursery.changed.notify_waiters();
    }
}
