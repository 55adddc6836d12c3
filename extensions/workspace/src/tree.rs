//! A tree: the paths, metadata and content digests of one version's files.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Error, ErrorKind, FileKind, GuestPath, Metadata, Result};
use serde::{Deserialize, Serialize};

use crate::errors::corrupt;
use crate::objects::{Digest, StoredObject};
use crate::paths;

pub(crate) const MAX_ENTRIES: usize = 500_000;
pub(crate) const MAX_BYTES: ByteSize = ByteSize::gib(4);
/// With `MAX_ENTRIES`, this bounds a tree's memory.
const MAX_NAME_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Node {
    Folder {
        mode: u32,
        modified: Timestamp,
    },
    File {
        mode: u32,
        modified: Timestamp,
        size: u64,
        sha256: Digest,
    },
    Link {
        target: GuestPath,
    },
}

impl Node {
    /// What `metadata` alone describes: a folder or a link.
    pub(crate) fn without_content(metadata: &Metadata) -> Option<Self> {
        match metadata.kind {
            FileKind::Folder => Some(Self::Folder {
                mode: metadata.mode,
                modified: metadata.modified.into(),
            }),
            FileKind::Symlink => metadata.link_target.clone().map(|target| Self::Link { target }),
            _ => None,
        }
    }

    pub(crate) fn file(metadata: &Metadata, content: StoredObject) -> Self {
        Self::File {
            mode: metadata.mode,
            modified: metadata.modified.into(),
            size: content.size,
            sha256: content.digest,
        }
    }

    pub(crate) fn metadata(&self) -> Metadata {
        let kind = match self {
            Self::Folder { .. } => FileKind::Folder,
            Self::File { .. } => FileKind::File,
            Self::Link { .. } => FileKind::Symlink,
        };
        let mut metadata = Metadata::new(kind, self.mode());
        match self {
            Self::Folder { modified, .. } => metadata.modified = (*modified).into(),
            Self::File { modified, size, .. } => {
                metadata.modified = (*modified).into();
                metadata.size = *size;
            }
            Self::Link { target } => metadata.link_target = Some(target.clone()),
        }
        metadata
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub(crate) fn mode(&self) -> u32 {
        match self {
            Self::Folder { mode, .. } | Self::File { mode, .. } => *mode,
            Self::Link { .. } => 0o777,
        }
    }

    /// The size of a file's content, or else 0.
    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            _ => 0,
        }
    }

    pub(crate) fn is_executable(&self) -> bool {
        self.mode() & 0o100 != 0
    }

    /// Whether both nodes have the same kind and content, whatever the mode and the time.
    pub(crate) fn has_same_content(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { sha256: own, .. }, Self::File { sha256, .. }) => own == sha256,
            (Self::Folder { .. }, Self::Folder { .. }) => true,
            _ => self == other,
        }
    }
}

/// Nanoseconds since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Timestamp(pub(super) u64);

impl Timestamp {
    /// A file with an earlier mtime gets a different mtime if it is written from now on, on any file system.
    pub(crate) fn settled() -> Self {
        const COARSEST_MTIME_RESOLUTION: Duration = Duration::from_secs(2);
        (SystemTime::now() - COARSEST_MTIME_RESOLUTION).into()
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(
            time.duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_nanos()
                .try_into()
                .unwrap_or(u64::MAX),
        )
    }
}

/// How many paths differ between two trees. Stored as the array `[added, changed, deleted]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub(crate) struct ChangeCounts {
    pub(crate) added: u64,
    pub(crate) changed: u64,
    pub(crate) deleted: u64,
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

/// Every path is normalized and its parent is a folder of the tree, so no path leads out or through a symlink.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tree {
    nodes: BTreeMap<GuestPath, Node>,
    name_bytes: usize,
    content_bytes: u64,
}

impl Tree {
    pub(crate) fn insert(&mut self, path: GuestPath, node: Node) -> Result<()> {
        let parent = paths::parent(&path);
        let has_parent = parent == "" || self.get(&parent).is_some_and(Node::is_folder);
        if !paths::is_normalized(&path) || !has_parent || self.nodes.contains_key(&path) {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the entry {path:?} is out of place"),
            ));
        }
        self.name_bytes += path.as_bytes().len();
        match &node {
            Node::File { size, .. } => self.content_bytes = self.content_bytes.saturating_add(*size),
            Node::Link { target } => self.name_bytes += target.as_bytes().len(),
            Node::Folder { .. } => {}
        }
        if self.nodes.len() == MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES || self.size() > MAX_BYTES {
            return Err(too_large());
        }
        self.nodes.insert(path, node);
        Ok(())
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

    pub(crate) fn under(&self, folder: &GuestPath) -> impl Iterator<Item = (&GuestPath, &Node)> {
        let prefix = [folder.as_bytes(), b"/"].concat();
        self.nodes
            .range(GuestPath::from(&prefix[..])..)
            .take_while(move |(path, _)| path.as_bytes().starts_with(&prefix))
    }

    pub(crate) fn size(&self) -> ByteSize {
        ByteSize::bytes(self.content_bytes)
    }

    pub(crate) fn has_files_since(&self, time: Timestamp) -> bool {
        self.nodes
            .values()
            .any(|node| matches!(node, Node::File { modified, .. } if *modified >= time))
    }

    /// How many files and symlinks the tree has.
    pub(crate) fn file_count(&self) -> u64 {
        self.nodes.values().filter(|node| !node.is_folder()).count() as u64
    }

    /// How many paths were added, changed and deleted since `old`. A new time alone is no change.
    pub(crate) fn count_changes(&self, old: &Self) -> ChangeCounts {
        let mut counts = ChangeCounts::default();
        for (path, node) in self.iter() {
            match old.get(path) {
                None => counts.added += 1,
                Some(old_node) if !old_node.has_same_content(node) || old_node.mode() != node.mode() => {
                    counts.changed += 1
                }
                Some(_) => {}
            }
        }
        counts.deleted = old.iter().filter(|(path, _)| self.get(path).is_none()).count() as u64;
        counts
    }

    /// A line of JSON for each path.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        for entry in self.iter() {
            serde_json::to_writer(&mut text, &entry)
                .map_err(|cause| Error::io("cannot encode a tree", cause.into()))?;
            text.push(b'\n');
        }
        Ok(text)
    }

    pub(crate) fn decode(text: &[u8]) -> Result<Self> {
        let mut tree = Self::default();
        for entry in serde_json::Deserializer::from_slice(text).into_iter() {
            let (path, node) = entry.map_err(corrupt)?;
            tree.insert(path, node).map_err(|error| corrupt(error.message()))?;
        }
        Ok(tree)
    }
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
