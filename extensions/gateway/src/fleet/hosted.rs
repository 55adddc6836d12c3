//! One sandbox's life: its timeout, pausing, and its end.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Network, Result, Sandbox, SandboxInfo, SnapshotKind, Spec};
use tokio::sync::Notify;

use super::record::in_seconds;
use super::{Fleet, OnTimeout, Place, Record, Seat, no_such, now};
use crate::control::Samples;
use crate::envd::{Accounts, Commands, Started, Watchers};
use crate::failure::{Answer, Failure};
use crate::lock;

/// How long past its timeout the backend itself ends a sandbox, should no gateway be running.
pub(super) const MARGIN: Duration = Duration::from_secs(60);
/// The same, for one that is paused or will be.
const PAUSED_MARGIN: Duration = Duration::from_secs(30 * 24 * 3600);
const LOOK_EVERY: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Hosted {
    record: Mutex<Record>,
    /// `None` while it is only a snapshot.
    live: Mutex<Option<Arc<Live>>>,
    /// `None` once it has ended.
    seat: Mutex<Option<Seat>>,
    /// Held for each change.
    turn: tokio::sync::Mutex<()>,
    changed: Notify,
}

/// A sandbox on the backend, and what envd would remember of it.
pub(crate) struct Live {
    pub(crate) sandbox: Sandbox,
    pub(crate) info: SandboxInfo,
    pub(crate) commands: Commands,
    pub(crate) accounts: Accounts,
    pub(crate) watchers: Watchers,
    pub(crate) samples: Samples,
}

impl Live {
    /// Tears it down on a failure, since nothing else knows of it.
    pub(super) async fn started(sandbox: Sandbox, commands: Vec<Started>) -> Result<Arc<Self>> {
        let live = Self::of(sandbox.clone(), commands).await;
        if live.is_err() {
            sandbox.teardown().await.ok();
        }
        live
    }

    async fn of(sandbox: Sandbox, commands: Vec<Started>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            info: sandbox.info().await?,
            sandbox,
            commands: Commands::new(commands),
            accounts: Accounts::default(),
            watchers: Watchers::default(),
            samples: Samples::default(),
        }))
    }
}

