//! Unpacks a snapshot's layers into folders that an overlay can mount, and notices if those folders change.
//!
//! ```text
//! KEY/files/          the layer, as the upper folder of an overlay over the layers below
//!     skeleton/       for the lowest layer over the image `host`: that image's own files
//!     ready.v1        the boot id; written last, so no file may be newer
//!     checked         was last written when the files were last checked
//!     id-map.v1.json  the subordinate ids that own the files, if any
//! ```
//!
//! The files are checked against their digests as they are unpacked. They are not synced, so they are unpacked again
//! after a reboot.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::layer::LayerFolders;
use sandkit_protocol::persistent::SKELETON_FOLDER;
use sandkit_protocol::plan::ID_MAP_FILE;
use sandkit_protocol::wire::ByteString;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::BackendResources;
use crate::layers::Dialect;
use crate::{LayerRef, Stack, layer_error};

const FILES: &str = "files";
const READY_FILE: &str = "ready.v1";
const CHECKED_FILE: &str = "checked";
const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";
/// A check holds for this long for each entry of the layer, so that a burst of starts shares one walk.
const CHECK_VALIDITY_PER_ENTRY: Duration = Duration::from_micros(100);

/// A stack that is ready to mount.
#[derive(Debug, Clone)]
pub(super) struct UnpackedStack {
    pub(super) stack: Stack,
    /// Each layer's `KEY` folder, lowest first.
    folders: Vec<PathBuf>,
}

impl UnpackedStack {
    /// Unpacks those of the layers that are not yet unpacked for the image and the ids of `sandbox`. Blocks.
    pub(super) fn prepare(resources: &BackendResources, stack: Stack, sandbox: &LayerFolders) -> Result<Self> {
        let boot_id = fs::read(BOOT_ID_FILE).map_err(layer_error)?;
        let mut unpacked = Self {
            stack: stack.clone(),
            folders: Vec::new(),
        };
        let image = if sandbox.skeleton.is_some() {
            Vec::new()
        } else {
            sandbox.image_layers()
        };
        let setting = (image, &sandbox.skeleton, sandbox.subordinate_ids(), sandbox.single_user);
        let mut chain =
            Sha256::new_with_prefix(serde_json::to_vec(&setting).map_err(|cause| layer_error(cause.into()))?);
        for layer in stack.layers() {
            chain.update(&layer.name);
            let entry = resources.snapshots.layer_cache().entry(&layer.name);
            let folder = entry.join(hex::encode(chain.clone().finalize()));
            if !is_ready(&folder, &boot_id) {
                unpacked.unpack(resources, layer, &folder, sandbox, &boot_id)?;
            }
            unpacked.folders.push(folder);
        }
        Ok(unpacked)
    }

    /// Unpacks the next layer into `folder`, unless another process does so first.
    fn unpack(
        &self,
        resources: &BackendResources,
        layer: &LayerRef,
        folder: &Path,
        sandbox: &LayerFolders,
        boot_id: &[u8],
    ) -> Result<()> {
        let cache = resources.snapshots.layer_cache();
        let _entry = cache.hold(&self.stack, layer).map_err(layer_error)?;
        let turn = File::create(folder.with_extension("lock")).map_err(layer_error)?;
        turn.lock().map_err(layer_error)?;
        if is_ready(folder, boot_id) {
            return Ok(());
        }
        let partial = folder.with_extension("partial");
        let remove_leftovers = || {
            let leftovers = [folder, &partial].into_iter().filter(|path| path.exists());
            cache.remove_unpacked(&Vec::from_iter(leftovers.map(Path::to_owned)))
        };
        let prepare = || {
            remove_leftovers()?;
            fs::create_dir(&partial)?;
            if let Some(id_map) = sandbox.subordinate_ids() {
                fs::write(partial.join(ID_MAP_FILE), serde_json::to_vec(id_map)?)?;
            }
            self.stack.read_layer(layer)
        };
        let changes = prepare().map_err(layer_error)?;
        let mut job = self.beneath(sandbox.clone());
        job.written = ByteString::from_os_str(partial.join(FILES));
        if sandbox.skeleton.is_some() && self.folders.is_empty() {
            job.image = ByteString::from_os_str(partial.join(SKELETON_FOLDER));
        }
        let fed = resources
            .layer_jobs
            .unpack(&job, |input| changes.write_tar(Dialect::Internal, input));
        let publish = || {
            fs::write(partial.join(READY_FILE), boot_id)?;
            fs::rename(&partial, folder)
        };
        // On a full disk, the room is needed at once.
        fed.and_then(|()| publish().map_err(layer_error))
            .inspect_err(|_| drop(remove_leftovers()))
    }

