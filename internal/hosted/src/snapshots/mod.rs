//! Names, lists, finds and deletes the snapshots that sandkit took on a service.

mod name;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::TryStreamExt;
use name::is_temporary;
pub use name::{NAME_PREFIX, stored_name};
use sandkit_core::driver::{SnapshotRequest, async_trait};
use sandkit_core::internal::{none_if_not_found, run_to_completion};
use sandkit_core::{Error, ErrorKind, GuestPath, Result, SandboxInfo, SnapshotId, SnapshotInfo, Streamed};
use sandkit_support::{CleanupGuard, LogFailure, lock};

use crate::descriptor::SandboxDescriptor;

/// No fork takes this long, so an older temporary snapshot is no longer needed.
const MAX_TEMPORARY_AGE: Duration = Duration::from_secs(3600);

/// A snapshot as its service lists it.
#[derive(Debug)]
pub struct StoredSnapshot {
    /// The name under which the snapshot was saved.
    pub name: String,
    /// The service's own id for the snapshot.
    pub service_id: String,
}

/// Where a service keeps snapshots.
#[async_trait]
pub trait SnapshotStore: Send + Sync + 'static {
    /// The account's snapshots, whoever took them. With `name_hint`, snapshots of other names may be left out.
    fn list(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot>;

    /// Deletes a snapshot, and returns whether it existed. May fail as `Unsupported` while a sandbox uses the snapshot.
    async fn delete(&self, snapshot: &StoredSnapshot) -> Result<bool>;

    /// Starts a VM without a network from a snapshot, to [read the descriptor] in it.
    ///
    /// [read the descriptor]: crate::supervised::SupervisedDriver::read_descriptor
    async fn read_descriptor(&self, service_id: &str) -> Result<Bytes>;
}

/// A snapshot that sandkit took, as both the service and sandkit know it.
#[derive(Debug)]
pub struct CatalogEntry {
    /// The snapshot on the service.
    pub stored: StoredSnapshot,
    /// The snapshot in sandkit-core's terms.
    pub info: SnapshotInfo,
}

/// The snapshots that sandkit took on one service.
pub struct SnapshotCatalog {
    backend: &'static str,
    store: Box<dyn SnapshotStore>,
    /// The source sandbox of each snapshot that this process has taken or read. Reading a source means starting a VM.
    source_cache: Mutex<HashMap<SnapshotId, SandboxInfo>>,
    /// Set at this process's first fork, which deletes the stale snapshots of earlier forks.
    has_deleted_stale: AtomicBool,
}

impl SnapshotCatalog {
    /// The catalog of `store`, for the backend named `backend`.
    pub fn new(backend: &'static str, store: impl SnapshotStore) -> Arc<Self> {
        Arc::new(Self {
            backend,
            store: Box::new(store),
            source_cache: Mutex::default(),
            has_deleted_stale: AtomicBool::new(false),
        })
    }

    /// Describes and names a snapshot of `source` that is about to be [saved](Self::save).
    pub fn describe_new(self: &Arc<Self>, source: SandboxInfo, request: &SnapshotRequest) -> Result<SnapshotInfo> {
        if request.temporary && !self.has_deleted_stale.swap(true, Ordering::Relaxed) {
            let catalog = Arc::clone(self);
            tokio::spawn(async move {
                let deleted = catalog.delete_stale_temporaries().await;
                deleted.log_failure("delete the snapshots of earlier forks");
            });
        }
        let id = name::encode_id(self.backend, &source, request, SystemTime::now())?;
        Ok(SnapshotInfo::new(id, request.kind, source))
    }

    /// Runs `save_on_service`, which returns the paths that it left out, to completion. Deletes the snapshot if that
    /// fails, or if the caller stops waiting.
    pub async fn save(
        self: &Arc<Self>,
        mut snapshot: SnapshotInfo,
        save_on_service: impl Future<Output = Result<Vec<GuestPath>>> + Send + 'static,
    ) -> Result<SnapshotInfo> {
        let started = Instant::now();
        let catalog = Arc::clone(self);
        let id = snapshot.id.clone();
        let saving = run_to_completion(async move {
            let delete_on_drop = CleanupGuard::new("delete the unfinished snapshot", async move {
                none_if_not_found(catalog.delete(&id).await).map(drop)
            });
            Ok((save_on_service.await?, delete_on_drop))
        });
        let (left_out, delete_on_drop) = saving.await?;
        delete_on_drop.disarm();
        snapshot.left_out = left_out;
        lock(&self.source_cache).insert(snapshot.id.clone(), snapshot.source.clone());
        tracing::debug!(snapshot = %snapshot.id, elapsed = ?started.elapsed(), "saved the snapshot");
        Ok(snapshot)
    }

