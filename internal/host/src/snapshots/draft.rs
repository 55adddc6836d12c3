//! Writes a new snapshot, and removes it again unless it is finished.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::SnapshotRequest;
use sandkit_core::internal::blocking;
use sandkit_core::{GuestPath, Result, SandboxInfo, SnapshotId, SnapshotInfo};
use sandkit_protocol::layer::Cursor;
use sandkit_support::{CleanupGuard, lock};

use super::manifest::{MANIFEST_FILE, Manifest, VERSION};
use super::{MEMORY_FOLDER, MemoryFiles, SnapshotStore, TemporarySnapshot, cannot_use, remove_folder};
use crate::descriptor::StoredInfo;
use crate::layers::{Changes, LayerWriter, OpenStack, Stack, layer_error};

/// A snapshot that is being written. Dropping the draft removes its folder.
pub(crate) struct Draft {
    store: SnapshotStore,
    id: SnapshotId,
    folder: PathBuf,
    /// Shared with `removal`, so that the folder stays locked until it is gone.
    folder_lock: Arc<File>,
    manifest: Manifest,
    lifetime: Option<Duration>,
    removal: CleanupGuard,
}

impl SnapshotStore {
    /// Creates the folder for a new snapshot of the sandbox `source`.
    pub(crate) async fn begin(&self, source: SandboxInfo, request: SnapshotRequest) -> Result<Draft> {
        self.run_blocking(move |store| {
            let id = SnapshotId::random(source.id.backend())?;
            let parent = store.folder()?;
            let folder = parent.join(id.as_str());
            let folder_lock = Arc::new(create_locked(&parent, &folder).map_err(cannot_use(&parent))?);
            let manifest = Manifest {
                version: VERSION,
                source_expires_at: source.expires_at,
                source: StoredInfo::new(source),
                created_at: SystemTime::now(),
                temporary: request.temporary,
                layer_size: None,
                layers: Vec::new(),
                agent_layers: Vec::new(),
                cursor: None,
                left_out: Vec::new(),
                memory: None,
                labels: request.labels,
                expires_at: None,
            };
            Ok(Draft {
                store: store.clone(),
                lifetime: request.lifetime,
                removal: removal_guard(store.clone(), folder.clone(), Arc::clone(&folder_lock)),
                id,
                folder,
                folder_lock,
                manifest,
            })
        })
        .await
    }
}

fn create_locked(parent: &Path, folder: &Path) -> io::Result<File> {
    // The lock on the parent keeps `gc` away until the new folder has its own lock.
    let parent = File::open(parent)?;
    parent.lock_shared()?;
    fs::create_dir(folder)?;
    let folder_lock = File::open(folder)?;
    folder_lock.lock()?;
    Ok(folder_lock)
}

fn removal_guard(store: SnapshotStore, folder: PathBuf, folder_lock: Arc<File>) -> CleanupGuard {
    CleanupGuard::blocking("remove an unfinished snapshot", move || {
        let _folder_lock = folder_lock;
        remove_folder(&folder)?;
        store.layer_cache().collect()
    })
}

/// A manifest that its caller has not received yet. Dropping this value unlinks the manifest at
/// once, so that no listing shows a cancelled snapshot while its folder awaits removal.
struct PendingManifest {
    path: Option<PathBuf>,
}

impl Drop for PendingManifest {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            // The manifest may not have been written, and the folder's removal reports any real failure.
            fs::remove_file(path).ok();
        }
    }
}

impl Draft {
    /// Runs `work` on a blocking thread, which owns the draft meanwhile. So removal never races with a write.
    async fn write<T: Send + 'static>(
        mut self,
        work: impl FnOnce(&mut Self) -> io::Result<T> + Send + 'static,
    ) -> Result<(T, Self)> {
        blocking(move || Ok((work(&mut self).map_err(layer_error)?, self))).await
    }

    /// The folder in which the snapshot's [`LayerWriter`]s must be created.
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The snapshot's layers so far.
    pub(crate) fn stack(&self) -> Stack {
        self.manifest.stack(self.folder.clone())
    }

    /// Adds the sandbox's file changes, as the layers that `make_stack` puts in the draft's folder.
    pub(crate) async fn with_files(
        mut self,
        make_stack: impl FnOnce(&Path) -> io::Result<Stack> + Send + 'static,
        cursor: Option<Cursor>,
        left_out: Vec<GuestPath>,
    ) -> Result<Self> {
        self.manifest.cursor = cursor;
        self.manifest.left_out = left_out;
        let (stack, mut draft) = self.write(|draft| make_stack(&draft.folder)).await?;
        draft.manifest.layers = stack.layers;
        Ok(draft)
    }

    /// Adds the runtime's saved memory, and the agent's own files, whose contents `writer` has.
    pub(crate) async fn with_memory(
        self,
        memory: MemoryFiles,
        agent_files: Changes,
        writer: LayerWriter,
    ) -> Result<Self> {
        let add = move |draft: &mut Self| {
            draft.manifest.agent_layers = OpenStack::default()
                .extend_to(&agent_files, writer, &draft.folder)?
                .layers;
            draft.manifest.memory = Some(memory.store(&draft.folder.join(MEMORY_FOLDER))?);
            Ok(())
        };
        let ((), draft) = self.write(add).await?;
        Ok(draft)
    }

    /// Writes the manifest, which makes the draft a snapshot.
    ///
    /// `source_folder` is the source's own folder, which gets a fork's layers once the fork is over.
    pub(crate) async fn finish(mut self, source_folder: PathBuf) -> Result<SnapshotInfo> {
        self.manifest.expires_at = self.lifetime.map(|lifetime| SystemTime::now() + lifetime);
        let write_manifest = |draft: &mut Self| {
            if !draft.manifest.temporary {
                draft.store.add_to_lineage(&draft.id, &draft.manifest);
            }
            let scratch = draft.folder.join("description");
            let path = draft.folder.join(MANIFEST_FILE);
            fs::write(&scratch, serde_json::to_vec_pretty(&draft.manifest)?)?;
            fs::rename(scratch, &path)?;
            Ok(PendingManifest { path: Some(path) })
        };
        let (mut pending, draft) = self.write(write_manifest).await?;
        // Nothing is awaited from here on, so a cancelled call never leaves a snapshot.
        pending.path = None;
        draft.removal.disarm();
        if draft.manifest.temporary {
            let snapshot = TemporarySnapshot {
                _folder_lock: draft.folder_lock,
                source_folder,
            };
            lock(&draft.store.temporary).insert(draft.id.clone(), snapshot);
        }
        Ok(draft.manifest.info(draft.id))
    }
}
