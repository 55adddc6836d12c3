//! What a sandbox can do with its whole state: snapshots, clones, archives and moves.

use std::path::Path;

use futures_util::{TryStreamExt, future};

use crate::archive::{Archive, Destination};
use crate::choice::Driver;
use crate::driver::{DeleteSnapshotRequest, DiffRequest, SnapshotRequest};
use crate::restore::Unclaimed;
use crate::{
    ArchiveInfo, Backend, Capability, Difference, Error, ErrorKind, GuestPath, Result, Sandbox, SnapshotId,
    SnapshotInfo, SnapshotKind, Spec,
};

const MAX_CLONES: usize = 1024;
/// Starting more at once makes none of them sooner, and the last ones time out.
const STARTING_AT_ONCE: usize = 16;

/// Options for [`Sandbox::fork_with`].
#[derive(Debug, Clone, Default)]
pub struct Fork {
    kind: Option<SnapshotKind>,
    spec: Spec,
}

impl Fork {
    /// What [`Sandbox::fork`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies exactly this much on every backend, or is refused.
    #[must_use]
    pub fn kind(mut self, kind: SnapshotKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Gives each clone what `spec` sets, in place of the source's.
    #[must_use]
    pub fn spec(mut self, spec: Spec) -> Self {
        self.spec = spec;
        self
    }
}

/// Options for [`Sandbox::export_with`].
#[derive(Debug, Clone, Default)]
pub struct Export {
    folders: Vec<GuestPath>,
}

impl Export {
    /// What [`Sandbox::export`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a folder. The archive then holds the chosen folders alone, and suits any backend and any image.
    #[must_use]
    pub fn folder(mut self, path: impl Into<GuestPath>) -> Self {
        self.folders.push(path.into());
        self
    }
}

/// Options for [`Sandbox::migrate_with`].
#[derive(Debug, Clone, Default)]
pub struct Migration {
    export: Export,
    spec: Spec,
}

impl Migration {
    /// What [`Sandbox::migrate`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a folder. Only the chosen folders then move, which works on any backend and any image.
    #[must_use]
    pub fn folder(mut self, path: impl Into<GuestPath>) -> Self {
        self.export = self.export.folder(path);
        self
    }

    /// Gives the new sandbox what `spec` sets, in place of the source's.
    #[must_use]
    pub fn spec(mut self, spec: Spec) -> Self {
        self.spec = spec;
        self
    }
}

/// What [`Sandbox::fork_with`] made.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Forked {
    /// The clones.
    pub sandboxes: Vec<Sandbox>,
    /// How much was copied.
    pub kind: SnapshotKind,
    /// What they lack: volumes, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

/// What [`Sandbox::migrate`] made.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Migrated {
    /// The new sandbox.
    pub sandbox: Sandbox,
    /// What did not move: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

impl Sandbox {
    /// Saves its state at one moment, for [`Spec::snapshot`]. Its processes stand still meanwhile, and then go on.
    pub async fn snapshot(&self, kind: SnapshotKind) -> Result<SnapshotInfo> {
        self.call("snapshot", self.take_snapshot(SnapshotRequest::new(kind)))
            .await
    }

    async fn take_snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        self.capabilities()
            .require(request.kind.capability(), &format!("a `{}` snapshot", request.kind))?;
        self.driver().snapshot(request).await
    }

