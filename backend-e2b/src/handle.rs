//! A client's handle on one sandbox on the control plane: its state, its deadline, its pauses and its network.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxId, SandboxInfo};
use sandkit_e2b_protocol::control::{
    ActionRequest, MIN_RETENTION_SECONDS, Retention, SandboxAccess, SandboxDetail, State,
};
use sandkit_remote::descriptor::SandboxDescriptor;
use sandkit_remote::lease::{LeasedSandbox, gone_error, seconds_until};
use serde::Serialize;
use tokio::sync::{Mutex, watch};

use crate::api::Api;
use crate::metadata::{MAX_ROUNDING, deadline_of, is_overdue, sandbox_id, sandbox_info};
use crate::network;

pub(crate) struct SandboxHandle {
    pub(crate) api: Arc<Api>,
    pub(crate) id: SandboxId,
    pub(crate) access: SandboxAccess,
    pub(crate) descriptor: SandboxDescriptor,
    /// The sandbox's expiry, as far as this client knows. The lease shares this value.
    pub(crate) expires_at: watch::Sender<SystemTime>,
    /// Held while the deadline is moved, so that a renewal cannot undo a pause, a resume or an extension.
    deadline_lock: Mutex<()>,
}

/// What a pause does with the sandbox's memory, and so with its processes.
#[derive(PartialEq)]
enum Memory {
    Keep,
    Discard,
}

