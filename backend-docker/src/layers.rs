//! Gives the engine a snapshot's layers as an image, so that a container starts from the snapshot and copies nothing.
//!
//! ```text
//! docker-layers-v1/ENGINE/images/LAYER.KEY   says that the engine has the image `sandkit-layer:KEY`, with LAYER on top
//!                         ID/                the sandbox's links to its layers, as a keeper's folder has them
//! ```

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use bollard::query_parameters::RemoveImageOptions;
use sandkit_core::driver::Reporter;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use sandkit_host::{LayerRef, Stack, layer_error};
use sandkit_image::{ArchiveOptions, write_archive_on_top};
use sha2::{Digest, Sha256};

use crate::engine::OPERATION_TIMEOUT;
use crate::images::{self, EngineImage, LAYER_REPOSITORY};
use crate::state::BackendState;

/// The name carries the format's version.
const FOLDER: &str = "docker-layers-v1";
const MARKERS: &str = "images";
/// An engine allows 125 layers, and a container adds two.
const MAX_IMAGE_LAYERS: usize = 120;

/// Several engines may share one home.
fn engine_folder(backend: &BackendState) -> PathBuf {
    // Both spellings of the usual socket are in use.
    let address = backend.engine.address.replace("/var/run/", "/run/");
    backend
        .home
        .state_path(FOLDER)
        .join(hex::encode(&Sha256::digest(address)[..8]))
}

pub(crate) fn sandbox_folder(backend: &BackendState, id: &SandboxId) -> PathBuf {
    engine_folder(backend).join(id.as_str())
}

/// Creates the sandbox's folder, with links to the layers of `stack`.
pub(crate) async fn link_for_sandbox(backend: &BackendState, id: &SandboxId, stack: Stack) -> Result<()> {
    let home = backend.home.clone();
    let folder = sandbox_folder(backend, id);
    blocking(move || {
        home.state_folder(FOLDER)?;
        fs::create_dir_all(&folder)
            .and_then(|()| stack.link_into(&folder))
            .map(drop)
            .map_err(layer_error)
    })
    .await
}

/// Returns the engine's id for an image that has `stack` over `base`, after loading the layers that the engine lacks.
///
/// Fails with `Unsupported` if the engine would not unpack the layers exactly.
pub(crate) async fn ensure_image(
    backend: &Arc<BackendState>,
    base: &EngineImage,
    stack: &Stack,
    progress: &Reporter,
) -> Result<String> {
    if !base.volumes.is_empty() {
        let message = "the engine copies what an image has in its volumes, and does not keep all of it";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    // A tag belongs to one home, which removes it without asking any other.
    let mut chain = Sha256::new_with_prefix(engine_folder(backend).as_os_str().as_encoded_bytes());
    chain.update(&base.engine_id);
    let mut missing = Vec::new();
    for layer in stack.layers() {
        chain.update(&layer.name);
        missing.push((layer, hex::encode(chain.clone().finalize())));
    }
    let find = async |key: &str| images::inspect(&backend.engine, &tag_of(key), &base.info.name).await;
    let Some((_, top_key)) = missing.last() else {
        return Ok(base.engine_id.clone());
    };
    if let Some(image) = find(top_key).await? {
        return Ok(image.engine_id);
    }
    let _turn = backend
        .image_store
        .lock_task(&format!("{} layers on {}", backend.engine.address, base.engine_id))
        .await?;
    let mut below = None;
    for index in (0..missing.len()).rev() {
        below = find(&missing[index].1).await?;
        if below.is_some() {
            missing.drain(..=index);
            break;
        }
    }
    for (layer, key) in missing {
        let archive = write_archive(backend, below.as_ref().unwrap_or(base), stack, layer, &key).await?;
        let step = "loading a snapshot into Docker".to_owned();
        images::load_archive(&backend.engine, archive, &tag_of(&key), step, progress).await?;
        let loaded = find(&key).await?;
        below = Some(
            loaded.ok_or_else(|| Error::new(ErrorKind::Other, "the layer left the engine as soon as it arrived"))?,
        );
    }
    Ok(below.as_ref().unwrap_or(base).engine_id.clone())
}

fn tag_of(key: &str) -> String {
    format!("{LAYER_REPOSITORY}:{key}")
}

/// Also writes the image's marker. That comes before the load, so that no image is ever forgotten.
async fn write_archive(
    backend: &Arc<BackendState>,
    below: &EngineImage,
    stack: &Stack,
    layer: &LayerRef,
    key: &str,
) -> Result<File> {
    let options = ArchiveOptions {
        architecture: backend.engine.architecture.clone(),
        tag: Some(tag_of(key)),
        labels: BTreeMap::new(),
    };
    let marker = format!("{}.{key}", layer.name);
    let (backend, stack, layer) = (Arc::clone(backend), stack.clone(), layer.clone());
    let (config, lower_digests) = (below.config.clone(), below.layer_digests.clone());
    blocking(move || {
        let parts = stack.engine_layers(&layer).map_err(layer_error)?;
        let Some(parts) = parts.filter(|parts| lower_digests.len() + parts.len() <= MAX_IMAGE_LAYERS) else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the engine cannot hold the layer exactly",
            ));
        };
        let scratch = backend.home.state_folder(FOLDER)?;
        let write = || {
            let _entry = backend.snapshots.layer_cache().hold(&stack, &layer)?;
            let markers = engine_folder(&backend).join(MARKERS);
            fs::create_dir_all(&markers)?;
            File::create(markers.join(marker))?;
            let writers = Vec::from_iter(parts.iter().map(|part| |output: &mut dyn Write| part.write(output)));
            write_archive_on_top(
                tempfile::tempfile_in(scratch)?,
                &config,
                &lower_digests,
                &writers,
                &options,
            )
        };
        write().map_err(layer_error)
    })
    .await
}

/// Removes the folder of a sandbox that has ended, and then the layers that nothing else has.
pub(crate) async fn release(backend: &Arc<BackendState>, id: &SandboxId) -> Result<()> {
    match tokio::fs::remove_dir_all(sandbox_folder(backend, id)).await {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        removed => removed.map_err(layer_error)?,
    }
    backend.snapshots.collect_layers().await;
    collect(backend).await
}

/// The sandboxes that have a folder here.
pub(crate) async fn sandboxes_with_layers(backend: &BackendState) -> Result<HashSet<SandboxId>> {
    let folder = engine_folder(backend);
    blocking(move || Ok(names_in(folder).filter_map(|name| name.parse().ok()).collect())).await
}

/// Removes from the engine each image whose top layer no snapshot and no sandbox has.
pub(crate) async fn collect(backend: &Arc<BackendState>) -> Result<()> {
    let markers = engine_folder(backend).join(MARKERS);
    let (cache, folder) = (backend.snapshots.layer_cache(), markers.clone());
    let is_unused = move |marker: &String| marker.split_once('.').is_some_and(|(layer, _)| !cache.has(layer));
    let unused: Vec<_> = blocking(move || Ok(names_in(folder).filter(is_unused).collect())).await?;
    for marker in unused {
        let tag = tag_of(marker.rsplit('.').next().unwrap_or_default());
        let remove = backend.engine.api.remove_image(&tag, None::<RemoveImageOptions>, None);
        match backend.engine.call_optional(OPERATION_TIMEOUT, remove).await {
            // A 409: the engine is still removing a container of the image. A later collection tries again.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            removed => removed?,
        };
        tokio::fs::remove_file(markers.join(marker)).await.ok();
    }
    Ok(())
}

fn names_in(folder: PathBuf) -> impl Iterator<Item = String> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}
