//! What file calls report.

use std::time::SystemTime;

use crate::GuestPath;

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Symlink,
    /// A socket, a named pipe or a device.
    Special,
}

/// Facts about a path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// What it is.
    pub kind: FileKind,
    /// A file's length in bytes, and 0 for anything else.
    pub size: u64,
    /// Its permission bits, such as `0o644`.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When its content last changed.
    pub modified: SystemTime,
    /// Where a link points.
    pub link_target: Option<GuestPath>,
}

impl Metadata {
    /// An empty `kind` of thing that root made just now.
    pub fn new(kind: FileKind, mode: u32) -> Self {
        Self {
            kind,
            size: 0,
            mode,
            uid: 0,
            gid: 0,
            modified: SystemTime::now(),
            link_target: None,
        }
    }
}

/// Something in a folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its path from the folder that was listed or copied.
    pub path: GuestPath,
    /// What it is.
    pub metadata: Metadata,
}

impl Entry {
    /// `path` with its `metadata`.
    pub fn new(path: GuestPath, metadata: Metadata) -> Self {
        Self { path, metadata }
    }
}

/// How a path changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WatchKind {
    /// It was made, or moved here.
    Created,
    /// Its content or metadata changed.
    Modified,
    /// It was deleted, or moved away.
    Removed,
    /// Changes under it came faster than they were read, and some are lost. List it again.
    Overflowed,
}

/// A change that [`Files::watch`](crate::Files::watch) saw.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct WatchEvent {
    /// What happened.
    pub kind: WatchKind,
    /// To what, as an absolute path.
    pub path: GuestPath,
}

impl WatchEvent {
    /// `kind` happened to `path`.
    pub fn new(kind: WatchKind, path: GuestPath) -> Self {
        Self { kind, path }
    }
}

/// What copying a tree did.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// Files, folders and links copied. Each name of a hard-linked file is a copy of its own.
    pub entries: u64,
    /// Bytes of file content.
    pub bytes: u64,
    /// The first 1,000 sockets, named pipes and devices, which cannot be copied.
    pub skipped: Vec<GuestPath>,
}

impl Transfer {
    /// Counts `entry`, and says whether it can be copied.
    pub(super) fn admit(&mut self, entry: &Entry) -> bool {
        let copyable = entry.metadata.kind != FileKind::Special;
        if copyable {
            self.entries += 1;
        } else if self.skipped.len() < 1000 {
            self.skipped.push(entry.path.clone());
        }
        copyable
    }
}
