//! What a backend provides for each running sandbox.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_image::Config;
use sandkit_protocol::wire::Key;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{AgentDriver, SnapshotSource};

/// A byte stream to an agent.
pub struct Channel {
    pub(super) reader: Box<dyn AsyncRead + Send + Unpin>,
    pub(super) writer: Box<dyn AsyncWrite + Send + Unpin>,
}

impl Channel {
    /// Joins the stream's two directions.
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

#[cfg(unix)]
impl From<tokio::net::UnixStream> for Channel {
    fn from(socket: tokio::net::UnixStream) -> Self {
        let (reader, writer) = socket.into_split();
        Self::new(reader, writer)
    }
}

/// Where a sandbox's keeper is.
#[derive(Debug, Clone)]
pub struct KeeperLocation {
    /// This client's home, in which the router's program is installed.
    pub home: Home,
    /// The keeper's folder.
    pub folder: PathBuf,
}

/// A backend's part in one running sandbox.
///
/// Dropping the owner's instance ends the sandbox, unless the sandbox is detached.
#[async_trait]
pub trait SandboxInstance: Send + Sync + 'static {
    /// Opens a new channel to the agent.
    async fn channel(&self) -> Result<Channel>;

    /// The error that says how the sandbox ended, or `None` if the sandbox runs on. Called after a channel breaks.
    async fn end_error(&self) -> Option<Error>;

    /// The sandbox's current info.
    async fn info(&self) -> Result<SandboxInfo>;

    /// The configuration of the sandbox's image. `None` for the image `host`.
    async fn image_config(&self) -> Result<Option<Config>> {
        Ok(None)
    }

    /// Makes at least `remaining` of the lifetime remain, and returns the new deadline.
    async fn extend(&self, agent: &AgentDriver, remaining: Duration) -> Result<SystemTime>;

    /// Ends the sandbox and removes all of it. Idempotent.
    ///
    /// `agent` is for a backend that asks the agent to exit, as Kubernetes does.
    async fn teardown(&self, agent: &AgentDriver) -> Result<()>;

    /// Ends a persistent sandbox's processes, and keeps its files. Idempotent.
    async fn stop(&self, _agent: &AgentDriver, _keep_memory: bool) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this sandbox cannot be stopped"))
    }

    /// Notes whether the workload is paused, for `info` and `list`.
    async fn mark_paused(&self, paused: bool) -> Result<()>;

    /// Stores a new network policy, as JSON, where `info` reads it and the sandbox cannot change it.
    async fn store_network_policy(&self, _policy: String) -> Result<()> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this sandbox's network cannot change",
        ))
    }

    /// The sandbox's keeper, if it has one.
    fn keeper(&self) -> Option<KeeperLocation> {
        None
    }

    /// Opens a channel to the agent of the member `hostname` of `group`, and returns it with that agent's key.
    async fn find_member(&self, _group: &str, _hostname: &str) -> Result<Option<(Channel, Key)>> {
        Ok(None)
    }

    /// Creates the link's interfaces for an agent that cannot. Returns false if the backend has no way to.
    async fn create_link(&self) -> Result<bool> {
        Ok(false)
    }

    /// Whether the runtime is stopped for a checkpoint or is a VM that is starting, so that a silent agent is no fault.
    async fn is_silence_expected(&self) -> bool {
        false
    }

    /// Access to the sandbox's files and memory, on a backend that has snapshots.
    fn snapshot_source(&self) -> Option<&dyn SnapshotSource> {
        None
    }
}

opaque_debug!(Channel);
