//! One machine: its end, what is in force on it, and its programs by their tags.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, Spec, Streamed};
use tokio::sync::watch;

use super::backend::Host;
use super::stamp::{self, Stamp};
use super::{Machine, Programs};
use crate::http::unless_missing;
use crate::settings::past_max_lifetime;
use crate::{Launch, Leased, Manner, Printed, Record, Service, Supervised, gone};

const MAX_REMEMBERED: usize = 4096;

pub(super) struct Remote {
    pub(super) host: Arc<Host>,
    pub(super) id: SandboxId,
    /// The lifetime's end, as it was last seen.
    pub(super) expires_at: watch::Sender<SystemTime>,
    pub(super) record: OnceLock<Record>,
    /// Why its record is not known. Nothing can then run as its spec asked.
    unreadable: OnceLock<Error>,
    programs: Arc<dyn Programs>,
    ids: Mutex<HashMap<String, String>>,
    /// Keeps a renewal and an extension from both adding to the end.
    turn: tokio::sync::Mutex<()>,
}

impl Remote {
    pub(super) fn new(host: &Arc<Host>, machine: &Machine, stamp: Stamp) -> Result<Arc<Self>> {
        let (id, programs) = (host.id(&machine.id)?, host.vendor.programs(machine));
        let (host, expires_at) = (Arc::clone(host), watch::Sender::new(stamp.expires_at));
        let (record, unreadable, ids, turn) = Default::default();
        Ok(Arc::new(Self {
            host,
            id,
            expires_at,
            record,
            unreadable,
            programs,
            ids,
            turn,
        }))
    }

    /// Takes up a machine that another client started.
    pub(super) async fn found(host: &Arc<Host>, machine: &Machine, stamp: Stamp) -> Result<Arc<Self>> {
        let remote = Self::new(host, machine, stamp)?;
        let (supervised, deadline) = (remote.supervised(), host.terms.deadline);
        let silent = |_| Error::new(ErrorKind::Unreachable, format!("it did not answer in {deadline:?}"));
        let note = tokio::time::timeout(deadline, supervised.note())
            .await
            .map_err(silent)
            .flatten();
        let mut record = match remote.explained(note).await.and_then(|note| Record::parse(&note)) {
            Ok(record) => record,
            Err(error) if matches!(error.kind(), ErrorKind::Gone | ErrorKind::RateLimited) => return Err(error),
            // Its workload may have done that, and it must still be listed and torn down.
            Err(error) => {
                remote.unreadable.get_or_init(|| error);
                Record::new(&Spec::new(), String::new(), Duration::ZERO)
            }
        };
        // The workload could write the note, so it grants nothing.
        (record.privilege_escalation, record.network) = (stamp.may_escalate, Network::None);
        remote.record.get_or_init(|| record);
        Ok(remote)
    }

    fn as_started(&self) -> SandboxInfo {
        let id = self.id.clone();
        self.record.get().map_or_else(
            || SandboxInfo::new(id.clone(), &Spec::new()),
            |record| record.info(id.clone()),
        )
    }

    pub(super) fn supervised(self: &Arc<Self>) -> Supervised {
        Supervised::new(Arc::<Self>::clone(self), self.as_started())
    }

    pub(super) async fn live(&self) -> Result<(Machine, Stamp)> {
        let ended = || gone(&self.id, *self.expires_at.borrow());
        let machine = self.host.vendor.get(self.id.local()).await?.ok_or_else(ended)?;
        let stamp = Stamp::on(&machine.labels).ok_or_else(|| {
            Error::new(
                ErrorKind::Protocol,
                "the sandbox's label `sandkit` was changed or removed",
            )
        })?;
        self.expires_at.send_replace(stamp.expires_at);
        Ok((machine, stamp))
    }

    pub(super) async fn describe(&self, machine: Machine, stamp: Stamp) -> Result<SandboxInfo> {
        let mut info = self.as_started();
        let policy = self.explained(self.host.vendor.policy(&machine).await).await?;
        info.network = policy.map_or(info.network, |policy| policy.into_network(stamp.is_direct));
        (info.labels, info.default_limits) = (machine.labels, machine.limits);
        info.labels.remove(stamp::KEY);
        (info.detached, info.created_at, info.expires_at) = (stamp.is_detached, stamp.created_at, stamp.expires_at);
        Ok(info)
    }

