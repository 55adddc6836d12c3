//! Downloads an image from a registry into the cache's folder of blobs.
//!
//! The requests are made here and not by oci-client, which hides a token server's failures and `Retry-After`, and
//! takes no identity token.

mod auth;
mod connection;
mod http;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::Result;
use sandkit_core::driver::Reporter;
use sandkit_core::internal::lock_beside;
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use self::connection::{Connection, Resource};
use crate::digest::Digest;
use crate::error::{image_error, invalid};
use crate::manifest::{self, BlobRef, Image, MAX_INDEX_DEPTH, MAX_JSON_BYTES, Manifest, own_architecture};
use crate::source::RegistryImage;

const PARALLEL_DOWNLOADS: usize = 3;

/// A client for the registry of one image.
pub(crate) struct RegistryClient<'a> {
    image: &'a RegistryImage,
    connection: Connection<'a>,
}

/// An image's manifest for this machine's platform.
pub(crate) struct PlatformManifest {
    pub(crate) digest: Digest,
    pub(crate) config: BlobRef,
    pub(crate) layers: Vec<BlobRef>,
}

impl<'a> RegistryClient<'a> {
    /// Asks the registry which manifest the reference means now.
    pub(crate) async fn resolve(image: &'a RegistryImage) -> Result<(Self, PlatformManifest)> {
        let started = Instant::now();
        let connection = Connection::new(image).await?;
        let registry = Self { image, connection };
        let manifest = registry.fetch_manifest().await?;
        tracing::debug!(
            image = ?image.name, digest = %manifest.digest, elapsed = ?started.elapsed(),
            "looked the image up in its registry"
        );
        Ok((registry, manifest))
    }

    /// Follows indexes down to the manifest for this machine's platform.
    async fn fetch_manifest(&self) -> Result<PlatformManifest> {
        let bad_image = image_error(&self.image.name);
        let pinned = self
            .image
            .reference
            .digest()
            .map(|text| Digest::try_from(text.to_owned()));
        let mut pinned = pinned.transpose().map_err(&bad_image)?;
        for _ in 0..=MAX_INDEX_DEPTH {
            let (json, digest) = self.fetch_document(pinned.as_ref()).await?;
            match manifest::parse(&json, "manifest").map_err(&bad_image)? {
                Manifest::Image { config, layers } => return Ok(PlatformManifest { digest, config, layers }),
                Manifest::Index { manifests } => {
                    let chosen = manifest::choose_for_platform(&manifests, own_architecture()).map_err(&bad_image)?;
                    pinned = Some(chosen.digest.clone());
                }
            }
        }
        Err(bad_image(invalid("its indexes nest too deeply")))
    }

    /// Gets the manifest or index with the digest `pinned`, or else the one with the image's tag, and checks it.
    async fn fetch_document(&self, pinned: Option<&Digest>) -> Result<(Vec<u8>, Digest)> {
        let bad_image = image_error(&self.image.name);
        let name = pinned.map_or_else(|| self.image.digest_or_tag().to_owned(), Digest::to_string);
        let response = self.connection.get(Resource::Manifest, &name).await?;
        let header = response.headers().get("docker-content-digest");
        let stated = header.and_then(|value| Digest::try_from(value.to_str().ok()?.to_owned()).ok());
        let json = http::read_body(response, MAX_JSON_BYTES).await;
        let json = json.map_err(|cause| self.connection.interrupted_error(&http::describe(cause)))?;
        if json.len() as u64 > MAX_JSON_BYTES {
            return Err(bad_image(invalid("its manifest is too large")));
        }
        let digest = Digest::of(&json);
        for expected in pinned.into_iter().chain(&stated) {
            expected.verify(&digest).map_err(&bad_image)?;
        }
        Ok((json, digest))
    }

