//! The values that file calls return.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::GuestPath;

const MAX_SKIPPED_PATHS: usize = 1000;

/// The type of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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

/// A file's type, size, permissions, owner and modification time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metadata {
    /// The type of the file.
    pub kind: FileKind,
    /// A file's length in bytes, and 0 for anything else.
    pub size: u64,
    /// The permission bits, such as `0o644`.
    pub mode: u32,
    /// The owner's user id.
    pub uid: u32,
    /// The group id.
    pub gid: u32,
    /// When the content last changed.
    #[serde(with = "crate::serialized::timestamp")]
    pub modified: SystemTime,
    /// Where a link points.
    pub link_target: Option<GuestPath>,
}

impl Metadata {
    /// Metadata with a size of 0, root as the owner, and the present as the modification time.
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

/// A file, folder or link in a folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The path, relative to the folder that was listed or copied.
    pub path: GuestPath,
    /// The entry's metadata.
    pub metadata: Metadata,
}

impl Entry {
    /// `path` with its `metadata`.
    pub fn new(path: GuestPath, metadata: Metadata) -> Self {
        Self { path, metadata }
    }
}

/// How a path changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WatchKind {
    /// The path was created, or something was moved to it.
    Created,
    /// The path's content or metadata changed.
    Modified,
    /// The path was deleted, or moved away.
    Removed,
    /// Changes under the path came faster than they were read, and some are lost. List the folder again.
    Overflowed,
}

/// A change that [`Files::watch`](crate::Files::watch) saw.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WatchEvent {
    /// What happened.
    pub kind: WatchKind,
    /// The absolute path that changed.
    pub path: GuestPath,
}

impl WatchEvent {
    /// `kind` happened to `path`.
    pub fn new(kind: WatchKind, path: GuestPath) -> Self {
        Self { kind, path }
    }
}

/// A summary of an upload or a download of a tree.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transfer {
    /// Files, folders and links copied. Each name of a hard-linked file is a copy of its own.
    pub entries: u64,
    /// Bytes of file content.
    pub bytes: u64,
    /// The first 1,000 sockets, named pipes and devices, which cannot be copied.
    pub skipped: Vec<GuestPath>,
    /// For an upload, the first 1,000 `.git` files that name a repository which was not copied with them. git will not
    /// work in their folders, each of which is a linked worktree or a submodule.
    pub orphaned_git_files: Vec<GuestPath>,
    /// For an upload, how many paths its [rules](crate::Upload) left out. An ignored folder counts as one.
    pub ignored: u64,
}

impl Transfer {
    pub(super) fn note_orphaned_git_file(&mut self, path: GuestPath) {
        if self.orphaned_git_files.len() < MAX_SKIPPED_PATHS {
            self.orphaned_git_files.push(path);
        }
    }

    /// Counts `entry`, and says whether it can be copied.
    pub(super) fn count_if_copyable(&mut self, entry: &Entry) -> bool {
        let is_copyable = entry.metadata.kind != FileKind::Special;
        if is_copyable {
            self.entries += 1;
        } else if self.skipped.len() < MAX_SKIPPED_PATHS {
            self.skipped.push(entry.path.clone());
        }
        is_copyable
    }
}
