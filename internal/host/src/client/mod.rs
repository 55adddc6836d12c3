//! The sandbox contract, over an agent's channel.

mod call;
mod convert;
mod driver;
mod egress;
mod pipe;
mod saving;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use call::Call;
pub(crate) use convert::failure;
use egress::Egress;
use futures_util::future::OptionFuture;
use sandkit_core::driver::{Opened, async_trait};
use sandkit_core::{Capabilities, Capability, Error, ErrorKind, Result, SandboxInfo, Secret};
use sandkit_protocol::wire::{Connection, Fault, Key, Request};
pub use saving::{Changes, Checkpoint, Held, Saver};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;

use crate::Record;

/// Long enough for a runtime to start on a crowded host.
const GREETING_LIMIT: Duration = Duration::from_secs(60);

/// Slower than any disk that a layer is applied to, in bytes a second.
const SLOWEST_RESTORE: u64 = 1 << 20;

/// What root needs to install packages and to become other users. Of Docker's default set this
/// leaves out raw sockets, device nodes, chroot and file capabilities.
pub const ROOT_CAPABILITIES: [&str; 8] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "NET_BIND_SERVICE",
];

/// What every sandbox with an agent can do, and that backend's `own`.
pub fn agent_capabilities(own: impl IntoIterator<Item = Capability>) -> Capabilities {
    use Capability::{
        AllowList, Attach, Attributes, Detach, Diff, FilesSnapshot, Images, Labels, LayerArchives, Lifetime,
        NativePrograms, Pause, Ports, Processes, ProxiedEgress, PublicNetwork, Secrets, Stdin, Terminal, Usage, User,
        Watch,
    };
    let saving = [FilesSnapshot, LayerArchives, Diff, Pause];
    let network = [AllowList, PublicNetwork, ProxiedEgress, Secrets];
    [
        NativePrograms,
        Stdin,
        Processes,
        Attach,
        Terminal,
        Watch,
        Attributes,
        Ports,
        Labels,
        Lifetime,
        Detach,
        User,
        Images,
        Usage,
    ]
    .into_iter()
    .chain(saving)
    .chain(network)
    .chain(own)
    .collect()
}

/// A byte stream to an agent.
pub struct Channel {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
}

impl Channel {
    /// From its two directions.
    pub fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self {
            reader: Box::new(reader),
            writer: Box::new(writer),
        }
    }
}

/// A backend's part in one running sandbox. Dropping the one that launched it ends the sandbox,
/// unless that is detached.
#[async_trait]
pub trait Launched: Send + Sync + 'static {
    /// Opens a new channel to the agent.
    async fn channel(&self) -> Result<Channel>;

    /// Asked after a channel broke: the error that says how the sandbox ended, unless it lives.
    async fn ending(&self) -> Option<Error>;

    /// What is in force now.
    async fn info(&self) -> Result<SandboxInfo>;

    /// Makes at least `remaining` remain, and returns the new end.
    async fn extend(&self, agent: &AgentSandbox, remaining: Duration) -> Result<SystemTime>;

    /// Ends the sandbox and removes all of it. Idempotent.
    async fn teardown(&self, agent: &AgentSandbox) -> Result<()>;

    /// Notes whether the agent has been paused, for `info` and `list`.
    async fn mark_paused(&self, paused: bool) -> Result<()>;

    /// Keeps a new network policy, as JSON, where `info` reads it and the sandbox cannot change it.
    async fn keep_network(&self, _network: String) -> Result<()> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this sandbox's network cannot change",
        ))
    }

    /// Whether the agent is stopped on purpose just now, so that its silence is no fault.
    async fn is_halted(&self) -> bool {
        false
    }

    /// The way to its files and memory.
    fn saver(&self) -> Option<&dyn Saver> {
        None
    }
}

/// A [`SandboxDriver`](sandkit_core::driver::SandboxDriver) for any sandbox that runs the agent.
#[derive(Clone)]
pub struct AgentSandbox(Arc<Inner>);

struct Inner {
    launched: Arc<dyn Launched>,
    key: Key,
    connection: Mutex<Option<Connection>>,
    egress: Option<Egress>,
}

impl AgentSandbox {
    /// Connects at the first call, and again after a channel breaks. No call is ever repeated.
    /// It carries no connections outward.
    pub fn new(launched: Arc<dyn Launched>, key: Key) -> Self {
        Self(Arc::new(Inner {
            launched,
            key,
            connection: Mutex::default(),
            egress: None,
        }))
    }

    /// The same with a proxy, for the client that has just launched the sandbox with `secrets`.
    pub fn launched(launched: Arc<dyn Launched>, record: &Record, secrets: &[Secret]) -> Result<Self> {
        Self::proxied(launched, record, &record.info(SystemTime::now(), false, None), secrets)
    }

    /// The same for a later client, which starts at once to carry what already runs.
    pub fn found(launched: Arc<dyn Launched>, record: &Record, info: SandboxInfo) -> Result<Opened> {
        let sandbox = Self::proxied(launched, record, &info, &info.secrets)?;
        sandbox.carry_soon();
        Ok(Opened::new(Arc::new(sandbox), info))
    }

