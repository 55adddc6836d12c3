//! Locates the folder of a sandbox that holds a workspace's files.

use sandkit_core::internal::bookkeeping_files;
use sandkit_core::{FileKind, Files, GuestPath, Result, Sandbox, SandboxId, SandboxInfo};

use crate::errors::invalid;
use crate::file_calls::has_vanished;
use crate::paths;

pub(crate) struct WorkFolder {
    pub(crate) sandbox: SandboxId,
    pub(crate) files: Files,
    pub(crate) root: GuestPath,
    /// The mount points under `root`, as relative paths. Their files are not part of the workspace.
    pub(crate) mounts: Vec<GuestPath>,
    /// Whether the folder's versions outlive the checkout.
    pub(crate) is_durable: bool,
}

impl WorkFolder {
    /// Resolves the sandbox's work folder, and refuses one that lies in a mount, even through symlinks.
    /// Loading a workspace deletes the folder's files, which must never be the host's.
    pub(crate) async fn of(sandbox: &Sandbox, info: &SandboxInfo, is_durable: bool) -> Result<Self> {
        let files = bookkeeping_files(sandbox);
        let mut root = info.workdir.clone();
        let mut mount_points = Vec::new();
        if !info.mounts.is_empty()
            || files
                .stat(&root)
                .await
                .is_ok_and(|found| found.kind == FileKind::Symlink)
        {
            root = files.real_path(&root).await?;
        }
        for mount in &info.mounts {
            mount_points.push(files.real_path(mount.guest()).await?);
        }
        if root.file_name().is_none() || mount_points.iter().any(|mount_point| root.starts_with(mount_point)) {
            let message = "the work folder is the root or lies in a mount, so it cannot be saved and rolled back";
            return Err(invalid(message)
                .with_path(&info.workdir)
                .with_fix("set another `workdir`"));
        }
        let mounts = mount_points
            .iter()
            .filter_map(|mount_point| paths::relative(mount_point, &root))
            .collect();
        Ok(Self {
            sandbox: info.id.clone(),
            files,
            root,
            mounts,
            is_durable,
        })
    }

    /// Whether `root` is still a folder. A command may have deleted it, or replaced it by a file or a symlink.
    pub(crate) async fn exists(&self) -> Result<bool> {
        match self.files.stat(&self.root).await {
            Err(error) if has_vanished(&error) => Ok(false),
            found => Ok(found?.kind == FileKind::Folder),
        }
    }
}
