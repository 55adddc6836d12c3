//! What a client and a keeper say to each other, as lines of JSON.
//!
//! The owner starts the keeper with a socket as its stdin, the *lifeline*. It sends a [`Plan`]
//! as a parcel, with the file of any layer to apply, then [`Call::Publish`], and perhaps [`Call::Detach`]. When the lifeline closes before that,
//! however the owner ended, the keeper ends the sandbox. Any client can make one [`Call`] on each
//! connection to the socket in the sandbox's folder.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::boot::Boot;
use crate::layer::Restore;
use crate::machine::Machine;
use crate::wire::{Failure, Raw};

/// The keeper's socket, in the sandbox's folder.
pub const SOCKET: &str = "keeper.sock";
/// Where a runtime saves its memory and restores it from, in the sandbox's folder.
pub const CHECKPOINT: &str = "checkpoint";

/// Everything that the keeper makes, runs and later removes. Since the keeper makes it all, a
/// client that stops at any moment leaves nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The sandbox's own folder.
    pub folder: Raw,
    /// What to put in it, in order.
    pub contents: Vec<Content>,
    /// A cached image to hold a shared lock on, which keeps it from being pruned.
    pub image: Option<Raw>,
    /// The cgroups for the runtime to run in.
    pub cgroups: Vec<Cgroup>,
    /// The cgroup file that counts out-of-memory kills.
    pub oom_counter: Option<Raw>,
    /// What takes the place of the kernel's killer.
    pub memory_watch: Option<MemoryWatch>,
    /// The runtime's command line, which must end by running the agent on the same stdin and stdout.
    /// Every command runs in the sandbox's folder.
    pub argv: Vec<Raw>,
    /// How clients reach the agent.
    pub transport: Transport,
    /// How the runtime saves its memory, if it can.
    pub checkpoints: Option<Checkpoints>,
    /// How to run the runtime, if that is a virtual machine's monitor.
    pub machine: Option<Machine>,
    /// The agent's settings.
    pub boot: Boot,
    /// How long the sandbox may live.
    pub lifetime: Duration,
}

/// How clients reach the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// The keeper passes it their sockets, and is never in the path of a call.
    Handover,
    /// The keeper carries them all over its stdin.
    TunnelOnStdin,
    /// The same, for a clone of a sandbox that used the other.
    TunnelOnStdout,
    /// The keeper carries them all over vsock.
    Vsock,
}

/// The commands around a checkpoint, which ends the runtime.
#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoints {
    /// Saves the memory in [`CHECKPOINT`].
    pub save: Vec<Raw>,
    /// Runs the runtime from there.
    pub restore: Vec<Raw>,
    /// Runs it afresh on the same files, when one of those has failed.
    pub restart: Vec<Raw>,
    /// What a runtime that has ended leaves in the way of the next, in the sandbox's folder.
    pub stale: Vec<Raw>,
}

/// A memory limit that the keeper and the agent enforce, below the cgroup's own.
#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryWatch {
    /// The cgroup's `memory.stat`.
    pub statistics: Raw,
    /// What the workload may use.
    pub limit: u64,
    /// What the runtime may use besides.
    pub allowance: u64,
}

/// The first argument of the role `root`, which then runs the rest of its arguments.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Root {
    /// The folder that will be the sandbox's root.
    pub target: Raw,
    /// Whether to make the namespaces for mounting, which the caller otherwise has.
    pub own_namespaces: bool,
    /// What to mount on it.
    pub overlay: Option<Overlay>,
    /// How to apply the layer that came with the plan.
    pub restore: Option<Restore>,
    /// Where the runtime will mount things, free of links. The layer may not redirect them.
    pub mounted: Vec<Raw>,
    /// Whether to make [`TMP_HOLDER`](crate::boot::TMP_HOLDER).
    pub hold_tmp: bool,
}

/// The folders of an overlay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overlay {
    /// The image.
    pub lower: Raw,
    /// What the sandbox writes.
    pub upper: Raw,
    /// The kernel's scratch.
    pub work: Raw,
}