impl SandboxHandle {
    pub(crate) fn new(api: Arc<Api>, access: SandboxAccess, descriptor: SandboxDescriptor) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            api,
            id: sandbox_id(&access.sandbox_id)?,
            access,
            expires_at: watch::Sender::new(descriptor.expires_at),
            descriptor,
            deadline_lock: Mutex::default(),
        }))
    }

    /// The sandbox's state at its spawn, from the descriptor. Sends no request.
    pub(crate) fn initial_info(&self) -> SandboxInfo {
        self.descriptor.initial_info(self.id.clone())
    }

    /// Fetches the sandbox's current state, and updates `expires_at`.
    pub(crate) async fn info(&self) -> Result<SandboxInfo> {
        let detail = self.fetch_detail().await?;
        let mut info = sandbox_info(&self.descriptor, &detail)?;
        let was_extended = info.expires_at > *self.expires_at.borrow() + MAX_ROUNDING;
        // While a pause is under way E2B reports no deadline, and `info.expires_at` is only a guess.
        if (info.detached || was_extended) && deadline_of(&detail).is_some() {
            self.expires_at.send_replace(info.expires_at);
        }
        info.expires_at = *self.expires_at.borrow();
        Ok(info)
    }

    /// `Paused` or `Gone` if the sandbox does not run, which E2B's own errors do not tell apart. Otherwise `None`.
    pub(crate) async fn why_not_running(&self) -> Option<Error> {
        match self.fetch_detail().await {
            Ok(detail) if detail.state == State::Paused => {
                Some(Error::new(ErrorKind::Paused, "the sandbox is paused").with_fix("resume it"))
            }
            Err(error) if error.kind() == ErrorKind::Gone => Some(error),
            _ => None,
        }
    }

    /// Replaces a 404 or 409 from the control plane with `Paused` or `Gone`, if one of those is the cause.
    pub(crate) async fn explain_state_error(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
                Err(self.why_not_running().await.unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    /// Sets the deadline that applies while the sandbox is in `state`. E2B keeps one for each state.
    pub(crate) async fn set_deadline(&self, deadline: SystemTime, state: State) -> Result<()> {
        let timeout = self.api.config.timeout;
        match state {
            State::Running => {
                self.update(Method::POST, &self.path("timeout"), &run_until(deadline), timeout)
                    .await
            }
            State::Paused => {
                // `deadline_of` subtracts the same amount.
                let retention = Retention {
                    paused_retention_seconds: Some(seconds_until(deadline) + MIN_RETENTION_SECONDS),
                };
                self.update(Method::PUT, &self.path("paused-retention"), &retention, timeout)
                    .await
            }
        }
    }

    /// One lease from now, but no later than the expiry. A detached sandbox's deadline is its expiry.
    pub(crate) fn next_deadline(&self) -> SystemTime {
        let expires_at = *self.expires_at.borrow();
        match self.descriptor.lease {
            Some(lease) => expires_at.min(SystemTime::now() + lease),
            None => expires_at,
        }
    }

    /// Moves the expiry to at least `remaining` from now, and returns the expiry.
    ///
    /// The owner passes its `owner_lease`, and keeps the deadline at most that long from now. Any other client sets the
    /// deadline to the new expiry, which is how the owner learns of the extension at its next renewal.
    pub(crate) async fn extend(&self, remaining: Duration, owner_lease: Option<Duration>) -> Result<SystemTime> {
        let _deadline_guard = self.deadline_lock.lock().await;
        let info = self.info().await?;
        let new_expiry = SystemTime::now() + remaining;
        if new_expiry <= info.expires_at {
            return Ok(info.expires_at);
        }
        let deadline = match owner_lease {
            Some(lease) => new_expiry.min(SystemTime::now() + lease),
            None => new_expiry,
        };
        let state = if info.paused { State::Paused } else { State::Running };
        self.set_deadline(deadline, state).await?;
        self.expires_at.send_replace(new_expiry);
        if info.detached {
            // E2B may have shortened the deadline to what the team's plan allows.
            return Ok(self.info().await?.expires_at);
        }
        Ok(new_expiry)
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        let _deadline_guard = self.deadline_lock.lock().await;
        if self.info().await?.paused {
            return Ok(());
        }
        self.send_pause(self.next_deadline(), Memory::Keep).await
    }

    pub(crate) async fn resume(&self) -> Result<()> {
        let _deadline_guard = self.deadline_lock.lock().await;
        if !self.info().await?.paused {
            return Ok(());
        }
        self.send_resume(self.next_deadline()).await
    }

    /// Ends the sandbox's processes and keeps its files. E2B can do that only as part of a pause.
    pub(crate) async fn reboot(&self, deadline: SystemTime) -> Result<()> {
        let started = Instant::now();
        self.send_pause(deadline, Memory::Discard).await?;
        self.send_resume(deadline).await?;
        tracing::debug!(sandbox = %self.id, elapsed = ?started.elapsed(), "rebooted the sandbox");
        Ok(())
    }

    pub(crate) async fn set_network(&self, network: &Network) -> Result<()> {
        let config = network::encode(network)?;
        self.update(Method::PUT, &self.path("network"), &config, self.api.config.timeout)
            .await
    }

    /// E2B's description of the sandbox. Deletes a paused sandbox that is past its deadline, and fails as `Gone`.
    async fn fetch_detail(&self) -> Result<SandboxDetail> {
        match none_if_not_found(self.api.get_sandbox(&self.id).await)? {
            Some(detail) if !is_overdue(&detail) => return Ok(detail),
            Some(_) => self.delete().await?,
            None => {}
        }
        Err(gone_error(&self.id, *self.expires_at.borrow()))
    }

    async fn send_pause(&self, deadline: SystemTime, memory: Memory) -> Result<()> {
        // The deadline is set first, since by default E2B keeps a paused sandbox for ever.
        self.set_deadline(deadline, State::Paused).await?;
        let body = ActionRequest {
            memory: Some(memory == Memory::Keep),
            ..ActionRequest::default()
        };
        match self
            .update(Method::POST, &self.path("pause"), &body, self.api.config.long_timeout())
            .await
        {
            Err(error) if error.kind() == ErrorKind::Paused => Ok(()),
            paused => paused,
        }
    }

    /// E2B's request to resume a sandbox is named `connect`.
    async fn send_resume(&self, deadline: SystemTime) -> Result<()> {
        let path = format!("/v2{}", self.path("connect"));
        self.update(
            Method::POST,
            &path,
            &run_until(deadline),
            self.api.config.long_timeout(),
        )
        .await
    }

    fn path(&self, action: &str) -> String {
        format!("/sandboxes/{}/{action}", self.id.local())
    }

    async fn update(
        &self,
        method: Method,
        path: &str,
        body: &(impl Serialize + Sync),
        timeout: Duration,
    ) -> Result<()> {
        let updated = self.api.update(method, path, body, timeout).await;
        self.explain_state_error(updated).await
    }
}

/// The body that gives a running sandbox its deadline.
fn run_until(deadline: SystemTime) -> ActionRequest {
    ActionRequest {
        timeout: Some(seconds_until(deadline)),
        ..ActionRequest::default()
    }
}

#[async_trait]
impl LeasedSandbox for SandboxHandle {
    fn id(&self) -> &SandboxId {
        &self.id
    }

    async fn update_deadline(&self, new_deadline: &(dyn Fn(SystemTime) -> SystemTime + Sync)) -> Result<()> {
        let _deadline_guard = self.deadline_lock.lock().await;
        let detail = self.fetch_detail().await?;
        let current_deadline = deadline_of(&detail).unwrap_or(SystemTime::UNIX_EPOCH);
        self.set_deadline(new_deadline(current_deadline), detail.state).await
    }

    async fn delete(&self) -> Result<()> {
        self.api.delete_sandbox(&self.id).await
    }
}
