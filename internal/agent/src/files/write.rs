//! Replaces one file's content, all or nothing.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::staged::{Staged, create_private};
use crate::users::User;
use sandkit_linux::require_regular;
use sandkit_protocol::wire::{Failure, Item, MAX_DATA, Receiver};

/// A mode without setuid, setgid and sticky.
const PLAIN_BITS: u32 = 0o777;

pub(super) async fn replace(
    path: &Path,
    user: &User,
    mode: Option<u32>,
    receiver: &mut Receiver,
) -> Result<(), Failure> {
    let (target, existing) = user.at(path, locate)?;
    let wanted = mode
        .or(existing.as_ref().map(|existing| existing.mode() & 0o7777))
        .unwrap_or(0o644);
    let mut staged = Staged::beside(&target, existing.is_some(), user)?;
    let (mut content, can_rename) = match (
        user.at(path, |_| create_like(staged.path(), existing.as_ref(), wanted)),
        &existing,
    ) {
        (Ok(content), existing) => (content, existing.as_ref().is_none_or(|existing| existing.nlink() == 1)),
        // The user may write the file, but not its folder or not as its owner.
        (Err(_), Some(_)) => {
            staged = Staged::beside(Path::new("/tmp/any"), true, user)?;
            (user.at(path, |_| create_private(staged.path()))?, false)
        }
        (Err(failure), None) => return Err(failure),
    };
    while let Item::Data(data) = receiver.next().await? {
        content.write_all(&data)?;
    }
    if can_rename {
        // Last, because a write clears setuid.
        if wanted & !PLAIN_BITS != 0 {
            user.at(path, |_| content.set_permissions(Permissions::from_mode(wanted)))?;
        }
        // A file that is itself a mount cannot be renamed over.
        match staged.move_to(&target) {
            Err(_) if existing.is_some() => {}
            moved => return moved,
        }
    }
    // Once begun, the copy must finish even if the caller leaves.
    let copying = tokio::task::spawn_local(overwrite(content, target, user.clone(), mode));
    copying.await.map_err(io::Error::from)?
}

/// Follows links to the file to replace, and makes its parents if it is new.
fn locate(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let (mut target, mut found) = (path.to_owned(), path.symlink_metadata());
    if found.as_ref().is_ok_and(Metadata::is_symlink) {
        found = path.metadata();
        for _ in 0..40 {
            let Ok(link) = fs::read_link(&target) else { break };
            target = target.with_file_name(link);
        }
    }
    match found {
        Ok(existing) => {
            require_regular(&existing)?;
            access(&target, Access::WRITE_OK)?;
            Ok((target, Some(existing)))
        }
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        Err(_) if target.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(Errno::ISDIR.into()),
        Err(_) => {
            fs::create_dir_all(target.parent().ok_or(Errno::ISDIR)?)?;
            Ok((target, None))
        }
    }
}

/// Skips each call that would change nothing, since on FUSE every one is a round trip.
fn create_like(path: &Path, existing: Option<&Metadata>, mode: u32) -> io::Result<File> {
    let plain = mode & PLAIN_BITS;
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(plain)
        .open(path)?;
    let made = file.metadata()?;
    if let Some(existing) = existing.filter(|existing| (existing.uid(), existing.gid()) != (made.uid(), made.gid())) {
        fchown(&file, Some(existing.uid()), Some(existing.gid()))?;
    }
    if made.mode() & PLAIN_BITS != plain {
        file.set_permissions(Permissions::from_mode(plain))?;
    }
    Ok(file)
}

/// Copies complete content into the existing file, which keeps its other names and its mount.
async fn overwrite(mut content: File, target: PathBuf, user: User, mode: Option<u32>) -> Result<(), Failure> {
    let open = |target: &Path| {
        File::options()
            .write(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(target)
    };
    let mut file = user.at(&target, open)?;
    let length = content.stream_position()?;
    // Claims the room first, so that a full disk fails before the old content is touched.
    if rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, length) == Err(Errno::NOSPC) {
        return Err(io::Error::from(Errno::NOSPC).into());
    }
    if let Some(mode) = mode {
        user.at(&target, |_| file.set_permissions(Permissions::from_mode(mode)))?;
    }
    content.rewind()?;
    while user.at(&target, |_| io::copy(&mut (&content).take(MAX_DATA as u64), &mut file))? > 0 {
        tokio::task::yield_now().await;
    }
    user.at(&target, |_| file.set_len(length))
}
