//! Compares a scan's items with the earlier tree, and builds the delta. The guest chooses the items, so their number
//! and size are bounded here, and the tree checks their paths.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::{FileContent, ScanItem};
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Result};

use crate::file_calls::{MAX_CONCURRENT_CALLS, has_vanished, is_unreadable};
use crate::left_out::{LeftOut, LeftOutReason};
use crate::node::{Node, Timestamp};
use crate::objects::{MAX_STAGED_BYTES, ObjectWriter, Staging, StoredObject};
use crate::paths;
use crate::size_limit::files_to_leave_out;
use crate::tree::{MAX_ENTRIES, MAX_NAME_BYTES, Tree, TreeDelta, too_large};
use crate::work_folder::WorkFolder;

/// A scan names a few paths twice: as a subtree and as an entry, or as an entry and as unreadable.
const MAX_PATHS_IN_ITEMS: usize = MAX_ENTRIES + MAX_ENTRIES / 10;

pub(super) struct Comparison<'a> {
    earlier: &'a Tree,
    /// If set, a file with a later mtime counts as changed.
    settled_before: Option<Timestamp>,
    staging: &'a Arc<Staging>,
    /// If not, a file counts as changed only if its size or mtime has.
    pub(super) reads_content: bool,
    pub(super) delta: TreeDelta,
    pub(super) left_out: LeftOut,
    /// The changed files whose content is still to be read.
    pub(super) unread: Vec<Entry>,
    pub(super) has_read_files: bool,
    /// The scan's cursor, and whether the tree is watched.
    pub(super) cursor: Option<(u64, bool)>,
    /// A path of the earlier tree that lies in one of these, and is not `still_there`, has been deleted.
    subtrees: Vec<GuestPath>,
    still_there: HashSet<&'a GuestPath>,
    /// The file whose content is arriving. The next item that is not data ends that file.
    arriving: Option<(Entry, ObjectWriter)>,
    path_count: usize,
    name_bytes: usize,
    content_bytes: u64,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(earlier: &'a Tree, settled_before: Option<Timestamp>, staging: &'a Arc<Staging>) -> Self {
        Self {
            earlier,
            settled_before,
            staging,
            reads_content: true,
            delta: TreeDelta::new(),
            left_out: LeftOut::default(),
            unread: Vec::new(),
            has_read_files: false,
            cursor: None,
            subtrees: Vec::new(),
            still_there: HashSet::new(),
            arriving: None,
            path_count: 0,
            name_bytes: 0,
            content_bytes: 0,
        }
    }

    pub(super) fn of_metadata_alone(earlier: &'a Tree, staging: &'a Arc<Staging>) -> Self {
        Self {
            reads_content: false,
            ..Self::new(earlier, None, staging)
        }
    }

    pub(super) async fn add(&mut self, item: ScanItem) -> Result<()> {
        if self.cursor.is_some() {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the guest went on after the end of a scan",
            ));
        }
        if !matches!(item, ScanItem::Data(_)) {
            self.end_arriving_file().await?;
        }
        match item {
            ScanItem::Data(data) => {
                self.content_bytes += data.len().max(1) as u64;
                if self.content_bytes > MAX_STAGED_BYTES {
                    return Err(too_large());
                }
                let no_file = || Error::new(ErrorKind::Protocol, "the guest sent content for no file");
                let (entry, writer) = self.arriving.take().ok_or_else(no_file)?;
                self.arriving = Some((entry, writer.write_async(data).await?));
            }
            ScanItem::Subtree(path) => {
                self.count(&path, 0)?;
                self.subtrees.push(path);
            }
            ScanItem::Entry(entry, content) => self.add_entry(entry, content)?,
            ScanItem::Unreadable(path) => {
                self.count(&path, 0)?;
                self.left_out.add(path, LeftOutReason::Unreadable);
            }
            ScanItem::Cursor { cursor, is_watched } => self.cursor = Some((cursor, is_watched)),
        }
        Ok(())
    }

    fn count(&mut self, path: &GuestPath, other_bytes: usize) -> Result<()> {
        if *path != "" && !paths::is_normalized(path) {
            return Err(Error::new(ErrorKind::Protocol, format!("the guest listed {path:?}")));
        }
        self.path_count += 1;
        self.name_bytes += path.as_bytes().len() + other_bytes;
        if self.path_count > MAX_PATHS_IN_ITEMS || self.name_bytes > MAX_NAME_BYTES {
            return Err(too_large());
        }
        Ok(())
    }

    fn add_entry(&mut self, entry: Entry, content: FileContent) -> Result<()> {
        let link_target = entry.metadata.link_target.as_ref();
        self.count(&entry.path, link_target.map_or(0, |target| target.as_bytes().len()))?;
        let node = Node::without_content(&entry.metadata);
        if node.is_none() && entry.metadata.kind != FileKind::File {
            self.left_out.add(entry.path, LeftOutReason::Special);
            return Ok(());
        }
        self.still_there
            .extend(self.earlier.get_with_path(&entry.path).map(|(path, _)| path));
        let may_be_unchanged = content == FileContent::Unchanged || !self.reads_content;
        match node.or_else(|| self.unchanged_file(&entry).filter(|_| may_be_unchanged)) {
            Some(node) => self.set(entry.path, Some(node)),
            None if content == FileContent::Follows => self.arriving = Some((entry, self.staging.writer())),
            None => self.unread.push(entry),
        }
        Ok(())
    }

    /// The node for a file whose size and mtime say that it has its earlier content.
    fn unchanged_file(&self, Entry { path, metadata, .. }: &Entry) -> Option<Node> {
        let &Node::File {
            modified, size, sha256, ..
        } = self.earlier.get(path)?
        else {
            return None;
        };
        let is_settled = self.settled_before.is_none_or(|time| modified < time);
        let is_same = size == metadata.size && modified == metadata.modified.into();
        (is_same && is_settled).then(|| Node::file(metadata, StoredObject { digest: sha256, size }))
    }

    fn set(&mut self, path: GuestPath, node: Option<Node>) {
        if self.earlier.get(&path) != node.as_ref() {
            self.delta.insert(path, node);
        }
    }

    async fn end_arriving_file(&mut self) -> Result<()> {
        if let Some((entry, writer)) = self.arriving.take() {
            let node = Node::file(&entry.metadata, writer.finish_async().await?);
            self.set(entry.path, Some(node));
            self.has_read_files = true;
        }
        Ok(())
    }

    pub(super) fn find_deletions(&mut self) {
        let mut still_there = std::mem::take(&mut self.still_there);
        for unreadable in outermost(self.left_out.with_content().collect()) {
            still_there.extend(self.earlier.at_and_under(unreadable).map(|(path, _)| path));
        }
        for subtree in outermost(self.subtrees.iter().collect()) {
            let deleted = (self.earlier.at_and_under(subtree)).filter(|(path, _)| !still_there.contains(path));
            self.delta.extend(deleted.map(|(path, _)| (path.clone(), None)));
        }
    }

    /// Completes the delta after the last item.
    pub(super) async fn finish(&mut self, folder: &WorkFolder) -> Result<()> {
        self.end_arriving_file().await?;
        self.find_deletions();
        self.leave_out_excess();
        if self.unread.is_empty() {
            return Ok(());
        }
        self.has_read_files = true;
        let staging = self.staging;
        let read = |entry: Entry| async move { (read_file(folder, staging, &entry).await, entry.path) };
        let unread = stream::iter(std::mem::take(&mut self.unread));
        let mut reads = unread.map(read).buffered(MAX_CONCURRENT_CALLS);
        while let Some((node, path)) = reads.next().await {
            match node {
                Err(error) if has_vanished(&error) => self.set(path, None),
                Err(error) if is_unreadable(&error) => self.left_out.add(path, LeftOutReason::Unreadable),
                node => self.set(path, Some(node?)),
            }
        }
        // A file may have grown since it was listed.
        self.leave_out_excess();
        Ok(())
    }

    fn leave_out_excess(&mut self) {
        let read = (self.delta.iter()).map(|(path, node)| (path, node.as_ref().map_or(0, Node::size)));
        let unread = self.unread.iter().map(|entry| (&entry.path, entry.metadata.size));
        let excess = files_to_leave_out(read.chain(unread), self.earlier);
        self.unread.retain(|entry| !excess.contains(&entry.path));
        for path in excess {
            self.delta.remove(&path);
            self.left_out.add(path, LeftOutReason::TooLarge);
        }
    }
}

/// The `paths` that lie under no other, so that a guest which repeats paths cannot multiply the work.
fn outermost(mut paths: Vec<&GuestPath>) -> Vec<&GuestPath> {
    paths.sort_unstable_by(|a, b| a.components().cmp(b.components()));
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

async fn read_file(folder: &WorkFolder, staging: &Arc<Staging>, entry: &Entry) -> Result<Node> {
    let chunks = folder.files.read_stream(folder.root.join(&entry.path)).await?;
    let writer = chunks.try_fold(staging.writer(), ObjectWriter::write_async).await?;
    Ok(Node::file(&entry.metadata, writer.finish_async().await?))
}
