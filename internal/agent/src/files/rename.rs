//! Moves a path, by copying where `rename` fails with EXDEV.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use sandkit_linux::open_regular;
use sandkit_protocol::wire::{Entry, EntryKind, Failure, MAX_DATA};

use super::remove::remove_tree;
use super::staged::{Purpose, Staged};
use super::tree_writer::TreeWriter;
use super::walk::{Depth, Walk, stat};
use crate::users::User;

pub(super) async fn rename(from: &Path, to: &Path, user: &User) -> Result<(), Failure> {
    let source = stat(from, user)?;
    // Checked first, so that a copy is not made of a source that cannot then be removed.
    user.act_on(from, |from| {
        Ok(access(from.parent().unwrap_or(from), Access::WRITE_OK)?)
    })?;
    let renamed = user.act_on(to, |to| match fs::rename(from, to) {
        // EXDEV comes between mounts, and for a folder in an overlay's lower layer.
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => Ok(false),
        renamed => renamed.map(|()| true),
    })?;
    if renamed {
        return Ok(());
    }
    let mut staged = Staged::beside(to, Purpose::Create, user)?;
    copy(from, source, staged.path(), user).await?;
    staged.move_to(to)?;
    remove_tree(from, user).await
}

async fn copy(from: &Path, source: Entry, to: &Path, user: &User) -> Result<(), Failure> {
    let mut writer = TreeWriter::new(user);
    let is_folder = source.kind == EntryKind::Folder;
    copy_entry(from, to.to_owned(), source, user, &mut writer).await?;
    if is_folder {
        let mut walk = Walk::new(from, user, Depth::Recursive)?;
        while let Some((path, entry)) = walk.next().await? {
            copy_entry(&path, to.join(entry.path.as_path()), entry, user, &mut writer).await?;
        }
    }
    writer.finish()
}

async fn copy_entry(
    from: &Path,
    to: PathBuf,
    entry: Entry,
    user: &User,
    writer: &mut TreeWriter<'_>,
) -> Result<(), Failure> {
    let content = match entry.kind {
        EntryKind::File => Some(user.act_on(from, open_regular)?),
        _ => None,
    };
    let Entry { uid, gid, .. } = entry;
    writer.begin(to.clone(), entry)?;
    // As with `mv`, the owner is kept only where this user may give files away.
    user.act_on(&to, |to| lchown(to, Some(uid), Some(gid))).ok();
    let Some(content) = content else { return Ok(()) };
    let mut chunk = Vec::new();
    while (&content).take(MAX_DATA as u64).read_to_end(&mut chunk)? > 0 {
        writer.append(&chunk)?;
        chunk.clear();
        tokio::task::yield_now().await;
    }
    Ok(())
}
