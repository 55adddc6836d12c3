//! One sandbox's lifecycle: its timeout, pausing, resuming and ending.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Network, Result, Sandbox, SandboxInfo, SnapshotId, SnapshotKind, Spec};
use sandkit_interpreter::Interpreter;
use sandkit_support::lock;
use tokio::sync::{Notify, OnceCell};

use super::descriptor::seconds_from_now;
use super::{Backing, OnTimeout, QuotaSlot, SandboxDescriptor, SandboxManager, not_found_error, now};
use crate::Gateway;
use crate::control::Samples;
use crate::envd::{Accounts, CommandDescriptor, Commands, Watchers};
use crate::failure::{ApiResult, Failure};

/// How long past its timeout the backend itself ends a sandbox, should no gateway be running.
pub(super) const LIFETIME_MARGIN: Duration = Duration::from_secs(60);
/// The margin for a sandbox that is paused, or will be paused at its timeout.
const PAUSED_LIFETIME_MARGIN: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_TIMER_SLEEP: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Whether a pause or a resume keeps the sandbox's processes and memory, or only its files.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Memory {
    Keep,
    Discard,
}

impl Memory {
    /// Reads E2B's option `memory`, which defaults to `true`.
    pub(crate) fn from_option(memory: Option<bool>) -> Self {
        if memory == Some(false) {
            Self::Discard
        } else {
            Self::Keep
        }
    }
}

/// A sandbox as the gateway's clients see it, under the gateway's own id. A pause without memory replaces its
/// [`BackendSandbox`], while its id stays.
pub(crate) struct GatewaySandbox {
    descriptor: Mutex<SandboxDescriptor>,
    /// `None` while the sandbox is only a snapshot, and after its end.
    backend_sandbox: Mutex<Option<Arc<BackendSandbox>>>,
    /// `None` once the sandbox has ended.
    quota_slot: Mutex<Option<QuotaSlot>>,
    /// Held for the whole of each change, so that changes run one at a time.
    change_lock: tokio::sync::Mutex<()>,
    /// Wakes the timer, whose deadline may have moved.
    changed: Notify,
}

/// A sandbox on the backend, with the state that E2B's envd would keep inside it.
pub(crate) struct BackendSandbox {
    pub(crate) sandbox: Sandbox,
    pub(crate) info: SandboxInfo,
    pub(crate) commands: Commands,
    pub(crate) accounts: Accounts,
    pub(crate) watchers: Watchers,
    pub(crate) samples: Samples,
    pub(crate) interpreter: OnceCell<Interpreter>,
}

impl BackendSandbox {
    pub(super) async fn of(sandbox: Sandbox, commands: Vec<CommandDescriptor>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            info: sandbox.info().await?,
            sandbox,
            commands: Commands::new(commands),
            accounts: Accounts::default(),
            watchers: Watchers::default(),
            samples: Samples::default(),
            interpreter: OnceCell::new(),
        }))
    }
}

