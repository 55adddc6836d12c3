//! The role `PrepareRoot`: mounts a sandbox's root and applies its layer, then executes the runtime.
//!
//! Needed for runsc, for a bwrap that cannot mount overlays, and for every restore of a layer.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Signal, chroot, fchdir, set_parent_process_death_signal};
use rustix::thread::UnshareFlags;
use sandkit_linux::context;
use sandkit_protocol::config::TMP_PLACEHOLDER;
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sandkit_protocol::plan::{Overlay, RootSetup, to_line};
use sandkit_protocol::wire::Failure;

use super::layer_reader::LayerReader;
use super::process::LAYER_FD;

/// Takes the arguments `JSON PROGRAM ARG…`, prepares the root that the JSON describes, and executes the program.
///
/// A layer that cannot be applied is reported as JSON on the last line of stderr, where the keeper looks for it.
pub fn prepare_root_and_exec(args: &[OsString]) -> io::Result<()> {
    let [json, program, args @ ..] = args else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let setup: RootSetup = serde_json::from_slice(json.as_encoded_bytes())?;
    if setup.create_namespaces {
        sandkit_linux::become_namespace_root()?;
        // SAFETY: only `CLONE_FILES` can make this unsound.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
            .map_err(context("cannot make a new namespace"))?;
        mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if let Some(overlay) = &setup.overlay {
        mount_overlay(overlay, setup.target.as_path()).map_err(context("cannot mount the overlay"))?;
    }
    if let Err(failure) = with_chroot(setup.target.as_path(), || populate_root(&setup))? {
        io::stderr().write_all(&to_line(&failure)?)?;
        std::process::exit(1);
    }
    Err(std::process::Command::new(program).args(args).exec())
}

fn mount_overlay(overlay: &Overlay, target: &Path) -> io::Result<()> {
    // The folders are named by file descriptor, because a path may hold the commas and colons of mount options.
    let folders = [
        File::open(overlay.lower.as_path())?,
        File::open(overlay.upper.as_path())?,
        File::open(overlay.work.as_path())?,
    ];
    let [lower, upper, work] = folders
        .each_ref()
        .map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
    // Without `volatile`, unmounting waits until the host's whole disk is synced.
    let options = CString::new(format!(
        "lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile"
    ))?;
    mount("overlay", target, "overlay", MountFlags::NODEV, options.as_c_str())?;
    Ok(())
}

/// Runs `work` chrooted into `root`, so that no symbolic link in the image leads to the host's files.
fn with_chroot<T>(root: &Path, work: impl FnOnce() -> T) -> io::Result<T> {
    let host_root = File::open("/")?;
    let working_directory = File::open(".")?;
    chroot(root)?;
    std::env::set_current_dir("/")?;
    let result = work();
    fchdir(host_root)?;
    chroot(".")?;
    fchdir(working_directory)?;
    Ok(result)
}

/// Applies the layer and creates the folders that the runtime needs. Runs inside the chroot.
fn populate_root(setup: &RootSetup) -> Result<(), Failure> {
    sandkit_linux::rootfs::require_writable_root()?;
    if let Some(restore) = &setup.restore {
        // SAFETY: the keeper puts the layer's file there whenever a plan restores one, for this use alone.
        let file = unsafe { File::from_raw_fd(LAYER_FD) };
        sandkit_linux::layer::apply(LayerReader::new(file, restore), &restore.owners, &setup.mount_points)?;
    }
    // A runtime that is restored from saved memory expects its mount points to exist already.
    for mount_point in RUNTIME_FOLDERS {
        fs::create_dir_all(mount_point)?;
    }
    if setup.make_tmp_placeholder {
        sandkit_linux::rootfs::make_tmp()?;
        // gVisor mounts a tmpfs over an empty `/tmp`, whose files a snapshot would then miss.
        fs::write(TMP_PLACEHOLDER, "").ok();
    }
    Ok(())
}