/// Something to make, at a relative path.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Content {
    /// A folder.
    Folder(Raw),
    /// A file with this text.
    File(Raw, String),
    /// A symbolic link to this target.
    Link(Raw, Raw),
    /// A hard link to this file, or else a copy of it.
    Copy(Raw, Raw),
    /// A copy of this file that can be written, with its holes.
    Duplicate(Raw, Raw),
}

impl Content {
    /// The same, inside `folder`.
    #[must_use]
    pub fn under(mut self, folder: &str) -> Self {
        let (Self::Folder(name)
        | Self::File(name, _)
        | Self::Link(name, _)
        | Self::Copy(name, _)
        | Self::Duplicate(name, _)) = &mut self;
        name.0 = [folder.as_bytes(), b"/", &name.0].concat();
        self
    }
}

/// A cgroup to make and join.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// Its folder.
    pub path: Raw,
    /// Files in it and their values, written in order.
    pub settings: Vec<(String, String)>,
    /// The same, for files that a kernel may lack.
    pub optional_settings: Vec<(String, String)>,
    /// The file through which a process joins.
    pub join_file: String,
}

/// A client's request.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Lifeline only: the sandbox is ready, and this record describes it to other clients.
    Publish(String),
    /// Lifeline only: outlive the owner. Has no answer.
    Detach,
    /// Asks for the status.
    Status,
    /// Makes at least this much time remain, and asks for the status.
    Extend(Duration),
    /// Notes whether the agent has been paused, and asks for the status.
    MarkPaused(bool),
    /// Keeps a new network policy for the clients, and asks for the status.
    SetNetwork(String),
    /// Saves the runtime's memory. After [`Answer::Saved`], a byte or a hang-up has it restored.
    Checkpoint,
    /// Hands this connection to the agent. What follows on it is the agent's protocol.
    Channel,
    /// Asks to be told when the sandbox ends.
    Watch,
    /// Ends the sandbox. The connection closes once everything is removed.
    Teardown,
}

/// A keeper's answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The sandbox runs.
    Status(Status),
    /// The sandbox has ended.
    Ended(Ending),
    /// Its memory is in [`CHECKPOINT`], with this as the agent's way in, and nothing runs.
    Saved(Transport),
    /// It runs again as it did.
    Restored,
    /// Saving or restoring failed.
    Trouble {
        /// What happened.
        report: String,
        /// Whether the runtime had to start afresh, with its files and none of its processes.
        restarted: bool,
    },
}

/// A running sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// What the owner published, once it has.
    pub record: Option<String>,
    /// When the lifetime ends.
    pub expires_at: SystemTime,
    /// Whether its workload is paused.
    pub paused: bool,
    /// Whether it is stopped for a checkpoint.
    pub halted: bool,
    /// The network policy, if a client has changed it.
    #[serde(default)]
    pub network: Option<String>,
}

/// Why a sandbox ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ending {
    /// A client, or a signal to the keeper, asked for it.
    TornDown,
    /// Its owner ended or dropped it.
    OwnerGone,
    /// Its lifetime ran out.
    Expired,
    /// The kernel killed its agent or runtime at the memory limit.
    OutOfMemory,
    /// The layer could not be applied.
    Refused(Failure),
    /// The runtime ended by itself, or the plan could not be carried out.
    Failed {
        /// What happened, with the end of the runtime's stderr.
        report: String,
    },
}

/// `value` as one line.
pub fn to_line(value: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// The next line of JSON on `stream`, or `None` at its end. Safe to cancel.
pub async fn read_line<T: serde::de::DeserializeOwned>(
    stream: &mut (impl tokio::io::AsyncRead + Unpin),
    unread: &mut Vec<u8>,
) -> std::io::Result<Option<T>> {
    loop {
        if let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            return Ok(Some(serde_json::from_slice(unread.drain(..=end).as_slice())?));
        }
        if !matches!(tokio::io::AsyncReadExt::read_buf(stream, unread).await, Ok(1..)) {
            return Ok(None);
        }
    }
}