    fn proxied(launched: Arc<dyn Launched>, record: &Record, info: &SandboxInfo, secrets: &[Secret]) -> Result<Self> {
        let egress = Some(Egress::new(&launched, record, info, secrets)?);
        Ok(Self(Arc::new(Inner {
            launched,
            key: record.key(),
            connection: Mutex::default(),
            egress,
        })))
    }

    /// Waits for the agent, and fails if it could not set the sandbox up. The runtime has
    /// `restored_bytes` to read first.
    pub async fn check(&self, restored_bytes: u64) -> Result<()> {
        self.connection(GREETING_LIMIT + Duration::from_secs(restored_bytes / SLOWEST_RESTORE))
            .await?;
        self.call(&Request::Check)
            .await?
            .done()
            .await
            .map(drop)
            .map_err(|error| match error.kind() {
                ErrorKind::ReadOnly
                | ErrorKind::PermissionDenied
                | ErrorKind::AlreadyExists
                | ErrorKind::NotAFolder => {
                    error.with_fix("choose another work folder or user, or mount a writable folder there")
                }
                ErrorKind::InvalidInput if error.path().is_none() => {
                    error.with_fix("name a user from the image's /etc/passwd, or give a uid")
                }
                _ => error,
            })
    }

    /// Has an agent with no keeper live for at least `remaining` more.
    pub async fn extend_lease(&self, remaining: Duration) -> Result<()> {
        self.call(&Request::Extend(remaining)).await?.done().await.map(drop)
    }

    /// Has an agent with no keeper outlive its owner.
    pub async fn detach(&self) -> Result<()> {
        self.call(&Request::Detach).await?.done().await.map(drop)
    }

    /// Has an agent with no keeper exit. Its channel closes, so there is no answer.
    pub async fn end(&self) {
        if let Ok(call) = self.call(&Request::End).await {
            call.done().await.ok();
        }
    }

    /// Tells an agent in a pod that its owner lives, for as long as a handle does.
    pub fn hold_lease(&self, length: Duration) {
        let sandbox = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            let mut pause = length / 3;
            loop {
                tokio::time::sleep(pause).await;
                let Some(sandbox) = sandbox.upgrade().map(Self) else {
                    return;
                };
                let renewal = async { sandbox.call(&Request::Renew(length)).await?.done().await };
                pause = match tokio::time::timeout(length / 3, renewal).await {
                    Ok(Ok(_)) => length / 3,
                    Ok(Err(error)) if error.kind() == ErrorKind::Gone => return,
                    _ => length / 20,
                };
            }
        });
    }

    async fn call(&self, request: &Request) -> Result<Call> {
        let connection = self.connection(GREETING_LIMIT).await?;
        match connection.open(request) {
            Ok((sender, receiver)) => Ok(Call::new(self.clone(), sender, receiver)),
            Err(fault) => Err(self.explain(fault).await),
        }
    }

    async fn connection(&self, patience: Duration) -> Result<Connection> {
        let mut slot = self.0.connection.lock().await;
        if let Some(live) = slot.as_ref().filter(|connection| connection.fault().is_none()) {
            return Ok(live.clone());
        }
        let Channel { reader, writer } = self.0.launched.channel().await?;
        // Weak, or the traffic would keep alive a sandbox whose handles are all dropped.
        let launched = Arc::downgrade(&self.0.launched);
        let is_halted = move || {
            let launched = launched.upgrade();
            async move { OptionFuture::from(launched.as_ref().map(|launched| launched.is_halted())).await == Some(true) }
        };
        let mut dial = std::pin::pin!(Connection::dial(reader, writer, self.0.key, is_halted));
        let dialled = loop {
            match tokio::time::timeout(patience, &mut dial).await {
                Err(_) if self.0.launched.is_halted().await => {}
                dialled => break dialled.unwrap_or(Err(Fault::Silent)),
            }
        };
        match dialled {
            Ok((connection, traffic)) => {
                tokio::spawn(traffic);
                self.carry_on(&connection);
                Ok(slot.insert(connection).clone())
            }
            Err(fault) => Err(match self.explain(fault).await {
                error if matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Unreachable) => Error::new(
                    ErrorKind::Unreachable,
                    "the sandbox's agent did not answer a new connection",
                ),
                error => error,
            }),
        }
    }

    async fn explain(&self, fault: Fault) -> Error {
        let abandon = "tear this sandbox down and spawn another";
        match fault {
            Fault::TooLarge => Error::new(ErrorKind::LimitExceeded, fault.to_string()),
            Fault::Breach(_) | Fault::StreamClosed => {
                Error::new(ErrorKind::Protocol, format!("the sandbox broke the protocol: {fault}")).with_fix(abandon)
            }
            Fault::Silent => Error::new(ErrorKind::Unreachable, fault.to_string())
                .with_retry_safe(false)
                .with_fix(abandon),
            Fault::Disconnected => match self.0.launched.ending().await {
                Some(ending) => ending,
                None => Error::new(ErrorKind::OutcomeUnknown, fault.to_string())
                    .with_fix("see whether the call took effect; the next call connects again"),
            },
        }
    }
}

impl std::fmt::Debug for AgentSandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AgentSandbox").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}