    /// Makes `count` independent copies, or none, and leaves this one running.
    ///
    /// They have its files, and where the backend has [`MemorySnapshot`](Capability::MemorySnapshot)
    /// its running processes too; [`Fork::kind`] makes that the same everywhere. They have its
    /// settings, labels and mounts, and belong to this process.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        Ok(self.fork_with(count, Fork::new()).await?.sandboxes)
    }

    /// [`fork`](Self::fork), with options.
    pub async fn fork_with(&self, count: usize, Fork { kind, spec }: Fork) -> Result<Forked> {
        self.call("fork", async {
            if !(1..=MAX_CLONES).contains(&count) {
                return Err(Error::invalid(format!(
                    "the number of clones must be from 1 to {MAX_CLONES}"
                )));
            }
            spec.validate_as_changes()?;
            let has_memory = self.capabilities().supports(Capability::MemorySnapshot) && !spec.is_files_only();
            let mut request = SnapshotRequest::new(kind.unwrap_or(if has_memory {
                SnapshotKind::Memory
            } else {
                SnapshotKind::Files
            }));
            request.temporary = true;
            let snapshot = self.take_snapshot(request).await?;
            let kind = if spec.is_files_only() {
                SnapshotKind::Files
            } else {
                snapshot.kind
            };
            let mut temporary = Temporary(self.backend().driver(), Some(snapshot.id.clone()));
            let spec = spec
                .with_snapshot(snapshot.id)
                .with_role_of(&snapshot.source)
                .with_mounts_of(&snapshot.source);
            let spec = spec.with_secrets(&self.supplied());

            let (mut clones, mut failure) = (Vec::new(), None);
            while clones.len() < count && failure.is_none() {
                let spawn = |_| async { self.backend().spawn(spec.clone()).await.map(Unclaimed::new) };
                for spawned in future::join_all((clones.len()..count).take(STARTING_AT_ONCE).map(spawn)).await {
                    match spawned {
                        Ok(clone) => clones.push(clone),
                        Err(error) => failure = failure.or(Some(error)),
                    }
                }
            }
            let failure = failure.or(temporary.delete().await.err());
            let clones: Vec<_> = clones.into_iter().map(Unclaimed::claim).collect();
            let Some(error) = failure else {
                let is_mounted_again =
                    |path: &GuestPath| spec.get_mounts().iter().any(|mount| path.starts_with(mount.guest()));
                let left_out = snapshot
                    .left_out
                    .into_iter()
                    .filter(|path| !is_mounted_again(path))
                    .collect();
                return Ok(Forked {
                    sandboxes: clones,
                    kind,
                    left_out,
                });
            };
            future::join_all(clones.iter().map(Sandbox::teardown)).await;
            Err(error)
        })
        .await
    }

    /// The paths added, changed and deleted since the image, sorted.
    pub async fn diff(&self) -> Result<Vec<Difference>> {
        self.differences(None).await
    }

    /// The same, since a snapshot of any sandbox of the same image.
    pub async fn diff_since(&self, snapshot: &SnapshotId) -> Result<Vec<Difference>> {
        self.differences(Some(snapshot.clone())).await
    }

    async fn differences(&self, since: Option<SnapshotId>) -> Result<Vec<Difference>> {
        self.call("diff", async {
            self.capabilities().require(Capability::Diff, "`diff`")?;
            let mut request = DiffRequest::new();
            request.since = since;
            let mut found: Vec<_> = crate::files::bounded(self.driver().diff(request).await?.items)
                .try_collect()
                .await?;
            found.sort_unstable_by(|a: &Difference, b| a.path.components().cmp(b.path.components()));
            Ok(found)
        })
        .await
    }

    /// Writes every file change since the image to an archive, for [`Spec::archive`]. The host's
    /// file is replaced at once, and only its owner can read it: it holds the sandbox's variables.
    pub async fn export(&self, file: impl AsRef<Path>) -> Result<ArchiveInfo> {
        self.export_with(file, Export::new()).await
    }

    /// [`export`](Self::export), with options.
    pub async fn export_with(&self, file: impl AsRef<Path>, export: Export) -> Result<ArchiveInfo> {
        let destination = Destination::File(file.as_ref().to_owned());
        self.call("export", async {
            Ok(Archive::write(self, export.folders, destination).await?.1)
        })
        .await
    }

    /// Starts a sandbox on `backend` with this one's files, settings and labels, and without its
    /// processes and mounts. This one is left running, whatever happens.
    pub async fn migrate(&self, backend: &Backend) -> Result<Migrated> {
        self.migrate_with(backend, Migration::new()).await
    }

    /// [`migrate`](Self::migrate), with options.
    pub async fn migrate_with(&self, backend: &Backend, Migration { export, spec }: Migration) -> Result<Migrated> {
        self.call("migrate", async {
            spec.validate_as_changes()?;
            if export.folders.is_empty() {
                let refusal = backend
                    .capabilities()
                    .require(Capability::LayerArchives, "migrating every change");
                refusal.map_err(|error| {
                    error
                        .with_fix("choose the folders to move")
                        .during(backend.name(), "migrate")
                })?;
            }
            let source = self.info().await?;
            let (archive, written) = Archive::write(self, export.folders, Destination::Nowhere).await?;
            let spec = spec.with_secrets(&self.supplied());
            let sandbox = backend
                .restore_archive(archive, spec.with_powers_of(&source).with_role_of(&source))
                .await;
            Ok(Migrated {
                sandbox: sandbox.map_err(|error| error.during(backend.name(), "migrate"))?,
                left_out: written.left_out,
            })
        })
        .await
    }
}

/// Deletes a fork's snapshot, even if the fork is cancelled.
struct Temporary(Driver, Option<SnapshotId>);

impl Temporary {
    fn delete(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let (driver, id) = (self.0.clone(), self.1.take());
        async move {
            let Some(id) = id else { return Ok(()) };
            match driver.delete_snapshot(DeleteSnapshotRequest::new(id)).await {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            }
        }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.1.is_some()) {
            runtime.spawn(self.delete());
        }
    }
}
