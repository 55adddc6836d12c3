//! Replaces one file's content, all or nothing.
//!
//! The content is first collected in a staged file, which is then renamed over the target. Where a rename is
//! impossible or would break hard links, the staged content is copied into the target instead.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::io::Errno;
use sandkit_linux::require_regular;
use sandkit_protocol::wire::{Failure, Item, MAX_DATA, Receiver};

use super::staged::{Purpose, Staged, create_private, staged_path_in};
use crate::users::User;

/// A mode without setuid, setgid and sticky.
const PLAIN_BITS: u32 = 0o777;
const DEFAULT_MODE: u32 = 0o644;
/// Linux's limit on the symbolic links in one path.
const MAX_SYMLINKS: usize = 40;

pub(super) async fn replace(
    path: &Path,
    user: &User,
    mode: Option<u32>,
    receiver: &mut Receiver,
) -> Result<(), Failure> {
    let (target, existing) = user.act_on(path, resolve_target)?;
    let existing_mode = existing.as_ref().map(|existing| existing.mode() & 0o7777);
    let final_mode = mode.or(existing_mode).unwrap_or(DEFAULT_MODE);
    let purpose = if existing.is_some() {
        Purpose::Replace
    } else {
        Purpose::Create
    };
    let mut staged = Staged::beside(&target, purpose, user)?;
    let created = user.act_on(path, |_| create_like(staged.path(), existing.as_ref(), final_mode));
    let has_other_names = existing.as_ref().is_some_and(|existing| existing.nlink() != 1);
    let (mut content, can_rename) = match created {
        Ok(content) => (content, !has_other_names),
        // The user may write to the file, but cannot write to its folder or give a new file the same owner.
        Err(_) if existing.is_some() => {
            staged = Staged::at(staged_path_in(Path::new("/tmp"), Purpose::Replace)?, user);
            (user.act_on(path, |_| create_private(staged.path()))?, false)
        }
        Err(failure) => return Err(failure),
    };
    while let Item::Data(data) = receiver.next().await? {
        content.write_all(&data)?;
    }
    if can_rename {
        // The special bits are set last, because a write clears setuid.
        if final_mode & !PLAIN_BITS != 0 {
            user.act_on(path, |_| content.set_permissions(Permissions::from_mode(final_mode)))?;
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

/// Follows symbolic links to the file to replace. Returns its path, and its metadata if it exists.
/// For a new file, creates the parent folders.
fn resolve_target(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut target = path.to_owned();
    let mut metadata = path.symlink_metadata();
    if metadata.as_ref().is_ok_and(Metadata::is_symlink) {
        metadata = path.metadata();
        for _ in 0..MAX_SYMLINKS {
            let Ok(link) = fs::read_link(&target) else { break };
            target = target.with_file_name(link);
        }
    }
    match metadata {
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

/// Creates a file with `mode` and the owner of `existing`. Skips each call that would change nothing, since on FUSE
/// every call is a round trip.
fn create_like(path: &Path, existing: Option<&Metadata>, mode: u32) -> io::Result<File> {
    let plain_mode = mode & PLAIN_BITS;
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(plain_mode)
        .open(path)?;
    let created = file.metadata()?;
    if let Some(existing) =
        existing.filter(|existing| (existing.uid(), existing.gid()) != (created.uid(), created.gid()))
    {
        fchown(&file, Some(existing.uid()), Some(existing.gid()))?;
    }
    if created.mode() & PLAIN_BITS != plain_mode {
        file.set_permissions(Permissions::from_mode(plain_mode))?;
    }
    Ok(file)
}

/// Copies the complete `content` into the existing file, which so keeps its hard links and any mount on it.
async fn overwrite(mut content: File, target: PathBuf, user: User, mode: Option<u32>) -> Result<(), Failure> {
    let open = |target: &Path| {
        File::options()
            .write(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(target)
    };
    let mut file = user.act_on(&target, open)?;
    let length = content.stream_position()?;
    // Reserves the space first, so that a full disk fails before the old content is touched.
    if rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, length) == Err(Errno::NOSPC) {
        return Err(io::Error::from(Errno::NOSPC).into());
    }
    if let Some(mode) = mode {
        user.act_on(&target, |_| file.set_permissions(Permissions::from_mode(mode)))?;
    }
    content.rewind()?;
    while user.act_on(&target, |_| io::copy(&mut (&content).take(MAX_DATA as u64), &mut file))? > 0 {
        tokio::task::yield_now().await;
    }
    user.act_on(&target, |_| file.set_len(length))
}
