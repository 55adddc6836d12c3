//! The role `PrepareRoot`: mounts a sandbox's root and applies its layer, then executes the runtime.
//!
//! Needed for runsc, for a bwrap that cannot mount overlays, and for every restore of a layer.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::process::{Signal, set_parent_process_death_signal};
use sandkit_linux::overlay;
use sandkit_linux::rootfs::with_chroot;
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sandkit_protocol::plan::{RootSetup, to_line};
use sandkit_protocol::wire::{Failure, FailureKind};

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
        overlay::unshare_mounts()?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    if let Some(overlay) = &setup.overlay {
        overlay::mount_writable(overlay, setup.target.as_path())?;
    }
    if let Err(failure) = with_chroot(setup.target.as_path(), || populate_root(&setup))? {
        io::stderr().write_all(&to_line(&failure)?)?;
        std::process::exit(1);
    }
    Err(std::process::Command::new(program).args(args).exec())
}

/// Applies the layer and creates the folders that the runtime needs. Runs inside the chroot.
fn populate_root(setup: &RootSetup) -> Result<(), Failure> {
    sandkit_linux::rootfs::require_writable_root()?;
    if let Some(restore) = &setup.restore {
        // SAFETY: the keeper puts the layer's file there whenever a plan restores one, for this use alone.
        let file = unsafe { File::from_raw_fd(LAYER_FD) };
        sandkit_linux::layer::apply(LayerReader::new(file, restore), &restore.owners, &setup.mount_points)?;
    }
    setup
        .mount_points
        .iter()
        .try_for_each(|point| refuse_redirected_mount(point.as_path()))?;
    // A runtime that is restored from saved memory expects its mount points to exist already.
    for mount_point in RUNTIME_FOLDERS {
        fs::create_dir_all(mount_point)?;
    }
    if setup.make_tmp_placeholder {
        sandkit_linux::rootfs::make_tmp_placeholder()?;
    }
    Ok(())
}

/// A runtime may follow a symbolic link before it changes root, and so reach the host's files. Mount points were
/// resolved in the image, so only a sandbox that has run before can have such a link.
fn refuse_redirected_mount(mount_point: &Path) -> Result<(), Failure> {
    match mount_point.ancestors().find(|path| path.is_symlink()) {
        Some(link) => {
            let message = "a mount needs a folder here, and the sandbox has made it a symbolic link";
            Err(Failure::new(FailureKind::InvalidInput, message).with_path(link))
        }
        None => Ok(()),
    }
}
