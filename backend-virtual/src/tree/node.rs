//! The nodes of a tree (files, folders, symlinks and devices), and the errors that operations on them give.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::SystemTime;

pub(crate) type Inode = u64;
/// A folder's entries, sorted by name.
pub(super) type Names = BTreeMap<Vec<u8>, Inode>;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) content: Content,
    pub(crate) mode: u32,
    pub(crate) modified: SystemTime,
    /// The number of hard links to the node.
    pub(crate) links: u32,
}

/// What a node holds. Clones of a tree share the data behind each `Arc` until one of them changes it.
#[derive(Clone)]
pub(crate) enum Content {
    File(Arc<Vec<u8>>),
    Folder(Arc<Names>),
    Link(Arc<[u8]>),
    Device(Device),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Device {
    Null,
    Zero,
    Random,
}

impl Node {
    pub(crate) fn new(content: Content, mode: u32) -> Self {
        Self {
            content,
            mode,
            modified: SystemTime::now(),
            links: 0,
        }
    }

    pub(crate) fn file(data: Vec<u8>, mode: u32) -> Self {
        Self::new(Content::File(data.into()), mode)
    }

    pub(crate) fn folder(mode: u32) -> Self {
        Self::new(Content::Folder(Arc::default()), mode)
    }

    pub(crate) fn link(target: &[u8]) -> Self {
        Self::new(Content::Link(target.into()), 0o777)
    }

    pub(crate) fn size(&self) -> u64 {
        match &self.content {
            Content::File(data) => data.len() as u64,
            Content::Link(target) => target.len() as u64,
            Content::Folder(_) | Content::Device(_) => 0,
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.names().is_ok()
    }

    /// The node's entries. Fails unless the node is a folder.
    pub(crate) fn names(&self) -> Result<&Names> {
        if let Content::Folder(names) = &self.content {
            Ok(names)
        } else {
            Err(linux_error(ErrorKind::NotADirectory))
        }
    }
}

/// An I/O error with the message that Linux gives for `kind`, on every host system.
pub(crate) fn linux_error(kind: ErrorKind) -> Error {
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
