//! Stores the snapshots of every backend that runs the agent. A snapshot is there whole or not at all.
//!
//! ```text
//! snapshots-v1/ID/snapshot.json   the manifest
//!              ID/layer.tar       the file changes
//!              ID/memory/         the runtime's own files, and the agent that was running
//! ```
//!
//! The process that takes a snapshot holds a `flock` on the folder until the manifest exists. For the
//! temporary snapshot of a fork, it holds the lock until the snapshot is deleted. So an unfinished or
//! temporary snapshot that can be locked is garbage.

mod diff;
mod draft;
mod layer_reader;
mod restore;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

pub(crate) use diff::{LayerIndex, compare};
pub(crate) use draft::MemoryFiles;
pub use restore::{RestoreSource, SavedMemory};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Result, SnapshotId, SnapshotInfo, SnapshotKind};
use sandkit_protocol::plan::Transport;
use sandkit_support::lock;
use serde::{Deserialize, Serialize};

use crate::MemorySnapshotConfig;
use crate::descriptor::StoredInfo;

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "snapshot.json";
const LAYER_FILE: &str = "layer.tar";
const MEMORY_FOLDER: &str = "memory";

/// The content of `snapshot.json`.
#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    source: StoredInfo,
    source_expires_at: SystemTime,
    created_at: SystemTime,
    /// Whether the snapshot exists only for a fork, and is left out of listings.
    temporary: bool,
    layer_size: u64,
    left_out: Vec<GuestPath>,
    memory: Option<MemoryManifest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct MemoryManifest {
    #[serde(flatten)]
    config: MemorySnapshotConfig,
    transport: Transport,
    /// Each file's name and size.
    files: Vec<(String, u64)>,
    /// What the files take on disk, without their holes.
    #[serde(rename = "room")]
    disk_usage: u64,
}

impl Manifest {
    fn info(&self, id: SnapshotId) -> SnapshotInfo {
        let kind = if self.memory.is_some() {
            SnapshotKind::Memory
        } else {
            SnapshotKind::Files
        };
        let memory_size = self.memory.as_ref().map_or(0, |memory| memory.disk_usage);
        let mut info = SnapshotInfo::new(id, kind, self.source.to_info(self.source_expires_at));
        info.created_at = self.created_at;
        info.size = ByteSize::bytes(self.layer_size + memory_size);
        info.left_out = self.left_out.clone();
        info
    }
}

/// The snapshots in one sandkit home folder.
#[derive(Debug, Clone)]
pub struct SnapshotStore {
    home: Home,
    /// The locks on the folders of this process's temporary snapshots.
    temporary_locks: Arc<Mutex<HashMap<SnapshotId, Arc<File>>>>,
}

impl SnapshotStore {
    /// The store in `home`. Creates no folder yet.
    pub fn new(home: Home) -> Self {
        Self {
            home,
            temporary_locks: Arc::default(),
        }
    }

    fn folder(&self) -> Result<PathBuf> {
        self.home.state_folder("snapshots-v1")
    }

    /// Runs `work` on a thread that may block.
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        blocking(move || work(&store)).await
    }

    fn ids(&self) -> Result<Vec<SnapshotId>> {
        let folder = self.folder()?;
        let entries = folder.read_dir().map_err(cannot_use(&folder))?;
        Ok(entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect())
    }

    /// The manifest of `id`, and the snapshot's folder. Blocks.
    fn read_manifest(&self, id: &SnapshotId) -> Result<(Manifest, PathBuf)> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u64,
        }

        let folder = self.folder()?.join(id.as_str());
        let json = fs::read(folder.join(MANIFEST_FILE)).map_err(unreadable(id))?;
        if let Ok(VersionOnly { version }) = serde_json::from_slice(&json)
            && version > VERSION.into()
        {
            let message =
                format!("the snapshot {id} is of a newer version, {version}, and this sandkit reads up to {VERSION}");
            return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
        }
        let manifest = serde_json::from_slice(&json).map_err(|cause| damaged(id, cause))?;
        Ok((manifest, folder))
    }

    /// Describes a snapshot, whichever backend took it.
    pub async fn find(&self, id: SnapshotId) -> Result<SnapshotInfo> {
        self.run_blocking(|store| Ok(store.read_manifest(&id)?.0.info(id)))
            .await
    }

    fn read_all_manifests(&self) -> Result<Vec<(SnapshotId, Manifest)>> {
        let mut manifests = Vec::new();
        for id in self.ids()? {
            match self.read_manifest(&id) {
                Ok((manifest, _)) => manifests.push((id, manifest)),
                // A damaged snapshot must not hide the others. An attempt to use it reports the damage.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(manifests)
    }

    /// The snapshots that `backend` took.
    pub async fn list(&self, backend: &'static str) -> Result<Vec<SnapshotInfo>> {
        let all = self.run_blocking(Self::read_all_manifests).await?.into_iter();
        Ok(all
            .filter(|(id, manifest)| id.backend() == backend && !manifest.temporary)
            .map(|(id, manifest)| manifest.info(id))
            .collect())
    }

    /// The ids of the images that the snapshots' layers apply to.
    pub async fn images(&self) -> Result<Vec<String>> {
        let all = self.run_blocking(Self::read_all_manifests).await?.into_iter();
        Ok(all.map(|(id, manifest)| manifest.info(id).source.image_id).collect())
    }

    /// Deletes a snapshot, even a damaged one.
    pub async fn delete(&self, id: SnapshotId) -> Result<()> {
        self.run_blocking(move |store| {
            let folder = store.folder()?.join(id.as_str());
            let _folder_lock = lock(&store.temporary_locks).remove(&id);
            // The manifest goes first, so that `gc` removes whatever an interruption leaves.
            fs::remove_file(folder.join(MANIFEST_FILE)).map_err(unreadable(&id))?;
            remove_folder(&folder).map_err(cannot_use(&folder))
        })
        .await
    }

    /// Removes the unfinished and temporary snapshots of processes that have died.
    pub async fn gc(&self) -> Result<()> {
        self.run_blocking(|store| {
            let parent = store.folder()?;
            for id in store.ids()? {
                if store.needs_live_creator(&id) {
                    store.remove_if_abandoned(&parent, &id).map_err(cannot_use(&parent))?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Whether the snapshot is unfinished or temporary. Blocks.
    fn needs_live_creator(&self, id: &SnapshotId) -> bool {
        match self.read_manifest(id) {
            Ok((manifest, _)) => manifest.temporary,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    fn remove_if_abandoned(&self, parent: &Path, id: &SnapshotId) -> io::Result<()> {
        // Once the parent has been locked, no process is between creating this folder and locking it.
        File::open(parent)?.lock()?;
        let folder = parent.join(id.as_str());
        let Ok(folder_lock) = File::open(&folder) else {
            return Ok(());
        };
        // The snapshot may have been finished since the first look.
        if folder_lock.try_lock().is_ok() && self.needs_live_creator(id) {
            tracing::debug!(snapshot = %id, "removing an abandoned snapshot");
            remove_folder(&folder)?;
        }
        Ok(())
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn cannot_use(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot use {}", folder.display()), cause)
}

fn unreadable(id: &SnapshotId) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}"))
            .with_fix("`sandkit snapshots` lists them"),
        _ => Error::io(format_args!("cannot read the snapshot {id}"), cause),
    }
}

fn damaged(id: &SnapshotId, reason: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidData,
        format!("the snapshot {id} is damaged: {reason}"),
    )
    .with_fix(format!("delete it: sandkit snapshots rm {id}"))
}
