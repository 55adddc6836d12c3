//! Reports what has changed in a tree since a cursor, so that a workspace's save costs only what changed.
//!
//! A cursor is the time at which a scan began. In a watched tree, inotify names the paths that have changed since, and
//! only those are visited. Otherwise every path is visited, and its ctime tells whether it has changed.
//!
//! This file chooses the subtrees to visit, [`visit`] reports them, and [`watcher`] collects inotify's events.

mod visit;
mod watcher;

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use sandkit_protocol::wire::{ByteString, Failure, Message, Scan, Sender};

use self::visit::Visitor;
use self::watcher::{Events, Watcher};
use super::walk::{Depth, Walk};
use crate::users::User;

/// One tree is the rule. A second lets two sets of tools share a sandbox.
const MAX_WATCHED_TREES: usize = 2;

/// The trees that are watched between two scans, oldest first.
#[derive(Default)]
pub(crate) struct WatchedTrees(RefCell<VecDeque<WatchedTree>>);

struct WatchedTree {
    root: PathBuf,
    /// The watcher has every event since the scan that gave this cursor.
    cursor: u64,
    watcher: Watcher,
}

impl WatchedTrees {
    pub(crate) fn clear(&self) {
        self.0.take();
    }

    /// A scan holds its watcher, so that a scan which fails or is cancelled leaves none that lacks events.
    fn take(&self, root: &Path, cursor: u64) -> Option<Watcher> {
        let mut trees = self.0.borrow_mut();
        let index = trees
            .iter()
            .position(|tree| tree.root == root && tree.cursor == cursor)?;
        trees.remove(index).map(|tree| tree.watcher)
    }

    fn put_back(&self, tree: WatchedTree) {
        let mut trees = self.0.borrow_mut();
        if trees.len() == MAX_WATCHED_TREES {
            trees.pop_front();
        }
        trees.push_back(tree);
    }
}

pub(super) async fn scan(
    root: &Path,
    user: &User,
    options: Scan,
    trees: &WatchedTrees,
    sender: &Sender,
) -> Result<(), Failure> {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let started_at = u64::try_from(since_epoch.as_nanos()).unwrap_or(u64::MAX);
    let earlier_watcher = options.since.and_then(|cursor| trees.take(root, cursor));
    let mut events = (earlier_watcher.as_ref()).map_or_else(Events::default, |watcher| watcher.take_events(root, user));
    events
        .changed
        .extend(options.recheck.iter().map(|path| path.as_path().to_owned()));
    if options.mapped_changed {
        events.changed.extend(crate::mappings::writable_files_under(root, user));
    }
    let watcher = earlier_watcher.or_else(|| options.watch.then(Watcher::start));

    let mut subtrees = vec![Path::new("")];
    if let Some(watcher) = watcher.as_ref().filter(|_| events.are_complete && !options.visit_all) {
        let named = outermost_in_watched_folders(&events, watcher);
        // A write to a file with several names causes an event for only one of them.
        if !has_file_with_other_names(root, &named, user).await {
            subtrees = named;
        }
    }

    sender.message(&Message::Ready).await?;
    let mut visitor = Visitor::new(root, user, &options, &events, watcher.as_ref(), sender);
    // The time of a folder changes with its entries.
    let parents: BTreeSet<_> = subtrees.iter().filter_map(|path| path.parent()).collect();
    for parent in parents.into_iter().filter(|parent| *parent != Path::new("")) {
        visitor.report_folder_alone(parent).await?;
    }
    for subtree in &subtrees {
        sender
            .message(&Message::Subtree(ByteString::from_os_str(subtree)))
            .await?;
        visitor.report_subtree(subtree).await?;
    }

    // An unchanged cursor spares the client storing a new one.
    let cursor = options.since.filter(|_| subtrees.is_empty()).unwrap_or(started_at);
    let is_watched = watcher.as_ref().is_some_and(Watcher::is_working);
    if let Some(watcher) = watcher {
        let root = root.to_owned();
        trees.put_back(WatchedTree { root, cursor, watcher });
    }
    Ok(sender.message(&Message::Cursor { cursor, is_watched }).await?)
}

/// The paths of `events` that lie under no other. A path in a folder that has left the tree or is unreadable is
/// dropped.
fn outermost_in_watched_folders<'a>(events: &'a Events, watcher: &Watcher) -> Vec<&'a Path> {
    let mut outermost: Vec<&Path> = Vec::new();
    for path in events.changed.union(&events.touched_folders) {
        let is_covered = outermost.last().is_some_and(|last| path.starts_with(last));
        if !is_covered && path.parent().is_some_and(|parent| watcher.watches(parent)) {
            outermost.push(path);
        }
    }
    outermost
}

/// Whether a file at or under any of `paths` has hard links. A folder that cannot be read to its end may have one.
async fn has_file_with_other_names(root: &Path, paths: &[&Path], user: &User) -> bool {
    let lstat = |path: &Path| user.impersonate(|| path.symlink_metadata()).ok();
    let is_linked = |metadata: &Metadata| metadata.is_file() && metadata.nlink() > 1;
    let search_folder = async |folder: &Path| {
        let mut walk = Walk::new(folder, user, Depth::Recursive)?;
        while let Some((path, _)) = walk.next().await? {
            if lstat(&path).is_some_and(|metadata| is_linked(&metadata)) {
                return Ok(true);
            }
        }
        Ok::<_, Failure>(false)
    };
    for path in paths.iter().map(|path| root.join(path)) {
        match lstat(&path) {
            Some(metadata) if is_linked(&metadata) => return true,
            Some(metadata) if metadata.is_dir() && search_folder(&path).await.unwrap_or(true) => return true,
            _ => {}
        }
    }
    false
}
