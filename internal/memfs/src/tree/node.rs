//! The nodes of a tree (files, folders, symlinks and devices), and the errors that operations on them give.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::SystemTime;

/// A node's number in its tree.
pub type Inode = u64;
/// A folder's entries, sorted by name.
pub(super) type Names = BTreeMap<Vec<u8>, Inode>;

/// A file, folder, symlink or device.
#[derive(Debug, Clone)]
pub struct Node {
    /// What the node holds.
    pub content: Content,
    /// The permission bits.
    pub mode: u32,
    /// When the content last changed.
    pub modified: SystemTime,
    /// The number of hard links to the node.
    pub links: u32,
}

/// What a node holds. Clones of a tree share the data behind each `Arc` until one of them changes it.
#[derive(Debug, Clone)]
pub enum Content {
    /// A file's bytes.
    File(Arc<Vec<u8>>),
    /// A folder's entries.
    Folder(Arc<Names>),
    /// A symlink's target.
    Link(Arc<[u8]>),
    /// A device.
    Device(Device),
}

/// A character device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// `/dev/null`.
    Null,
    /// `/dev/zero`.
    Zero,
    /// `/dev/random` and `/dev/urandom`.
    Random,
}

impl Node {
    /// A node that is in no folder yet, and was modified now.
    pub fn new(content: Content, mode: u32) -> Self {
        Self {
            content,
            mode,
            modified: SystemTime::now(),
            links: 0,
        }
    }

    /// A regular file.
    pub fn file(data: Vec<u8>, mode: u32) -> Self {
        Self::new(Content::File(data.into()), mode)
    }

    /// An empty folder.
    pub fn folder(mode: u32) -> Self {
        Self::new(Content::Folder(Arc::default()), mode)
    }

    /// A symlink to `target`.
    pub fn link(target: &[u8]) -> Self {
        Self::new(Content::Link(target.into()), 0o777)
    }

    /// The length of a file's content or of a symlink's target.
    pub fn size(&self) -> u64 {
        match &self.content {
            Content::File(data) => data.len() as u64,
            Content::Link(target) => target.len() as u64,
            Content::Folder(_) | Content::Device(_) => 0,
        }
    }

    /// Whether the node is a folder.
    pub fn is_folder(&self) -> bool {
        self.names().is_ok()
    }

    /// The node's entries. Fails unless the node is a folder.
    pub fn names(&self) -> Result<&Names> {
        if let Content::Folder(names) = &self.content {
            Ok(names)
        } else {
            Err(linux_error(ErrorKind::NotADirectory))
        }
    }
}

/// An I/O error with the message that Linux gives for `kind`, on every host system.
pub fn linux_error(kind: ErrorKind) -> Error {
    let message = match kind {
        ErrorKind::NotFound => "No such file or directory",
        ErrorKind::AlreadyExists => "File exists",
        ErrorKind::NotADirectory => "Not a directory",
        ErrorKind::IsADirectory => "Is a directory",
        ErrorKind::DirectoryNotEmpty => "Directory not empty",
        ErrorKind::InvalidFilename => "File name too long",
        _ => "Invalid argument",
    };
    Error::new(kind, message)
}