    /// Downloads whichever of the image's blobs `folder` lacks.
    pub(crate) async fn download(
        &self,
        manifest: &PlatformManifest,
        folder: &Path,
        progress: &Reporter,
    ) -> Result<Image> {
        let started = Instant::now();
        let PlatformManifest { config, layers, .. } = manifest;
        let step = format!("pulling {}", self.image.name);
        let total_bytes = layers
            .iter()
            .fold(config.size, |total, layer| total.saturating_add(layer.size));
        let done_bytes = AtomicU64::new(0);
        let add_progress = |bytes| {
            let done = done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
            progress.report(&step, done, Some(total_bytes));
        };

        // The configuration comes first, so that an image for another platform costs no download of layers.
        let image = self.download_config(manifest, folder, &add_progress).await?;

        let downloads: Vec<_> = layers
            .iter()
            .map(|layer| self.ensure_blob(layer, folder, &add_progress))
            .collect();
        let mut downloads = stream::iter(downloads).buffer_unordered(PARALLEL_DOWNLOADS);
        while let Some(_path) = downloads.try_next().await? {}
        let elapsed = started.elapsed();
        tracing::debug!(image = ?self.image.name, bytes = total_bytes, ?elapsed, "pulled the image");
        Ok(image)
    }

    /// Downloads only the configuration. The returned image's layers may be missing from `folder`.
    pub(crate) async fn download_config(
        &self,
        manifest: &PlatformManifest,
        folder: &Path,
        add_progress: &(impl Fn(u64) + Sync),
    ) -> Result<Image> {
        let bad_image = image_error(&self.image.name);
        if manifest.config.size > MAX_JSON_BYTES {
            return Err(bad_image(invalid("its configuration is too large")));
        }
        let config_path = self.ensure_blob(&manifest.config, folder, add_progress).await?;
        let config_json = tokio::fs::read(config_path).await.map_err(&bad_image)?;
        let layer_paths = manifest.layers.iter().map(|layer| folder.join(layer.digest.hex()));
        Image::new(&config_json, layer_paths.collect(), own_architecture()).map_err(&bad_image)
    }

    /// Returns the blob's path in `folder`, after downloading the blob if need be.
    async fn ensure_blob(
        &self,
        blob: &BlobRef,
        folder: &Path,
        add_progress: &(impl Fn(u64) + Sync),
    ) -> Result<PathBuf> {
        let bad_image = image_error(&self.image.name);
        let path = folder.join(blob.digest.hex());
        // Images share layers, so another pull may be downloading this blob.
        let _blob_lock = lock_beside(&path).await.map_err(&bad_image)?;
        if path.exists() {
            tracing::debug!(digest = %blob.digest, "the blob is in the cache");
            add_progress(blob.size);
            return Ok(path);
        }
        let partial = PartialDownload {
            path: path.with_extension("partial"),
        };
        self.download_blob(blob, &partial.path, add_progress).await?;
        tokio::fs::rename(&partial.path, &path).await.map_err(&bad_image)?;
        Ok(path)
    }

    async fn download_blob(&self, blob: &BlobRef, path: &Path, add_progress: &(impl Fn(u64) + Sync)) -> Result<()> {
        let bad_image = image_error(&self.image.name);
        let mut file = tokio::fs::File::create(path).await.map_err(&bad_image)?;
        let digest = blob.digest.to_string();
        let mut response = self.connection.get(Resource::Blob, &digest).await?;
        let has_stated_length = response.content_length().is_some();
        let mut hasher = Sha256::new();
        let mut length = 0;
        while length < blob.size {
            let chunk = match response.chunk().await {
                Ok(Some(chunk)) => chunk,
                Ok(None) if has_stated_length => {
                    return Err(bad_image(invalid(format!("{digest} is corrupt: it is too short"))));
                }
                Ok(None) => return Err(self.connection.interrupted_error("it ended early")),
                Err(cause) => return Err(self.connection.interrupted_error(&http::describe(cause))),
            };
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(&bad_image)?;
            length += chunk.len() as u64;
            add_progress(chunk.len() as u64);
        }
        file.flush().await.map_err(&bad_image)?;
        blob.digest.verify(&hasher.into()).map_err(&bad_image)
    }
}

/// Removes the file of a download that failed or was cancelled.
///
/// The removal is synchronous, because it must happen before the blob's lock is released.
struct PartialDownload {
    path: PathBuf,
}

impl Drop for PartialDownload {
    fn drop(&mut self) {
        // A finished download has been renamed, so there is no file to remove.
        std::fs::remove_file(&self.path).ok();
    }
}
