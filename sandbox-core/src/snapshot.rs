//! Snapshots: a sandbox's state at one moment, kept by its backend.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::driver::{CommitRequest, SnapshotRequest};
use crate::spec::{validate_labels, validate_lifetime};
use crate::{ByteSize, Capability, Error, GuestPath, ImageConfig, ImageInfo, Result, Sandbox, SandboxId, SandboxInfo};

/// Tells a snapshot's id from a sandbox's.
pub(crate) const LOCAL_ID_PREFIX: &str = "snap-";

/// A snapshot's id, `BACKEND-snap-LOCAL`. It holds no colon and no credential, and is safe to store.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SnapshotId(SandboxId);

impl SnapshotId {
    /// The id of the snapshot that `backend` knows as `local` (letters, digits, `-` and `_`).
    pub fn new(backend: &str, local: &str) -> Result<Self> {
        format!("{backend}-{LOCAL_ID_PREFIX}{local}").parse()
    }

    /// A fresh id on `backend`.
    pub fn random(backend: &str) -> Result<Self> {
        Self::new(backend, &crate::id::random_name()?)
    }

    /// The name of the backend that took the snapshot.
    pub fn backend(&self) -> &str {
        self.0.backend()
    }

    /// The part that the backend chose.
    pub fn local(&self) -> &str {
        &self.0.local()[LOCAL_ID_PREFIX.len()..]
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
            .and_then(|(backend, local)| SandboxId::from_parts(backend, local).ok());
        let id = id.filter(|id| id.local().starts_with(LOCAL_ID_PREFIX) && id.local() != LOCAL_ID_PREFIX);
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
    /// The file changes and the running processes.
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

/// Describes a snapshot. A snapshot lasts until it is deleted or expires, even after its source has ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// The snapshot's id, for [`Spec::snapshot`](crate::Spec::snapshot).
    pub id: SnapshotId,
    /// What the snapshot holds.
    pub kind: SnapshotKind,
    /// The source sandbox, as it was when the snapshot was taken.
    pub source: SandboxInfo,
    /// When the snapshot was taken.
    #[serde(with = "crate::serialized::timestamp")]
    pub created_at: SystemTime,
    /// The storage that the snapshot uses, with what it shares with other snapshots.
    pub size: ByteSize,
    /// The paths that the snapshot lacks: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
    /// The snapshot's own labels. The source's are in `source`.
    pub labels: BTreeMap<String, String>,
    /// When the snapshot's lifetime ends, if it has one.
    #[serde(default, with = "crate::serialized::timestamp::optional")]
    pub expires_at: Option<SystemTime>,
}

/// Options for [`Sandbox::snapshot_with`].
#[derive(Debug, Clone)]
pub struct Snapshot {
    kind: SnapshotKind,
    labels: BTreeMap<String, String>,
    lifetime: Option<Duration>,
    is_lazy: bool,
}

impl Snapshot {
    /// A snapshot of this `kind`, which has no labels and lasts until it is deleted.
    pub fn new(kind: SnapshotKind) -> Self {
        Self {
            kind,
            labels: BTreeMap::new(),
            lifetime: None,
            is_lazy: false,
        }
    }

    /// Adds a label, under the same rules as [`Spec::label`](crate::Spec::label).
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Deletes the snapshot this long after it is taken. At most 366 days.
    #[must_use]
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }

    /// Says that the snapshot may never be used. The backend may then take it sooner, and leave work to its first use.
    #[must_use]
    pub fn lazy(mut self) -> Self {
        self.is_lazy = true;
        self
    }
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
            labels: BTreeMap::new(),
            expires_at: None,
        }
    }
}

impl Sandbox {
    /// Saves the sandbox's state at one moment, for [`Spec::snapshot`](crate::Spec::snapshot). The sandbox's processes
    /// are frozen meanwhile, and then continue.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend, sandbox: Sandbox) -> Result<()> {
    /// let snapshot = sandbox.snapshot(SnapshotKind::Files).await?;
    /// let restored = backend.spawn(Spec::snapshot(snapshot.id.clone())).await?;
    /// backend.delete_snapshot(&snapshot.id).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the backend cannot take this `kind` of snapshot.
    pub async fn snapshot(&self, kind: SnapshotKind) -> Result<SnapshotInfo> {
        self.snapshot_with(Snapshot::new(kind)).await
    }

    /// Like [`snapshot`](Self::snapshot), with labels or a lifetime, which need [`Capability::SnapshotLabels`].
    pub async fn snapshot_with(&self, options: Snapshot) -> Result<SnapshotInfo> {
        self.call("snapshot", async {
            let Snapshot {
                kind,
                labels,
                lifetime,
                is_lazy,
            } = options;
            validate_labels(&labels)?;
            lifetime.map(validate_lifetime).transpose()?;
            if !labels.is_empty() || lifetime.is_some() {
                self.capabilities()
                    .require(Capability::SnapshotLabels, "a snapshot's `label` or `lifetime`")?;
            }
            let mut request = SnapshotRequest::new(kind);
            request.labels = labels;
            request.lifetime = lifetime;
            request.is_lazy = is_lazy;
            self.take_snapshot(request).await
        })
        .await
    }

    /// Makes an image of the sandbox's files, with its variables, user and work folder. Every local backend with the
    /// same `SANDKIT_HOME` then finds the image under `name`, before it asks any registry.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Commit`] and on the image `host`, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `name` has the form `REPOSITORY[:TAG]`.
    pub async fn commit(&self, name: &str) -> Result<ImageInfo> {
        self.send_commit(CommitRequest::new(name.to_owned())).await
    }

    /// Like [`commit`](Self::commit), with `config` as the image's whole configuration. As in `docker build`, the image
    /// keeps no change to `/etc/hosts`, `/etc/hostname` or `/etc/resolv.conf`.
    pub async fn commit_with(&self, name: &str, config: ImageConfig) -> Result<ImageInfo> {
        let mut request = CommitRequest::new(name.to_owned());
        request.config = Some(config);
        self.send_commit(request).await
    }

    async fn send_commit(&self, request: CommitRequest) -> Result<ImageInfo> {
        self.call("commit", async {
            self.capabilities().require(Capability::Commit, "`commit`")?;
            crate::images::refuse_id_as_image(&request.name)?;
            self.driver().commit(request).await
        })
        .await
    }

    pub(crate) async fn take_snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let kind = request.kind;
        self.capabilities()
            .require(kind.capability(), &format!("a `{kind}` snapshot"))?;
        let started = Instant::now();
        let snapshot = self.driver().snapshot(request).await?;
        tracing::debug!(
            sandbox = %self.id(),
            snapshot = %snapshot.id,
            %kind,
            size = %snapshot.size,
            elapsed = ?started.elapsed(),
            "took a snapshot"
        );
        Ok(snapshot)
    }
}