    /// Lists the snapshots, except temporary ones. A source that is not cached has only what its name holds.
    pub async fn list(&self) -> Result<Vec<SnapshotInfo>> {
        let entries = self.entries(None).await?;
        let source_cache = lock(&self.source_cache);
        let mut snapshots = Vec::new();
        for CatalogEntry { mut info, .. } in entries {
            if is_temporary(&info.id) {
                continue;
            }
            if let Some(source) = source_cache.get(&info.id) {
                info.source = source.clone();
            }
            snapshots.push(info);
        }
        Ok(snapshots)
    }

    /// Finds a snapshot, with a complete description of its source.
    pub async fn find(&self, id: &SnapshotId) -> Result<CatalogEntry> {
        let mut entry = self.entry(id).await?;
        let cached_source = lock(&self.source_cache).get(id).cloned();
        entry.info.source = match cached_source {
            Some(source) => source,
            None => self.read_source(&entry).await?,
        };
        lock(&self.source_cache).insert(id.clone(), entry.info.source.clone());
        Ok(entry)
    }

    /// Like [`find`](Self::find), but fails as `ImageMismatch` unless the snapshot was taken on `image`.
    pub async fn find_for_image(&self, id: &SnapshotId, image: &str) -> Result<CatalogEntry> {
        let entry = self.find(id).await?;
        let source_image = &entry.info.source.image;
        if source_image != image {
            let message = format!("{id} was taken on the image `{source_image}`, not `{image}`");
            return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("leave `image` out"));
        }
        Ok(entry)
    }

    /// Deletes a snapshot. Fails as `NotFound` if there is none.
    pub async fn delete(&self, id: &SnapshotId) -> Result<()> {
        let entry = self.entry(id).await?;
        let existed = match self.store.delete(&entry.stored).await {
            // The fork's clones still use the snapshot, so it is left to `delete_stale_temporaries`.
            Err(error) if is_temporary(id) && error.kind() == ErrorKind::Unsupported => true,
            deleted => deleted?,
        };
        lock(&self.source_cache).remove(id);
        if existed { Ok(()) } else { Err(not_found(id)) }
    }

    /// Deletes the temporary snapshots of earlier forks, except those that clones still use.
    pub async fn delete_stale_temporaries(&self) -> Result<()> {
        for CatalogEntry { stored, info } in self.entries(None).await? {
            let is_stale = is_temporary(&info.id) && info.created_at + MAX_TEMPORARY_AGE < SystemTime::now();
            if is_stale
                && let Err(error) = self.store.delete(&stored).await
                && error.kind() != ErrorKind::Unsupported
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// The snapshots that sandkit took, each described only by its name.
    async fn entries(&self, name_hint: Option<String>) -> Result<Vec<CatalogEntry>> {
        let mut listed = self.store.list(name_hint);
        let mut entries = Vec::new();
        while let Some(stored) = listed.try_next().await? {
            if let Some(info) = name::decode(self.backend, &stored.name) {
                entries.push(CatalogEntry { stored, info });
            }
        }
        Ok(entries)
    }

    async fn entry(&self, id: &SnapshotId) -> Result<CatalogEntry> {
        let entries = self.entries(Some(stored_name(id))).await?;
        let entry = entries.into_iter().find(|entry| entry.info.id == *id);
        entry.ok_or_else(|| not_found(id))
    }

    /// Describes a snapshot's source from the descriptor inside the snapshot.
    async fn read_source(&self, entry: &CatalogEntry) -> Result<SandboxInfo> {
        let from_name = &entry.info.source;
        let json = self.store.read_descriptor(&entry.stored.service_id).await?;
        let mut source = SandboxDescriptor::from_json(&json)?.initial_info(from_name.id.clone());
        // The workload could have edited the descriptor, so only the name can grant a network, privileges or a size.
        source.limits = from_name.limits.clone();
        source.network = from_name.network.clone();
        source.privilege_escalation = from_name.privilege_escalation;
        Ok(source)
    }
}

impl std::fmt::Debug for SnapshotCatalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SnapshotCatalog").field(&self.backend).finish()
    }
}

fn not_found(id: &SnapshotId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")).with_fix("`sandkit snapshots` lists them")
}
