//! Makes a sandbox's work folder hold a tree, touching only what differs.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Bytes, Entry, Error, ErrorKind, GuestPath, Result, TreeItem};
use tokio::sync::mpsc;

use crate::errors::invalid;
use crate::file_calls::MAX_CONCURRENT_CALLS;
use crate::node::Node;
use crate::objects::Objects;
use crate::paths;
use crate::tree::Tree;
use crate::work_folder::WorkFolder;

const OWNER_RWX: u32 = 0o700;
/// How many entries or chunks the reading thread may be ahead of the upload.
const UPLOAD_QUEUE_LENGTH: usize = 16;

impl WorkFolder {
    /// Changes the folder from holding `current` to holding `wanted`.
    pub(crate) async fn restore(&self, objects: &Objects, current: &Tree, wanted: &Tree) -> Result<()> {
        let started = Instant::now();
        if let Some(mount) = self.mounts.iter().find(|mount| wanted.get(mount).is_some()) {
            return Err(invalid("a mount would hide what the workspace has there")
                .with_path(self.root.join(mount))
                .with_fix("mount it somewhere else"));
        }
        let must_delete = |path: &GuestPath| {
            let is_unwanted = |node: &Node| wanted.get(path).is_none_or(|kept| kept.is_folder() != node.is_folder());
            current.get(path).is_some_and(is_unwanted) && !self.contains_mount(path)
        };
        let deletions: Vec<_> = current
            .iter()
            .map(|(path, _)| path)
            .filter(|path| must_delete(path))
            .collect();

        // Nothing can be removed from a folder that its owner may not write.
        let mut made_writable = BTreeMap::new();
        for folder in deletions.iter().flat_map(|path| [paths::parent(path), (*path).clone()]) {
            if let Some(&Node::Folder { mode, modified }) =
                current.get(&folder).filter(|node| node.mode() & OWNER_RWX != OWNER_RWX)
            {
                made_writable.insert(
                    folder,
                    Node::Folder {
                        mode: mode | OWNER_RWX,
                        modified,
                    },
                );
            }
        }
        let changed: Vec<_> = wanted
            .iter()
            .filter(|(path, node)| {
                made_writable.contains_key(path) || current.get(path).is_none_or(|old| differs(old, node))
            })
            .map(|(path, node)| (path.clone(), node.clone()))
            .collect();
        if !made_writable.is_empty() {
            self.upload(objects, with_ancestors(Vec::from_iter(made_writable), current))
                .await?;
        }

        let deleted = deletions.len();
        let outermost: Vec<_> = deletions
            .into_iter()
            .filter(|path| !must_delete(&paths::parent(path)))
            .map(|path| self.root.join(path))
            .collect();
        stream::iter(outermost)
            .map(Ok)
            .try_for_each_concurrent(MAX_CONCURRENT_CALLS, |path| self.files.remove_all(path))
            .await?;
        if !self.exists().await? {
            // A file or a symlink may be in the folder's place.
            self.files.remove_all(&self.root).await?;
        }
        let changed = with_ancestors(changed, wanted);
        let written = changed.len();
        self.upload(objects, changed).await?;
        tracing::debug!(written, deleted, elapsed = ?started.elapsed(), "restored the workspace's files");
        Ok(())
    }

    fn contains_mount(&self, path: &GuestPath) -> bool {
        self.mounts.iter().any(|mount| mount.starts_with(path))
    }

    async fn upload(&self, objects: &Objects, mut nodes: Vec<(GuestPath, Node)>) -> Result<()> {
        let objects = objects.clone();
        let (sender, mut receiver) = mpsc::channel(UPLOAD_QUEUE_LENGTH);
        tokio::task::spawn_blocking(move || {
            let send = |item| {
                sender
                    .blocking_send(Ok(item))
                    .map_err(|_| Error::new(ErrorKind::Other, "cancelled"))
            };
            nodes.sort_unstable_by(|(a, _), (b, _)| a.components().cmp(b.components()));
            let sent = nodes.into_iter().try_for_each(|(path, node)| {
                send(TreeItem::Entry(Entry::new(path, node.metadata())))?;
                let Node::File { sha256, .. } = node else { return Ok(()) };
                objects.stream(sha256, |chunk| send(TreeItem::Data(Bytes::copy_from_slice(chunk))))
            });
            if let Err(error) = sent {
                sender.blocking_send(Err(error)).ok();
            }
        });
        self.files
            .write_tree(&self.root, stream::poll_fn(move |cx| receiver.poll_recv(cx)))
            .await
    }
}

/// Whether a node must be written again. A file's mtime counts, so that build tools see sources and outputs as they
/// were.
fn differs(old: &Node, node: &Node) -> bool {
    if old.is_folder() && node.is_folder() {
        old.mode() != node.mode()
    } else {
        old != node
    }
}

/// Adds each node's folders from `tree`, since `write_tree` needs a folder before its entries.
fn with_ancestors(mut nodes: Vec<(GuestPath, Node)>, tree: &Tree) -> Vec<(GuestPath, Node)> {
    let folders = nodes.iter().filter(|(_, node)| node.is_folder());
    let mut known: HashSet<_> = folders.map(|(path, _)| path.clone()).collect();
    let mut ancestors = Vec::new();
    for (path, _) in &nodes {
        for folder in paths::ancestors(path)
            .rev()
            .take_while(|folder| known.insert(folder.clone()))
        {
            ancestors.extend(tree.get(&folder).map(|node| (folder.clone(), node.clone())));
        }
    }
    nodes.extend(ancestors);
    nodes
}
