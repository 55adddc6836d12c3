//! What a client and a keeper say to each other, as JSON: the plan is an `fd_message`, and the rest are lines.
//!
//! The owner starts the keeper with a socket as its stdin, the *owner socket*. On it the owner sends:
//!
//! 1. A [`LaunchPlan`], with a file descriptor attached: any layer to apply, or the agent's socket.
//! 2. [`KeeperRequest::Publish`], once the sandbox is ready.
//! 3. [`KeeperRequest::Detach`], if the sandbox is to outlive the owner.
//!
//! If the owner socket closes before `Detach`, however the owner ended, the keeper ends the sandbox.
//! Any client can make one [`KeeperRequest`] on each connection to [`KEEPER_SOCKET`].

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::config::AgentConfig;
use crate::id_map::IdMap;
use crate::layer::RestoreOptions;
use crate::vm::VmPlan;
use crate::wire::{ByteString, Failure};

/// The keeper's socket, in the sandbox's folder.
pub const KEEPER_SOCKET: &str = "keeper.sock";
/// In the folder of a group's member: a symbolic link to the member's entry in the registry of groups.
pub const MEMBER_LINK: &str = "member.v1";
/// Where a runtime saves its memory and restores it from, in the sandbox's folder.
pub const CHECKPOINT_FOLDER: &str = "checkpoint";
/// Holds the [`IdMap`] of a folder whose files may belong to subordinate ids. The name carries the format's version.
pub const ID_MAP_FILE: &str = "id-map.v1.json";

/// Everything that the keeper creates, runs and later removes. Since the keeper creates it all, a
/// client that stops at any moment leaves nothing behind.
#[derive(Debug, Serialize, Deserialize)]
pub struct LaunchPlan {
    /// The sandbox's own folder.
    pub folder: ByteString,
    /// What to create in the folder, in order.
    pub contents: Vec<PlannedEntry>,
    /// A cached image to hold a shared lock on, which keeps it from being pruned.
    pub image: Option<ByteString>,
    /// The folders of unpacked layers to hold a shared lock on, which keeps them from being collected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layer_locks: Vec<ByteString>,
    /// Set for a persistent sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persistence: Option<Persistence>,
    /// The cgroups for the runtime to run in.
    pub cgroups: Vec<Cgroup>,
    /// The cgroup file that counts out-of-memory kills.
    pub oom_counter: Option<ByteString>,
    /// A memory limit to enforce in place of the kernel's OOM killer.
    pub memory_watch: Option<MemoryWatch>,
    /// The runtime's command line. bwrap and runsc start in the sandbox's folder, and must pass their stdin and stdout
    /// on to the agent. A VMM starts in [`VmPlan::folder`].
    pub argv: Vec<ByteString>,
    /// The user namespace in which the runtime starts, as root. If `None`, the runtime starts as the keeper's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id_map: Option<IdMap>,
    /// How clients reach the agent.
    pub transport: Transport,
    /// How the runtime saves its memory, if it can.
    #[serde(rename = "checkpoints")]
    pub checkpoint_commands: Option<CheckpointCommands>,
    /// How to run the VM, if the runtime is a VMM.
    #[serde(rename = "machine")]
    pub vm: Option<VmPlan>,
    /// The agent's settings.
    #[serde(rename = "boot")]
    pub config: AgentConfig,
    /// How long the sandbox may live.
    pub lifetime: Duration,
}

/// Which start of a persistent sandbox a plan is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Persistence {
    /// The keeper creates the folder.
    FirstStart,
    /// The keeper takes over the folder of the stopped sandbox.
    Restart,
}

/// How clients reach the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// The keeper passes each client's socket to the agent, and is never in the path of a call.
    Handover,
    /// The keeper tunnels all clients through the agent's stdin.
    TunnelOnStdin,
    /// The keeper tunnels all clients through the agent's stdout. A clone uses the stream that its source did not.
    TunnelOnStdout,
    /// The keeper tunnels all clients through vsock.
    Vsock,
    /// The keeper starts no runtime. It tunnels all clients through the socket that came with the plan, which leads to
    /// the agent in a Docker container.
    AgentSocket,
}

/// The command lines that save and restore a checkpoint. Saving ends the runtime.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckpointCommands {
    /// Saves the memory in [`CHECKPOINT_FOLDER`].
    pub save: Vec<ByteString>,
    /// Starts the runtime from the saved memory.
    pub restore: Vec<ByteString>,
    /// Starts the runtime afresh on the same files, after a failed save or restore.
    pub restart: Vec<ByteString>,
    /// Paths in the sandbox's folder that an ended runtime leaves, and that must go before the next starts.
    #[serde(rename = "stale")]
    pub stale_paths: Vec<ByteString>,
}

