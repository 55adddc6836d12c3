//! What a client and a keeper say to each other, as lines of JSON.
//!
//! The owner starts the keeper with a socket as its stdin, the *lifeline*. It sends a [`Plan`],
//! then [`Call::Publish`], and perhaps [`Call::Detach`]. When the lifeline closes before that,
//! however the owner ended, the keeper ends the sandbox. Any client can make one [`Call`] on each
//! connection to the socket in the sandbox's folder.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::boot::Boot;
use crate::wire::Raw;

/// The keeper's socket, in the sandbox's folder.
pub const SOCKET: &str = "keeper.sock";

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
    /// The runtime's command line, which must end by running the agent on the same stdin.
    pub argv: Vec<Raw>,
    /// The agent's settings.
    pub boot: Boot,
    /// How long the sandbox may live.
    pub lifetime: Duration,
}

/// Something to make, at a path relative to the sandbox's folder.
#[derive(Debug, Serialize, Deserialize)]
pub enum Content {
    /// A folder.
    Folder(Raw),
    /// A file with this text.
    File(Raw, String),
    /// A symbolic link to this target.
    Link(Raw, Raw),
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
}

/// A running sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// What the owner published, once it has.
    pub record: Option<String>,
    /// When the lifetime ends.
    pub expires_at: SystemTime,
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
