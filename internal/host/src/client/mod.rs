//! The agent's client, which implements the sandbox contract over a channel to the agent.
//!
//! `driver` turns each method of the contract into a request, `call` reads the reply, and `convert`
//! translates the types. This module keeps the connection, which the backend's `instance` opens.
//! `egress` carries the sandbox's connections or leaves them to its `router`, and `forward` serves forwarded ports.
//! `snapshot` saves and compares the `current_files`, which a backend's `snapshot_source` reads while they are `frozen`.

/// Implements `Debug` for types whose fields are streams and futures.
macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

mod call;
mod capabilities;
mod commit;
mod convert;
mod current_files;
mod driver;
mod egress;
mod forward;
mod frozen;
mod instance;
mod network_settings;
#[cfg_attr(not(target_os = "linux"), path = "router_absent.rs")]
mod router;
mod snapshot;
mod snapshot_source;
mod tar_stream;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use sandkit_core::driver::Opened;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo, Secret};
use sandkit_protocol::wire::{Connection, Key, Request, TransportError};
use tokio::sync::Mutex;

use self::call::Call;
pub use self::capabilities::{LAYER_STORE_CAPABILITIES, capabilities_with_agent, root_linux_capabilities};
#[cfg(target_os = "linux")]
pub(crate) use self::commit::host_is_no_image;
pub(crate) use self::convert::failure_to_error;
use self::egress::Egress;
pub use self::egress::needs_link;
pub use self::frozen::{FileChanges, FrozenWorkload};
pub use self::instance::{Channel, KeeperLocation, SandboxInstance};
pub use self::snapshot_source::{MemoryCheckpoint, SnapshotSource};
use crate::SandboxDescriptor;

/// How long the agent may take to answer a new connection: long enough for a runtime to start on a busy host.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// Slower than any disk that a layer is applied to, in bytes a second.
const MIN_RESTORE_RATE: u64 = 1 << 20;

/// A [`SandboxDriver`](sandkit_core::driver::SandboxDriver) for any sandbox that runs the agent.
#[derive(Clone)]
pub struct AgentDriver(Arc<Inner>);

struct Inner {
    instance: Arc<dyn SandboxInstance>,
    key: Key,
    connection: Mutex<Option<Connection>>,
    /// `None` for a client that has no egress proxy.
    egress: Option<Egress>,
}

impl AgentDriver {
    /// A driver with no egress proxy.
    ///
    /// Every client connects at its first call, and again after a channel breaks. No call is ever repeated.
    pub fn new(instance: Arc<dyn SandboxInstance>, key: Key) -> Self {
        Self(Arc::new(Inner {
            instance,
            key,
            connection: Mutex::default(),
            egress: None,
        }))
    }

    /// The driver for the owner, which has just started the sandbox and knows the values of `secrets`.
    pub fn for_owner(
        instance: Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        secrets: &[Secret],
    ) -> Result<Self> {
        let info = descriptor.info(SystemTime::now(), false, None);
        Self::with_proxy(instance, descriptor, &info, secrets)
    }

    /// The driver for the client that has just started a stopped sandbox, whose present settings are `info`.
    pub fn for_restart(
        instance: Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        info: &SandboxInfo,
    ) -> Result<Self> {
        Self::with_proxy(instance, descriptor, info, &info.secrets)
    }

    /// A driver for a sandbox that already runs. Connects at once if running commands may need the egress proxy.
    pub fn open_existing(
        instance: Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        info: SandboxInfo,
    ) -> Result<Opened> {
        let sandbox = Self::with_proxy(instance, descriptor, &info, &info.secrets)?;
        sandbox.connect_egress_in_background();
        Ok(sandbox.into_opened(info))
    }

    /// The driver as a backend returns it, with `info` and any caveat of the sandbox's network.
    pub fn into_opened(self, info: SandboxInfo) -> Opened {
        let info = self.with_network_caveat(info);
        Opened::new(Arc::new(self), info)
    }

    fn with_proxy(
        instance: Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        info: &SandboxInfo,
        secrets: &[Secret],
    ) -> Result<Self> {
        let egress = Some(Egress::new(&instance, descriptor, info, secrets)?);
        Ok(Self(Arc::new(Inner {
            instance,
            key: descriptor.key(),
            connection: Mutex::default(),
            egress,
        })))
    }

    /// Waits for the agent, and starts any network. Fails if the agent could not set the sandbox up.
    ///
    /// The timeout grows with `bytes_to_restore`, which the runtime has to read first.
    pub async fn wait_until_ready(&self, bytes_to_restore: u64) -> Result<()> {
        let restore_time = Duration::from_secs(bytes_to_restore / MIN_RESTORE_RATE);
        self.connection(HANDSHAKE_TIMEOUT + restore_time).await?;
        let answer = self.call(&Request::Check).await?.done().await;
        answer.map(drop).map_err(|error| match error.kind() {
            ErrorKind::ReadOnly | ErrorKind::PermissionDenied | ErrorKind::AlreadyExists | ErrorKind::NotAFolder => {
                error.with_fix("choose another work folder or user, or mount a writable folder there")
            }
            ErrorKind::InvalidInput if error.path().is_none() => {
                error.with_fix("name a user from the image's /etc/passwd, or give a uid")
            }
            _ => error,
        })?;
        self.start_network_if_in_use().await
    }

