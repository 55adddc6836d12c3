//! Where in a sandbox a workspace lies.

use sandkit_core::{FileKind, Files, GuestPath, Result, Sandbox, SandboxInfo};

use crate::paths;
use crate::walk::has_vanished;

pub(super) struct WorkFolder {
    pub(super) files: Files,
    pub(super) root: GuestPath,
    /// The mounts inside it, which are no part of it.
    pub(super) mounts: Vec<GuestPath>,
}

impl WorkFolder {
    /// Loading a workspace deletes what was there, which must never be the host's, whatever links lead there.
    pub(super) async fn of(sandbox: &Sandbox, info: &SandboxInfo) -> Result<Self> {
        let (files, mut root, mut points) = (sandbox.files(), info.workdir.clone(), Vec::new());
        if !info.mounts.is_empty()
            || files
                .stat(&root)
                .await
                .is_ok_and(|found| found.kind == FileKind::Symlink)
        {
            root = files.real_path(&root).await?;
        }
        for mount in &info.mounts {
            points.push(files.real_path(mount.guest()).await?);
        }
        if root.file_name().is_none() || points.iter().any(|point| root.starts_with(point)) {
            let message = "the work folder is the root or lies in a mount, so it cannot be saved and rolled back";
            return Err(crate::invalid(message)
                .with_path(&info.workdir)
                .with_fix("set another `workdir`"));
        }
        let mounts = points
            .iter()
            .filter_map(|point| paths::relative(point, &root))
            .collect();
        Ok(Self { files, root, mounts })
    }

    /// A command may have deleted it, or put a file or a link in its place.
    pub(super) async fn is_there(&self) -> Result<bool> {
        match self.files.stat(&self.root).await {
            Err(error) if has_vanished(&error) => Ok(false),
            found => Ok(found?.kind == FileKind::Folder),
        }
    }
}
