//! Saved states of a sandbox, and how its files differ from one.

use std::time::SystemTime;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ByteSize, Capability, Error, GuestPath, Result, SandboxId, SandboxInfo};

pub(crate) const MARK: &str = "snap-";

/// A snapshot's id, `BACKEND-snap-LOCAL`. It holds no colon and no credential, and is safe to store.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SnapshotId(SandboxId);

impl SnapshotId {
    /// The id of the snapshot that `backend` knows as `local` (letters, digits, `-` and `_`).
    pub fn new(backend: &str, local: &str) -> Result<Self> {
        format!("{backend}-{MARK}{local}").parse()
    }

    /// A fresh id on `backend`.
    pub fn random(backend: &str) -> Result<Self> {
        Self::new(backend, &crate::id::random_name()?)
    }

    /// The name of the backend that took it.
    pub fn backend(&self) -> &str {
        self.0.backend()
    }

    /// The part that the backend chose.
    pub fn local(&self) -> &str {
        &self.0.local()[MARK.len()..]
    }

    /// The whole id.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for SnapshotId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = text
            .split_once('-')
            .and_then(|(backend, local)| SandboxId::of_either(backend, local).ok());
        let id = id.filter(|id| id.local().starts_with(MARK) && id.local() != MARK);
        id.map(Self).ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a snapshot id"))
                .with_fix("an id looks like gvisor-snap-0123456789abcdef; `sandkit snapshots` lists them")
        })
    }
}

impl TryFrom<String> for SnapshotId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<SnapshotId> for String {
    fn from(id: SnapshotId) -> Self {
        id.0.into()
    }
}

impl fmt::Display for SnapshotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a snapshot holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SnapshotKind {
    /// Every file change since the image.
    Files,
    /// Those, and the running processes.
    Memory,
}

impl SnapshotKind {
    pub(crate) fn capability(self) -> Capability {
        match self {
            Self::Files => Capability::FilesSnapshot,
            Self::Memory => Capability::MemorySnapshot,
        }
    }
}

impl fmt::Display for SnapshotKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Files => "files",
            Self::Memory => "memory",
        })
    }
}

impl FromStr for SnapshotKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Files, Self::Memory]
            .into_iter()
            .find(|kind| text.trim().eq_ignore_ascii_case(&kind.to_string()));
        known.ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a kind of snapshot")).with_fix("use files or memory")
        })
    }
}

/// A snapshot. It lasts until it is deleted, whatever becomes of its source.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its id, for [`Spec::snapshot`](crate::Spec::snapshot).
    pub id: SnapshotId,
    /// What it holds.
    pub kind: SnapshotKind,
    /// The sandbox that it was taken of, as that was then.
    pub source: SandboxInfo,
    /// When it was taken.
    pub created_at: SystemTime,
    /// The room that it takes.
    pub size: ByteSize,
    /// What it does not hold: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

impl SnapshotInfo {
    /// A snapshot of `source`, taken now. The backend then fills in the rest.
    pub fn new(id: SnapshotId, kind: SnapshotKind, source: SandboxInfo) -> Self {
        Self {
            id,
            kind,
            source,
            created_at: SystemTime::now(),
            size: ByteSize::bytes(0),
            left_out: Vec::new(),
        }
    }
}

/// How a path differs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// It is new. Each path in a new folder is listed too.
    Added,
    /// Its content, kind, mode, owner or link target differs. A new time alone is no change.
    Changed,
    /// It is gone. What a deleted folder held is not listed.
    Deleted,
}

/// One line of [`Sandbox::diff`](crate::Sandbox::diff).
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// How it differs.
    pub kind: DifferenceKind,
    /// What differs: an absolute path in a sandbox, and a relative one in a workspace.
    pub path: GuestPath,
}

impl Difference {
    /// `path` differs as `kind` says.
    pub fn new(kind: DifferenceKind, path: GuestPath) -> Self {
        Self { kind, path }
    }
}
