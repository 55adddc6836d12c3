//! Checks and completes a sandbox's root file system.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{chroot, fchdir};
use sandkit_protocol::config::TMP_PLACEHOLDER;
use sandkit_protocol::wire::{Failure, FailureKind};

const MADE_FOR_PLACEHOLDER: &str = "the image has no /tmp";

/// Creates a world-writable `/tmp` if the image has none.
pub fn make_tmp() -> io::Result<()> {
    if Path::new("/tmp").exists() {
        return Ok(());
    }
    fs::create_dir("/tmp")?;
    fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))
}

/// Puts a file in `/tmp`, because gVisor mounts a tmpfs over a missing or empty one, whose files a snapshot would miss.
pub fn make_tmp_placeholder() -> io::Result<()> {
    let text = if Path::new("/tmp").exists() {
        ""
    } else {
        MADE_FOR_PLACEHOLDER
    };
    make_tmp()?;
    fs::write(TMP_PLACEHOLDER, text).ok();
    Ok(())
}

/// Undoes [`make_tmp_placeholder`], but leaves `/tmp`. Returns whether `/tmp` was made just for the placeholder.
pub fn remove_tmp_placeholder() -> bool {
    let placeholder = Path::new(TMP_PLACEHOLDER).symlink_metadata();
    placeholder.is_ok_and(|metadata| fs::remove_file(TMP_PLACEHOLDER).is_ok() && metadata.len() > 0)
}

/// Fails if the root is read-only. Linux silently mounts an overlay read-only when it cannot write its `workdir`.
pub fn require_writable_root() -> Result<(), Failure> {
    let root = statvfs("/").map_err(io::Error::from)?;
    if root.f_flag.contains(StatVfsMountFlags::RDONLY) {
        let message = "the image was mounted read-only, which happens when SANDKIT_HOME has no space left";
        return Err(Failure::new(FailureKind::StorageFull, message));
    }
    Ok(())
}

/// Runs `work` chrooted into `root`, so that no symbolic link there leads to the host's files.
pub fn with_chroot<T>(root: &Path, work: impl FnOnce() -> T) -> io::Result<T> {
    let host_root = fs::File::open("/")?;
    let working_directory = fs::File::open(".")?;
    chroot(root)?;
    std::env::set_current_dir("/")?;
    let result = work();
    fchdir(host_root)?;
    chroot(".")?;
    fchdir(working_directory)?;
    Ok(result)
}
