//! Reads a sandbox's work folder into a tree. The reads run as the sandbox's user, so a symlink
//! cannot expose a file that the workload could not read.

use std::borrow::Cow;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::blocking;
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Result, TreeItem};

use crate::objects::{ObjectWriter, Staging, StoredObject};
use crate::size_limit::files_to_leave_out;
use crate::tree::{MAX_BYTES, MAX_ENTRIES, Node, Timestamp, Tree, too_large};
use crate::walk::{Listing, MAX_CONCURRENT_CALLS, Walk, has_vanished, is_unreadable};
use crate::work_folder::WorkFolder;

/// With more files than this to read, one stream of everything is quicker than a call for each.
const MAX_SINGLE_READS: usize = 1000;
const MAX_REPORTED_PATHS: usize = 1000;

#[derive(Default)]
pub(crate) struct Captured {
    pub(crate) tree: Tree,
    /// Files and folders whose content is not in the tree: forbidden, or too large.
    pub(crate) unreadable: Vec<GuestPath>,
    /// Pipes, sockets and devices.
    pub(crate) special: Vec<GuestPath>,
}

impl Captured {
    pub(crate) fn left_out(&self) -> Vec<GuestPath> {
        self.unreadable
            .iter()
            .chain(&self.special)
            .take(MAX_REPORTED_PATHS)
            .cloned()
            .collect()
    }

    /// The captured tree, with each unreadable path filled in from the `earlier` tree.
    pub(crate) fn with_unreadable_from(&self, earlier: &Tree) -> Result<Cow<'_, Tree>> {
        let mut tree = Cow::Borrowed(&self.tree);
        for path in &self.unreadable {
            // An unreadable folder is in the tree without its entries. An unreadable file is not in the tree.
            if self.tree.get(path).is_some() {
                for (path, node) in earlier.under(path) {
                    tree.to_mut().insert(path.clone(), node.clone())?;
                }
            } else if let Some(node) = earlier.get(path)
                && !node.is_folder()
            {
                tree.to_mut().insert(path.clone(), node.clone())?;
            }
        }
        Ok(tree)
    }
}

impl WorkFolder {
    /// Reads the files that `earlier` does not vouch for. A work folder that is missing reads as empty.
    pub(crate) async fn capture(&self, staging: &Arc<Staging>, earlier: &EarlierSave<'_>) -> Result<Captured> {
        if !self.exists().await? {
            return Ok(Captured::default());
        }
        let mut listed = None;
        if earlier.settled_before.is_some() {
            let listing = self.list().await?;
            let is_stale =
                |entry: &&Entry| entry.metadata.kind == FileKind::File && earlier.unchanged_file(entry).is_none();
            if listing.entries.iter().filter(is_stale).count() <= MAX_SINGLE_READS {
                return self.read_file_by_file(staging, listing, earlier).await;
            }
            listed = Some(listing);
        }
        if self.mounts.is_empty() {
            match self.read_as_stream(staging).await {
                Err(error)
                    if has_vanished(&error) || is_unreadable(&error) || error.kind() == ErrorKind::LimitExceeded => {}
                captured => return captured,
            }
            // What the stream has read may not be among the files that fit.
            let staging = Arc::clone(staging);
            blocking(move || staging.clear()).await?;
        }
        // The stream would enter mounts, and fails whole on one bad file. Reading file by file can skip both.
        let listing = match listed {
            Some(listing) => listing,
            None => self.list().await?,
        };
        self.read_file_by_file(staging, listing, earlier).await
    }

    async fn list(&self) -> Result<Listing> {
        let walk = Walk {
            depth: usize::MAX,
            max_entries: MAX_ENTRIES,
            honours_gitignore: false,
            skipped_paths: self.mounts.clone(),
        };
        match walk.run(&self.files, &self.root).await {
            Err(error) if has_vanished(&error) => Ok(Listing::default()),
            Ok(listing) if listing.is_truncated => Err(too_large()),
            listing => listing,
        }
    }

