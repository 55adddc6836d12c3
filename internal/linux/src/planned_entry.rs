//! Creates the files and folders that a launch plan lists.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use sandkit_protocol::plan::PlannedEntry;

use crate::{context, sparse};

/// Creates `entry` inside `folder`.
pub fn create_in(entry: &PlannedEntry, folder: &Path) -> io::Result<()> {
    let path = folder.join(entry.path().as_path());
    let created = match entry {
        PlannedEntry::Folder(_) => fs::create_dir(&path),
        PlannedEntry::File(_, text) => fs::write(&path, text),
        PlannedEntry::SparseCopy(_, source) => copy_sparse(source.as_path(), &path),
        PlannedEntry::CopyWithMode(_, source) => fs::copy(source.as_path(), &path).map(drop),
        PlannedEntry::Symlink(_, target) => std::os::unix::fs::symlink(target.as_path(), &path),
        PlannedEntry::LinkOrCopy(_, source) => link_or_copy(source.as_path(), &path),
    };
    created.map_err(context(format!("cannot create {}", path.display())))
}

/// Makes a hard link, or a copy if linking fails, as it does between file systems.
pub fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::hard_link(source, target).or_else(|_| fs::copy(source, target).map(drop))
}

fn copy_sparse(source: &Path, target: &Path) -> io::Result<()> {
    let source = File::open(source)?;
    sparse::copy(&source, target)?.collect()
}
