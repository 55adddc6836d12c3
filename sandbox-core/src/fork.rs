//! Forks a sandbox: takes a temporary snapshot, starts the clones from it, and deletes it.

use std::time::Instant;

use futures_util::future;
use sandkit_support::LogFailure;

use crate::driver::SnapshotRequest;
use crate::guards::{TeardownGuard, delete_snapshot_if_present, snapshot_deletion_guard};
use crate::{Capability, Error, GuestPath, Result, Sandbox, SnapshotKind, Spec};

const MAX_CLONES: usize = 1024;
/// Starting more clones at once makes none of them ready sooner, and the last ones time out.
const MAX_CONCURRENT_SPAWNS: usize = 16;

/// Options for [`Sandbox::fork_with`].
#[derive(Debug, Clone, Default)]
pub struct Fork {
    kind: Option<SnapshotKind>,
    spec: Spec,
}

impl Fork {
    /// The options that [`Sandbox::fork`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses what is copied. A backend that cannot take this kind of snapshot refuses the fork.
    #[must_use]
    pub fn kind(mut self, kind: SnapshotKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Gives each clone the options that `spec` sets, in place of the source's.
    #[must_use]
    pub fn spec(mut self, spec: Spec) -> Self {
        self.spec = spec;
        self
    }
}

/// The result of [`Sandbox::fork_with`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Forked {
    /// The clones.
    pub sandboxes: Vec<Sandbox>,
    /// Whether the clones got the files alone, or the running processes too.
    pub kind: SnapshotKind,
    /// The paths that the clones lack: volumes, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

impl Sandbox {
    /// Makes `count` independent clones, and leaves this sandbox running. If any clone fails to start, none is left.
    ///
    /// The clones have this sandbox's files, settings, labels and mounts, and this process is their owner. Where the
    /// backend has [`MemorySnapshot`](Capability::MemorySnapshot), they have its running processes too. Use
    /// [`Fork::kind`] to get the same result on every backend. A clone joins no group, unless [`Fork::spec`] names one.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// for clone in sandbox.fork(4).await? {
    ///     clone.exec(Command::shell("make test")).await?;
    ///     clone.teardown().await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `count` is from 1 to 1024, and the errors of
    /// [`snapshot`](Self::snapshot) and [`Backend::spawn`](crate::Backend::spawn).
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        Ok(self.fork_with(count, Fork::new()).await?.sandboxes)
    }

    /// Like [`fork`](Self::fork), with options.
    pub async fn fork_with(&self, count: usize, options: Fork) -> Result<Forked> {
        self.call("fork", self.fork_through_snapshot(count, options)).await
    }

    async fn fork_through_snapshot(&self, count: usize, Fork { kind, spec }: Fork) -> Result<Forked> {
        if !(1..=MAX_CLONES).contains(&count) {
            return Err(Error::invalid(format!(
                "the number of clones must be from 1 to {MAX_CLONES}"
            )));
        }
        spec.validate_as_overrides()?;
        if count > 1 && spec.get_hostname().is_some() {
            return Err(Error::invalid("several clones cannot share one host name").with_fix("fork one at a time"));
        }
        let started = Instant::now();
        let mut request = SnapshotRequest::new(kind.unwrap_or_else(|| self.default_fork_kind(&spec)));
        request.temporary = true;
        let snapshot = self.take_snapshot(request).await?;
        let backend = self.backend().driver();
        let deletion_if_cancelled = snapshot_deletion_guard(backend.clone(), snapshot.id.clone());

        let kind = spec.kind_to_restore(snapshot.kind);
        let spec = spec
            .with_snapshot(snapshot.id.clone())
            .inherit_labels_and_lifetime(&snapshot.source)
            .inherit_mounts(&snapshot.source)
            .inherit_secrets(&self.supplied_secrets());
        let mut clones = Vec::new();
        let spawned = self.spawn_clones(&spec, count, &mut clones).await;
        // The deletion runs here, and not in the guard, because its failure fails the fork.
        let deleted = delete_snapshot_if_present(backend, snapshot.id).await;
        deletion_if_cancelled.disarm();
        let outcome = match spawned {
            Ok(()) => deleted,
            Err(error) => {
                deleted.log_failure("delete the snapshot");
                Err(error)
            }
        };
        if let Err(error) = outcome {
            future::join_all(clones.into_iter().map(TeardownGuard::tear_down)).await;
            return Err(error);
        }

        let mut left_out = snapshot.left_out;
        left_out.retain(|path| !spec.get_mounts().iter().any(|mount| path.starts_with(mount.guest())));
        tracing::debug!(sandbox = %self.id(), count, %kind, elapsed = ?started.elapsed(), "forked the sandbox");
        Ok(Forked {
            sandboxes: clones.into_iter().map(TeardownGuard::keep).collect(),
            kind,
            left_out,
        })
    }

    fn default_fork_kind(&self, spec: &Spec) -> SnapshotKind {
        if self.capabilities().supports(Capability::MemorySnapshot) {
            spec.kind_to_restore(SnapshotKind::Memory)
        } else {
            SnapshotKind::Files
        }
    }

    /// Spawns in batches until `clones` has `count` sandboxes. A failure lets its batch finish, and is then returned.
    async fn spawn_clones(&self, spec: &Spec, count: usize, clones: &mut Vec<TeardownGuard>) -> Result<()> {
        while clones.len() < count {
            let batch_size = (count - clones.len()).min(MAX_CONCURRENT_SPAWNS);
            let spawn = |_| async { self.backend().spawn(spec.clone()).await.map(TeardownGuard::new) };
            let mut first_error = None;
            for spawned in future::join_all((0..batch_size).map(spawn)).await {
                match spawned {
                    Ok(clone) => clones.push(clone),
                    Err(error) => first_error = first_error.or(Some(error)),
                }
            }
            if let Some(error) = first_error {
                return Err(error);
            }
        }
        Ok(())
    }
}
