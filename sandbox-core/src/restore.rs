//! Starts a sandbox from a snapshot or an archive, and rolls a running sandbox back to a snapshot.

use std::time::Instant;

use crate::archive::{Archive, Contents, restore_folders};
use crate::driver::{FindSnapshotRequest, Layer, Origin, RestoreRequest};
use crate::guards::TeardownGuard;
use crate::spec::{ExecDefaults, SnapshotOrArchive};
use crate::{
    Backend, Capability, Command, Error, ErrorKind, Result, Sandbox, SandboxInfo, SnapshotId, SnapshotKind, Spec,
};

/// How much of a failed hook's stderr an error quotes.
const MAX_HOOK_STDERR_CHARS: usize = 2000;

impl Backend {
    pub(crate) async fn restore(&self, source: SnapshotOrArchive, spec: Spec) -> Result<Sandbox> {
        match source {
            SnapshotOrArchive::Snapshot(id) => {
                let backend = self.with_driver(self.driver_for_snapshot(&id).await?);
                backend.restore_snapshot(id, spec).await
            }
            SnapshotOrArchive::Archive(path) => self.restore_archive(Archive::open(path).await?, spec).await,
        }
    }

    async fn restore_snapshot(&self, id: SnapshotId, spec: Spec) -> Result<Sandbox> {
        self.capabilities()
            .require(SnapshotKind::Files.capability(), "`snapshot`")?;
        let snapshot = self
            .driver()
            .find_snapshot(FindSnapshotRequest::new(id.clone()))
            .await?;
        let kind = spec.kind_to_restore(snapshot.kind);
        if kind == SnapshotKind::Memory && id.backend() != self.name() {
            let message = format!("{id} holds memory, which only `{}` can restore", id.backend());
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("set `files_only`"));
        }
        tracing::debug!(snapshot = %id, %kind, "restoring a snapshot");
        let spec = spec
            .inherit_exec_defaults(ExecDefaults::of(&snapshot.source), self.capabilities())
            .inherit_limits_and_access(&snapshot.source);
        self.spawn_from_origin(Origin::Snapshot { id, kind }, spec).await
    }

    pub(crate) async fn restore_archive(&self, archive: Archive, spec: Spec) -> Result<Sandbox> {
        tracing::debug!("restoring an archive");
        let is_image_inherited = spec.get_image().is_none();
        let spec = spec.inherit_exec_defaults(archive.exec_defaults.clone(), self.capabilities());
        match archive.contents {
            Contents::Layer => {
                let layer = Layer::new(archive.files, archive.exec_defaults.image, archive.image_id);
                self.spawn_from_origin(Origin::Layer(layer), spec).await
            }
            Contents::Folders { folders } => {
                let flatten_owners = spec.flattens_owners();
                let sandbox = self.spawn_on_first_capable(spec).await?;
                let remaining_steps = async {
                    if is_image_inherited {
                        check_host_image_matches(sandbox.initial_info(), &archive.image_id)?;
                    }
                    restore_folders(&sandbox.internal(), archive.files, &folders, flatten_owners).await?;
                    run_after_restore_hook(&sandbox).await
                };
                TeardownGuard::new(sandbox.clone()).keep_after(remaining_steps).await
            }
        }
    }

    /// Spawns a sandbox whose files the driver restores, and runs the hook.
    async fn spawn_from_origin(&self, origin: Origin, spec: Spec) -> Result<Sandbox> {
        let sandbox = self.spawn_on_first_capable(spec.with_origin(origin)).await?;
        TeardownGuard::new(sandbox.clone())
            .keep_after(run_after_restore_hook(&sandbox))
            .await
    }
}

impl Sandbox {
    /// Kills the sandbox's processes, makes its files as the snapshot `id` has them, and runs any
    /// [`after_restore`](Spec::after_restore) hook. The sandbox keeps its id, its handles and all of its settings. With
    /// [`Spec::run_entrypoint`], the entry point then starts again.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let before = sandbox.snapshot(SnapshotKind::Files).await?;
    /// if !sandbox.exec(Command::shell("./migrate.sh")).await?.success() {
    ///     sandbox.restore(&before.id).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Capability::RestoreInPlace`], and for a memory snapshot, whose
    /// files [`restore_files`](Self::restore_files) takes. [`ImageMismatch`](ErrorKind::ImageMismatch) for a snapshot
    /// of another image. After these errors, and after [`InvalidData`](ErrorKind::InvalidData), nothing has changed.
    pub async fn restore(&self, id: &SnapshotId) -> Result<()> {
        self.call("restore", async {
            self.capabilities().require(Capability::RestoreInPlace, "`restore`")?;
            let request = FindSnapshotRequest::new(id.clone());
            if self.backend().driver().find_snapshot(request).await?.kind != SnapshotKind::Files {
                let message = format!("{id} holds memory, which only a new sandbox can continue");
                return Err(Error::new(ErrorKind::Unsupported, message)
                    .with_fix("restore only its files, or start a sandbox from it"));
            }
            self.restore_files(id).await
        })
        .await
    }

    /// Like [`restore`](Self::restore), and also takes a memory snapshot, whose processes it leaves out.
    pub async fn restore_files(&self, id: &SnapshotId) -> Result<()> {
        self.call("restore", async {
            self.capabilities().require(Capability::RestoreInPlace, "`restore`")?;
            self.driver().restore(RestoreRequest::new(id.clone())).await?;
            run_after_restore_hook(self).await?;
            if self.initial_info().runs_entrypoint {
                self.start_image_entrypoint().await?;
            }
            Ok(())
        })
        .await
    }
}

/// An archive may come from anyone, and may name a path on this host as its image. The archive is accepted only if its
/// `image_id` shows that its maker already had the files at that path.
fn check_host_image_matches(sandbox: &SandboxInfo, image_id: &str) -> Result<()> {
    if std::path::Path::new(&sandbox.image).is_absolute() && sandbox.image_id != image_id {
        let message = format!(
            "the archive names {:?} as its image, and was made on another base image",
            sandbox.image
        );
        return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("set `image` to the one that you want"));
    }
    Ok(())
}

async fn run_after_restore_hook(sandbox: &Sandbox) -> Result<()> {
    let Some(line) = &sandbox.initial_info().after_restore else {
        return Ok(());
    };
    let started = Instant::now();
    let command = Command::shell(line).env("SANDKIT_SANDBOX_ID", sandbox.id().as_str());
    let output = sandbox.exec(command).await?;
    tracing::debug!(sandbox = %sandbox.id(), elapsed = ?started.elapsed(), "ran the `after_restore` hook");
    if output.success() {
        return Ok(());
    }
    let stderr: String = output
        .stderr_text()
        .trim()
        .chars()
        .take(MAX_HOOK_STDERR_CHARS)
        .collect();
    let message = format!("the `after_restore` hook {}: {stderr:?}", output.outcome);
    Err(Error::new(ErrorKind::HookFailed, message).with_fix("set `after_restore` to a line that succeeds"))
}
