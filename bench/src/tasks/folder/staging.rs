//! Lays a task's files out on the host as they will be in the sandbox, so that each upload is a single call.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use sandkit_core::internal::escaped;
use sandkit_core::{Error, Result};
use tempfile::TempDir;
use walkdir::WalkDir;

use super::definition::{Definition, Upload};
use crate::temp_folder_error;

/// Trees to upload to the main service's `/`.
pub(super) struct StagedFiles {
    /// What the service gets at its start in a run with the solution, which is included.
    pub(super) solved_start: PathBuf,
    /// The same in a run without. `None` if that is nothing.
    pub(super) unsolved_start: Option<PathBuf>,
    pub(super) tests: PathBuf,
    _folder: TempDir,
}

impl StagedFiles {
    /// Blocks.
    pub(super) fn new(task: &Definition) -> Result<Self> {
        let folder = private_temp_folder()?;
        let stage = |name: &str, lists: &[&[Upload]]| {
            let root = folder.path().join(name);
            make_folder(&root, &root).map_err(temp_folder_error)?;
            lists
                .iter()
                .copied()
                .flatten()
                .try_for_each(|upload| add(&root, upload))?;
            Ok::<_, Error>(root)
        };
        let unsolved_start = (!task.setup.is_empty()).then(|| stage("unsolved", &[&task.setup]));
        Ok(Self {
            solved_start: stage("solved", &[&task.setup, &task.solution.uploads])?,
            unsolved_start: unsolved_start.transpose()?,
            tests: stage("tests", &[&task.tests.uploads])?,
            _folder: folder,
        })
    }
}

/// A temporary folder that only this user can enter, whatever the modes inside.
pub(super) fn private_temp_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    folder.map_err(temp_folder_error)
}

fn add(root: &Path, upload: &Upload) -> Result<()> {
    let place = |guest_path: &str| {
        let path = root.join(guest_path.trim_start_matches('/'));
        make_folder(root, path.parent().unwrap_or(root)).map_err(temp_folder_error)?;
        Ok::<_, Error>(path)
    };
    match upload {
        Upload::Copy { from, to } => copy_tree(from, &place(to)?),
        Upload::Program { from, to } => {
            let path = place(to)?;
            copy_tree(from, &path)?;
            set_mode(&path, 0o755).map_err(temp_folder_error)
        }
        Upload::OpenFolder(guest_path) => {
            let path = place(guest_path)?;
            fs::create_dir(&path)
                .and_then(|()| set_mode(&path, 0o777))
                .map_err(temp_folder_error)
        }
        // The work folder is known only once the service runs.
        Upload::IntoWorkdir(_) => Ok(()),
    }
}

/// Makes `path` and the folders between it and `root`, with the usual mode whatever this process's umask is.
fn make_folder(root: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    let mut made = path.ancestors().take_while(|folder| folder.starts_with(root));
    made.try_for_each(|folder| set_mode(folder, 0o755))
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Copies a file, or a folder's content. Links stay links, since they may lead anywhere on the host. Blocks.
pub(super) fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let copy_entry = |entry: walkdir::Result<walkdir::DirEntry>| {
        let entry = entry?;
        let relative = entry.path().strip_prefix(from).map_err(io::Error::other)?;
        let target = if entry.depth() == 0 {
            to.to_owned()
        } else {
            to.join(relative)
        };
        let kind = entry.file_type();
        if kind.is_dir() {
            fs::create_dir_all(&target)?;
            // The owner must be able to fill the folder, and to remove it.
            return set_mode(&target, entry.metadata()?.permissions().mode() | 0o700);
        }
        // A copy onto an earlier link would write through that link.
        if target.symlink_metadata().is_ok() {
            fs::remove_file(&target)?;
        }
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)
        } else if kind.is_file() {
            fs::copy(entry.path(), target).map(drop)
        } else {
            Err(io::Error::other(format!(
                "{relative:?} is a pipe, a socket or a device"
            )))
        }
    };
    let copied = WalkDir::new(from).into_iter().try_for_each(copy_entry);
    copied.map_err(|cause| Error::io(format_args!("cannot copy {}", escaped(&from.to_string_lossy())), cause))
}
