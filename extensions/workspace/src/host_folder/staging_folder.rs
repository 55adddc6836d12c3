//! The folder in the user's project in which an apply collects new files, under numbers for names. Every function blocks.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use cap_std::fs::Dir;
use sandkit_core::{Error, Result};
use sandkit_support::LogFailure;
use tempfile::TempDir;

use crate::locks::{FileLock, WRITER_LOCK_FILE};

const PREFIX: &str = ".sandkit-apply-";

/// Removed on drop. Its lock shows that its process still runs.
pub(super) struct StagingFolder {
    pub(super) handle: Dir,
    _lock: Option<FileLock>,
    _folder: TempDir,
}

impl StagingFolder {
    pub(super) fn create_in(root: &Path) -> Result<Self> {
        let write_error = |cause| Error::io(format_args!("cannot write in {}", root.display()), cause);
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .tempdir_in(root)
            .map_err(write_error)?;
        Ok(Self {
            _lock: FileLock::writer(folder.path())?,
            handle: Dir::open_ambient_dir(&folder, cap_std::ambient_authority()).map_err(write_error)?,
            _folder: folder,
        })
    }

    /// Removes the staging folders that killed applies left in `root`.
    pub(super) fn remove_abandoned(root: &Path) {
        for entry in root.read_dir().into_iter().flatten().flatten() {
            if is_staging_folder(&entry).unwrap_or(false)
                && let Ok(Some(_lock)) = FileLock::writer(&entry.path())
            {
                fs::remove_dir_all(entry.path()).log_failure("remove the staging folder of a killed apply");
            }
        }
    }
}

/// Looks at the content too, since the user or an earlier patch may have made a folder of such a name.
fn is_staging_folder(entry: &DirEntry) -> io::Result<bool> {
    if !entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) || !entry.file_type()?.is_dir() {
        return Ok(false);
    }
    for inner in entry.path().read_dir()? {
        let inner = inner?;
        let is_staged = inner.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
        let is_lock = inner.file_name() == WRITER_LOCK_FILE && inner.file_type()?.is_file();
        if !is_staged && !is_lock {
            return Ok(false);
        }
    }
    Ok(true)
}
