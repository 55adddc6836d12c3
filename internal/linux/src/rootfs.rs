//! Checks and completes a sandbox's root file system.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use sandkit_protocol::wire::{Failure, FailureKind};

pub fn make_tmp() -> io::Result<()> {
    if Path::new("/tmp").exists() {
        return Ok(());
    }
    fs::create_dir("/tmp").and_then(|()| fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777)))
}

/// Linux mounts an overlay read-only, without an error, when it cannot make its work folder.
pub fn require_writable_overlay() -> Result<(), Failure> {
    if statvfs("/")
        .map_err(io::Error::from)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY)
    {
        let message = "the image was mounted read-only, which happens when SANDKIT_HOME has no space left";
        return Err(Failure::new(FailureKind::StorageFull, message));
    }
    Ok(())
}