/// A memory limit that the keeper and the agent enforce, below the cgroup's own.
#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryWatch {
    /// The cgroup's `memory.stat`.
    #[serde(rename = "statistics")]
    pub stat_file: ByteString,
    /// How many bytes the workload may use.
    pub limit: u64,
    /// How many more bytes the runtime itself may use.
    #[serde(rename = "allowance")]
    pub runtime_overhead: u64,
}

/// The first argument of [`Role::PrepareRoot`](crate::Role::PrepareRoot), which then executes its other arguments.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RootSetup {
    /// The folder that will be the sandbox's root.
    pub target: ByteString,
    /// Whether to create a mount namespace, and first a user namespace unless the process is root already.
    #[serde(rename = "own_namespaces")]
    pub create_namespaces: bool,
    /// The overlay to mount on `target`.
    pub overlay: Option<Overlay>,
    /// How to apply the layer that came with the plan.
    pub restore: Option<RestoreOptions>,
    /// The runtime's mount points, with symbolic links resolved. The layer may not redirect them.
    #[serde(rename = "mounted")]
    pub mount_points: Vec<ByteString>,
    /// Whether to create [`TMP_PLACEHOLDER`](crate::config::TMP_PLACEHOLDER).
    #[serde(rename = "hold_tmp")]
    pub make_tmp_placeholder: bool,
}

/// The folders of an overlay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overlay {
    /// The layers of any snapshot and of the image, topmost first.
    pub lowers: Vec<ByteString>,
    /// What the sandbox writes.
    pub upper: ByteString,
    /// The overlay's `workdir`, which the kernel uses.
    pub work: ByteString,
    /// Whether `fsync` reaches the disk. Unmounting then waits until the host's whole disk is synced.
    pub is_durable: bool,
}

/// A file or folder to create. The first field of each variant is its relative path.
#[derive(Clone, Serialize, Deserialize)]
pub enum PlannedEntry {
    /// A folder.
    Folder(ByteString),
    /// A file with this text.
    File(ByteString, String),
    /// A symbolic link to this target.
    #[serde(rename = "Link")]
    Symlink(ByteString, ByteString),
    /// A hard link to this file, or else a copy of it.
    #[serde(rename = "Copy")]
    LinkOrCopy(ByteString, ByteString),
    /// A writable copy of this file, which keeps its holes.
    #[serde(rename = "Duplicate")]
    SparseCopy(ByteString, ByteString),
    /// A copy of this file, with its mode.
    CopyWithMode(ByteString, ByteString),
}

impl PlannedEntry {
    /// The entry's relative path.
    pub fn path(&self) -> &ByteString {
        let (Self::Folder(path)
        | Self::File(path, _)
        | Self::Symlink(path, _)
        | Self::LinkOrCopy(path, _)
        | Self::SparseCopy(path, _)
        | Self::CopyWithMode(path, _)) = self;
        path
    }

    /// Moves the entry into `folder`.
    #[must_use]
    pub fn under(mut self, folder: &str) -> Self {
        let (Self::Folder(path)
        | Self::File(path, _)
        | Self::Symlink(path, _)
        | Self::LinkOrCopy(path, _)
        | Self::SparseCopy(path, _)
        | Self::CopyWithMode(path, _)) = &mut self;
        path.0 = [folder.as_bytes(), b"/", &path.0].concat();
        self
    }
}

/// Shows only the path, which hides a file's text.
impl fmt::Debug for PlannedEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlannedEntry").field(self.path()).finish_non_exhaustive()
    }
}

/// A cgroup to create and join.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The cgroup's folder.
    pub path: ByteString,
    /// The cgroup's files and their values, written in order.
    pub settings: Vec<(String, String)>,
    /// Settings whose files a kernel may lack.
    pub optional_settings: Vec<(String, String)>,
    /// The file through which a process joins.
    pub join_file: String,
}

