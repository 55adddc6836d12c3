//! The messages on an open stream. They travel as JSON, and nearly all go from the agent to a client.
//!
//! Every reply ends with [`Message::Done`], [`Message::Exit`], [`Message::TotalCpu`] or [`Message::Failed`], or is a
//! single message.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ByteString, Failure};
use crate::layer::Candidate;

/// A control message. Each [`Request`](super::Request) says which messages answer it.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The request was accepted, and its results follow.
    Ready,
    /// The request succeeded.
    Done,
    /// The request failed.
    Failed(Failure),
    /// The pid of a command's main process, or `None` if it could not start.
    Started(Option<u32>),
    /// The name of an extended attribute, whose value follows as data.
    Attribute(String),
    /// This many bytes of a command's output are no longer kept.
    Skipped(u64),
    /// A command's main process has ended.
    Exit(Exit),
    /// One command in a listing.
    Process {
        /// The command's [`Exec::id`](super::Exec::id).
        id: u64,
        /// The start of the command line.
        command: String,
        /// The pid of the main process, if it started.
        pid: Option<u32>,
        /// How the main process ended, if it has.
        exit: Option<Exit>,
    },
    /// A file, folder or link.
    Entry(Entry),
    /// In a scan: every path at or under this one is about to be reported.
    Subtree(ByteString),
    /// In a scan: a file whose content may have changed.
    ChangedFile {
        /// The file.
        entry: Entry,
        /// Whether the content follows as data.
        has_content: bool,
    },
    /// In a scan: this file's content, or this folder's entries, cannot be read.
    Unreadable(ByteString),
    /// The end of a scan.
    Cursor {
        /// The [`Scan::since`](super::Scan::since) for the next scan.
        cursor: u64,
        /// Whether the folder is watched.
        is_watched: bool,
    },
    /// An event in a watched folder.
    Change {
        /// What happened.
        kind: ChangeKind,
        /// The absolute path to which it happened.
        path: ByteString,
    },
    /// The workload is frozen.
    #[serde(rename = "Held")]
    Frozen {
        /// The default user's home folder, which the agent may have created.
        home: ByteString,
        /// The mount points whose content a layer will lack.
        #[serde(rename = "mounted")]
        mount_points: Vec<ByteString>,
        /// For a capture: the files that have a shared, writable mapping, if the agent could find them all.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mapped_files: Option<Vec<ByteString>>,
    },
    /// From the client: some of the paths to pack.
    Candidates(Vec<Candidate>),
    /// A pipe or socket at this path was left out of the layer.
    LeftOut(ByteString),
    /// A connection waits for the client's [`Request::Accept`](super::Request::Accept).
    #[serde(rename = "Knocked")]
    ConnectionWaiting,
    /// A lookup or a connection from the link waits for the client's [`Request::Accept`](super::Request::Accept).
    LinkWaiting,
    /// The workload asks whether this name exists.
    Lookup(String),
    /// The workload connects through the link.
    Connect {
        /// The name that the workload looked up, or else the address.
        host: String,
        /// The TCP port.
        port: u16,
    },
    /// One running process of the workload.
    #[serde(rename = "Live")]
    ProcessUsage {
        /// The pid in the sandbox.
        pid: u32,
        /// The start of the command line.
        command: String,
        /// The user and system CPU time.
        cpu: Duration,
        /// The resident memory in bytes.
        memory: u64,
    },
    /// The CPU time of the whole sandbox, including processes that have ended.
    #[serde(rename = "Cpu")]
    TotalCpu(Duration),
}

/// Hides command lines.
impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ready => write!(f, "Ready"),
            Self::Done => write!(f, "Done"),
            Self::Failed(failure) => write!(f, "Failed({failure:?})"),
            Self::Started(pid) => write!(f, "Started({pid:?})"),
            Self::Attribute(name) => write!(f, "Attribute({name:?})"),
            Self::Skipped(bytes) => write!(f, "Skipped({bytes})"),
            Self::Exit(exit) => write!(f, "{exit:?}"),
            Self::Process { id, .. } => write!(f, "Process {{ id: {id}, .. }}"),
            Self::Entry(entry) => write!(f, "{entry:?}"),
            Self::Subtree(path) => write!(f, "Subtree({path:?})"),
            Self::ChangedFile { entry, .. } => write!(f, "ChangedFile({entry:?})"),
            Self::Unreadable(path) => write!(f, "Unreadable({path:?})"),
            Self::Cursor { cursor, .. } => write!(f, "Cursor({cursor})"),
            Self::Change { kind, path } => write!(f, "Change({kind:?}, {path:?})"),
            Self::Frozen { .. } => write!(f, "Frozen {{ .. }}"),
            Self::Candidates(candidates) => write!(f, "Candidates({candidates:?})"),
            Self::LeftOut(path) => write!(f, "LeftOut({path:?})"),
            Self::ConnectionWaiting => write!(f, "ConnectionWaiting"),
            Self::LinkWaiting => write!(f, "LinkWaiting"),
            Self::Lookup(name) => write!(f, "Lookup({name:?})"),
            Self::Connect { host, port } => write!(f, "Connect({host:?}, {port})"),
            Self::ProcessUsage { pid, .. } => write!(f, "ProcessUsage {{ pid: {pid}, .. }}"),
            Self::TotalCpu(time) => write!(f, "TotalCpu({time:?})"),
        }
    }
}

/// The end of a command's main process.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Exit {
    /// How the process ended.
    pub outcome: Outcome,
    /// The time from the request to the end.
    pub duration: Duration,
}

/// How a command ended, or why it could not start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The process exited with this code.
    Exited(i32),
    /// The signal with this number killed the process.
    Signalled(i32),
    /// The agent killed the command at its timeout.
    TimedOut,
    /// The command was killed at the sandbox's memory limit.
    OutOfMemory,
    /// The program was not found.
    NoSuchProgram,
    /// The program was found, and could not be executed.
    NotExecutable,
    /// The working directory could not be entered.
    NoSuchCwd,
    /// The user does not exist, or the agent could not switch to that user.
    NoSuchUser,
    /// The sandbox is out of processes, memory or file descriptors.
    NoResources,
}

/// The metadata of a path.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The path, relative to the request's path.
    pub path: ByteString,
    /// The type of entry.
    pub kind: EntryKind,
    /// A file's size in bytes, and 0 for anything else.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// The owning user.
    pub uid: u32,
    /// The owning group.
    pub gid: u32,
    /// The modification time, as seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
}

/// The type of an [`Entry`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link to this target.
    Symlink(ByteString),
    /// A pipe, a socket or a device.
    Special,
}

/// What happened to a path in a watched folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// The path was created, or something was moved to it.
    Created,
    /// The path's content or metadata changed.
    Modified,
    /// The path was removed or moved away.
    Removed,
    /// The inotify queue overflowed, so events were lost.
    Overflowed,
}
