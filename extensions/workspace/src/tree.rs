//! A tree: the paths, metadata and content digests of one version's files.

use std::collections::BTreeMap;

use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Result};
use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::paths;

pub(crate) const MAX_ENTRIES: usize = 500_000;
pub(crate) const MAX_BYTES: ByteSize = ByteSize::gib(4);
/// With `MAX_ENTRIES`, this bounds a tree's memory.
pub(crate) const MAX_NAME_BYTES: usize = 128 << 20;

/// How many paths differ between two trees. Stored as the array `[added, changed, deleted]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub(crate) struct ChangeCounts {
    pub(crate) added: u64,
    pub(crate) changed: u64,
    pub(crate) deleted: u64,
}

impl ChangeCounts {
    fn count(&mut self, old: Option<&Node>, new: Option<&Node>) {
        match (old, new) {
            (None, Some(_)) => self.added += 1,
            (Some(_), None) => self.deleted += 1,
            (Some(old), Some(new)) if old.differs_from(new) => self.changed += 1,
            _ => {}
        }
    }
}

impl From<[u64; 3]> for ChangeCounts {
    fn from([added, changed, deleted]: [u64; 3]) -> Self {
        Self {
            added,
            changed,
            deleted,
        }
    }
}

impl From<ChangeCounts> for [u64; 3] {
    fn from(counts: ChangeCounts) -> Self {
        [counts.added, counts.changed, counts.deleted]
    }
}

/// The new node at each path that differs from some tree, or `None` for a path that is deleted.
pub(crate) type TreeDelta = BTreeMap<GuestPath, Option<Node>>;

/// Every path is normalized and its parent is a folder of the tree, so no path leads out or through a symlink.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tree {
    nodes: BTreeMap<GuestPath, Node>,
    name_bytes: usize,
    content_bytes: u64,
    file_count: u64,
}

impl Tree {
    pub(crate) fn insert(&mut self, path: GuestPath, node: Node) -> Result<()> {
        let parent = paths::parent(&path);
        let has_parent = parent == "" || self.get(&parent).is_some_and(Node::is_folder);
        if !paths::is_normalized(&path) || !has_parent || self.nodes.contains_key(&path) {
            return Err(out_of_place(&path));
        }
        self.name_bytes += path.as_bytes().len() + node.name_bytes();
        self.content_bytes = self.content_bytes.saturating_add(node.size());
        self.file_count += u64::from(!node.is_folder());
        if self.nodes.len() == MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES || self.size() > MAX_BYTES {
            return Err(too_large());
        }
        self.nodes.insert(path, node);
        Ok(())
    }

    /// Removes one node. The caller must remove what a folder holds too, or put a folder back.
    fn remove_node(&mut self, path: &GuestPath) -> Option<Node> {
        let node = self.nodes.remove(path)?;
        self.name_bytes -= path.as_bytes().len() + node.name_bytes();
        self.content_bytes -= node.size();
        self.file_count -= u64::from(!node.is_folder());
        Some(node)
    }

    /// Removes what `folder` holds.
    pub(crate) fn empty_folder(&mut self, folder: &GuestPath) {
        let inside: Vec<_> = self.under(folder).map(|(path, _)| path.clone()).collect();
        for path in inside {
            self.remove_node(&path);
        }
    }

    /// Removes `path` and all that is under it.
    pub(crate) fn remove_all(&mut self, path: &GuestPath) {
        self.empty_folder(path);
        self.remove_node(path);
    }

    /// Makes the changes in `delta`, at a cost that grows with `delta` alone. After an error the tree is unusable.
    pub(crate) fn apply(&mut self, delta: TreeDelta) -> Result<ChangeCounts> {
        let mut counts = ChangeCounts::default();
        let mut former_folders = Vec::new();
        // Every old node goes first, so that the limits apply to the result and to no step on the way.
        for (path, new) in &delta {
            let old = self.remove_node(path);
            counts.count(old.as_ref(), new.as_ref());
            if old.as_ref().is_some_and(Node::is_folder) && !new.as_ref().is_some_and(Node::is_folder) {
                former_folders.push(path.clone());
            }
        }
        if let Some((orphan, _)) = former_folders.iter().find_map(|folder| self.under(folder).next()) {
            return Err(out_of_place(orphan));
        }
        for (path, new) in delta {
            if let Some(node) = new {
                self.insert(path, node)?;
            }
        }
        Ok(counts)
    }

    /// Gives `path` the file or symlink that `source` has there, or deletes it if `source` has none. Folders come and
    /// go as in git. Returns `false`, and changes nothing, if another file is in the way.
    pub(crate) fn copy_from(&mut self, source: &Self, path: &GuestPath) -> Result<bool> {
        let Some(node) = source.get_file_or_link(path) else {
            if self.get_file_or_link(path).is_some() {
                self.remove_node(path);
            }
            for folder in paths::ancestors(path).rev() {
                let is_empty_folder =
                    self.get(&folder).is_some_and(Node::is_folder) && self.under(&folder).next().is_none();
                if is_empty_folder && !source.get(&folder).is_some_and(Node::is_folder) {
                    self.remove_node(&folder);
                }
            }
            return Ok(true);
        };
        let is_under_file = paths::ancestors(path).any(|folder| self.get_file_or_link(&folder).is_some());
        if is_under_file || self.under(path).any(|(_, inside)| !inside.is_folder()) {
            return Ok(false);
        }
        self.remove_all(path);
        for folder in paths::ancestors(path) {
            if let (None, Some(node)) = (self.get(&folder), source.get(&folder)) {
                self.insert(folder, node.clone())?;
            }
        }
        self.insert(path.clone(), node.clone()).map(|()| true)
    }

