//! Gives an upload's folders their modes, although an ordinary user can neither fill nor empty a read-only folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

const OWNER_ACCESS: u32 = 0o700;
/// The permissions, and the sticky and setgid bits. On a folder, those two give nobody a privilege.
const KEPT_BITS: u32 = 0o3777;

/// The modes that folders get once they are full. An inode number takes less memory than a path, and follows no link.
#[derive(Default)]
pub(super) struct FolderModes(HashMap<u64, u32>);

impl FolderModes {
    /// Notes `mode` for later, and keeps `folder` writable until then.
    pub(super) fn defer(&mut self, folder: &Path, mode: u32) -> io::Result<()> {
        let metadata = fs::symlink_metadata(folder)?;
        if metadata.is_dir() {
            self.0.insert(inode(&metadata), mode & KEPT_BITS);
            set_mode(folder, OWNER_ACCESS)?;
        }
        Ok(())
    }

    /// Sets the modes of the folders under `root`. `root` itself stays writable, so that it can be moved.
    pub(super) fn apply_under(&self, root: &Path) -> io::Result<()> {
        set_mode(root, OWNER_ACCESS | 0o055)?;
        self.apply_to_subfolders(root)
    }

    fn apply_to_subfolders(&self, parent: &Path) -> io::Result<()> {
        for folder in subfolders(parent)? {
            self.apply_to_subfolders(&folder)?;
            if let Some(mode) = self.0.get(&inode(&fs::symlink_metadata(&folder)?)) {
                set_mode(&folder, *mode)?;
            }
        }
        Ok(())
    }
}

/// Removes `root` and all that is in it, read-only folders included.
pub(super) fn remove_tree(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.pop() {
        set_mode(&folder, OWNER_ACCESS)?;
        pending.extend(subfolders(&folder)?);
    }
    fs::remove_dir_all(root)
}

/// Leaves out links to folders.
fn subfolders(parent: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for entry in parent.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            folders.push(entry.path());
        }
    }
    Ok(folders)
}

#[cfg(unix)]
fn inode(metadata: &fs::Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::ino(metadata)
}

#[cfg(unix)]
fn set_mode(folder: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(mode))
}

// Other systems have no modes, and run no builds.
#[cfg(not(unix))]
fn inode(_: &fs::Metadata) -> u64 {
    0
}

#[cfg(not(unix))]
fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}
