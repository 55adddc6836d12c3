//! The requests with which workspaces and tools have a whole tree examined inside the sandbox.
//!
//! Both requests only save time: where a driver lacks them, the caller gets the same result from ordinary file calls.
//! They are no part of the API, and are exported from [`internal`](crate::internal).

use bytes::Bytes;

use super::Location;
use crate::{Entry, GuestPath};

/// How hard a scan looks for changes. Each level includes the ones before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Thoroughness {
    /// In a watched tree, only the paths for which the kernel has reported an event. Otherwise as `Metadata`.
    #[default]
    Events,
    /// Files that a process has mapped for writing count as changed, since such writes cause no event.
    Mappings,
    /// Every path's metadata is read, which also finds a write through a hard link outside the tree.
    Metadata,
    /// Every file counts as changed.
    Content,
}

/// One item of a scan's reply. Paths are relative to the scanned folder, which is the empty path.
pub enum ScanItem {
    /// The reply has an item for every path that exists at or under this one.
    Subtree(GuestPath),
    /// A path. A folder comes before what it holds.
    Entry(Entry, FileContent),
    /// The next chunk of the last entry's content.
    Data(Bytes),
    /// The content of this file, or the entries of this folder, cannot be read.
    Unreadable(GuestPath),
    /// The last item of a driver that can tell what changes from now on.
    Cursor {
        /// The `since` for the next scan.
        cursor: u64,
        /// Whether the next scan can go by events.
        is_watched: bool,
    },
}

/// What a scan says about a file's content.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileContent {
    /// The driver knows of no change.
    Unchanged,
    /// The content may have changed, and is not in the reply.
    Changed,
    /// The content follows as `Data`.
    Follows,
}

/// Shows no path and no content.
impl std::fmt::Debug for ScanItem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ScanItem").finish_non_exhaustive()
    }
}

extensible! {
    /// Asks what has changed under a folder. A path that is no folder is reported as an empty tree.
    ScanRequest(
        /// The folder.
        at: Location,
    ) {
        /// The cursor of the last scan whose reply the caller has stored. Without one, the reply lists every path.
        since: Option<u64>,
        /// How hard to look.
        thoroughness: Thoroughness,
        /// Whether the reply may include the content of changed files.
        with_content: bool,
        /// Whether the tree is large enough to be worth watching from now on.
        watch: bool,
        /// Relative paths to leave out.
        skipped: Vec<GuestPath>,
        /// Relative paths that count as changed.
        recheck: Vec<GuestPath>,
        /// Whether the folder has many files, and a lasting workspace keeps its versions. A record then lists none of them.
        is_large_workspace: bool,
    };

    /// Asks for a listing or a search. The reply is the answer's text.
    FindRequest(
        /// The work folder.
        at: Location,
        /// The path at which the query starts, for the record.
        root: GuestPath,
        /// A query of the crate sandkit-find, as JSON.
        query: String,
    );
}
