//! What a layer has at each path. Several layers together are changes too: those since the image.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use sandkit_protocol::layer::{RUNTIME_FOLDERS, Stamp, Time};
use sandkit_protocol::wire::ByteString;
use serde::{Deserialize, Serialize};

use super::file::Content;

/// No name has this byte, and it sorts before all that a name can have.
const SEPARATOR: u8 = 0;

/// An absolute path, in a form whose bytes sort each folder directly before its content.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "ByteString", into = "ByteString")]
pub(crate) struct LayerPath(Vec<u8>);

impl LayerPath {
    pub(crate) fn new(path: &[u8]) -> Self {
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        Self(
            names
                .flat_map(|name| [&[SEPARATOR][..], name])
                .collect::<Vec<_>>()
                .concat(),
        )
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        self.0
            .iter()
            .map(|&byte| if byte == SEPARATOR { b'/' } else { byte })
            .collect()
    }

    /// The folder that holds the path, unless that is the root.
    pub(crate) fn parent(&self) -> Option<Self> {
        let length = self.0.iter().rposition(|byte| *byte == SEPARATOR)?;
        (length > 0).then(|| Self(self.0[..length].to_vec()))
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.0.rsplit(|byte| *byte == SEPARATOR).next().unwrap_or_default()
    }

    /// Whether the path is `folder` or lies under it.
    pub(crate) fn starts_with(&self, folder: &Self) -> bool {
        self.0
            .strip_prefix(&folder.0[..])
            .is_some_and(|rest| matches!(rest, [] | [SEPARATOR, ..]))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

impl From<ByteString> for LayerPath {
    fn from(path: ByteString) -> Self {
        Self::new(&path.0)
    }
}

impl From<LayerPath> for ByteString {
    fn from(path: LayerPath) -> Self {
        Self(path.to_bytes())
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) node: Node,
    pub(crate) mode: u32,
    pub(crate) owner: (u32, u32),
    pub(crate) modified: Time,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) xattrs: Vec<(ByteString, ByteString)>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Node {
    #[default]
    Deleted,
    Folder {
        /// Whether the folder hides what lower layers and the image have in it.
        is_opaque: bool,
    },
    Symlink(ByteString),
    File(FileNode),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct FileNode {
    pub(crate) content: Content,
    /// Lets a later capture of the same sandbox refer to this version of the file.
    pub(crate) stamp: Option<Stamp>,
    /// For a file that had several names: the first of them, and their number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) links: Option<(LayerPath, usize)>,
}

impl Entry {
    pub(crate) fn is_folder(&self) -> bool {
        matches!(self.node, Node::Folder { .. })
    }

    pub(crate) fn is_deleted(&self) -> bool {
        matches!(self.node, Node::Deleted)
    }

    pub(crate) fn file(&self) -> Option<&FileNode> {
        match &self.node {
            Node::File(file) => Some(file),
            _ => None,
        }
    }

    /// Whether nothing that lies below this entry, under its path, shows through.
    pub(crate) fn hides_lower_children(&self) -> bool {
        !matches!(self.node, Node::Folder { is_opaque: false })
    }

    /// Whether the kind, content, mode and owner are the same. That is all that a diff compares.
    pub(crate) fn looks_like(&self, other: &Self) -> bool {
        let has_same_node = match (&self.node, &other.node) {
            (Node::Deleted, Node::Deleted) | (Node::Folder { .. }, Node::Folder { .. }) => true,
            (Node::Symlink(target), Node::Symlink(other)) => target == other,
            (Node::File(file), Node::File(other)) => file.content.equals(&other.content),
            _ => false,
        };
        has_same_node && (self.mode, self.owner) == (other.mode, other.owner)
    }

    /// Whether a restore of either gives the same.
    pub(crate) fn restores_like(&self, other: &Self) -> bool {
        self.looks_like(other)
            && (self.modified, &self.xattrs) == (other.modified, &other.xattrs)
            && self.file().map(|file| &file.links) == other.file().map(|file| &file.links)
    }

    fn is_same_version(&self, other: &Self) -> bool {
        self.restores_like(other) && self.file().map(|file| file.stamp) == other.file().map(|file| file.stamp)
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Changes(pub(crate) BTreeMap<LayerPath, Entry>);

impl Changes {
    pub(crate) fn get(&self, path: &LayerPath) -> Option<&Entry> {
        self.0.get(path)
    }

    /// Lays `upper` over these changes, as an overlay would.
    pub(crate) fn overlay(&mut self, upper: Self) {
        if self.0.is_empty() {
            *self = upper;
            return;
        }
        for (path, mut entry) in upper.0 {
            if entry.hides_lower_children() {
                let below = self.0.range((Bound::Excluded(&path), Bound::Unbounded));
                let hidden: Vec<_> = below
                    .map(|(child, _)| child)
                    .take_while(|child| child.starts_with(&path))
                    .cloned()
                    .collect();
                for child in &hidden {
                    self.0.remove(child);
                }
            } else if self.get(&path).is_some_and(Entry::hides_lower_children) {
                entry.node = Node::Folder { is_opaque: true };
            }
            self.0.insert(path, entry);
        }
    }

    /// The layer that turns these changes into `new`, when both come from the same sandbox.
    pub(crate) fn layer_towards(&self, new: &Self) -> Self {
        let is_changed =
            |(path, entry): &(&LayerPath, &Entry)| !self.get(path).is_some_and(|old| old.is_same_version(entry));
        let changed = new.0.iter().filter(is_changed);
        let mut layer = Self(changed.map(|(path, entry)| (path.clone(), entry.clone())).collect());
        let mut gone_folder = None;
        for (path, old) in &self.0 {
            if old.is_deleted() || gone_folder.is_some_and(|folder| path.starts_with(folder)) {
                continue;
            }
            match new.get(path) {
                Some(entry) if entry.is_folder() => continue,
                Some(_) => {}
                None => drop(layer.0.insert(path.clone(), Entry::default())),
            }
            gone_folder = Some(path);
        }
        layer.complete_from(new.0.iter(), |path| new.get(path));
        for (path, entry) in &mut layer.0 {
            // The folder's older children stay, except those that have a whiteout.
            if entry.is_folder() && self.get(path).is_some_and(Entry::is_folder) {
                entry.node = Node::Folder { is_opaque: false };
            }
        }
        layer
    }

    /// Adds the other names of each file, since a hard link cannot cross layers, and the folders above each entry,
    /// whose times applying that entry would change.
    pub(crate) fn complete_from<'a>(
        &mut self,
        all: impl Iterator<Item = (&'a LayerPath, &'a Entry)>,
        look_up: impl Fn(&LayerPath) -> Option<&'a Entry>,
    ) {
        let links_of = |entry: &Entry| entry.file()?.links.clone();
        let linked: BTreeSet<_> = self.0.values().filter_map(links_of).collect();
        if !linked.is_empty() {
            let other_names = all.filter(|(_, entry)| links_of(entry).is_some_and(|links| linked.contains(&links)));
            self.0
                .extend(other_names.map(|(path, entry)| (path.clone(), entry.clone())));
        }
        let mut unvisited: BTreeSet<_> = self.0.keys().filter_map(LayerPath::parent).collect();
        while let Some(folder) = unvisited.pop_last() {
            unvisited.extend(folder.parent());
            if let Some(entry) = look_up(&folder) {
                self.0.entry(folder).or_insert_with(|| entry.clone());
            }
        }
    }

    /// Adds the folders on which every runtime mounts something. No capture has them, and an image must.
    pub(crate) fn add_runtime_folders(&mut self) {
        let folder = Entry {
            node: Node::Folder { is_opaque: false },
            mode: 0o755,
            ..Entry::default()
        };
        self.0
            .extend(RUNTIME_FOLDERS.map(|path| (LayerPath::new(path.as_bytes()), folder.clone())));
    }

    /// The bytes that the files' data takes, with each hard link counted once.
    pub(crate) fn data_size(&self) -> u64 {
        let share =
            |file: &FileNode| file.content.stored_size() / file.links.as_ref().map_or(1, |(_, count)| *count as u64);
        self.0.values().filter_map(Entry::file).map(share).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses words such as `a/` for a folder, `a/!` for an opaque one, `-a` for a deletion and `a` for a link.
    fn changes(words: &str) -> Changes {
        let parse = |word: &str| {
            let node = match word.as_bytes() {
                [b'-', ..] => Node::Deleted,
                [.., b'/'] => Node::Folder { is_opaque: false },
                [.., b'!'] => Node::Folder { is_opaque: true },
                _ => Node::Symlink(ByteString::default()),
            };
            (
                LayerPath::new(word.trim_matches(['-', '!']).as_bytes()),
                Entry {
                    node,
                    ..Entry::default()
                },
            )
        };
        Changes(words.split(' ').map(parse).collect())
    }

    #[track_caller]
    fn assert_same(actual: &Changes, expected: &str) {
        assert_eq!(format!("{actual:?}"), format!("{:?}", changes(expected)));
    }

    #[test]
    fn a_folder_over_anything_else_hides_the_image() {
        let mut state = changes("a/ a/x a.b -c d/ d/x");
        state.overlay(changes("-a c/ d/ d/y"));
        assert_same(&state, "-a a.b c/! d/ d/x d/y");
    }

    #[test]
    fn a_layer_has_only_what_changed_and_the_folders_above() {
        let old = changes("a/! a/same a/gone/ a/gone/x b/ b/x c/ c/x -d");
        let new = changes("a/! a/same a/new b c/ c/x");
        assert_same(&old.layer_towards(&new), "a/ -a/gone a/new b");
    }
}
