//! Checks and completes a sandbox's root file system.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{chroot, fchdir};
use sandkit_protocol::wire::{Failure, FailureKind};

/// Creates a world-writable `/tmp` if the image has none.
pub fn make_tmp() -> io::Result<()> {
    if Path::new("/tmp").exists() {
        return Ok(());
    }
    fs::create_dir("/tmp")?;
    fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))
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
