//! Reads a sandbox's work folder into a tree. It acts as the sandbox's user, so no link can win a workload more.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Result, TreeItem};

use super::objects::{Incoming, Intake};
use super::tree::{MAX_BYTES, MAX_ENTRIES, Node, Time, Tree, too_large};
use super::work_folder::WorkFolder;
use crate::walk::{AT_ONCE, Walk, Walked, has_vanished, is_unreadable};

/// With more files than this to read, one stream of everything is quicker than a call for each.
const MANY: usize = 1000;

#[derive(Default)]
pub(super) struct Captured {
    pub(super) tree: Tree,
    /// Files and folders whose content is not in the tree: forbidden, or too large.
    pub(super) unreadable: Vec<GuestPath>,
    /// Pipes, sockets and devices.
    pub(super) special: Vec<GuestPath>,
}

impl Captured {
    pub(super) fn left_out(&self) -> Vec<GuestPath> {
        self.unreadable
            .iter()
            .chain(&self.special)
            .take(1000)
            .cloned()
            .collect()
    }

    /// The tree, with what could not be read as `earlier` has it.
    pub(super) fn completed_from(&self, earlier: &Tree) -> Result<Tree> {
        let mut tree = self.tree.clone();
        for path in &self.unreadable {
            let kept: Vec<_> = match (self.tree.get(path), earlier.get(path)) {
                (Some(_), _) => earlier.under(path).collect(),
                (None, node) => node
                    .filter(|node| !node.is_folder())
                    .map(|node| (path, node))
                    .into_iter()
                    .collect(),
            };
            kept.into_iter()
                .try_for_each(|(path, node)| tree.insert(path.clone(), node.clone()))?;
        }
        Ok(tree)
    }
}

impl WorkFolder {
    /// Reads every file, or only those whose size or time is not as `known`.
    pub(super) async fn capture(&self, intake: &Arc<Intake>, known: Option<Known<'_>>) -> Result<Captured> {
        if !self.is_there().await? {
            return Ok(Captured::default());
        }
        let mut listed = None;
        if let Some(known) = &known {
            let walked = self.list().await?;
            let is_stale = |entry: &&Entry| entry.metadata.kind == FileKind::File && known.get(entry).is_none();
            if walked.entries.iter().filter(is_stale).count() <= MANY {
                return self.read_each(intake, walked, known).await;
            }
            listed = Some(walked);
        }
        if self.mounts.is_empty() {
            match self.read_all(intake).await {
                Err(error)
                    if has_vanished(&error) || is_unreadable(&error) || error.kind() == ErrorKind::LimitExceeded => {}
                captured => return captured,
            }
        }
        let (walked, nothing) = (
            if let Some(walked) = listed {
                walked
            } else {
                self.list().await?
            },
            Tree::default(),
        );
        self.read_each(
            intake,
            walked,
            &known.unwrap_or(Known {
                tree: &nothing,
                settled_before: Time::default(),
            }),
        )
        .await
    }

    async fn list(&self) -> Result<Walked> {
        let walk = Walk {
            depth: usize::MAX,
            max_entries: MAX_ENTRIES,
            honours_gitignore: false,
            avoid: self.mounts.clone(),
        };
        match walk.run(&self.files, &self.root).await {
            Err(error) if has_vanished(&error) => Ok(Walked::default()),
            Ok(walked) if walked.is_cut => Err(too_large()),
            walked => walked,
        }
    }

    async fn read_each(&self, intake: &Arc<Intake>, walked: Walked, known: &Known<'_>) -> Result<Captured> {
        let mut captured = Captured {
            unreadable: walked.unreadable,
            ..Captured::default()
        };
        let (entries, oversized) = within_limit(walked.entries);
        captured
            .unreadable
            .extend(oversized.into_iter().map(|entry| entry.path));
        let read = |entry: Entry| async move {
            let node = match Node::without_content(&entry.metadata).or_else(|| known.get(&entry)) {
                None if entry.metadata.kind == FileKind::File => self.read_one(intake, &entry).await.map(Some),
                node => Ok(node),
            };
            (entry.path, node)
        };
        let mut nodes = stream::iter(entries).map(read).buffered(AT_ONCE);
        while let Some((path, node)) = nodes.next().await {
            match node {
                Ok(Some(node)) => captured.tree.insert(path, node)?,
                Ok(None) => captured.special.push(path),
                Err(error) if has_vanished(&error) => {}
                Err(error) if is_unreadable(&error) => captured.unreadable.push(path),
                Err(error) => return Err(error),
            }
        }
        Ok(captured)
    }

    async fn read_one(&self, intake: &Arc<Intake>, entry: &Entry) -> Result<Node> {
        let chunks = self.files.read_stream(self.root.join(&entry.path)).await?;
        let incoming = chunks.try_fold(intake.begin(), Incoming::written).await?;
        Ok(Node::file(&entry.metadata, incoming.finished().await?))
    }

    async fn read_all(&self, intake: &Arc<Intake>) -> Result<Captured> {
        let (mut items, mut captured) = (self.files.read_tree(&self.root).await?, Captured::default());
        let mut file: Option<(Entry, Incoming)> = None;
        loop {
            let next = match (items.try_next().await?, file.take()) {
                (Some(TreeItem::Data(data)), Some((entry, incoming))) => {
                    file = Some((entry, incoming.written(data).await?));
                    continue;
                }
                (next, Some((entry, incoming))) => {
                    captured
                        .tree
                        .insert(entry.path, Node::file(&entry.metadata, incoming.finished().await?))?;
                    next
                }
                (next, None) => next,
            };
            match next {
                None => return Ok(captured),
                Some(TreeItem::Entry(entry)) => match Node::without_content(&entry.metadata) {
                    Some(node) => captured.tree.insert(entry.path, node)?,
                    None if entry.metadata.size > MAX_BYTES.as_u64() - captured.tree.size().as_u64() => {
                        return Err(too_large());
                    }
                    None if entry.metadata.kind == FileKind::File => file = Some((entry, intake.begin())),
                    None if captured.special.len() < MAX_ENTRIES => captured.special.push(entry.path),
                    None => return Err(too_large()),
                },
                Some(_) => return Err(Error::new(ErrorKind::Protocol, "the guest sent content for no file")),
            }
        }
    }
}

/// Sets the largest files apart until the rest fit, so that they alone are not saved.
fn within_limit(entries: Vec<Entry>) -> (Vec<Entry>, Vec<Entry>) {
    let mut sizes: Vec<_> = entries.iter().map(|entry| entry.metadata.size).collect();
    sizes.sort_unstable();
    let mut room = MAX_BYTES.as_u64();
    let smallest_left_out = sizes
        .into_iter()
        .find(|size| room.checked_sub(*size).map(|left| room = left).is_none());
    entries
        .into_iter()
        .partition(|entry| smallest_left_out.is_none_or(|size| entry.metadata.size < size))
}

/// Files that need not be read again.
pub(super) struct Known<'a> {
    pub(super) tree: &'a Tree,
    /// A file of a later time may have been written again without its time moving.
    pub(super) settled_before: Time,
}

impl Known<'_> {
    fn get(&self, Entry { path, metadata, .. }: &Entry) -> Option<Node> {
        let Node::File {
            modified, size, sha256, ..
        } = self.tree.get(path)?
        else {
            return None;
        };
        let is_same = (FileKind::File, *size, *modified) == (metadata.kind, metadata.size, metadata.modified.into());
        (is_same && *modified < self.settled_before).then(|| Node::file(metadata, (*sha256, *size)))
    }
}
