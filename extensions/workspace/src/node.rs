//! What a tree knows about one path.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{FileKind, GuestPath, Metadata};
use serde::{Deserialize, Serialize};

use crate::objects::{Digest, StoredObject};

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

    /// The digest of a file's content.
    pub(crate) fn content(&self) -> Option<Digest> {
        match self {
            Self::File { sha256, .. } => Some(*sha256),
            _ => None,
        }
    }

    pub(crate) fn is_executable(&self) -> bool {
        self.mode() & 0o100 != 0
    }

    /// Whether a version that has `other` in this node's place is another version. A new time alone is no change.
    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        !self.has_same_content(other) || self.mode() != other.mode()
    }

    /// The length of a link's target, or else 0.
    pub(crate) fn name_bytes(&self) -> usize {
        match self {
            Self::Link { target } => target.as_bytes().len(),
            _ => 0,
        }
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
pub(crate) struct Timestamp(u64);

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
