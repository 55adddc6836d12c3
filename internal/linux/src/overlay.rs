//! Mounts overlays, in a mount namespace of this process's own.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::UnshareFlags;
use sandkit_protocol::plan::Overlay;
use sandkit_protocol::wire::ByteString;

use crate::context;

/// Moves this process into a new mount namespace, whose mounts do not reach the host.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: only `CLONE_FILES` can make this unsound.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.map_err(context("cannot make a new namespace"))?;
    Ok(mount_change(
        "/",
        MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM,
    )?)
}

/// Mounts `overlay` on `target`.
pub fn mount_writable(overlay: &Overlay, target: &Path) -> io::Result<()> {
    let upper = File::open(overlay.upper.as_path())?;
    let work = File::open(overlay.work.as_path())?;
    let volatile = if overlay.is_durable { "" } else { ",volatile" };
    let options = format!(",upperdir={},workdir={}{volatile}", by_fd(&upper), by_fd(&work));
    mount_lowers(&overlay.lowers, target, &options)
}

/// Returns a folder that shows `lowers` merged. Several folders are mounted over the first.
///
/// A caller that has made that mount itself names the first folder in place of each of the others.
pub(crate) fn merged_view(lowers: &[ByteString]) -> io::Result<&Path> {
    let topmost = lowers.first().ok_or(io::ErrorKind::InvalidInput)?.as_path();
    if lowers.iter().any(|lower| lower.as_path() != topmost) {
        unshare_mounts()?;
        mount_lowers(lowers, topmost, "")?;
    }
    Ok(topmost)
}

fn mount_lowers(lowers: &[ByteString], target: &Path, more_options: &str) -> io::Result<()> {
    let open = |lower: &ByteString| File::open(lower.as_path());
    let lowers = lowers.iter().map(open).collect::<io::Result<Vec<_>>>()?;
    let names = Vec::from_iter(lowers.iter().map(by_fd)).join(":");
    let options = CString::new(format!("lowerdir={names},userxattr{more_options}"))?;
    mount("overlay", target, "overlay", MountFlags::NODEV, options.as_c_str())
        .map_err(context("cannot mount the overlay"))
}

/// A folder is named by its file descriptor, because a path may hold the commas and colons of mount options.
fn by_fd(folder: &File) -> String {
    format!("/proc/self/fd/{}", folder.as_raw_fd())
}
