//! Remembers the result of each step. The files themselves are in the backend's snapshots.
//!
//! ```text
//! builds-v1/lock       locked shared by each build, and exclusively by a prune
//!           KEY        the id of a step's snapshot, or of the image that was last made of a snapshot
//!           KEY.lock   held by the build that works on KEY
//! scratch-v1/          the root file system for `FROM scratch`
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use sandkit_core::internal::{blocking, home_of, lock_beside, none_if_not_found};
use sandkit_core::{Backend, ByteSize, Capability, Error, ErrorKind, Result};
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sha2::{Digest, Sha256};

use crate::options::unnamed_prefix;

/// The label of the snapshots and the volumes that make up the build cache.
pub const CACHE_LABEL: &str = "sandkit.build-cache";
/// The label that those also have if their build has a cache scope.
pub(crate) const SCOPE_LABEL: &str = "sandkit.build-cache-scope";

pub(crate) fn digest_of(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The cache's folder, locked for as long as this value lives.
pub(crate) struct Cache {
    folder: PathBuf,
    _lock: File,
}

/// One key, on which no other build works for as long as this value lives.
pub(crate) struct Slot {
    path: PathBuf,
    _lock: File,
}

impl Cache {
    pub(crate) async fn open(backend: &Backend) -> Result<Self> {
        Self::open_and_lock(backend, File::lock_shared).await
    }

    async fn open_and_lock(backend: &Backend, lock: fn(&File) -> io::Result<()>) -> Result<Self> {
        let home = home_of(backend)?;
        blocking(move || {
            let folder = home.cache_folder("builds-v1")?;
            let file = File::create(folder.join("lock")).map_err(cache_error)?;
            lock(&file).map_err(cache_error)?;
            Ok(Self { folder, _lock: file })
        })
        .await
    }

    /// Waits until no other build has the key that `description` stands for.
    pub(crate) async fn slot(&self, description: &str) -> Result<Slot> {
        let path = self.folder.join(digest_of(description));
        let lock = lock_beside(&path).await.map_err(cache_error)?;
        Ok(Slot { path, _lock: lock })
    }
}

impl Slot {
    pub(crate) async fn read(&self) -> Option<String> {
        tokio::fs::read_to_string(&self.path).await.ok()
    }

    /// A value that a crash has cut short names nothing, and so is only a miss.
    pub(crate) async fn write(&self, value: &str) -> Result<()> {
        tokio::fs::write(&self.path, value).await.map_err(cache_error)
    }
}

/// The path of an image that has only the folders on which a runtime mounts its own.
pub(crate) async fn scratch_image(backend: &Backend) -> Result<String> {
    let home = home_of(backend)?;
    blocking(move || {
        let root = home.cache_folder("scratch-v1")?;
        for folder in RUNTIME_FOLDERS {
            fs::create_dir_all(root.join(folder.trim_start_matches('/'))).map_err(cache_error)?;
        }
        Ok(root.to_string_lossy().into_owned())
    })
    .await
}

/// Deletes the results of earlier steps, the content of cache mounts, and the images that nobody named. Waits for
/// running builds.
///
/// Returns the size of the deleted snapshots, of which a part may have been shared.
pub async fn prune_cache(backend: &Backend) -> Result<ByteSize> {
    let cache = Cache::open_and_lock(backend, File::lock).await?;
    let freed = remove_stored(backend, None).await?;
    // The keys stay, since other backends' snapshots may still be behind them. Their locks are free now.
    blocking(move || {
        for entry in cache.folder.read_dir().map_err(cache_error)? {
            let path = entry.map_err(cache_error)?.path();
            if path.extension().is_some() {
                fs::remove_file(path).map_err(cache_error)?;
            }
        }
        Ok(freed)
    })
    .await
}

/// Like [`prune_cache`], for the builds that had this [`cache_scope`](crate::Build::cache_scope). No such build may be
/// running.
pub async fn prune_cache_scope(backend: &Backend, scope: &str) -> Result<ByteSize> {
    remove_stored(backend, Some(scope)).await
}

/// Without a scope, removes what the builds of every scope have stored. Returns the size of the snapshots.
async fn remove_stored(backend: &Backend, scope: Option<&str>) -> Result<ByteSize> {
    let is_wanted = |labels: &BTreeMap<String, String>| {
        labels.contains_key(CACHE_LABEL)
            && scope.is_none_or(|scope| labels.get(SCOPE_LABEL).is_some_and(|own| own == scope))
    };
    let mut freed_bytes = 0;
    if backend.capabilities().supports(Capability::SnapshotLabels) {
        for snapshot in backend.snapshots().await? {
            if is_wanted(&snapshot.labels) {
                none_if_not_found(backend.delete_snapshot(&snapshot.id).await)?;
                freed_bytes += snapshot.size.as_u64();
            }
        }
    }
    if backend.capabilities().supports(Capability::Mounts) {
        for volume in backend
            .volumes()
            .await?
            .iter()
            .filter(|volume| is_wanted(&volume.labels))
        {
            match backend.remove_volume(&volume.name).await {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InUse) => {}
                removed => removed?,
            }
        }
    }
    let prefix = unnamed_prefix(scope);
    for image in backend.images().await? {
        if image.name.starts_with(&prefix) {
            // A whole prune goes on to remove every copy.
            let removed = match scope {
                Some(_) => backend.remove_image_and_copies(&image.name).await,
                None => backend.remove_image(&image.name).await,
            };
            match removed {
                // Each backend behind `auto` lists the image.
                Err(error) if error.kind() == ErrorKind::ImageNotFound => {}
                removed => removed?,
            }
        }
    }
    Ok(ByteSize::bytes(freed_bytes))
}

fn cache_error(cause: io::Error) -> Error {
    Error::io("cannot use the build cache", cause)
}
