//! Exports a sandbox's files to an archive on the host.

use std::path::Path;

use crate::archive::{Archive, ArchiveTarget};
use crate::{ArchiveInfo, GuestPath, Result, Sandbox};

/// Options for [`Sandbox::export_with`].
#[derive(Debug, Clone, Default)]
pub struct Export {
    pub(crate) folders: Vec<GuestPath>,
}

impl Export {
    /// The options that [`Sandbox::export`] uses.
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

impl Sandbox {
    /// Writes every file change since the image to an archive, for [`Spec::archive`](crate::Spec::archive).
    ///
    /// `file` is replaced atomically. Only the current user can read it, because it holds the sandbox's variables.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`LayerArchives`](crate::Capability::LayerArchives),
    /// which [`Export::folder`] does not need. If `file` cannot be written, the kind is that of the host's I/O error.
    pub async fn export(&self, file: impl AsRef<Path>) -> Result<ArchiveInfo> {
        self.export_with(file, Export::new()).await
    }

    /// Like [`export`](Self::export), with options.
    pub async fn export_with(&self, file: impl AsRef<Path>, export: Export) -> Result<ArchiveInfo> {
        let target = ArchiveTarget::File(file.as_ref().to_owned());
        let (_, info) = self
            .call("export", Archive::write(self, export.folders, target))
            .await?;
        Ok(info)
    }
}