    /// The folders of `sandbox`, with these layers between its image and what it writes.
    pub(super) fn beneath(&self, mut sandbox: LayerFolders) -> LayerFolders {
        sandbox.snapshot_layers = self.files().map(ByteString::from_os_str).collect();
        if let (Some(_), Some(lowest)) = (&sandbox.skeleton, self.folders.first()) {
            sandbox.image = ByteString::from_os_str(lowest.join(SKELETON_FOLDER));
        }
        sandbox
    }

    /// Topmost first.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.folders.iter().rev().map(|folder| folder.join(FILES))
    }

    /// The cache's entries, which a keeper locks against their collection.
    pub(super) fn entries(&self) -> Vec<ByteString> {
        self.folders
            .iter()
            .filter_map(|folder| folder.parent())
            .map(ByteString::from_os_str)
            .collect()
    }

    /// Whether a layer may have anything at `mount_point`, or anything but a folder on the way there.
    pub(super) fn obstructs(&self, mount_point: &Path) -> bool {
        self.files().any(|mut path| {
            for name in mount_point.iter().skip(1) {
                path.push(name);
                match path.symlink_metadata() {
                    Ok(metadata) if metadata.is_dir() => {}
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => return false,
                    _ => return true,
                }
            }
            true
        })
    }

    /// Fails if any unpacked file has changed. That layer is then set aside, so a retry unpacks it again. Blocks.
    pub(super) fn check(&self) -> Result<()> {
        for (folder, layer) in self.folders.iter().zip(self.stack.layers()) {
            let validity = CHECK_VALIDITY_PER_ENTRY.saturating_mul(layer.entries.try_into().unwrap_or(u32::MAX));
            let checked_at = folder.join(CHECKED_FILE).metadata().and_then(|file| file.modified());
            if checked_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < validity)) {
                continue;
            }
            if !is_untouched(folder) {
                // Running sandboxes may still have the folder mounted.
                let inode = folder.metadata().map_or(0, |metadata| metadata.ino());
                fs::rename(folder, folder.with_extension(format!("damaged{inode}"))).ok();
                let message = format!("the unpacked layer {} was changed", folder.display());
                tracing::warn!("{message}");
                return Err(Error::new(ErrorKind::Unavailable, message).with_retry_safe(true));
            }
            File::create(folder.join(CHECKED_FILE)).ok();
        }
        Ok(())
    }
}

fn is_ready(folder: &Path, boot_id: &[u8]) -> bool {
    fs::read(folder.join(READY_FILE)).is_ok_and(|text| text == boot_id)
}

/// Any change to a file, or to a folder's names, sets a ctime. What this user cannot read, this user has not changed.
fn is_untouched(folder: &Path) -> bool {
    let ctime = |metadata: fs::Metadata| (metadata.ctime(), metadata.ctime_nsec());
    let Ok(ready_at) = folder.join(READY_FILE).metadata().map(ctime) else {
        return false;
    };
    let entries = WalkDir::new(folder.join(FILES)).into_iter().flatten();
    folder.join(FILES).exists()
        && entries
            .filter_map(|entry| entry.metadata().ok())
            .all(|metadata| ctime(metadata) <= ready_at)
}
