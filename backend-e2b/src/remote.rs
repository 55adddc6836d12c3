//! One sandbox on the control plane: its end, its pauses and its network.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxId, SandboxInfo};
use sandkit_e2b_protocol::control::{Access, Change, Detail, MIN_RETENTION, Retention, State};
use sandkit_remote::{Leased, seconds_until};
use serde::Serialize;
use tokio::sync::{Mutex, watch};

use crate::api::Api;
use crate::network;
use crate::pids::Pids;
use crate::record::{OnE2b, Record, sandbox_id};

pub(crate) struct Remote {
    pub(crate) api: Arc<Api>,
    pub(crate) id: SandboxId,
    pub(crate) access: Access,
    pub(crate) record: Record,
    /// The lifetime's end, as far as this client knows.
    pub(crate) expires_at: watch::Sender<SystemTime>,
    pub(crate) pids: Pids,
    /// Keeps a renewal from undoing a pause, a resume or an extension.
    turn: Mutex<()>,
}

impl Remote {
    pub(crate) fn new(api: Arc<Api>, access: Access, record: Record) -> Result<Arc<Self>> {
        let (id, expires_at) = (sandbox_id(&access.sandbox_id)?, watch::Sender::new(record.expires_at));
        Ok(Arc::new(Self {
            api,
            id,
            access,
            record,
            expires_at,
            pids: Pids::default(),
            turn: Mutex::default(),
        }))
    }

    fn gone(&self) -> Error {
        sandkit_remote::gone(&self.id, *self.expires_at.borrow())
    }

    pub(crate) async fn detail(&self) -> Result<Detail> {
        let detail = match self.api.detail(self.id.local()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(self.gone()),
            found => found?,
        };
        if self.record.has_ended(&detail) {
            self.kill().await?;
            return Err(self.gone());
        }
        Ok(detail)
    }

    pub(crate) async fn info(&self) -> Result<SandboxInfo> {
        let detail = self.detail().await?;
        let mut info = self.record.describe(&detail)?;
        let is_news = info.detached || info.expires_at > *self.expires_at.borrow() + Duration::from_secs(2);
        // While a pause is under way, the service tells no end.
        if is_news && self.record.end(&detail).is_some() {
            self.expires_at.send_replace(info.expires_at);
        }
        info.expires_at = *self.expires_at.borrow();
        Ok(info)
    }

    /// Why a call found the sandbox not running, which the service does not say. `refusal` stands if it does run.
    pub(crate) async fn explain(&self, refusal: Error) -> Error {
        match self.detail().await {
            Ok(detail) if detail.state == State::Paused => {
                Error::new(ErrorKind::Paused, "the sandbox is paused").with_fix("resume it")
            }
            Err(error) if error.kind() == ErrorKind::Gone => error,
            _ => refusal,
        }
    }

    async fn set(&self, method: Method, what: &str, body: &(impl Serialize + Sync), deadline: Duration) -> Result<()> {
        let version = if what == "connect" { "/v2" } else { "" };
        match self
            .api
            .set(
                method,
                &format!("{version}/sandboxes/{}/{what}", self.id.local()),
                body,
                deadline,
            )
            .await
        {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
                Err(self.explain(error).await)
            }
            done => done,
        }
    }

    pub(crate) async fn set_end(&self, end: SystemTime, state: State) -> Result<()> {
        let (seconds, deadline) = (seconds_until(end), self.api.config.deadline);
        match state {
            State::Running => {
                self.set(
                    Method::POST,
                    "timeout",
                    &Change {
                        timeout: Some(seconds),
                        ..Change::default()
                    },
                    deadline,
                )
                .await
            }
            State::Paused => {
                let retention = Retention {
                    paused_retention_seconds: Some(seconds + MIN_RETENTION),
                };
                self.set(Method::PUT, "paused-retention", &retention, deadline).await
            }
        }
    }

    /// On a sandbox that has an owner, this passes the lease, and the owner takes the new end up.
    pub(crate) async fn extend(&self, remaining: Duration, is_owner: bool) -> Result<SystemTime> {
        let _turn = self.turn.lock().await;
        let (info, wanted) = (self.info().await?, SystemTime::now() + remaining);
        if wanted <= info.expires_at {
            return Ok(info.expires_at);
        }
        let end = self
            .record
            .lease
            .filter(|_| is_owner)
            .map_or(wanted, |lease| wanted.min(SystemTime::now() + lease));
        self.set_end(end, if info.paused { State::Paused } else { State::Running })
            .await?;
        self.expires_at.send_replace(wanted);
        // The service may have cut it to what the plan allows.
        if info.detached {
            Ok(self.info().await?.expires_at)
        } else {
            Ok(wanted)
        }
    }

    /// A whole lease from now, within the lifetime.
    pub(crate) fn next_end(&self) -> SystemTime {
        let expires_at = *self.expires_at.borrow();
        self.record
            .lease
            .map_or(expires_at, |lease| expires_at.min(SystemTime::now() + lease))
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        if self.info().await?.paused {
            Ok(())
        } else {
            self.stop(self.next_end(), true).await
        }
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        if self.info().await?.paused {
            self.wake(self.next_end()).await
        } else {
            Ok(())
        }
    }

    /// Drops its processes, which E2B does only in a pause.
    pub(crate) async fn reboot(&self, end: SystemTime) -> Result<()> {
        self.stop(end, false).await?;
        self.wake(end).await
    }

    async fn stop(&self, end: SystemTime, keep_memory: bool) -> Result<()> {
        // First, since the service would otherwise keep it for ever.
        self.set_end(end, State::Paused).await?;
        let body = Change {
            memory: Some(keep_memory),
            ..Change::default()
        };
        match self
            .set(Method::POST, "pause", &body, self.api.config.long_deadline())
            .await
        {
            Err(error) if error.kind() == ErrorKind::Paused => Ok(()),
            paused => paused,
        }
    }

    async fn wake(&self, end: SystemTime) -> Result<()> {
        let body = Change {
            timeout: Some(seconds_until(end)),
            ..Change::default()
        };
        self.set(Method::POST, "connect", &body, self.api.config.long_deadline())
            .await
    }

    pub(crate) async fn set_network(&self, network: &Network) -> Result<()> {
        self.set(
            Method::PUT,
            "network",
            &network::config(network)?,
            self.api.config.deadline,
        )
        .await
    }
}

#[async_trait]
impl Leased for Remote {
    async fn move_end(&self, choose: &(dyn Fn(SystemTime) -> SystemTime + Sync)) -> Result<()> {
        let _turn = self.turn.lock().await;
        let detail = self.detail().await?;
        let end = choose(self.record.end(&detail).unwrap_or(SystemTime::UNIX_EPOCH));
        self.set_end(end, detail.state).await
    }

    async fn kill(&self) -> Result<()> {
        self.api.kill(self.id.local()).await
    }
}
