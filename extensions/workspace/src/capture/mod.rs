//! Finds how a sandbox's work folder differs from a tree, and stages the new content. The reads run as the sandbox's
//! user, so a symlink cannot expose a file that the workload could not read.
//!
//! One scan inside the sandbox reports the changes. Where the backend has no scan, `fallback` gives the same items by
//! ordinary file calls. `comparison` turns the items into a delta.

mod comparison;
mod fallback;

use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkit_core::internal::{Thoroughness, scan};
use sandkit_core::{ErrorKind, GuestPath, Result, SandboxId};
use serde::{Deserialize, Serialize};

use self::comparison::Comparison;
use crate::left_out::LeftOut;
use crate::node::{Node, Timestamp};
use crate::objects::Staging;
use crate::tree::{Tree, TreeDelta};
use crate::work_folder::WorkFolder;

/// A smaller tree is quick to scan whole, and inotify instances are few.
const MIN_WATCHED_PATHS: usize = 200;
/// With more paths to look at again, the next scan starts afresh.
const MAX_RECHECKED_PATHS: usize = 1000;

/// Where the last scan left off. Apart from `recheck`, the sandbox then had the latest version's files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScanCursor {
    pub(crate) sandbox: SandboxId,
    cursor: u64,
    pub(crate) is_watched: bool,
    recheck: Vec<GuestPath>,
}

/// What a capture starts from.
pub(crate) struct EarlierSave<'a> {
    /// A path that is left out keeps its content from here.
    pub(crate) tree: &'a Tree,
    pub(crate) cursor: Option<&'a ScanCursor>,
    /// On a backend with no scan, a file with a later mtime is read again even if its size and mtime are unchanged. The
    /// file may have been written again within the same tick of the file system's clock.
    pub(crate) settled_before: Timestamp,
}

impl<'a> EarlierSave<'a> {
    pub(crate) fn without_cursor(tree: &'a Tree) -> Self {
        Self {
            tree,
            cursor: None,
            settled_before: Timestamp::default(),
        }
    }

    fn is_worth_watching(&self) -> bool {
        self.tree.len() >= MIN_WATCHED_PATHS
    }
}

pub(crate) struct Captured {
    pub(crate) delta: TreeDelta,
    pub(crate) left_out: LeftOut,
    pub(crate) cursor: Option<ScanCursor>,
    /// Whether storing `cursor` and the time would spare the next capture any work, even if `delta` is empty.
    pub(crate) has_advanced: bool,
}

impl WorkFolder {
    /// A work folder that is missing reads as empty.
    pub(crate) async fn capture(
        &self,
        staging: &Arc<Staging>,
        earlier: &EarlierSave<'_>,
        thoroughness: Thoroughness,
    ) -> Result<Captured> {
        let mut comparison = Comparison::new(earlier.tree, None, staging);
        // Without a cursor, a scan cannot tell which files have changed.
        let scan_thoroughness = if earlier.cursor.is_some() {
            thoroughness
        } else {
            Thoroughness::Content
        };
        match self.scan(earlier, scan_thoroughness, &mut comparison).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                comparison = self.compare_by_file_calls(staging, earlier, thoroughness).await?;
            }
            scanned => scanned?,
        }
        comparison.finish(self).await?;
        let cursor = self.cursor_after(&comparison, comparison.left_out.paths());
        // A watcher is found by its cursor, so a new cursor must be stored.
        let has_new_watcher_cursor = earlier.is_worth_watching() || cursor.as_ref().is_some_and(|new| new.is_watched);
        Ok(Captured {
            has_advanced: comparison.has_read_files || (has_new_watcher_cursor && cursor.as_ref() != earlier.cursor),
            cursor,
            delta: comparison.delta,
            left_out: comparison.left_out,
        })
    }

    /// The cursor for a folder that has just been given the `earlier` tree. No file is read: one whose size and mtime
    /// are the tree's is what the restore wrote.
    pub(crate) async fn cursor_after_restore(
        &self,
        staging: &Arc<Staging>,
        earlier: &EarlierSave<'_>,
    ) -> Result<Option<ScanCursor>> {
        let mut comparison = Comparison::of_metadata_alone(earlier.tree, staging);
        match self.scan(earlier, Thoroughness::Events, &mut comparison).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            scanned => scanned?,
        }
        comparison.find_deletions();
        let has_new_time_alone = |path, new: &Option<Node>| match (earlier.tree.get(path), new) {
            (Some(old), Some(new)) => !old.differs_from(new),
            _ => false,
        };
        let changed = comparison
            .delta
            .iter()
            .filter(|(path, new)| !has_new_time_alone(*path, new));
        let differing = (changed.map(|(path, _)| path))
            .chain(comparison.unread.iter().map(|entry| &entry.path))
            .chain(comparison.left_out.paths());
        Ok(self.cursor_after(&comparison, differing))
    }

    async fn scan(
        &self,
        earlier: &EarlierSave<'_>,
        thoroughness: Thoroughness,
        comparison: &mut Comparison<'_>,
    ) -> Result<()> {
        let with_content = comparison.reads_content;
        let items = scan(&self.files, &self.root, |request| {
            request.thoroughness = thoroughness;
            request.with_content = with_content;
            request.watch = earlier.is_worth_watching();
            request.skipped.clone_from(&self.mounts);
            request.is_large_workspace = self.is_durable && request.watch;
            if let Some(ScanCursor { cursor, recheck, .. }) = earlier.cursor {
                request.since = Some(*cursor);
                request.recheck.clone_from(recheck);
            }
        });
        let mut items = items.await?;
        while let Some(item) = items.try_next().await? {
            comparison.add(item).await?;
        }
        Ok(())
    }

    fn cursor_after<'a>(
        &self,
        comparison: &Comparison<'_>,
        recheck: impl Iterator<Item = &'a GuestPath>,
    ) -> Option<ScanCursor> {
        let (cursor, is_watched) = comparison.cursor?;
        let recheck: Vec<_> = recheck.take(MAX_RECHECKED_PATHS + 1).cloned().collect();
        (recheck.len() <= MAX_RECHECKED_PATHS).then(|| ScanCursor {
            sandbox: self.sandbox.clone(),
            cursor,
            is_watched,
            recheck,
        })
    }
}
