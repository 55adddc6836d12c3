//! Mounts an overlay for a runtime that cannot do so itself.

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;

use rustix::mount::{MountFlags, mount};

use crate::os::context;

/// `overlay LOWER UPPER WORK TARGET PROGRAM ARG…`, in a mount namespace that the caller made.
pub(crate) fn mount_overlay_and_exec(args: &[OsString]) -> io::Result<()> {
    let [lower, upper, work, target, program, args @ ..] = args else { return Err(io::ErrorKind::InvalidInput.into()) };
    // Descriptors spare us escaping the commas and colons that a path may hold.
    let layers = [std::fs::File::open(lower)?, std::fs::File::open(upper)?, std::fs::File::open(work)?];
    let [lower, upper, work] = layers.each_ref().map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd()));
    let options = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr"))?;
    mount("overlay", target, "overlay", MountFlags::empty(), options.as_c_str())
        .map_err(context("cannot mount the overlay"))?;
    Err(std::process::Command::new(program).args(args).exec())
}
