//! One state of a workspace's files.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Error, ErrorKind, FileKind, GuestPath, Metadata, Result};
use serde::{Deserialize, Serialize};

use super::objects::Digest;
use crate::paths;

pub(super) const MAX_ENTRIES: usize = 500_000;
pub(super) const MAX_BYTES: ByteSize = ByteSize::gib(4);
/// With `MAX_ENTRIES`, this bounds a tree's memory.
const MAX_NAME_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(super) enum Node {
    Folder {
        mode: u32,
        modified: Time,
    },
    File {
        mode: u32,
        modified: Time,
        size: u64,
        sha256: Digest,
    },
    Link {
        target: GuestPath,
    },
}

impl Node {
    /// What `metadata` alone describes: a folder or a link.
    pub(super) fn without_content(metadata: &Metadata) -> Option<Self> {
        match metadata.kind {
            FileKind::Folder => Some(Self::Folder {
                mode: metadata.mode,
                modified: metadata.modified.into(),
            }),
            FileKind::Symlink => metadata.link_target.clone().map(|target| Self::Link { target }),
            _ => None,
        }
    }

    pub(super) fn file(metadata: &Metadata, (sha256, size): (Digest, u64)) -> Self {
        Self::File {
            mode: metadata.mode,
            modified: metadata.modified.into(),
            size,
            sha256,
        }
    }

    pub(super) fn metadata(&self) -> Metadata {
        let (kind, mode, modified, size, link_target) = match self {
            Self::Folder { mode, modified } => (FileKind::Folder, *mode, Some(modified), 0, None),
            Self::File {
                mode, modified, size, ..
            } => (FileKind::File, *mode, Some(modified), *size, None),
            Self::Link { target } => (FileKind::Symlink, 0o777, None, 0, Some(target.clone())),
        };
        let mut metadata = Metadata::new(kind, mode);
        metadata.modified = modified.map_or(metadata.modified, |time| UNIX_EPOCH + Duration::from_nanos(time.0));
        (metadata.size, metadata.link_target) = (size, link_target);
        metadata
    }

    pub(super) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub(super) fn mode(&self) -> u32 {
        match self {
            Self::Folder { mode, .. } | Self::File { mode, .. } => *mode,
            Self::Link { .. } => 0o777,
        }
    }

    pub(super) fn is_executable(&self) -> bool {
        self.mode() & 0o100 != 0
    }

    /// The same kind and content, whatever the mode and the time.
    pub(super) fn has_content_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { sha256: own, .. }, Self::File { sha256, .. }) => own == sha256,
            (Self::Folder { .. }, Self::Folder { .. }) => true,
            _ => self == other,
        }
    }
}

/// Nanoseconds since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Time(pub(super) u64);

impl Time {
    /// Files from before this moment get a new time if they are written from now on, on any file system.
    pub(super) fn settled() -> Self {
        (SystemTime::now() - Duration::from_secs(2)).into()
    }
}

impl From<SystemTime> for Time {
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

/// Every path is plain, and lies in a folder of the tree. So none leads through a link.
#[derive(Debug, Clone, Default)]
pub(super) struct Tree {
    nodes: BTreeMap<GuestPath, Node>,
    name_bytes: usize,
    content_bytes: u64,
}

impl Tree {
    pub(super) fn insert(&mut self, path: GuestPath, node: Node) -> Result<()> {
        let parent = paths::parent(&path);
        let has_folder = parent == "" || self.get(&parent).is_some_and(Node::is_folder);
        if !paths::is_plain(&path) || !has_folder || self.nodes.contains_key(&path) {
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

    pub(super) fn get(&self, path: &GuestPath) -> Option<&Node> {
        self.nodes.get(path)
    }

    /// A folder comes before what it holds.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&GuestPath, &Node)> {
        self.nodes.iter()
    }

    pub(super) fn under(&self, folder: &GuestPath) -> impl Iterator<Item = (&GuestPath, &Node)> {
        let prefix = [folder.as_bytes(), b"/"].concat();
        self.nodes
            .range(GuestPath::from(&prefix[..])..)
            .take_while(move |(path, _)| path.as_bytes().starts_with(&prefix))
    }

    pub(super) fn size(&self) -> ByteSize {
        ByteSize::bytes(self.content_bytes)
    }

    pub(super) fn has_files_since(&self, time: Time) -> bool {
        self.nodes
            .values()
            .any(|node| matches!(node, Node::File { modified, .. } if *modified >= time))
    }

    /// Files and links.
    pub(super) fn files(&self) -> u64 {
        self.nodes.values().filter(|node| !node.is_folder()).count() as u64
    }

    /// How many paths were added, changed and deleted since `old`. A new time alone is no change.
    pub(super) fn count_changes(&self, old: &Self) -> [u64; 3] {
        let mut counts = [0; 3];
        for (path, node) in self.iter() {
            match old.get(path) {
                None => counts[0] += 1,
                Some(was) => counts[1] += u64::from(!was.has_content_of(node) || was.mode() != node.mode()),
            }
        }
        counts[2] = old.iter().filter(|(path, _)| self.get(path).is_none()).count() as u64;
        counts
    }

    /// A line of JSON for each path.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        for entry in self.iter() {
            serde_json::to_writer(&mut text, &entry)
                .map_err(|cause| Error::io("cannot encode a tree", cause.into()))?;
            text.push(b'\n');
        }
        Ok(text)
    }

    pub(super) fn decode(text: &[u8]) -> Result<Self> {
        let mut tree = Self::default();
        for entry in serde_json::Deserializer::from_slice(text).into_iter() {
            let (path, node) = entry.map_err(super::corrupt)?;
            tree.insert(path, node)
                .map_err(|error| super::corrupt(error.message()))?;
        }
        Ok(tree)
    }
}

pub(super) fn too_large() -> Error {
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
