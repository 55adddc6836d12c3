//! Moves a path, by copying where the kernel will not.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::staged::Staged;
use super::tree::{Builder, Walk};
use super::{describe, remove_tree};
use crate::users::User;
use sandkit_linux::open_regular;
use sandkit_protocol::wire::{Entry, EntryKind, Failure, MAX_DATA};

pub(super) async fn rename(from: &Path, to: &Path, user: &User) -> Result<(), Failure> {
    let source = user.at(from, |from| describe(from, Path::new("")))?;
    user.at(from, |from| {
        Ok(access(from.parent().unwrap_or(from), Access::WRITE_OK)?)
    })?;
    let renamed = user.at(to, |to| match fs::rename(from, to) {
        // Between mounts, and for a folder that comes from an overlay's image.
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => Ok(false),
        renamed => renamed.map(|()| true),
    })?;
    if renamed {
        return Ok(());
    }
    let mut staged = Staged::beside(to, false, user)?;
    copy(from, source, staged.path(), user).await?;
    staged.move_to(to)?;
    remove_tree(from, user).await
}

async fn copy(from: &Path, source: Entry, to: &Path, user: &User) -> Result<(), Failure> {
    let mut builder = Builder::new(user);
    let is_folder = source.kind == EntryKind::Folder;
    copy_entry(from, to.to_owned(), source, user, &mut builder).await?;
    if is_folder {
        let mut walk = Walk::new(from, user, true)?;
        while let Some((path, entry)) = walk.next().await? {
            copy_entry(&path, to.join(entry.path.as_path()), entry, user, &mut builder).await?;
        }
    }
    builder.finish()
}

async fn copy_entry(
    from: &Path,
    to: PathBuf,
    entry: Entry,
    user: &User,
    builder: &mut Builder<'_>,
) -> Result<(), Failure> {
    let content = (entry.kind == EntryKind::File)
        .then(|| user.at(from, open_regular))
        .transpose()?;
    let (uid, gid) = (entry.uid, entry.gid);
    builder.begin(to.clone(), entry)?;
    // As with `mv`, the owner is kept only where this user may give files away.
    user.at(&to, |to| lchown(to, Some(uid), Some(gid))).ok();
    let Some(content) = content else { return Ok(()) };
    let mut chunk = Vec::new();
    while (&content).take(MAX_DATA as u64).read_to_end(&mut chunk)? > 0 {
        builder.append(&chunk)?;
        chunk.clear();
        tokio::task::yield_now().await;
    }
    Ok(())
}
