//! Writes a new snapshot, and removes it again unless it is finished.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::TryStreamExt;
use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result, SandboxInfo, SnapshotId, SnapshotInfo, Streamed};
use sandkit_protocol::plan::Transport;
use sandkit_support::{CleanupGuard, lock};

use super::{
    LAYER_FILE, MANIFEST_FILE, MEMORY_FOLDER, Manifest, MemoryManifest, SnapshotStore, VERSION, cannot_use,
    remove_folder,
};
use crate::MemorySnapshotConfig;
use crate::descriptor::StoredInfo;

/// Bounds the manifest's list of left-out paths, whose length the guest decides.
const MAX_LEFT_OUT: usize = 2000;
/// How many chunks of a layer are written in one trip to a blocking thread.
const CHUNKS_PER_WRITE: usize = 16;

/// The memory that a runtime has saved, before it is added to a snapshot.
pub(crate) struct MemoryFiles {
    /// The folder that holds the runtime's files.
    pub(crate) folder: PathBuf,
    /// The agent's program, if a restore needs the very one that ran.
    pub(crate) agent_program: Option<PathBuf>,
    pub(crate) config: MemorySnapshotConfig,
    pub(crate) transport: Transport,
}

/// A snapshot that is being written. Dropping the draft removes its folder.
pub(crate) struct Draft {
    store: SnapshotStore,
    id: SnapshotId,
    folder: PathBuf,
    /// Shared with `removal`, so that the folder stays locked until it is gone.
    folder_lock: Arc<File>,
    manifest: Manifest,
    removal: CleanupGuard,
}

impl SnapshotStore {
    /// Creates the folder for a new snapshot of the sandbox `source`.
    pub(crate) async fn begin(&self, source: SandboxInfo, temporary: bool) -> Result<Draft> {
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
                temporary,
                layer_size: 0,
                left_out: Vec::new(),
                memory: None,
            };
            Ok(Draft {
                store: store.clone(),
                removal: removal_guard(folder.clone(), Arc::clone(&folder_lock)),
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

fn removal_guard(folder: PathBuf, folder_lock: Arc<File>) -> CleanupGuard {
    CleanupGuard::blocking("remove an unfinished snapshot", move || {
        let _folder_lock = folder_lock;
        remove_folder(&folder)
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
        blocking(move || match work(&mut self) {
            Ok(value) => Ok((value, self)),
            Err(cause) => Err(Error::io(
                format_args!("cannot write the snapshot in {}", self.folder.display()),
                cause,
            )),
        })
        .await
    }

    /// Adds the sandbox's file changes.
    pub(crate) async fn with_layer(mut self, mut items: Streamed<LayerItem>) -> Result<Self> {
        let mut chunks = Vec::new();
        while let Some(item) = items.try_next().await? {
            let left_out = &mut self.manifest.left_out;
            match item {
                LayerItem::Data(data) => chunks.push(data),
                LayerItem::LeftOut(path) if left_out.len() < MAX_LEFT_OUT => left_out.push(path),
                _ => {}
            }
            if chunks.len() >= CHUNKS_PER_WRITE {
                self = self.append_to_layer(std::mem::take(&mut chunks)).await?;
            }
        }
        self.append_to_layer(chunks).await
    }

    async fn append_to_layer(self, chunks: Vec<Bytes>) -> Result<Self> {
        let append = move |draft: &mut Self| {
            let mut file = File::options()
                .append(true)
                .create(true)
                .open(draft.folder.join(LAYER_FILE))?;
            for chunk in chunks {
                file.write_all(&chunk)?;
                draft.manifest.layer_size += chunk.len() as u64;
            }
            Ok(())
        };
        let ((), draft) = self.write(append).await?;
        Ok(draft)
    }

    /// Adds the runtime's saved memory, by hard link where possible.
    pub(crate) async fn with_memory(self, memory: MemoryFiles) -> Result<Self> {
        let add = move |draft: &mut Self| {
            let folder = draft.folder.join(MEMORY_FOLDER);
            fs::create_dir(&folder)?;
            let mut sources = Vec::new();
            for entry in memory.folder.read_dir()? {
                sources.push(entry?.path());
            }
            sources.extend(memory.agent_program);

            let mut files = Vec::new();
            let mut disk_usage = 0;
            for source in sources {
                let name = source.file_name().unwrap_or_default().to_string_lossy().into_owned();
                if fs::hard_link(&source, folder.join(&name)).is_err() {
                    fs::copy(&source, folder.join(&name))?;
                }
                let metadata = source.metadata()?;
                disk_usage += size_without_holes(&metadata);
                files.push((name, metadata.len()));
            }
            draft.manifest.memory = Some(MemoryManifest {
                config: memory.config,
                transport: memory.transport,
                files,
                disk_usage,
            });
            Ok(())
        };
        let ((), draft) = self.write(add).await?;
        Ok(draft)
    }

    /// Writes the manifest, which makes the draft a snapshot.
    pub(crate) async fn finish(self) -> Result<SnapshotInfo> {
        let write_manifest = |draft: &mut Self| {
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
            lock(&draft.store.temporary_locks).insert(draft.id.clone(), draft.folder_lock);
        }
        Ok(draft.manifest.info(draft.id))
    }
}

fn size_without_holes(file: &fs::Metadata) -> u64 {
    // `st_blocks` counts units of 512 bytes.
    #[cfg(unix)]
    return file.len().min(std::os::unix::fs::MetadataExt::blocks(file) * 512);
    #[cfg(not(unix))]
    file.len()
}