    /// Makes at least `remaining` of the lifetime remain, on a backend that has no keeper.
    pub async fn extend_lifetime(&self, remaining: Duration) -> Result<()> {
        self.call(&Request::Extend(remaining)).await?.done().await.map(drop)
    }

    /// Lets the sandbox outlive its owner, on a backend that has no keeper.
    pub async fn detach(&self) -> Result<()> {
        self.call(&Request::Detach).await?.done().await.map(drop)
    }

    /// Tells the agent in a pod to exit. The channel closes, so there is no answer.
    pub async fn request_exit(&self) {
        if let Ok(call) = self.call(&Request::End).await {
            call.done().await.ok();
        }
    }

    /// Renews the owner's lease of this `length` on a pod's agent, in the background, until every handle is dropped.
    pub fn keep_renewing_lease(&self, length: Duration) {
        let sandbox = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            let renewal_interval = length / 3;
            let retry_delay = length / 20;
            let mut delay = renewal_interval;
            loop {
                tokio::time::sleep(delay).await;
                let Some(sandbox) = sandbox.upgrade().map(Self) else {
                    return;
                };
                let renewal = async { sandbox.call(&Request::Renew(length)).await?.done().await };
                delay = match tokio::time::timeout(renewal_interval, renewal).await {
                    Ok(Ok(_)) => renewal_interval,
                    Ok(Err(error)) if error.kind() == ErrorKind::Gone => return,
                    Ok(Err(error)) => {
                        tracing::debug!(cause = ?error.message(), delay = ?retry_delay, "retrying the lease's renewal");
                        retry_delay
                    }
                    Err(_) => {
                        tracing::debug!(delay = ?retry_delay, "retrying the lease's renewal, which timed out");
                        retry_delay
                    }
                };
            }
        });
    }

    /// Sends `request` on a new stream.
    async fn call(&self, request: &Request) -> Result<Call> {
        let connection = self.connection(HANDSHAKE_TIMEOUT).await?;
        match connection.open(request) {
            Ok((sender, receiver)) => Ok(Call::new(self.clone(), sender, receiver)),
            Err(transport_error) => Err(self.explain_transport_error(transport_error).await),
        }
    }

    /// The current connection, or a new one if there is none or it has broken.
    async fn connection(&self, handshake_timeout: Duration) -> Result<Connection> {
        let mut slot = self.0.connection.lock().await;
        if let Some(live) = slot
            .as_ref()
            .filter(|connection| connection.transport_error().is_none())
        {
            return Ok(live.clone());
        }
        if let Some(transport_error) = slot.as_ref().and_then(Connection::transport_error) {
            tracing::debug!(cause = ?transport_error.to_string(), "reconnecting to the agent");
        }
        let started = Instant::now();
        let Channel { reader, writer } = self.0.instance.channel().await?;
        // Weak, or the connection's task would keep alive a sandbox whose handles are all dropped.
        let instance = Arc::downgrade(&self.0.instance);
        let is_silence_expected = move || {
            let instance = instance.upgrade();
            async move {
                match instance {
                    Some(instance) => instance.is_silence_expected().await,
                    None => false,
                }
            }
        };
        let mut handshake = std::pin::pin!(Connection::connect(reader, writer, self.0.key, is_silence_expected));
        let connected = loop {
            match tokio::time::timeout(handshake_timeout, &mut handshake).await {
                // The wait starts again while the runtime is stopped for a checkpoint, or the VM is starting.
                Err(_) if self.0.instance.is_silence_expected().await => {}
                connected => break connected.unwrap_or(Err(TransportError::Unresponsive)),
            }
        };
        match connected {
            Ok((connection, io_task)) => {
                tracing::debug!(elapsed = ?started.elapsed(), "connected to the agent");
                tokio::spawn(io_task);
                self.serve_egress_on(&connection).await;
                Ok(slot.insert(connection).clone())
            }
            Err(transport_error) => Err(match self.explain_transport_error(transport_error).await {
                error if matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Unreachable) => Error::new(
                    ErrorKind::Unreachable,
                    "the sandbox's agent did not answer a new connection",
                ),
                error => error,
            }),
        }
    }

    async fn explain_transport_error(&self, transport_error: TransportError) -> Error {
        let respawn_fix = "tear this sandbox down and spawn another";
        match transport_error {
            TransportError::TooLarge => Error::new(ErrorKind::LimitExceeded, transport_error.to_string()),
            TransportError::ProtocolViolation(_) | TransportError::StreamClosed => Error::new(
                ErrorKind::Protocol,
                format!("the sandbox broke the protocol: {transport_error}"),
            )
            .with_fix(respawn_fix),
            TransportError::Unresponsive => Error::new(ErrorKind::Unreachable, transport_error.to_string())
                .with_retry_safe(false)
                .with_fix(respawn_fix),
            TransportError::Disconnected => match self.0.instance.end_error().await {
                Some(error) => error,
                None => Error::new(ErrorKind::OutcomeUnknown, transport_error.to_string())
                    .with_fix("see whether the call took effect; the next call connects again"),
            },
        }
    }
}

opaque_debug!(AgentDriver);