/// A client's request to a keeper.
#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    /// Owner socket only: the sandbox is ready, and this descriptor describes it to other clients.
    Publish(String),
    /// Owner socket only: lets the sandbox outlive the owner. There is no response.
    Detach,
    /// Asks for the status.
    Status,
    /// Makes at least this much of the lifetime remain, and asks for the status.
    Extend(Duration),
    /// Notes whether the agent has paused the workload, and asks for the status.
    MarkPaused(bool),
    /// Stores a new network policy for all clients, and asks for the status.
    SetNetwork(String),
    /// Saves the runtime's memory. After [`KeeperResponse::CheckpointSaved`], the keeper keeps the saved files until
    /// the client sends a byte or hangs up. The keeper then restores gVisor; a VM has resumed already.
    Checkpoint,
    /// Hands this connection to the agent. What follows on it is the agent's protocol.
    Channel,
    /// Asks for the status, and then to be told when the sandbox ends.
    Watch,
    /// Ends the sandbox. The connection closes once everything is removed.
    Teardown,
    /// Ends a persistent sandbox's processes, and keeps its files. The connection closes once the keeper has exited.
    Stop,
}

/// Shows only the variant, since a descriptor holds the sandbox's key and variables.
impl fmt::Debug for KeeperRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Publish(_) => "Publish",
            Self::Detach => "Detach",
            Self::Status => "Status",
            Self::Extend(_) => "Extend",
            Self::MarkPaused(_) => "MarkPaused",
            Self::SetNetwork(_) => "SetNetwork",
            Self::Checkpoint => "Checkpoint",
            Self::Channel => "Channel",
            Self::Watch => "Watch",
            Self::Teardown => "Teardown",
            Self::Stop => "Stop",
        })
    }
}

/// A keeper's response to a [`KeeperRequest`].
#[derive(Debug, Serialize, Deserialize)]
pub enum KeeperResponse {
    /// The sandbox is running.
    Status(Status),
    /// The sandbox has ended.
    Ended(EndReason),
    /// The memory is in [`CHECKPOINT_FOLDER`], and the workload is not running: gVisor has exited, and a VM has resumed
    /// with its workload frozen. The saved agent was using this transport.
    #[serde(rename = "Saved")]
    CheckpointSaved(Transport),
    /// The sandbox runs again as it did before the checkpoint.
    Restored,
    /// Saving or restoring failed.
    #[serde(rename = "Trouble")]
    CheckpointFailed {
        /// What happened.
        report: String,
        /// Whether the runtime had to start afresh, with its files and none of its processes.
        restarted: bool,
    },
}

/// The state of a running sandbox.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The sandbox's descriptor, once the owner has published it.
    #[serde(rename = "record")]
    pub descriptor: Option<String>,
    /// When the lifetime ends.
    pub expires_at: SystemTime,
    /// Whether the workload is paused.
    pub paused: bool,
    /// Whether the runtime is stopped for a checkpoint or is a VM that is starting, so that the agent cannot answer.
    #[serde(rename = "halted")]
    pub is_silence_expected: bool,
    /// The network policy, if a client has changed it.
    #[serde(default, rename = "network")]
    pub network_policy: Option<String>,
}

/// Hides the network policy and the descriptor, which holds the sandbox's key and variables.
impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status")
            .field("expires_at", &self.expires_at)
            .field("paused", &self.paused)
            .field("is_silence_expected", &self.is_silence_expected)
            .finish_non_exhaustive()
    }
}

/// Why a sandbox ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum EndReason {
    /// A client asked for a teardown, or the keeper of a sandbox that is not persistent got SIGTERM.
    TornDown,
    /// A persistent sandbox was stopped: by a client, by SIGTERM or for being idle.
    Stopped,
    /// The owner exited, or dropped the sandbox.
    OwnerGone,
    /// The sandbox's lifetime ran out.
    Expired,
    /// The OOM killer killed the agent or the runtime.
    OutOfMemory,
    /// The layer could not be applied.
    #[serde(rename = "Refused")]
    LayerRejected(Failure),
    /// The runtime ended by itself, or the plan could not be carried out.
    Failed {
        /// What happened, with the end of the runtime's stderr.
        report: String,
    },
}

impl EndReason {
    /// The end of a sandbox whose folder is there, and whose keeper is not.
    pub fn keeper_killed() -> Self {
        let report = "the sandbox has ended, because its keeper was killed or its host restarted".into();
        Self::Failed { report }
    }
}

/// Encodes `value` as one line of JSON.
pub fn to_line(value: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// Reads the next line of JSON from `stream`, or returns `None` at its end. Safe to cancel.
///
/// `unread` keeps the bytes after that line, and must be passed to the next call.
pub async fn read_line<T: serde::de::DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    unread: &mut Vec<u8>,
) -> std::io::Result<Option<T>> {
    loop {
        if let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            return Ok(Some(serde_json::from_slice(unread.drain(..=end).as_slice())?));
        }
        if !matches!(stream.read_buf(unread).await, Ok(1..)) {
            return Ok(None);
        }
    }
}