    /// A sandbox that has an owner only notes the new end, and the owner's next renewal takes it up.
    pub(super) async fn extend(&self, remaining: Duration) -> Result<SystemTime> {
        let _turn = self.turn.lock().await;
        let ((mut machine, stamp), wanted) = (self.live().await?, SystemTime::now() + remaining);
        if wanted <= stamp.expires_at {
            return Ok(stamp.expires_at);
        }
        if wanted > stamp.created_at + self.host.terms.max_lifetime {
            return Err(past_max_lifetime());
        }
        let end = if stamp.is_detached {
            wanted
        } else {
            wanted.min(SystemTime::now() + self.host.terms.lease)
        };
        self.explained(self.host.vendor.set_end(&machine, end).await).await?;
        Stamp {
            expires_at: wanted,
            ..stamp
        }
        .put_on(&mut machine.labels);
        self.explained(self.host.vendor.set_labels(&machine).await).await?;
        Ok(self.live().await?.1.expires_at)
    }

    /// Services word a call on a machine that has ended in many ways.
    pub(super) async fn explained<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.kind() != ErrorKind::RateLimited => match self.live().await {
                Err(ended) if ended.kind() == ErrorKind::Gone => Err(ended),
                _ => Err(error),
            },
            outcome => outcome,
        }
    }

    fn ids(&self) -> MutexGuard<'_, HashMap<String, String>> {
        self.ids.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remember(&self, tag: &str, id: &str) {
        let mut ids = self.ids();
        if ids.len() >= MAX_REMEMBERED {
            ids.clear();
        }
        ids.insert(tag.into(), id.into());
    }

    async fn write(&self, tag: &str, data: Bytes) -> Result<()> {
        let known = self.ids().get(tag).cloned();
        let refusal = match &known {
            Some(id) => match self.programs.write(id, data.clone()).await {
                // The id may be that of a second start, which the supervisor turned down.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StdinClosed) => error,
                written => return written,
            },
            None => Error::new(ErrorKind::NotFound, "the program has ended"),
        };
        let id = self
            .programs
            .find(tag)
            .await?
            .filter(|id| Some(id) != known.as_ref())
            .ok_or(refusal)?;
        self.remember(tag, &id);
        self.programs.write(&id, data).await
    }
}

#[async_trait]
impl Service for Remote {
    async fn launch(&self, launch: Launch) -> Result<Streamed<Printed>> {
        if let Some(why) = self.unreadable.get() {
            let message = format!("the sandbox's settings could not be read from it: {}", why.message());
            return Err(Error::new(ErrorKind::Protocol, message).with_fix("connect again, or tear it down"));
        }
        let tag = launch.tag.clone();
        let (id, printed) = self.explained(self.programs.start(launch).await).await?;
        self.remember(&tag, &id);
        Ok(printed)
    }

    async fn feed(&self, tag: &str, data: Bytes) -> Result<()> {
        self.explained(self.write(tag, data).await).await
    }

    async fn stop(&self, tag: &str) -> Result<()> {
        let known = self.ids().remove(tag);
        let Some(id) = (if known.is_some() {
            known
        } else {
            self.programs.find(tag).await?
        }) else {
            return Ok(());
        };
        unless_missing(self.programs.kill(&id).await).map(drop)
    }

    /// No service states its limits, so a request is no larger than the vendors' own clients send.
    fn manner(&self) -> Manner {
        Manner {
            inline: 32 << 10,
            input_step: 512 << 10,
            window: 2 << 20,
            is_text_only: self.host.terms.is_text_only,
        }
    }

    async fn info(&self) -> Result<SandboxInfo> {
        let (machine, stamp) = self.live().await?;
        self.describe(machine, stamp).await
    }

    async fn teardown(&self) -> Result<()> {
        self.kill().await
    }
}

#[async_trait]
impl Leased for Remote {
    async fn move_end(&self, choose: &(dyn Fn(SystemTime) -> SystemTime + Sync)) -> Result<()> {
        let _turn = self.turn.lock().await;
        let (machine, _) = self.live().await?;
        // The stamp tells of extensions, so the present end need not.
        self.host.vendor.set_end(&machine, choose(UNIX_EPOCH)).await
    }

    async fn kill(&self) -> Result<()> {
        self.host.vendor.delete(self.id.local()).await
    }
}
