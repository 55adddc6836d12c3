//! Reads a container's file changes, for snapshots and diffs.
//!
//! `docker commit` is not used, because it can lose writes and piles up layers. Instead this module lists the paths
//! that may have changed, and the agent packs them.

use std::path::Path;

use bollard::models::{ChangeType, FilesystemChange};
use futures_util::{StreamExt, stream};
use sandkit_core::driver::{LayerItem, Reporter, async_trait};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_host::{AgentDriver, ContainerKeeper, FileChanges, SnapshotSource, SnapshotStore, Stack};
use sandkit_protocol::config::ENGINE_FILES;
use sandkit_protocol::layer::{Candidate, Cursor, LayerFolders, LayerJob};
use sandkit_protocol::wire::{ByteString, CaptureSource};

use crate::container::Container;
use crate::engine::OPERATION_TIMEOUT;
use crate::images::EngineImage;
use crate::storage::{OverlayFolders, Storage};
use crate::{helper, images, layers};

/// The engine's code for a deleted path.
const DELETED: ChangeType = ChangeType::_2;
/// The engine puts this file in every container.
const ENGINE_MARKER: &str = "/.dockerenv";

impl Container {
    async fn storage(&self) -> Result<&Storage> {
        self.storage
            .get_or_try_init(|| Storage::find(&self.backend, &self.container_id))
            .await
    }

    /// The engine's id for the sandbox's own image, without any snapshot's layers.
    async fn base_image_id(&self) -> Result<&str> {
        match &self.descriptor.engine_image {
            Some(id) => Ok(id),
            None => Ok(&self.storage().await?.image_id),
        }
    }

    pub(crate) async fn base_image(&self) -> Result<EngineImage> {
        let id = self.base_image_id().await?;
        let image = images::inspect(&self.backend.engine, id, id).await?;
        image.ok_or_else(|| {
            Error::new(
                ErrorKind::ImageNotFound,
                format!("the engine no longer has the sandbox's image {id}"),
            )
        })
    }

    /// Lists the paths that may have changed.
    ///
    /// The upper folder is preferred. Its cost grows only with the changes, while `docker diff` compares every file of
    /// the image, and misses a file that was rewritten with the same size and time.
    async fn changed_paths(&self, storage: &Storage) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        if let Some(overlay) = &storage.overlay {
            candidates = self.list_upper_folder(&storage.image_id, overlay).await?;
            if overlay.lists_every_change {
                return Ok(candidates);
            }
        }
        let engine = &self.backend.engine;
        let changes = engine
            .call(OPERATION_TIMEOUT, engine.api.container_changes(&self.container_id))
            .await?;
        for change in changes.into_iter().flatten() {
            candidates.push(to_candidate(change)?);
        }
        Ok(candidates)
    }

    async fn list_upper_folder(&self, image_id: &str, overlay: &OverlayFolders) -> Result<Vec<Candidate>> {
        let output = match overlay.lowers.split_first() {
            Some((topmost, lower)) if overlay.is_readable => {
                let job = LayerJob::ListCandidates(LayerFolders {
                    written: ByteString::from_os_str(&overlay.upper),
                    image: ByteString::from_os_str(topmost),
                    lower_image_layers: lower.iter().map(ByteString::from_os_str).collect(),
                    ..helper::layer_folders()
                });
                ContainerKeeper::read_layer(&self.backend.home, crate::NAME, &job).await?
            }
            _ => {
                let job = LayerJob::ListCandidates(helper::layer_folders());
                helper::run(&self.backend, image_id, Some(&overlay.upper), job).await?
            }
        };
        let json = helper::collect_output(output).await?;
        serde_json::from_slice(&json).map_err(|cause| Error::io("cannot read the list of changes", cause.into()))
    }
}

#[async_trait]
impl SnapshotSource for Container {
    fn snapshot_store(&self) -> &SnapshotStore {
        &self.backend.snapshots
    }

    fn base_layers(&self) -> Stack {
        Stack::new(
            layers::sandbox_folder(&self.backend, self.descriptor.id()),
            self.descriptor.layers.clone(),
        )
    }

    async fn changes(&self, agent: &AgentDriver, since: Option<Cursor>) -> Result<FileChanges> {
        let frozen = agent.freeze_for_capture(CaptureSource::Root, since).await?;
        Ok(frozen.pack(self.changed_paths(self.storage().await?).await?))
    }

