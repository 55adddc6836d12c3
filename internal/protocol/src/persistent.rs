//! What a persistent sandbox keeps in its folder while it is stopped.
//!
//! The folder is a stopped sandbox's for as long as it has a [`STATUS_FILE`]. Whoever ends the sandbox removes that
//! file first, so a sweep finishes an interrupted removal.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::plan::{ID_MAP_FILE, Status};

/// The sandbox's latest [`Status`]. The name carries the format's version.
pub const STATUS_FILE: &str = "persistent.v1.json";
/// The sandbox's root, or the mount point of its overlay.
pub const ROOT_FOLDER: &str = "root";
/// The overlay's upper folder.
pub const UPPER_FOLDER: &str = "changes";
/// For the image `host`: a copy of the initial files of the root, which a diff uses as its baseline.
pub const SKELETON_FOLDER: &str = "skeleton";
/// The snapshot of the sandbox's latest fork, on which its next snapshot builds.
pub const LAST_FORK_FOLDER: &str = "last-fork";
/// The memory that was kept at the stop.
pub const KEPT_MEMORY_FOLDER: &str = "memory";
/// Where a client puts that memory during a checkpoint. The keeper keeps it only if it stops during that checkpoint.
pub const STAGED_MEMORY_FOLDER: &str = "memory.partial";
/// The extension of the layers that the sandbox started from.
pub const LAYER_EXTENSION: &str = "layer";

/// Whether the entry `name` of a sandbox's folder outlives a stop.
pub fn outlives_stop(name: &OsStr) -> bool {
    let kept = [
        STATUS_FILE,
        ID_MAP_FILE,
        ROOT_FOLDER,
        UPPER_FOLDER,
        SKELETON_FOLDER,
        LAST_FORK_FOLDER,
        KEPT_MEMORY_FOLDER,
    ];
    kept.map(OsStr::new).contains(&name) || Path::new(name).extension() == Some(LAYER_EXTENSION.as_ref())
}

/// The status in `folder`, or `None` if the folder is not a persistent sandbox's.
pub fn read_status(folder: &Path) -> io::Result<Option<Status>> {
    match fs::read(folder.join(STATUS_FILE)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(Some(serde_json::from_slice(&read?)?)),
    }
}

/// Replaces the status in `folder`, so that a power failure leaves the old status or the new.
pub fn write_status(folder: &Path, status: &Status) -> io::Result<()> {
    let partial = folder.join(STATUS_FILE).with_extension("partial");
    let mut file = File::create(&partial)?;
    file.write_all(&serde_json::to_vec(status)?)?;
    file.sync_all()?;
    fs::rename(partial, folder.join(STATUS_FILE))?;
    File::open(folder)?.sync_all()
}
