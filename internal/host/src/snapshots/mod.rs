//! Stores the snapshots of every backend that runs the agent. A snapshot is there whole or not at all.
//!
//! ```text
//! snapshots-v1/ID/snapshot.json   the manifest, which has the version of everything in this folder
//!              ID/NAME.layer      the file changes, as hard links to layers that other snapshots share
//!              ID/layer.tar       the file changes in version 1
//!              ID/memory/         the runtime's own files, and the agent that was running
//! ```
//!
//! The process that takes a snapshot holds a `flock` on the folder until the manifest exists. For the
//! temporary snapshot of a fork, it holds the lock until the snapshot is deleted. So an unfinished or
//! temporary snapshot that can be locked is garbage.

mod draft;
mod lineage;
mod manifest;
mod memory;
mod restore;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, Result, SnapshotId, SnapshotInfo};
use sandkit_protocol::persistent::LAST_FORK_FOLDER;
use sandkit_support::{LogFailure, lock};

pub(crate) use self::draft::Draft;
pub(crate) use self::lineage::Baseline;
use self::manifest::{MANIFEST_FILE, Manifest, unreadable};
pub use self::memory::SavedMemory;
pub(crate) use self::memory::{MemoryFiles, MemoryManifest};
pub use self::restore::RestoreSource;
use crate::layers::LayerCache;

const FOLDER: &str = "snapshots-v1";
const MEMORY_FOLDER: &str = "memory";

/// A fork's snapshot, which this process has taken and not yet deleted.
#[derive(Debug)]
struct TemporarySnapshot {
    _folder_lock: Arc<File>,
    /// The source's own folder, in which the snapshot's layers are kept for the next snapshot to build on.
    source_folder: PathBuf,
}

/// The snapshots in one sandkit home folder.
#[derive(Debug, Clone)]
pub struct SnapshotStore {
    home: Home,
    temporary: Arc<Mutex<HashMap<SnapshotId, TemporarySnapshot>>>,
}

impl SnapshotStore {
    /// The store in `home`. Creates no folder yet.
    pub fn new(home: Home) -> Self {
        Self {
            home,
            temporary: Arc::default(),
        }
    }

    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    /// The forms in which runtimes mount the snapshots' layers.
    pub fn layer_cache(&self) -> LayerCache {
        LayerCache::new(self.home.clone())
    }

    /// The parent of the snapshots' folders, which also holds scratch files that have no name. Blocks.
    pub fn folder(&self) -> Result<PathBuf> {
        self.home.state_folder(FOLDER)
    }

    /// Runs `work` on a thread that may block.
    pub(crate) async fn run_blocking<T: Send + 'static>(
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
        let folder = self.folder()?.join(id.as_str());
        let manifest = Manifest::read(id, &folder)?;
        if manifest.has_expired() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("the snapshot {id} has expired"),
            ));
        }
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
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // A damaged snapshot must not hide the others.
                Err(error) if error.kind() == ErrorKind::InvalidData => tracing::warn!("{error}"),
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
            let temporary = lock(&store.temporary).remove(&id);
            if temporary.is_none_or(|snapshot| keep_for_source(&folder, &snapshot.source_folder).is_err()) {
                if let Ok(manifest) = Manifest::read(&id, &folder) {
                    store.remove_from_lineage(&id, &manifest);
                }
                // The manifest goes first, so that `gc` removes whatever an interruption leaves.
                fs::remove_file(folder.join(MANIFEST_FILE)).map_err(unreadable(&id))?;
                remove_folder(&folder).map_err(cannot_use(&folder))?;
            }
            store.collect_blocking();
            Ok(())
        })
        .await
    }

    /// Frees what is left of the layers that no snapshot and no sandbox has any more.
    pub async fn collect_layers(&self) {
        let collect = |store: &Self| {
            store.collect_blocking();
            Ok(())
        };
        self.run_blocking(collect).await.log_failure("remove unused layers");
    }

    fn collect_blocking(&self) {
        self.layer_cache().collect().log_failure("remove unused layers");
    }

    /// Removes the expired snapshots, and the unfinished and temporary snapshots of processes that have died.
    pub async fn gc(&self) -> Result<()> {
        self.run_blocking(|store| {
            let parent = store.folder()?;
            for id in store.ids()? {
                if store.needs_live_creator(&id) {
                    store.remove_if_abandoned(&parent, &id).map_err(cannot_use(&parent))?;
                }
            }
            store.prune_lineage();
            store.layer_cache().collect().map_err(cannot_use(&parent))
        })
        .await
    }

    /// Whether the snapshot is unfinished, temporary or expired. Blocks.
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

/// Moves a fork's snapshot, without its memory, into the folder of its source. Fails if the source has ended.
fn keep_for_source(folder: &Path, source_folder: &Path) -> io::Result<()> {
    let kept = source_folder.join(LAST_FORK_FOLDER);
    remove_folder(&folder.join(MEMORY_FOLDER))?;
    remove_folder(&kept)?;
    fs::rename(folder, kept)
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
