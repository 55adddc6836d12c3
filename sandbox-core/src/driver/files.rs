//! Requests about files.

use bytes::Bytes;

use crate::{Entry, GuestPath, Streamed};

/// An absolute path, and whose permissions apply to it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Location {
    /// The path.
    pub path: GuestPath,
    /// Who acts, if not the sandbox's user.
    pub user: Option<String>,
}

impl Location {
    /// `path` as `user` sees it.
    pub fn new(path: GuestPath, user: Option<String>) -> Self {
        Self { path, user }
    }
}

/// One step of a tree on the move.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum TreeItem {
    /// The next entry, relative to the tree's root. A folder comes before what it holds.
    Entry(Entry),
    /// More of the last entry, which is a file.
    Data(Bytes),
}

extensible! {
    /// Asks for a file's content, following links.
    ReadRequest(
        /// The file.
        at: Location,
    );

    /// Asks for a file to be replaced at once, following links and making its parents.
    WriteRequest(
        /// The file.
        at: Location,
        /// Its content. If this fails or the call is dropped, the old content stays.
        content: Streamed<Bytes>,
    ) {
        /// Its permission bits. Otherwise an existing file keeps its own, and a new one gets 644.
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
        /// Whether a folder's content goes too.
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
        /// Each value by its whole name.
        values: std::collections::BTreeMap<String, Vec<u8>>,
    );

    /// Asks for one of them to change.
    SetAttributeRequest(
        /// The file or folder.
        at: Location,
        /// Its whole name.
        name: String,
        /// Its value, or `None` to remove it if it is there.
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