    async fn image_files(&self, _: &AgentDriver, mut candidates: Vec<Candidate>) -> Result<Streamed<LayerItem>> {
        // A helper container takes as long to start as a sandbox. Most changes are new files, which need none.
        let mut enough_lowers = None;
        let overlay = self.storage().await?.overlay.as_ref();
        // Only a container has the folders that the engine makes for the image's volumes.
        if let Some(overlay) = overlay.filter(|overlay| overlay.is_readable)
            && self.base_image().await?.volumes.is_empty()
        {
            let lowers = overlay.lowers.clone();
            (enough_lowers, candidates) = blocking(move || {
                candidates.retain(|candidate| lowers.iter().any(|lower| may_have(lower, candidate.path())));
                Ok((lowers_of_top_folders(lowers, &candidates), candidates))
            })
            .await?;
        }
        if candidates.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let mut layer_folders = helper::layer_folders();
        // At these paths the helper sees the engine's files, and not the image's.
        let engine_files = ENGINE_FILES.iter().chain([&ENGINE_MARKER]);
        layer_folders
            .mount_points
            .extend(engine_files.map(ByteString::from_os_str));
        // With a snapshot's layers, the container's lower folders are not the image's.
        let enough_lowers = enough_lowers.filter(|_| self.descriptor.engine_image.is_none());
        if let Some((topmost, lower)) = enough_lowers.as_ref().and_then(|lowers| lowers.split_first()) {
            layer_folders.image = ByteString::from_os_str(topmost);
            layer_folders.lower_image_layers = lower.iter().map(ByteString::from_os_str).collect();
            let job = LayerJob::Originals {
                layer_folders,
                candidates,
            };
            return ContainerKeeper::read_layer(&self.backend.home, crate::NAME, &job).await;
        }
        let job = LayerJob::Originals {
            layer_folders,
            candidates,
        };
        helper::run(&self.backend, self.base_image_id().await?, None, job).await
    }

    async fn prepare(&self, stack: Stack, is_for_fork: bool) -> Result<()> {
        if is_for_fork {
            // The first clone loads the layers, which this sandbox then keeps in its folder.
            self.release_layers_on_drop();
            return layers::link_for_sandbox(&self.backend, self.descriptor.id(), Stack::default()).await;
        }
        // An engine elsewhere gets the layers only when a sandbox needs them.
        if self.backend.is_on_this_machine {
            layers::ensure_image(&self.backend, &self.base_image().await?, &stack, &Reporter::default()).await?;
        }
        Ok(())
    }
}

/// Whether an overlay's folder `lower` has something at `path`, though a higher one may hide it. Blocks.
fn may_have(lower: &str, path: &Path) -> bool {
    let found = Path::new(lower)
        .join(path.strip_prefix("/").unwrap_or(path))
        .symlink_metadata();
    !found.is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
}

/// If all `candidates` are folders in the root, such as `/etc` and `/tmp`: the `lowers` that show them. Blocks.
///
/// Deeper paths need the engine's own overlay, since each storage driver marks deletions in its own way.
fn lowers_of_top_folders(mut lowers: Vec<String>, candidates: &[Candidate]) -> Option<Vec<String>> {
    let mut needed = Vec::new();
    for candidate in candidates {
        let (Candidate::Written(_), Some(name)) = (candidate, candidate.path().file_name()) else {
            return None;
        };
        let whiteout = format!(".wh.{}", name.to_str()?);
        let is_hidden_in = |lower: &String| {
            [&*whiteout, ".wh..wh..opq"]
                .iter()
                .any(|mark| may_have(lower, mark.as_ref()))
        };
        let topmost = lowers
            .iter()
            .find(|lower| may_have(lower, name.as_ref()) || is_hidden_in(lower))?;
        let is_folder = Path::new(topmost).join(name).symlink_metadata().ok()?.is_dir();
        if !is_folder || candidate.path().parent() != Some(Path::new("/")) {
            return None;
        }
        needed.push(topmost.clone());
    }
    lowers.retain(|lower| needed.contains(lower));
    Some(lowers)
}

fn to_candidate(change: FilesystemChange) -> Result<Candidate> {
    // The engine answers in JSON, where a name that is not UTF-8 has lost its bytes.
    if change.path.contains(char::REPLACEMENT_CHARACTER) {
        let message = "this engine's storage driver cannot report a name that is not UTF-8";
        return Err(Error::new(ErrorKind::Unsupported, message).with_path(change.path));
    }
    Ok(match change.kind {
        DELETED => Candidate::Inherited(ByteString::from_os_str(change.path)),
        _ => Candidate::Written(ByteString::from_os_str(change.path)),
    })
}