    /// How many paths the tree has, folders included.
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn get_with_path(&self, path: &GuestPath) -> Option<(&GuestPath, &Node)> {
        self.nodes.get_key_value(path)
    }

    pub(crate) fn get(&self, path: &GuestPath) -> Option<&Node> {
        self.nodes.get(path)
    }

    /// The file or symlink at `path`. As in git, a folder is nothing by itself.
    pub(crate) fn get_file_or_link(&self, path: &GuestPath) -> Option<&Node> {
        self.get(path).filter(|node| !node.is_folder())
    }

    /// A folder comes before what it holds.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&GuestPath, &Node)> {
        self.nodes.iter()
    }

    /// What `folder` holds, at any depth. The root is the empty path.
    pub(crate) fn under<'a>(&'a self, folder: &GuestPath) -> impl Iterator<Item = (&'a GuestPath, &'a Node)> + use<'a> {
        let prefix = if *folder == "" {
            Vec::new()
        } else {
            [folder.as_bytes(), b"/"].concat()
        };
        self.nodes
            .range(GuestPath::from(&prefix[..])..)
            .take_while(move |(path, _)| path.as_bytes().starts_with(&prefix))
    }

    /// `path` itself, and what it holds.
    pub(crate) fn at_and_under<'a>(
        &'a self,
        path: &GuestPath,
    ) -> impl Iterator<Item = (&'a GuestPath, &'a Node)> + use<'a> {
        self.get_with_path(path).into_iter().chain(self.under(path))
    }

    pub(crate) fn size(&self) -> ByteSize {
        ByteSize::bytes(self.content_bytes)
    }

    /// How many files and symlinks the tree has.
    pub(crate) fn file_count(&self) -> u64 {
        self.file_count
    }

    /// How many paths were added, changed and deleted since `old`.
    pub(crate) fn count_changes(&self, old: &Self) -> ChangeCounts {
        let mut counts = ChangeCounts::default();
        for path in self.paths_changed_since(old) {
            counts.count(old.get(path), self.get(path));
        }
        counts
    }

    /// The paths that were added, changed or deleted since `old`.
    pub(crate) fn paths_changed_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = &'a GuestPath> {
        let added_or_changed =
            (self.iter()).filter(|(path, node)| old.get(path).is_none_or(|old| old.differs_from(node)));
        let deleted = old.iter().filter(|(path, _)| self.get(path).is_none());
        added_or_changed.chain(deleted).map(|(path, _)| path)
    }
}

fn out_of_place(path: &GuestPath) -> Error {
    Error::new(ErrorKind::Protocol, format!("the entry {path:?} is out of place"))
}

pub(crate) fn too_large() -> Error {
    Error::new(
        ErrorKind::LimitExceeded,
        format!("a workspace holds at most {MAX_BYTES} in {MAX_ENTRIES} paths"),
    )
    .with_fix("delete what can be built again, or keep it outside the work folder")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::Timestamp;

    #[test]
    fn change_counts_are_stored_as_an_array() {
        let counts = ChangeCounts {
            added: 1,
            changed: 2,
            deleted: 3,
        };
        assert_eq!(serde_json::to_string(&counts).unwrap(), "[1,2,3]");
        assert_eq!(serde_json::from_str::<ChangeCounts>("[1,2,3]").unwrap(), counts);
    }

    #[test]
    fn a_delta_cannot_turn_a_folder_into_a_link_and_keep_its_entries() {
        let link = || Node::Link { target: "/etc".into() };
        let folder = Node::Folder {
            mode: 0o755,
            modified: Timestamp::default(),
        };
        let mut tree = Tree::default();
        tree.apply([("a".into(), Some(folder)), ("a/passwd".into(), Some(link()))].into())
            .unwrap();
        let refusal = tree.clone().apply([("a".into(), Some(link()))].into()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Protocol);
        let counts = tree
            .apply([("a".into(), Some(link())), ("a/passwd".into(), None)].into())
            .unwrap();
        assert_eq!((<[u64; 3]>::from(counts), tree.file_count()), ([0, 1, 1], 1));
    }

    #[test]
    fn no_entry_leads_out_or_through_a_link() {
        let mut tree = Tree::default();
        let link = || Node::Link { target: "/etc".into() };
        tree.insert("link".into(), link()).unwrap();
        for path in ["link/passwd", "link", "../x", "/x", "missing/x", ""] {
            assert_eq!(
                tree.insert(path.into(), link()).unwrap_err().kind(),
                ErrorKind::Protocol,
                "{path}"
            );
        }
    }
}
