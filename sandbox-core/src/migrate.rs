//! Copies a sandbox to another backend, through a temporary archive.

use crate::archive::{Archive, ArchiveTarget};
use crate::{Backend, Capability, ErrorKind, Export, GuestPath, Result, Sandbox, Spec};

/// Options for [`Sandbox::migrate_with`].
#[derive(Debug, Clone, Default)]
pub struct Migration {
    export: Export,
    spec: Spec,
}

impl Migration {
    /// The options that [`Sandbox::migrate`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a folder. Only the chosen folders then move, which works on any backend and any image.
    #[must_use]
    pub fn folder(mut self, path: impl Into<GuestPath>) -> Self {
        self.export = self.export.folder(path);
        self
    }

    /// Gives the new sandbox the options that `spec` sets, in place of the source's.
    #[must_use]
    pub fn spec(mut self, spec: Spec) -> Self {
        self.spec = spec;
        self
    }
}

/// The result of [`Sandbox::migrate`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Migrated {
    /// The new sandbox.
    pub sandbox: Sandbox,
    /// The paths that did not move: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

impl Sandbox {
    /// Starts a sandbox on `backend` with this sandbox's files, settings and labels, but without its processes and
    /// mounts. This sandbox is left running, whatever happens.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox, docker: Backend) -> Result<()> {
    /// let moved = sandbox.migrate(&docker).await?.sandbox;
    /// sandbox.teardown().await?;
    /// moved.exec(Command::shell("make test")).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless both backends have
    /// [`LayerArchives`](Capability::LayerArchives), which [`Migration::folder`] does not need, and the errors of
    /// [`Backend::spawn`].
    pub async fn migrate(&self, backend: &Backend) -> Result<Migrated> {
        self.migrate_with(backend, Migration::new()).await
    }

    /// Like [`migrate`](Self::migrate), with options.
    pub async fn migrate_with(&self, backend: &Backend, options: Migration) -> Result<Migrated> {
        let Migration { export, spec } = options;
        self.call("migrate", async {
            spec.validate_as_overrides()?;
            if export.folders.is_empty() {
                backend
                    .capabilities()
                    .require(Capability::LayerArchives, "migrating every change")
                    .map_err(|error| {
                        error
                            .with_fix("choose the folders to move, with `Migration::folder` or `--path`")
                            .during(backend.name(), "migrate")
                    })?;
            }
            let source = self.info().await?;
            let (archive, archive_info) = Archive::write(self, export.folders, ArchiveTarget::Temporary).await?;
            let spec = spec
                .inherit_secrets(&self.supplied_secrets())
                .inherit_limits_and_access(&source)
                .inherit_labels_and_lifetime(&source);
            let is_image_inherited = spec.get_image().is_none();
            let restored = match backend.restore_archive(archive, spec).await {
                Err(error) if is_image_inherited && error.kind() == ErrorKind::ImageNotFound => Err(error
                    .with_fix("the image is the source's: set `image` (`--image`) to one that the new backend has")),
                restored => restored,
            };
            let sandbox = restored.map_err(|error| error.during(backend.name(), "migrate"))?;
            tracing::debug!(sandbox = %self.id(), to = %sandbox.id(), "migrated the sandbox");
            Ok(Migrated {
                sandbox,
                left_out: archive_info.left_out,
            })
        })
        .await
    }
}