    async fn read_file_by_file(
        &self,
        staging: &Arc<Staging>,
        listing: Listing,
        earlier: &EarlierSave<'_>,
    ) -> Result<Captured> {
        let mut captured = Captured {
            unreadable: listing.unreadable,
            ..Captured::default()
        };
        let mut entries = listing.entries;
        let files = entries.iter().filter(|entry| entry.metadata.kind == FileKind::File);
        let listed_sizes = files.map(|entry| (&entry.path, entry.metadata.size));
        let oversized = files_to_leave_out(listed_sizes, &captured.unreadable, earlier.tree);
        entries.retain(|entry| !oversized.contains(&entry.path));
        captured.unreadable.extend(oversized);

        let read = |entry: Entry| async move {
            let node = match Node::without_content(&entry.metadata).or_else(|| earlier.unchanged_file(&entry)) {
                None if entry.metadata.kind == FileKind::File => self.read_file(staging, &entry).await.map(Some),
                node => Ok(node),
            };
            (entry.path, node)
        };
        let mut reads = stream::iter(entries).map(read).buffered(MAX_CONCURRENT_CALLS);
        let mut nodes = Vec::new();
        while let Some((path, node)) = reads.next().await {
            match node {
                Ok(Some(node)) => nodes.push((path, node)),
                Ok(None) => captured.special.push(path),
                Err(error) if has_vanished(&error) => {}
                Err(error) if is_unreadable(&error) => captured.unreadable.push(path),
                Err(error) => return Err(error),
            }
        }

        // A file may have grown since the listing, or have turned out to be unreadable.
        let files = nodes.iter().filter(|(_, node)| matches!(node, Node::File { .. }));
        let read_sizes = files.map(|(path, node)| (path, node.size()));
        let oversized = files_to_leave_out(read_sizes, &captured.unreadable, earlier.tree);
        for (path, node) in nodes.into_iter().filter(|(path, _)| !oversized.contains(path)) {
            captured.tree.insert(path, node)?;
        }
        captured.unreadable.extend(oversized);
        captured.unreadable.sort_unstable();
        Ok(captured)
    }

    async fn read_file(&self, staging: &Arc<Staging>, entry: &Entry) -> Result<Node> {
        let chunks = self.files.read_stream(self.root.join(&entry.path)).await?;
        let writer = chunks.try_fold(staging.writer(), ObjectWriter::write_async).await?;
        Ok(Node::file(&entry.metadata, writer.finish_async().await?))
    }

    async fn read_as_stream(&self, staging: &Arc<Staging>) -> Result<Captured> {
        let mut items = self.files.read_tree(&self.root).await?;
        let mut captured = Captured::default();
        // The file whose content is arriving. The next item that is not data ends that file.
        let mut file: Option<(Entry, ObjectWriter)> = None;
        loop {
            let next = match (items.try_next().await?, file.take()) {
                (Some(TreeItem::Data(data)), Some((entry, writer))) => {
                    file = Some((entry, writer.write_async(data).await?));
                    continue;
                }
                (next, Some((entry, writer))) => {
                    captured
                        .tree
                        .insert(entry.path, Node::file(&entry.metadata, writer.finish_async().await?))?;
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
                    None if entry.metadata.kind == FileKind::File => file = Some((entry, staging.writer())),
                    None if captured.special.len() < MAX_ENTRIES => captured.special.push(entry.path),
                    None => return Err(too_large()),
                },
                Some(_) => return Err(Error::new(ErrorKind::Protocol, "the guest sent content for no file")),
            }
        }
    }
}

/// The last saved tree. A path that is left out keeps its content from there.
pub(crate) struct EarlierSave<'a> {
    pub(crate) tree: &'a Tree,
    /// For a quick save: a file with an earlier mtime is not read again while its size and mtime are unchanged. A file
    /// with a later mtime may have been written again within the same tick of the file system's clock.
    pub(crate) settled_before: Option<Timestamp>,
}

impl<'a> EarlierSave<'a> {
    /// Vouches for no file, so that every file is read.
    pub(crate) fn untrusted(tree: &'a Tree) -> Self {
        Self {
            tree,
            settled_before: None,
        }
    }

    fn unchanged_file(&self, Entry { path, metadata, .. }: &Entry) -> Option<Node> {
        let Node::File {
            modified, size, sha256, ..
        } = self.tree.get(path)?
        else {
            return None;
        };
        let is_same = (FileKind::File, *size, *modified) == (metadata.kind, metadata.size, metadata.modified.into());
        (is_same && *modified < self.settled_before?).then(|| {
            Node::file(
                metadata,
                StoredObject {
                    digest: *sha256,
                    size: *size,
                },
            )
        })
    }
}
