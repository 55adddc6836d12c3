//! Downloads an image from a registry into the cache's folder of blobs.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::Client;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError as OciError, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use sandkit_core::driver::Reporter;
use sandkit_core::internal::lock_beside;
use sandkit_core::{Error, ErrorKind, Result};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use crate::credentials::RegistryCredentials;
use crate::digest::Digest;
use crate::error::{image_error, invalid};
use crate::manifest::{self, BlobRef, Image, MAX_INDEX_DEPTH, MAX_JSON_BYTES, Manifest, own_architecture};
use crate::pull::pull_error;
use crate::source::RegistryImage;

const MEDIA_TYPES: [&str; 4] = [
    OCI_IMAGE_MEDIA_TYPE,
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// This limits silence and not the total time, so that a slow but healthy pull is never cut off.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const PARALLEL_DOWNLOADS: usize = 3;

/// A client for the registry of one image.
pub(crate) struct RegistryClient<'a> {
    image: &'a RegistryImage,
    credentials: RegistryCredentials,
    client: Client,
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
        let credentials = RegistryCredentials::find(image).await?;
        let resolve_over = async |protocol| {
            let registry = Self::new(image, credentials.clone(), protocol)?;
            let manifest = registry.fetch_manifest().await?;
            Ok::<_, Error>((registry, manifest))
        };
        let (registry, manifest) = match resolve_over(ClientProtocol::Https).await {
            // As in Docker, a registry on the loopback interface may speak plain HTTP.
            Err(error) if error.kind() == ErrorKind::Unreachable && is_loopback(image.reference.registry()) => {
                tracing::debug!(image = ?image.name, "HTTPS to the loopback registry failed, so trying HTTP");
                resolve_over(ClientProtocol::Http).await?
            }
            result => result?,
        };
        tracing::debug!(
            image = ?image.name, digest = %manifest.digest, elapsed = ?started.elapsed(),
            "looked the image up in its registry"
        );
        Ok((registry, manifest))
    }

    fn new(image: &'a RegistryImage, credentials: RegistryCredentials, protocol: ClientProtocol) -> Result<Self> {
        if matches!(credentials, RegistryCredentials::IdentityToken(_)) {
            let message = format!(
                "the login for `{}` is an identity token, which only Docker can use",
                image.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_fix("log in with a password or an access token, or use the docker backend"));
        }
        let config = ClientConfig {
            protocol,
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(READ_TIMEOUT),
            ..ClientConfig::default()
        };
        let client = Client::try_from(config).map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot set up TLS: {}", message_with_causes(&cause)),
            )
            .with_fix("install the system's CA certificates")
        })?;
        Ok(Self {
            image,
            credentials,
            client,
        })
    }

    /// Follows indexes down to the manifest for this machine's platform.
    async fn fetch_manifest(&self) -> Result<PlatformManifest> {
        let auth = match &self.credentials {
            RegistryCredentials::Password { username, password } => {
                RegistryAuth::Basic(username.clone(), password.clone())
            }
            _ => RegistryAuth::Anonymous,
        };
        let bad_image = image_error(&self.image.name);
        let mut reference = self.image.reference.clone();
        for _ in 0..=MAX_INDEX_DEPTH {
            let answer = self.client.pull_manifest_raw(&reference, &auth, &MEDIA_TYPES).await;
            let (json, _) = answer.map_err(|cause| self.translate_error(&cause))?;
            let digest = Digest::of(&json);
            if let Some(pinned) = reference.digest() {
                let pinned = Digest::try_from(pinned.to_owned()).map_err(&bad_image)?;
                pinned.verify(&digest).map_err(&bad_image)?;
            }
            match manifest::parse(&json, "manifest").map_err(&bad_image)? {
                Manifest::Image { config, layers } => return Ok(PlatformManifest { digest, config, layers }),
                Manifest::Index { manifests } => {
                    let chosen = manifest::choose_for_platform(&manifests, own_architecture()).map_err(&bad_image)?;
                    reference = reference.clone_with_digest(chosen.digest.to_string());
                }
            }
        }
        Err(bad_image(invalid("its indexes nest too deeply")))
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
        let answer = self
            .client
            .pull_blob_stream(&self.image.reference, digest.as_str())
            .await;
        let mut chunks = answer.map_err(|cause| self.translate_error(&cause))?;
        let mut hasher = Sha256::new();
        let mut length = 0;
        // Stopping at the stated size skips oci-client's check of the digest. The check below gives a clearer error.
        while length < blob.size {
            let chunk = match chunks.next().await {
                Some(Ok(chunk)) => chunk,
                Some(Err(cause)) if is_digest_mismatch(&cause) => {
                    return Err(bad_image(invalid(format!("{digest} is corrupt: it is too short"))));
                }
                Some(Err(cause)) => return Err(self.interrupted_error(&message_with_causes(&cause))),
                None => return Err(self.interrupted_error("it ended early")),
            };
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(&bad_image)?;
            length += chunk.len() as u64;
            add_progress(chunk.len() as u64);
        }
        file.flush().await.map_err(&bad_image)?;
        blob.digest.verify(&hasher.into()).map_err(&bad_image)
    }

    fn interrupted_error(&self, detail: &str) -> Error {
        let detail = format!("the download was cut: {detail}");
        pull_error(self.image, &self.credentials, ErrorKind::Unreachable, &detail)
    }

    fn translate_error(&self, error: &OciError) -> Error {
        let kind_of_status = |status: u16| match status {
            401 | 403 => ErrorKind::Unauthorized,
            404 => ErrorKind::ImageNotFound,
            _ => ErrorKind::Unreachable,
        };
        let kind = match error {
            OciError::AuthenticationFailure(_) | OciError::UnauthorizedError { .. } => ErrorKind::Unauthorized,
            OciError::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
                Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => ErrorKind::Unauthorized,
                Some(OciErrorCode::Toomanyrequests) => ErrorKind::Unreachable,
                Some(OciErrorCode::BlobUnknown) => ErrorKind::InvalidImage,
                _ => ErrorKind::ImageNotFound,
            },
            OciError::ServerError { code, .. } => kind_of_status(*code),
            OciError::RequestError(cause) => match cause.status() {
                Some(status) => kind_of_status(status.as_u16()),
                None => ErrorKind::Unreachable,
            },
            OciError::ImageManifestNotFoundError(_) => ErrorKind::ImageNotFound,
            _ => ErrorKind::InvalidImage,
        };
        pull_error(self.image, &self.credentials, kind, &message_with_causes(error))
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

fn is_digest_mismatch(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<DigestError>())
}

fn message_with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut messages: Vec<_> = causes.map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _port)| host);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_registry_on_this_machine_may_speak_plain_http() {
        assert!(is_loopback("localhost") && is_loopback("127.0.0.1:5000"));
        assert!(!is_loopback("localhost.example.com") && !is_loopback("10.0.0.1:5000"));
    }
}