impl Hosted {
    pub(super) fn new(record: Record, live: Option<Arc<Live>>, seat: Seat) -> Arc<Self> {
        Arc::new(Self {
            record: record.into(),
            live: live.into(),
            seat: Some(seat).into(),
            turn: tokio::sync::Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// `None` if it ended while no gateway ran.
    pub(super) async fn find_again(fleet: &Fleet, mut record: Record) -> Result<Option<Arc<Self>>> {
        let live = match &record.place {
            Place::Snapshot(_) => None,
            Place::Sandbox(id) => {
                let commands = std::mem::take(&mut record.commands);
                match async { Live::of(fleet.settings.backend.connect(id).await?, commands).await }.await {
                    Err(error) if error.kind() == ErrorKind::Gone => {
                        return fleet.store.remove(&record).await.map(|()| None);
                    }
                    found => Some(found?),
                }
            }
        };
        record.paused = live.as_ref().is_none_or(|live| live.info.paused);
        Ok(fleet
            .take_seat(&record.owner, usize::MAX)
            .ok()
            .map(|seat| Self::new(record, live, seat)))
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&Record) -> T) -> T {
        look(&lock(&self.record))
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.seat).is_none()
    }

    pub(crate) fn live(&self) -> Option<Arc<Live>> {
        lock(&self.live).clone()
    }

    pub(crate) fn running(&self) -> Answer<Arc<Live>> {
        self.live()
            .filter(|_| !self.read(|record| record.paused))
            .ok_or_else(Failure::not_running)
    }

    /// Like `running`, and resumes one that traffic may wake.
    pub(crate) async fn awake(self: &Arc<Self>, fleet: &Arc<Fleet>) -> Answer<Arc<Live>> {
        let (paused, lifecycle) = self.read(|record| (record.paused, record.lifecycle));
        if paused && lifecycle.auto_resume && self.live().is_some() {
            let (hosted, shared) = (Arc::clone(self), Arc::clone(fleet));
            let resumed = fleet
                .changes
                .spawn(async move { hosted.connect(&shared, lifecycle.timeout, true).await });
            resumed.await.map_err(|_| Failure::not_running())??;
        }
        self.running()
    }

    /// Does `work` alone, and stores its result. A sandbox that turns out to be gone is forgotten.
    pub(super) async fn change<T>(&self, fleet: &Fleet, work: impl Future<Output = Result<T>>) -> Answer<T> {
        let _turn = self.turn.lock().await;
        if !self.has_ended() {
            let done = async {
                let value = work.await?;
                if !self.has_ended() {
                    fleet.store.save(&self.read(Record::clone)).await?;
                    self.changed.notify_one();
                    self.outlast_the_gateway().await?;
                }
                Ok::<_, Error>(value)
            };
            match done.await {
                Err(error) if error.kind() == ErrorKind::Gone => self.end(fleet).await?,
                done => return Ok(done?),
            }
        }
        Err(self.read(|record| no_such(&record.id)))
    }

    async fn outlast_the_gateway(&self) -> Result<()> {
        let Some(live) = self.live() else { return Ok(()) };
        let (remaining, may_pause) = self.read(|record| {
            let remaining = (record.end_at - now()).to_std().unwrap_or_default();
            (
                remaining,
                record.paused || record.lifecycle.on_timeout != OnTimeout::Kill,
            )
        });
        live.sandbox
            .extend_lifetime(remaining + if may_pause { PAUSED_MARGIN } else { MARGIN })
            .await
            .map(drop)
    }

    pub(crate) async fn set_timeout(&self, fleet: &Fleet, seconds: u32) -> Answer<()> {
        let set = self.change(fleet, async {
            let mut record = lock(&self.record);
            if !record.paused {
                (record.end_at, record.lifecycle.timeout) = (in_seconds(seconds), seconds);
            }
            Ok(!record.paused)
        });
        if set.await? {
            Ok(())
        } else {
            Err(Failure::not_found("the sandbox is paused: connect to it first"))
        }
    }

    pub(crate) async fn set_retention(&self, fleet: &Fleet, seconds: Option<u32>) -> Answer<()> {
        self.change(fleet, async {
            let mut record = lock(&self.record);
            record.lifecycle.retention = seconds;
            if record.paused {
                record.end_at = now();
            }
            Ok(())
        })
        .await
    }

    /// For one that an earlier gateway gave the internet.
    pub(super) async fn go_offline(&self) -> Result<()> {
        let had_network = std::mem::take(&mut lock(&self.record).network) != Network::None;
        match self.live().filter(|_| had_network) {
            Some(live) => live.sandbox.set_network(Network::None).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn set_network(&self, fleet: &Fleet, network: Network) -> Answer<()> {
        self.change(fleet, async {
            if let Some(live) = self.live() {
                live.sandbox.set_network(network.clone()).await?;
            }
            lock(&self.record).network = network;
            Ok(())
        })
        .await
    }

    /// Returns whether it was running.
    pub(crate) async fn pause(&self, fleet: &Fleet, keep_memory: bool) -> Answer<bool> {
        self.change(fleet, async {
            let was_running = !self.read(|record| record.paused);
            if was_running {
                self.stop(fleet, keep_memory).await?;
            }
            Ok(was_running)
        })
        .await
    }

    async fn stop(&self, fleet: &Fleet, keep_memory: bool) -> Result<()> {
        let Some(live) = self.live() else { return Ok(()) };
        let kept = if keep_memory {
            live.sandbox.pause().await.map(|()| None)?
        } else {
            Some(live.sandbox.snapshot(SnapshotKind::Files).await?.id)
        };
        {
            let mut record = lock(&self.record);
            (record.paused, record.end_at) = (true, now());
        }
        let Some(snapshot) = kept else { return Ok(()) };
        lock(&self.record).place = Place::Snapshot(snapshot);
        lock(&self.live).take();
        // First, so that a crash in between loses no file.
        fleet.store.save(&self.read(Record::clone)).await?;
        live.sandbox.teardown().await
    }

    /// Resumes it if need be, and makes at least `seconds` remain. Returns whether it was paused.
    pub(crate) async fn connect(&self, fleet: &Fleet, seconds: u32, keep_memory: bool) -> Answer<bool> {
        self.change(fleet, async {
            let was_paused = self.read(|record| record.paused);
            if was_paused && !keep_memory {
                self.stop(fleet, false).await?;
            }
            match (self.read(|record| record.place.clone()), self.live()) {
                (Place::Snapshot(snapshot), _) => {
                    let spec = Spec::snapshot(snapshot.clone()).network(self.read(|record| record.network.clone()));
                    let spec = fleet.hosted_spec(spec, &self.read(|record| record.id.clone()), seconds);
                    let started = async { Live::started(fleet.settings.backend.spawn(spec).await?, Vec::new()).await };
                    // Never `Gone`, which would have the only copy of its files deleted.
                    let live = started
                        .await
                        .map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
                    lock(&self.record).place = Place::Sandbox(live.sandbox.id().clone());
                    lock(&self.live).replace(live);
                    fleet.store.save(&self.read(Record::clone)).await?;
                    fleet.discard(&snapshot).await?;
                }
                (_, Some(live)) if was_paused => live.sandbox.resume().await?,
                _ => {}
            }
            let mut record = lock(&self.record);
            (record.paused, record.end_at) = (false, record.end_at.max(in_seconds(seconds)));
            Ok(was_paused)
        })
        .await
    }

    pub(crate) async fn kill(&self, fleet: &Fleet) -> Answer<()> {
        self.change(fleet, self.end(fleet)).await
    }

    async fn end(&self, fleet: &Fleet) -> Result<()> {
        let record = self.read(Record::clone);
        match (&record.place, self.live()) {
            (Place::Snapshot(snapshot), _) => fleet.discard(snapshot).await?,
            (_, Some(live)) => live.sandbox.teardown().await?,
            _ => {}
        }
        lock(&fleet.sandboxes).remove(&record.id);
        lock(&self.live).take();
        lock(&self.seat).take();
        self.changed.notify_one();
        fleet.store.remove(&record).await
    }

    pub(super) async fn save_commands(&self, fleet: &Fleet) -> Result<()> {
        // A change that has overrun the shutdown stores the record itself.
        let (Ok(_turn), Some(live)) = (self.turn.try_lock(), self.live()) else {
            return Ok(());
        };
        let record = Record {
            commands: live.commands.to_store(),
            ..self.read(Record::clone)
        };
        if record.commands.is_empty() {
            Ok(())
        } else {
            fleet.store.save(&record).await
        }
    }

    pub(super) fn start_timer(self: Arc<Self>, fleet: &Arc<Fleet>) {
        let shared = Arc::clone(fleet);
        fleet.changes.spawn(async move {
            let mut least = Duration::ZERO;
            while !self.has_ended() {
                let due_in = self
                    .read(Record::due_at)
                    .map(|due| (due - now()).to_std().unwrap_or_default());
                tokio::select! {
                    () = shared.stopping.cancelled() => return,
                    () = self.changed.notified() => continue,
                    () = tokio::time::sleep(due_in.unwrap_or(LOOK_EVERY).clamp(least, LOOK_EVERY)) => {}
                }
                let failure = self.change(&shared, self.act_if_due(&shared)).await.err();
                least = failure.as_ref().map_or(Duration::ZERO, |_| RETRY_AFTER);
                if let Some(failure) = failure.filter(|_| !self.has_ended()) {
                    tracing::warn!(?failure, "a sandbox could not be paused or ended at its timeout");
                }
            }
        });
    }

    async fn act_if_due(&self, fleet: &Fleet) -> Result<()> {
        let (due, paused, action) = self.read(|record| (record.due_at(), record.paused, record.lifecycle.on_timeout));
        match action {
            _ if due.is_none_or(|due| due > now()) => Ok(()),
            OnTimeout::Pause | OnTimeout::PauseWithoutMemory if !paused => {
                self.stop(fleet, action == OnTimeout::Pause).await
            }
            _ => self.end(fleet).await,
        }
    }
}
