//! Makes a sandbox's work folder hold a tree, touching only what differs.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Bytes, Entry, Error, ErrorKind, GuestPath, Result, TreeItem};
use tokio::sync::mpsc;

use super::objects::Objects;
use super::tree::{Node, Tree};
use super::work_folder::WorkFolder;
use crate::paths;
use crate::walk::AT_ONCE;

const OWNER: u32 = 0o700;

impl WorkFolder {
    /// `current` is what the folder is known to hold.
    pub(super) async fn restore(&self, objects: &Objects, current: &Tree, wanted: &Tree) -> Result<()> {
        if let Some(mount) = self.mounts.iter().find(|mount| wanted.get(mount).is_some()) {
            return Err(crate::invalid("a mount would hide what the workspace has there")
                .with_path(self.root.join(mount))
                .with_fix("mount it somewhere else"));
        }
        let is_doomed = |path: &GuestPath| {
            let is_other = |node: &Node| wanted.get(path).is_none_or(|kept| kept.is_folder() != node.is_folder());
            current.get(path).is_some_and(is_other) && !self.holds_mount(path)
        };
        let doomed: Vec<_> = current
            .iter()
            .map(|(path, _)| path)
            .filter(|path| is_doomed(path))
            .collect();

        // Nothing can be removed from a folder that its owner may not write.
        let mut opened = BTreeMap::new();
        for folder in doomed.iter().flat_map(|path| [paths::parent(path), (*path).clone()]) {
            if let Some(&Node::Folder { mode, modified }) =
                current.get(&folder).filter(|node| node.mode() & OWNER != OWNER)
            {
                opened.insert(
                    folder,
                    Node::Folder {
                        mode: mode | OWNER,
                        modified,
                    },
                );
            }
        }
        let mut changed: BTreeMap<_, _> = wanted
            .iter()
            .filter(|(path, node)| opened.contains_key(path) || current.get(path).is_none_or(|was| differs(was, node)))
            .map(|(path, node)| (path.clone(), node.clone()))
            .collect();
        if !opened.is_empty() {
            add_folders(&mut opened, current);
            self.upload(objects, opened).await?;
        }

        let outermost: Vec<_> = doomed
            .into_iter()
            .filter(|path| !is_doomed(&paths::parent(path)))
            .map(|path| self.root.join(path))
            .collect();
        stream::iter(outermost)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, |path| self.files.remove_all(path))
            .await?;
        if !self.is_there().await? {
            self.files.remove_all(&self.root).await?;
        }
        add_folders(&mut changed, wanted);
        self.upload(objects, changed).await
    }

    fn holds_mount(&self, path: &GuestPath) -> bool {
        self.mounts.iter().any(|mount| mount.starts_with(path))
    }

    async fn upload(&self, objects: &Objects, nodes: BTreeMap<GuestPath, Node>) -> Result<()> {
        let (objects, (sender, mut receiver)) = (objects.clone(), mpsc::channel(16));
        tokio::task::spawn_blocking(move || {
            let send = |item| {
                sender
                    .blocking_send(Ok(item))
                    .map_err(|_| Error::new(ErrorKind::Other, "cancelled"))
            };
            let mut nodes = Vec::from_iter(nodes);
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

/// A file's time counts, so that build tools see sources and outputs as they were.
fn differs(was: &Node, node: &Node) -> bool {
    if was.is_folder() && node.is_folder() {
        was.mode() != node.mode()
    } else {
        was != node
    }
}

fn add_folders(nodes: &mut BTreeMap<GuestPath, Node>, tree: &Tree) {
    let folders: Vec<_> = nodes.keys().flat_map(paths::ancestors).collect();
    for folder in folders {
        if let Some(node) = tree.get(&folder) {
            nodes.entry(folder).or_insert_with(|| node.clone());
        }
    }
}
