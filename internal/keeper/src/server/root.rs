//! The role `root`: gets a sandbox's root ready where the runtime cannot, and then becomes the runtime.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Signal, chroot, fchdir, set_parent_process_death_signal};
use rustix::thread::UnshareFlags;

use super::runtime::LAYER_DESCRIPTOR;
use sandkit_linux::{self as os, context};
use sandkit_protocol::boot::TMP_HOLDER;
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sandkit_protocol::plan::{Overlay, Root, to_line};
use sandkit_protocol::wire::Failure;

/// `root JSON PROGRAM ARG…`. A failure is the last line of stderr, where the keeper looks for it.
pub fn prepare_root_and_exec(args: &[OsString]) -> io::Result<()> {
    let [root, program, args @ ..] = args else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let root: Root = serde_json::from_slice(root.as_encoded_bytes())?;
    if root.own_namespaces {
        os::become_root()?;
        // SAFETY: only `CLONE_FILES` can make this unsound.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
            .map_err(context("cannot make a new namespace"))?;
        mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if let Some(overlay) = &root.overlay {
        mount_overlay(overlay, root.target.as_path()).map_err(context("cannot mount the overlay"))?;
    }
    if let Err(failure) = inside(root.target.as_path(), || furnish(&root))? {
        io::stderr().write_all(&to_line(&failure)?)?;
        std::process::exit(1);
    }
    Err(std::process::Command::new(program).args(args).exec())
}

fn mount_overlay(Overlay { lower, upper, work }: &Overlay, target: &Path) -> io::Result<()> {
    // Descriptors spare us escaping the commas and colons that a path may hold.
    let layers = [
        File::open(lower.as_path())?,
        File::open(upper.as_path())?,
        File::open(work.as_path())?,
    ];
    let [lower, upper, work] = layers
        .each_ref()
        .map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd()));
    // Without `volatile`, unmounting waits until the host's whole disk is synced.
    let options = CString::new(format!(
        "lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile"
    ))?;
    Ok(mount(
        "overlay",
        target,
        "overlay",
        MountFlags::NODEV,
        options.as_c_str(),
    )?)
}

/// Does `work` with `root` as the root, so that no link in the image leads to the host.
fn inside<T>(root: &Path, work: impl FnOnce() -> T) -> io::Result<T> {
    let (host_root, folder) = (File::open("/")?, File::open(".")?);
    chroot(root)?;
    std::env::set_current_dir("/")?;
    let done = work();
    fchdir(host_root)?;
    chroot(".")?;
    fchdir(folder)?;
    Ok(done)
}

fn furnish(root: &Root) -> Result<(), Failure> {
    sandkit_linux::rootfs::require_writable_overlay()?;
    if let Some(restore) = &root.restore {
        // SAFETY: the keeper puts the layer's file there whenever a plan restores one, for this use alone.
        let file = unsafe { File::from_raw_fd(LAYER_DESCRIPTOR) };
        sandkit_linux::layer::apply(
            Section(file, restore.offset).take(restore.length),
            &restore.owners,
            &root.mounted,
        )?;
    }
    // A restored runtime expects the mount points that its source made.
    RUNTIME_FOLDERS.into_iter().try_for_each(fs::create_dir_all)?;
    if root.hold_tmp {
        sandkit_linux::rootfs::make_tmp()?;
        fs::write(TMP_HOLDER, "").ok();
    }
    Ok(())
}

/// Reads from an offset of its own, since other keepers may share the open file.
pub(super) struct Section(pub(super) File, pub(super) u64);

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        std::os::unix::fs::FileExt::read_at(&self.0, buffer, self.1).inspect(|length| self.1 += *length as u64)
    }
}
