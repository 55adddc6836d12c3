//! The state of an opened backend.

use std::fs::File;

use sandkit_core::internal::Home;
use sandkit_core::{Result, SandboxId};
use sandkit_host::SnapshotStore;
use sandkit_image::Store;

use crate::agent_volume::AgentVolume;
use crate::engine::Engine;
use crate::engine_facts::EngineFacts;
use crate::local_vm::LocalVm;

/// What all sandboxes of one opened backend share.
pub(crate) struct BackendState {
    pub(crate) engine: Engine,
    pub(crate) facts: EngineFacts,
    pub(crate) is_on_this_machine: bool,
    /// The virtual machine on this computer in which the engine runs, if any.
    pub(crate) local_vm: Option<LocalVm>,
    /// The OCI runtime that the user chose, if any.
    pub(crate) runtime: Option<String>,
    pub(crate) agent_volume: AgentVolume,
    /// Whether a container's upper folder lists everything that the container wrote.
    pub(crate) has_plain_overlay: bool,
    pub(crate) has_recursive_read_only: bool,
    /// Whether to offer the agent a [`ChannelSocket`](crate::channel_socket::ChannelSocket).
    pub(crate) tries_channel_socket: bool,
    pub(crate) snapshots: SnapshotStore,
    pub(crate) image_store: Store,
    pub(crate) home: Home,
}

impl BackendState {
    /// Waits until no other client on this machine is starting the sandbox `id`. Dropping the result lets the next one.
    pub(crate) async fn lock_against_start(&self, id: &SandboxId) -> Result<File> {
        self.image_store.lock_task(&format!("start {id}")).await
    }

    /// Whether a container that is detached or in a group gets a keeper.
    pub(crate) fn has_keepers(&self) -> bool {
        self.tries_channel_socket && cfg!(target_os = "linux")
    }
}
