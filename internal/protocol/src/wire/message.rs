//! Requests and messages, which travel as JSON.
//!
//! Requests refuse unknown fields, so an older agent never ignores a newer option. Every reply
//! ends with [`Message::Done`], [`Message::Exit`] or [`Message::Failed`], or is a single message.

#![allow(missing_docs, reason = "the fields mirror the documented types of sandkit-core")]

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Raw;
use crate::layer::Candidate;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Request {
    /// Answered by `Done` if the agent could set the sandbox up.
    Check,
    /// For an agent with no keeper: makes at least this much of the lifetime remain.
    Extend(Duration),
    /// For an agent with no keeper: outlive the owner's channel.
    Detach,
    /// For an agent in a pod: its owner lives, and will say so again within this long.
    Renew(Duration),
    /// For an agent with no keeper: exit.
    End,
    /// From a keeper: a client's whole connection follows as this stream's data.
    Tunnel,
    /// From a keeper: the sandbox is this many bytes over its memory limit.
    FreeMemory(u64),
    /// Stops the workload, and refuses calls on it until `Resume`.
    Pause,
    Resume,
    /// Stops the workload until this stream closes. Answered by `Held`.
    Hold {
        /// If its memory is about to be saved, what the runtime can save. Anything else is refused.
        checkpoint: Option<Saves>,
    },
    /// The same, and then candidates follow on the stream, and are answered by a layer as data.
    Pack,
    /// The same, from a disk that only the agent can read.
    PackOwn(Part),
    /// Answered by the command's output. One that is not tied gets `Started` first.
    Exec(Exec),
    /// Something about the command with this id.
    Process {
        id: u64,
        call: ProcessCall,
    },
    /// Answered by a `Process` for each command.
    Processes,
    /// Answered by `Ready` once connected to this port. Then data flows each way until its `End`.
    Dial(u16),
    /// Answered by `Ready`, then by `Knocked` for each connection to this door that this client is to carry.
    Listen(Door),
    /// Takes the oldest of those. Data flows each way until its `End`.
    Take(Door),
    /// Opens the proxy's door, and points new commands at it.
    Proxy(Proxy),
    /// Answered by a `Live` for each process, and then by `Cpu`.
    Usage,
    /// Something about a path.
    File {
        path: Raw,
        user: Option<String>,
        call: FileCall,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// Chosen by the host, which so needs no answer before it can name the command.
    pub id: u64,
    pub argv: Vec<Raw>,
    pub cwd: Raw,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub open_stdin: bool,
    pub timeout: Option<Duration>,
    pub terminal: Option<WindowSize>,
    /// Whether closing the stream early kills the command's tree.
    pub tied: bool,
}

/// A port on which the agent accepts connections for the host to carry outward.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Door {
    /// The proxy's, which all clients share.
    Proxy,
    Port(u16),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// For each command. [`Proxy::URL`] stands for the proxy's.
    pub variables: BTreeMap<String, String>,
    /// A certificate to keep at [`Proxy::AUTHORITIES`], after the image's own.
    pub authority: Option<String>,
    /// A connection whose command's client has left goes to the client for which this is highest.
    pub rank: usize,
}

impl Proxy {
    pub const URL: &str = "PROXY";
    /// In memory, so that no diff or snapshot of files has it.
    pub const AUTHORITIES: &str = "/dev/shm/.sandkit-authorities.pem";
}

/// One side of an overlay.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Part {
    Changes,
    Image,
}

/// What some runtimes can save, and others fail at.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Saves {
    /// Files that are deleted and still in use.
    pub deleted_files: bool,
    /// TCP sockets in an epoll set.
    pub polled_tcp: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ProcessCall {
    /// Answered by `Ready`, then by the output.
    Attach {
        offset: u64,
    },
    Wait,
    /// Data for stdin follows on the stream. With `close`, stdin ends after it.
    Write {
        close: bool,
    },
    /// The whole of stdin follows on the stream. If that is cut, the command is killed.
    Supply,
    Resize(WindowSize),
    Signal(i32),
    Kill,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum FileCall {
    /// Answered by `Ready`, then by data.
    Read,
    /// The data follows on the stream. Nothing changes unless `End` arrives.
    Write {
        mode: Option<u32>,
    },
    /// Answered by one `Entry`.
    Stat,
    /// Answered by `Ready`, then by entries.
    List,
    /// Answered by `Ready`, then by an `Attribute` and its value as data for each.
    Attributes,
    SetAttribute {
        name: String,
        value: Option<Raw>,
    },
    Mkdir,
    Rename {
        to: Raw,
    },
    Remove {
        recursive: bool,
    },
    /// Answered by `Ready`, then by changes.
    Watch,
    /// Entries follow on the stream, each file with its data.
    Upload {
        keep_owners: bool,
    },
    /// Answered by `Ready`, then by entries and data.
    Download,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Ready,
    Done,
    Failed(Failure),
    /// The main process's pid, unless it could not start.
    Started(Option<u32>),
    Attribute(String),
    Skipped(u64),
    Exit(Exit),
    Process {
        id: u64,
        command: String,
        pid: Option<u32>,
        exit: Option<Exit>,
    },
    Entry(Entry),
    Change {
        kind: ChangeKind,
        path: Raw,
    },
    /// The workload is stopped. These are the home that the agent may have made, and the mounts that it sees.
    Held {
        home: Raw,
        mounted: Vec<Raw>,
    },
    Candidates(Vec<Candidate>),
    LeftOut(Raw),
    Knocked,
    Live {
        pid: u32,
        command: String,
        cpu: Duration,
        memory: u64,
    },
    Cpu(Duration),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    pub outcome: Outcome,
    pub duration: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    OutOfMemory,
    NoSuchProgram,
    NotExecutable,
    NoSuchCwd,
    NoSuchUser,
    NoResources,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub path: Raw,
    pub kind: EntryKind,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    File,
    Folder,
    Symlink(Raw),
    Special,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    Created,
    Modified,
    Removed,
    Overflowed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    pub path: Option<Raw>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    InvalidInput,
    Unsupported,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    NotAFolder,
    IsAFolder,
    FolderNotEmpty,
    ReadOnly,
    StorageFull,
    StdinClosed,
    PortClosed,
    Paused,
    InvalidLayer,
    MixedOwners,
    Other,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            path: None,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match cause.kind() {
            Io::InvalidInput | Io::InvalidFilename => FailureKind::InvalidInput,
            Io::NotFound => FailureKind::NotFound,
            Io::AlreadyExists => FailureKind::AlreadyExists,
            Io::PermissionDenied => FailureKind::PermissionDenied,
            Io::NotADirectory => FailureKind::NotAFolder,
            Io::IsADirectory => FailureKind::IsAFolder,
            Io::DirectoryNotEmpty => FailureKind::FolderNotEmpty,
            Io::ReadOnlyFilesystem => FailureKind::ReadOnly,
            Io::StorageFull | Io::QuotaExceeded => FailureKind::StorageFull,
            _ => FailureKind::Other,
        };
        let message = cause.to_string();
        Self::new(kind, message.split(" (os error").next().unwrap_or_default())
    }
}

impl From<super::Fault> for Failure {
    fn from(fault: super::Fault) -> Self {
        Self::new(FailureKind::Other, fault.to_string())
    }
}
