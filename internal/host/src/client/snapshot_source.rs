//! What a backend provides for snapshots, diffs, rollbacks and commits.

use futures_util::future::BoxFuture;
use sandkit_core::driver::{LayerItem, async_trait};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_protocol::layer::{Candidate, Cursor};

use super::{AgentDriver, FileChanges};
use crate::snapshots::MemoryFiles;
use crate::{SnapshotStore, Stack};

/// A backend's access to a sandbox's files and memory.
#[async_trait]
pub trait SnapshotSource: Send + Sync {
    /// Where the sandbox's snapshots are stored.
    fn snapshot_store(&self) -> &SnapshotStore;

    /// The layers that the sandbox started from, in the sandbox's own folder. That folder need not exist.
    fn base_layers(&self) -> Stack;

    /// The uid and gid of the sandbox's only user, if it has just one.
    fn single_user(&self) -> Option<(u32, u32)> {
        None
    }

    /// What the sandbox has written over its base layers. The workload stays frozen until that has been read.
    async fn changes(&self, agent: &AgentDriver, since: Option<Cursor>) -> Result<FileChanges>;

    /// What the sandbox's image has at `candidates`, as a layer.
    async fn image_files(&self, agent: &AgentDriver, candidates: Vec<Candidate>) -> Result<Streamed<LayerItem>>;

    /// Gets a new snapshot's layers ready for sandboxes like this one to mount.
    async fn prepare(&self, stack: Stack, is_for_fork: bool) -> Result<()>;

    /// Freezes the sandbox, and saves its memory.
    async fn checkpoint(&self, _agent: &AgentDriver) -> Result<MemoryCheckpoint> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this sandbox's memory cannot be saved",
        ))
    }

    /// Like [`changes`](Self::changes), during a [`checkpoint`](Self::checkpoint), when the agent may not answer.
    async fn changes_at_checkpoint(&self, agent: &AgentDriver, since: Option<Cursor>) -> Result<FileChanges> {
        self.changes(agent, since).await
    }
}

/// A sandbox's saved state. The sandbox stays frozen until `resume` is awaited or dropped.
pub struct MemoryCheckpoint {
    pub(crate) memory: MemoryFiles,
    /// The files that the agent made for itself, which the saved processes may have open.
    pub(crate) agent_files: Streamed<LayerItem>,
    pub(crate) resume: BoxFuture<'static, Result<()>>,
}

opaque_debug!(MemoryCheckpoint);
