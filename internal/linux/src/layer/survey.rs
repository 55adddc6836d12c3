//! Finds the paths that may differ from the image, looking only where the sandbox wrote.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, fgetxattr, fstat, readlinkat, statat};

use super::pack::{Tree, failed_at, names};
use sandkit_protocol::layer::{Candidate, Disk};
use sandkit_protocol::wire::{Failure, Raw};

/// Leaves room for the names that restoring a path puts around it.
const MAX_PATH: usize = 4000;

/// With `marks_are_known`, only a folder that the overlay marks as replaced can have lost entries unnoticed.
pub fn survey(disk: &Disk, marks_are_known: bool) -> Result<Vec<Candidate>, Failure> {
    let (mut written, mut image) = (Tree::open(disk.written.as_path())?, Tree::open(disk.image.as_path())?);
    let mut candidates = Vec::new();
    let mut unvisited = vec![(PathBuf::from("/"), disk.skeleton.is_some() || !marks_are_known)];
    while let Some((path, inside_replaced)) = unvisited.pop() {
        let mut visit = || {
            let Some(folder) = written.folder(&path)? else {
                return Ok(());
            };
            let original = image.folder(&path)?;
            let replaced = inside_replaced || is_opaque(folder);
            if let Some(original) = original.filter(|_| replaced) {
                candidates.extend(
                    names(original)?
                        .iter()
                        .map(|name| Candidate::Inherited(Raw::os(path.join(name)))),
                );
            }
            // With one user, such a folder would otherwise take that user to a backend that knows its real owner.
            let is_the_images = match original.filter(|_| disk.sole_owner.is_some()) {
                Some(original) => fstat(original)?.st_mode == fstat(folder)?.st_mode,
                None => false,
            };
            if !is_the_images && path.parent().is_some() {
                candidates.push(Candidate::Written(Raw::os(&path)));
            }
            for name in names(folder)? {
                let inner = path.join(&name);
                if disk.mounted.iter().any(|mount| mount.as_path() == inner) {
                    continue;
                }
                if inner.as_os_str().len() > MAX_PATH {
                    let message = format!("it holds a path of over {MAX_PATH} bytes, which could not be restored");
                    return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
                }
                match statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW)
                    .map(|found| FileType::from_raw_mode(found.st_mode))
                {
                    Ok(FileType::Directory) => unvisited.push((inner, replaced)),
                    // Such a link suits this host, and another may need its own.
                    Ok(FileType::Symlink)
                        if disk.skeleton.is_some()
                            && original.and_then(|it| target(it, &name)) == target(folder, &name) => {}
                    // fuse-overlayfs may mark a deletion by another name, which the image's own entries cover.
                    Ok(_) | Err(rustix::io::Errno::NOENT) => candidates.push(Candidate::Written(Raw::os(inner))),
                    Err(cause) => return Err(cause.into()),
                }
            }
            Ok(())
        };
        visit().map_err(failed_at(&path))?;
    }
    Ok(candidates)
}

fn target(folder: impl std::os::fd::AsFd, link: &Path) -> Option<std::ffi::CString> {
    readlinkat(folder, link, Vec::new()).ok()
}

fn is_opaque(folder: impl std::os::fd::AsFd) -> bool {
    let mut value = [0; 1];
    fgetxattr(folder, c"user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