impl GatewaySandbox {
    pub(super) fn new(
        descriptor: SandboxDescriptor,
        backend_sandbox: Option<Arc<BackendSandbox>>,
        quota_slot: QuotaSlot,
    ) -> Arc<Self> {
        Arc::new(Self {
            descriptor: descriptor.into(),
            backend_sandbox: backend_sandbox.into(),
            quota_slot: Some(quota_slot).into(),
            change_lock: tokio::sync::Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// Picks up a sandbox of an earlier run. Returns `None` if the sandbox ended while no gateway ran.
    pub(super) async fn reconnect(
        manager: &SandboxManager,
        mut descriptor: SandboxDescriptor,
    ) -> Result<Option<Arc<Self>>> {
        let backend_sandbox = match &descriptor.backing {
            Backing::Snapshot(_) => None,
            Backing::Sandbox(id) => {
                let commands = std::mem::take(&mut descriptor.commands);
                let connected = async {
                    let sandbox = manager.recorded_backend.connect(id).await?;
                    BackendSandbox::of(sandbox, commands).await
                };
                match connected.await {
                    Err(error) if error.kind() == ErrorKind::Gone => {
                        tracing::debug!(sandbox = %descriptor.id, "a sandbox ended while no gateway ran");
                        return manager.store.remove(&descriptor).await.map(|()| None);
                    }
                    found => Some(found?),
                }
            }
        };
        descriptor.paused = backend_sandbox
            .as_ref()
            .is_none_or(|backend_sandbox| backend_sandbox.info.paused);
        tracing::debug!(sandbox = %descriptor.id, paused = descriptor.paused, "found a sandbox of an earlier run");
        // An existing sandbox is kept even if the limit has been lowered since.
        Ok(manager
            .reserve_quota_slot(&descriptor.tenant, usize::MAX)
            .ok()
            .map(|quota_slot| Self::new(descriptor, backend_sandbox, quota_slot)))
    }

    pub(crate) fn with_descriptor<T>(&self, reader: impl FnOnce(&SandboxDescriptor) -> T) -> T {
        reader(&lock(&self.descriptor))
    }

    fn id(&self) -> String {
        self.with_descriptor(|descriptor| descriptor.id.clone())
    }

    fn is_paused(&self) -> bool {
        self.with_descriptor(|descriptor| descriptor.paused)
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.quota_slot).is_none()
    }

    pub(crate) fn backend_sandbox(&self) -> Option<Arc<BackendSandbox>> {
        lock(&self.backend_sandbox).clone()
    }

    pub(crate) fn running(&self) -> ApiResult<Arc<BackendSandbox>> {
        match self.backend_sandbox() {
            Some(backend_sandbox) if !self.is_paused() => Ok(backend_sandbox),
            _ => Err(Failure::not_running()),
        }
    }

    /// Like `running`, but first resumes a paused sandbox that has `auto_resume`.
    pub(crate) async fn running_or_resumed(
        self: &Arc<Self>,
        manager: &Arc<SandboxManager>,
    ) -> ApiResult<Arc<BackendSandbox>> {
        let (paused, lifecycle) = self.with_descriptor(|descriptor| (descriptor.paused, descriptor.lifecycle));
        if paused && lifecycle.auto_resume && self.backend_sandbox().is_some() {
            let gateway_sandbox = Arc::clone(self);
            let shared_manager = Arc::clone(manager);
            let resumed = manager.tasks.spawn(async move {
                gateway_sandbox
                    .resume_and_extend(&shared_manager, lifecycle.timeout, Memory::Keep)
                    .await
            });
            resumed.await.map_err(|_| Failure::not_running())??;
        }
        self.running()
    }

    /// Runs `work` under the change lock, and then stores the descriptor. If the backend reports `Gone`, the sandbox is
    /// removed from the gateway.
    pub(super) async fn lock_and_update<T>(
        &self,
        manager: &SandboxManager,
        work: impl Future<Output = Result<T>>,
    ) -> ApiResult<T> {
        let _change_guard = self.change_lock.lock().await;
        if !self.has_ended() {
            let done = async {
                let value = work.await?;
                if !self.has_ended() {
                    manager
                        .store
                        .save(&self.with_descriptor(SandboxDescriptor::clone))
                        .await?;
                    self.changed.notify_one();
                    self.extend_backend_lifetime().await?;
                }
                Ok::<_, Error>(value)
            };
            match done.await {
                Err(error) if error.kind() == ErrorKind::Gone => self.kill_locked(manager).await?,
                done => return Ok(done?),
            }
        }
        Err(self.with_descriptor(|descriptor| not_found_error(&descriptor.id)))
    }

    /// Keeps the backend's own deadline a margin past the gateway's, so that the gateway's timer acts first.
    async fn extend_backend_lifetime(&self) -> Result<()> {
        let Some(backend_sandbox) = self.backend_sandbox() else {
            return Ok(());
        };
        let (end_at, may_pause) = self.with_descriptor(|descriptor| {
            let may_pause = descriptor.paused || descriptor.lifecycle.on_timeout != OnTimeout::Kill;
            (descriptor.end_at, may_pause)
        });
        let remaining = (end_at - now()).to_std().unwrap_or_default();
        let margin = if may_pause {
            PAUSED_LIFETIME_MARGIN
        } else {
            LIFETIME_MARGIN
        };
        backend_sandbox
            .sandbox
            .extend_lifetime(remaining + margin)
            .await
            .map(drop)
    }

    pub(crate) async fn set_timeout(&self, manager: &SandboxManager, seconds: u32) -> ApiResult<()> {
        let was_running = self.lock_and_update(manager, async {
            let mut descriptor = lock(&self.descriptor);
            if !descriptor.paused {
                descriptor.end_at = seconds_from_now(seconds);
                descriptor.lifecycle.timeout = seconds;
                tracing::debug!(sandbox = %descriptor.id, seconds, "set the timeout");
            }
            Ok(!descriptor.paused)
        });
        if was_running.await? {
            Ok(())
        } else {
            Err(Failure::not_found("the sandbox is paused: connect to it first"))
        }
    }

    /// Makes at least `seconds` remain of a running sandbox.
    pub(crate) async fn extend_timeout(&self, manager: &SandboxManager, seconds: u32) -> ApiResult<()> {
        let was_running = self.lock_and_update(manager, async {
            let mut descriptor = lock(&self.descriptor);
            if !descriptor.paused {
                descriptor.end_at = descriptor.end_at.max(seconds_from_now(seconds));
            }
            Ok(!descriptor.paused)
        });
        if was_running.await? {
            Ok(())
        } else {
            Err(Failure::not_found("the sandbox is paused: connect to it first"))
        }
    }

    pub(crate) async fn set_on_timeout(&self, manager: &SandboxManager, on_timeout: OnTimeout) -> ApiResult<()> {
        self.lock_and_update(manager, async {
            lock(&self.descriptor).lifecycle.on_timeout = on_timeout;
            Ok(())
        })
        .await
    }

    pub(crate) async fn set_retention(&self, manager: &SandboxManager, seconds: Option<u32>) -> ApiResult<()> {
        self.lock_and_update(manager, async {
            let mut descriptor = lock(&self.descriptor);
            descriptor.lifecycle.retention = seconds;
            if descriptor.paused {
                descriptor.end_at = now();
            }
            Ok(())
        })
        .await
    }

    /// Takes away the part of the sandbox's network that an earlier gateway granted and `settings` do not.
    pub(super) async fn narrow_network(&self, settings: &Gateway) -> Result<()> {
        let granted = self.with_descriptor(|descriptor| settings.still_granted(&descriptor.network));
        let has_changed = std::mem::replace(&mut lock(&self.descriptor).network, granted.clone()) != granted;
        match self.backend_sandbox() {
            Some(backend_sandbox) if has_changed => backend_sandbox.sandbox.set_network(granted).await,
            _ => Ok(()),
        }
    }

    pub(crate) async fn set_network(&self, manager: &SandboxManager, network: Network) -> ApiResult<()> {
        self.lock_and_update(manager, async {
            if let Some(backend_sandbox) = self.backend_sandbox() {
                backend_sandbox.sandbox.set_network(network.clone()).await?;
            }
            lock(&self.descriptor).network = network;
            Ok(())
        })
        .await
    }

    /// Pauses the sandbox, and returns whether it was running.
    pub(crate) async fn pause(&self, manager: &SandboxManager, memory: Memory) -> ApiResult<bool> {
        self.lock_and_update(manager, async {
            let was_running = !self.is_paused();
            if was_running {
                self.pause_locked(manager, memory).await?;
            }
            Ok(was_running)
        })
        .await
    }

    async fn pause_locked(&self, manager: &SandboxManager, memory: Memory) -> Result<()> {
        let Some(backend_sandbox) = self.backend_sandbox() else {
            return Ok(());
        };
        let snapshot = match memory {
            Memory::Keep => backend_sandbox.sandbox.pause().await.map(|()| None)?,
            Memory::Discard => Some(backend_sandbox.sandbox.snapshot(SnapshotKind::Files).await?.id),
        };
        {
            let mut descriptor = lock(&self.descriptor);
            descriptor.paused = true;
            descriptor.end_at = now();
        }
        tracing::debug!(sandbox = %self.id(), ?memory, "paused the sandbox");
        let Some(snapshot) = snapshot else { return Ok(()) };
        lock(&self.descriptor).backing = Backing::Snapshot(snapshot);
        lock(&self.backend_sandbox).take();
        // The descriptor is stored before the teardown, so that a crash in between loses no file.
        manager
            .store
            .save(&self.with_descriptor(SandboxDescriptor::clone))
            .await?;
        backend_sandbox.sandbox.teardown().await
    }

    /// Resumes the sandbox if it is paused, and makes at least `seconds` remain. Returns whether it was paused.
    pub(crate) async fn resume_and_extend(
        &self,
        manager: &SandboxManager,
        seconds: u32,
        memory: Memory,
    ) -> ApiResult<bool> {
        self.lock_and_update(manager, async {
            let was_paused = self.is_paused();
            if was_paused && memory == Memory::Discard {
                self.pause_locked(manager, Memory::Discard).await?;
            }
            match (
                self.with_descriptor(|descriptor| descriptor.backing.clone()),
                self.backend_sandbox(),
            ) {
                (Backing::Snapshot(snapshot), _) => self.restore(manager, snapshot, seconds).await?,
                (_, Some(backend_sandbox)) if was_paused => backend_sandbox.sandbox.resume().await?,
                _ => {}
            }
            let mut descriptor = lock(&self.descriptor);
            descriptor.paused = false;
            descriptor.end_at = descriptor.end_at.max(seconds_from_now(seconds));
            if was_paused {
                tracing::debug!(sandbox = %descriptor.id, "resumed the sandbox");
            }
            Ok(was_paused)
        })
        .await
    }

    /// Starts a new backend sandbox from the snapshot that a pause without memory left, and deletes the snapshot.
    async fn restore(&self, manager: &SandboxManager, snapshot: SnapshotId, timeout_seconds: u32) -> Result<()> {
        let (network, traits) =
            self.with_descriptor(|descriptor| (descriptor.network.clone(), descriptor.traits.clone()));
        let spec = Spec::snapshot(snapshot.clone()).network(network);
        let spec = manager.with_gateway_options(spec, &self.id(), timeout_seconds);
        let spawned = async {
            let sandbox = manager.recorded_backend.spawn(spec).await?;
            manager
                .finish_start(sandbox, &self.id(), traits.start.as_ref(), Vec::new())
                .await
        };
        // The kind must never be `Gone`, on which `lock_and_update` would delete the only copy of the sandbox's files.
        let backend_sandbox = spawned
            .await
            .map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
        lock(&self.descriptor).backing = Backing::Sandbox(backend_sandbox.sandbox.id().clone());
        lock(&self.backend_sandbox).replace(backend_sandbox);
        manager
            .store
            .save(&self.with_descriptor(SandboxDescriptor::clone))
            .await?;
        manager.delete_backend_snapshot(&snapshot).await
    }

    pub(crate) async fn kill(&self, manager: &SandboxManager) -> ApiResult<()> {
        self.lock_and_update(manager, self.kill_locked(manager)).await
    }

    async fn kill_locked(&self, manager: &SandboxManager) -> Result<()> {
        let descriptor = self.with_descriptor(SandboxDescriptor::clone);
        match (&descriptor.backing, self.backend_sandbox()) {
            (Backing::Snapshot(snapshot), _) => manager.delete_backend_snapshot(snapshot).await?,
            (_, Some(backend_sandbox)) => backend_sandbox.sandbox.teardown().await?,
            _ => {}
        }
        lock(&manager.sandboxes).remove(&descriptor.id);
        lock(&self.backend_sandbox).take();
        lock(&self.quota_slot).take();
        tracing::debug!(sandbox = %descriptor.id, "ended the sandbox");
        self.changed.notify_one();
        manager.store.remove(&descriptor).await
    }

    pub(super) async fn save_commands(&self, manager: &SandboxManager) -> Result<()> {
        // An update that still holds the lock at shutdown stores the descriptor itself.
        let (Ok(_change_guard), Some(backend_sandbox)) = (self.change_lock.try_lock(), self.backend_sandbox()) else {
            return Ok(());
        };
        let descriptor = SandboxDescriptor {
            commands: backend_sandbox.commands.to_store(),
            ..self.with_descriptor(SandboxDescriptor::clone)
        };
        if descriptor.commands.is_empty() {
            Ok(())
        } else {
            manager.store.save(&descriptor).await
        }
    }

    /// Starts the task that pauses or ends the sandbox at its deadline.
    pub(super) fn start_timer(self: Arc<Self>, manager: &Arc<SandboxManager>) {
        let shared_manager = Arc::clone(manager);
        manager.tasks.spawn(async move {
            let mut min_sleep = Duration::ZERO;
            while !self.has_ended() {
                let due_in = self
                    .with_descriptor(SandboxDescriptor::deadline)
                    .map(|due| (due - now()).to_std().unwrap_or_default());
                tokio::select! {
                    () = shared_manager.shutdown_token.cancelled() => return,
                    () = self.changed.notified() => continue,
                    () = tokio::time::sleep(due_in.unwrap_or(MAX_TIMER_SLEEP).clamp(min_sleep, MAX_TIMER_SLEEP)) => {}
                }
                min_sleep = Duration::ZERO;
                if let Err(failure) = self
                    .lock_and_update(&shared_manager, self.enforce_deadline(&shared_manager))
                    .await
                    && !self.has_ended()
                {
                    min_sleep = RETRY_DELAY;
                    tracing::warn!(
                        sandbox = %self.id(),
                        ?failure,
                        retry_in = ?RETRY_DELAY,
                        "a sandbox could not be paused or ended at its timeout"
                    );
                }
            }
        });
    }

    async fn enforce_deadline(&self, manager: &SandboxManager) -> Result<()> {
        let (deadline, on_timeout) =
            self.with_descriptor(|descriptor| (descriptor.deadline(), descriptor.lifecycle.on_timeout));
        if deadline.is_none_or(|deadline| deadline > now()) {
            return Ok(());
        }
        tracing::debug!(sandbox = %self.id(), "the sandbox has reached its deadline");
        if self.is_paused() {
            // The deadline of a paused sandbox is the end of its retention.
            return self.kill_locked(manager).await;
        }
        match on_timeout {
            OnTimeout::Kill => self.kill_locked(manager).await,
            OnTimeout::Pause => self.pause_locked(manager, Memory::Keep).await,
            OnTimeout::PauseWithoutMemory => self.pause_locked(manager, Memory::Discard).await,
        }
    }
}
