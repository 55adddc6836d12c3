//! Requests about files.

use std::fmt;

use bytes::Bytes;

use crate::redact::Redacted;
use crate::{Entry, GuestPath, Streamed};

/// An absolute path, and whose permissions apply to it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Location {
    /// The path.
    pub path: GuestPath,
    /// The user whose permissions apply, if not the sandbox's user.
    pub user: Option<String>,
    /// Whether the call is part of sandkit's own work, such as keeping a session's state. Middleware skips such calls.
    pub is_internal: bool,
    /// Whether sandkit reads the path for its own purposes, as for a save. A record leaves such calls out.
    pub(crate) is_bookkeeping: bool,
}

impl Location {
    /// `path` as `user` sees it.
    pub fn new(path: GuestPath, user: Option<String>) -> Self {
        Self {
            path,
            user,
            is_internal: false,
            is_bookkeeping: false,
        }
    }
}

/// One item of a folder tree that is being uploaded or downloaded.
#[derive(Clone)]
#[non_exhaustive]
pub enum TreeItem {
    /// The next entry, relative to the tree's root. A folder comes before what it holds.
    Entry(Entry),
    /// The next chunk of the last entry's content. That entry is a file.
    Data(Bytes),
}

impl fmt::Debug for TreeItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Entry(entry) => f.debug_tuple("Entry").field(entry).finish(),
            Self::Data(data) => f.debug_tuple("Data").field(&Redacted::new(data)).finish(),
        }
    }
}

extensible! {
    /// Asks for a file's content, following links.
    ReadRequest(
        /// The file.
        at: Location,
    );

    /// Asks for a file to be replaced atomically, following links and creating its parents.
    WriteRequest(
        /// The file.
        at: Location,
        /// The new content. If this stream fails or the call is dropped, the old content stays.
        content: Streamed<Bytes>,
    ) {
        /// The permission bits. Without them, an existing file keeps its own, and a new file gets 644.
        mode: Option<u32>,
    };

    /// Asks about a path, without following a link at its end.
    StatRequest(
        /// The path.
        at: Location,
    );

    /// Asks for a folder's entries, in any order.
    ReadDirRequest(
        /// The folder.
        at: Location,
    );

    /// Asks for a folder and its parents to exist.
    MkdirRequest(
        /// The folder.
        at: Location,
    );

    /// Asks for a move, which replaces a file or an empty folder at the target.
    RenameRequest(
        /// The source.
        at: Location,
        /// The absolute target.
        to: GuestPath,
    );

    /// Asks for a removal, which never follows a link.
    RemoveRequest(
        /// The path.
        at: Location,
    ) {
        /// Whether a folder's contents are removed too.
        recursive: bool,
    };

    /// Asks for the changes under a folder, at any depth. The reply means that watching has begun.
    WatchRequest(
        /// The folder.
        at: Location,
    );

    /// Asks for a path's extended attributes under `user.`, following links.
    AttributesRequest(
        /// The file or folder.
        at: Location,
    );

    /// A path's extended attributes.
    Attributes(
        /// Each value by its full name, including `user.`.
        values: std::collections::BTreeMap<String, Vec<u8>>,
    );

    /// Asks for an extended attribute to be set or removed.
    SetAttributeRequest(
        /// The file or folder.
        at: Location,
        /// The attribute's full name, including `user.`.
        name: String,
        /// The new value, or `None` to remove the attribute if it exists.
        value: Option<Vec<u8>>,
    );

    /// Asks for a tree to be merged into a folder, which is made if missing.
    UploadRequest(
        /// The folder.
        at: Location,
        /// The tree.
        items: Streamed<TreeItem>,
    ) {
        /// Whether each entry gets the owner that it names. Set only with
        /// [`SeveralUsers`](crate::Capability::SeveralUsers), and as root.
        keep_owners: bool,
    };

    /// Asks for the tree under a folder.
    DownloadRequest(
        /// The folder.
        at: Location,
    );
}
