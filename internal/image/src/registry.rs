//! Pulls an image from a registry into the store's blobs.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode as Code};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use sandkit_core::driver::Reporter;
use sandkit_core::{Error, ErrorKind, Result};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use crate::digest::Digest;
use crate::failure::{invalid, unusable};
use crate::manifest::{self, Descriptor, Image, MAX_INDEXES, MAX_JSON, Manifest, own_architecture};
use crate::{Login, Remote};

const MEDIA_TYPES: [&str; 4] = [
    OCI_IMAGE_MEDIA_TYPE,
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
];
const ATTEMPTS: u32 = 4;

/// Repeats a pull that failed in a way that may pass, with growing pauses of random length.
pub async fn with_retries<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for failures in 1..ATTEMPTS {
        match attempt().await {
            Err(error) if error.is_retry_safe() => {
                let pause = Duration::from_millis(200 + u64::from(getrandom::u32().unwrap_or(0) % 200));
                tokio::time::sleep(pause * (1 << failures)).await;
            }
            settled => return settled,
        }
    }
    attempt().await
}

/// Words a registry's refusal the same way, whoever did the pull. `kind` is what the registry said.
pub fn refusal(image: &Remote, login: &Login, kind: ErrorKind, detail: &str) -> Error {
    let (name, registry) = (&image.name, image.reference.registry());
    let (kind, fix) = match (kind, login) {
        // Registries do not tell strangers whether a repository exists.
        (ErrorKind::Unauthorized, Login::Anonymous) => (
            ErrorKind::ImageNotFound,
            format!("check the name, or run `docker login {registry}` if the image is private"),
        ),
        (ErrorKind::Unauthorized, _) => (
            kind,
            format!("the login was refused for this image: check the name, or run `docker login {registry}` again"),
        ),
        (ErrorKind::ImageNotFound, _) => (kind, "check the name and the tag".to_owned()),
        (ErrorKind::InvalidImage, _) => (kind, "build and push the image again".to_owned()),
        _ => (
            kind,
            format!("check that {registry} is up and within its rate limit, and try again"),
        ),
    };
    Error::new(
        kind,
        format!("cannot pull `{name}`: {}", detail.replace(char::is_control, " ")),
    )
    .with_fix(fix)
}

pub(crate) struct Pull<'a> {
    image: &'a Remote,
    login: Login,
    client: Client,
}

/// An image's manifest for this machine.
pub(crate) struct Resolved {
    pub(crate) digest: Digest,
    config: Descriptor,
    layers: Vec<Descriptor>,
}

impl<'a> Pull<'a> {
    /// Asks the registry what the reference means now.
    pub(crate) async fn resolve(image: &'a Remote) -> Result<(Self, Resolved)> {
        let login = Login::find(image).await?;
        let attempt = async |protocol| {
            let pull = Self::new(image, login.clone(), protocol)?;
            let resolved = pull.manifest().await?;
            Ok::<_, Error>((pull, resolved))
        };
        match attempt(ClientProtocol::Https).await {
            // As Docker does, and only for this machine itself.
            Err(error) if error.kind() == ErrorKind::Unreachable && is_loopback(image.reference.registry()) => {
                attempt(ClientProtocol::Http).await
            }
            settled => settled,
        }
    }

    fn new(image: &'a Remote, login: Login, protocol: ClientProtocol) -> Result<Self> {
        if matches!(login, Login::IdentityToken(_)) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "the login for `{}` is an identity token, which only Docker can use",
                    image.name
                ),
            )
            .with_fix("log in with a password or an access token, or use the docker backend"));
        }
        // Limits on silence, not on the whole, so that a slow but healthy pull is never cut off.
        let (connect_timeout, read_timeout) = (Some(Duration::from_secs(30)), Some(Duration::from_secs(300)));
        let client = Client::try_from(ClientConfig {
            protocol,
            connect_timeout,
            read_timeout,
            ..ClientConfig::default()
        })
        .map_err(|failure| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot set up TLS: {}", with_causes(&failure)),
            )
            .with_fix("install the system's CA certificates")
        })?;
        Ok(Self { image, login, client })
    }

    async fn manifest(&self) -> Result<Resolved> {
        let auth = match &self.login {
            Login::Password(user, password) => RegistryAuth::Basic(user.clone(), password.clone()),
            _ => RegistryAuth::Anonymous,
        };
        let (mut reference, broken): (Reference, _) = (self.image.reference.clone(), unusable(&self.image.name));
        for _ in 0..=MAX_INDEXES {
            let (json, _) = self
                .client
                .pull_manifest_raw(&reference, &auth, &MEDIA_TYPES)
                .await
                .map_err(|failure| self.explain(&failure))?;
            let digest = Digest::of(&json);
            if let Some(pinned) = reference.digest() {
                Digest::try_from(pinned.to_owned())
                    .and_then(|pinned| pinned.verify(&digest))
                    .map_err(&broken)?;
            }
            match manifest::parse(&json, "manifest").map_err(&broken)? {
                Manifest::Image { config, layers } => return Ok(Resolved { digest, config, layers }),
                Manifest::Index { manifests } => {
                    let chosen = manifest::choose(&manifests, own_architecture()).map_err(&broken)?;
                    reference = reference.clone_with_digest(chosen.digest.to_string());
                }
            }
        }
        Err(broken(invalid("its indexes nest too deeply")))
    }

    /// Downloads whichever blobs `folder` lacks.
    pub(crate) async fn download(&self, resolved: &Resolved, folder: &Path, progress: &Reporter) -> Result<Image> {
        let broken = unusable(&self.image.name);
        if resolved.config.size > MAX_JSON {
            return Err(broken(invalid("its configuration is too large")));
        }
        let total = resolved
            .layers
            .iter()
            .fold(resolved.config.size, |total, layer| total.saturating_add(layer.size));
        let (step, done) = (format!("pulling {}", self.image.name), AtomicU64::new(0));
        let count = |bytes| progress.report(&step, done.fetch_add(bytes, Ordering::Relaxed) + bytes, Some(total));

        let configuration = tokio::fs::read(self.blob(&resolved.config, folder, &count).await?)
            .await
            .map_err(&broken)?;
        let paths = resolved
            .layers
            .iter()
            .map(|layer| folder.join(layer.digest.hex()))
            .collect();
        // Before the layers, so that an image for another platform costs no download.
        let image = Image::new(&configuration, paths, own_architecture()).map_err(&broken)?;
        let downloads: Vec<_> = resolved
            .layers
            .iter()
            .map(|layer| self.blob(layer, folder, &count))
            .collect();
        stream::iter(downloads)
            .buffer_unordered(3)
            .try_for_each(async |_| Ok(()))
            .await?;
        Ok(image)
    }

    async fn blob(&self, blob: &Descriptor, folder: &Path, count: &(impl Fn(u64) + Sync)) -> Result<PathBuf> {
        let (path, broken) = (folder.join(blob.digest.hex()), unusable(&self.image.name));
        // Images share layers, so another pull may be at this one.
        let _turn = crate::store::lock_beside(&path).await.map_err(&broken)?;
        if path.exists() {
            count(blob.size);
            return Ok(path);
        }
        let partial = Partial(path.with_extension("partial"));
        let mut file = tokio::fs::File::create(&partial.0).await.map_err(&broken)?;
        let digest = blob.digest.to_string();
        let mut chunks = self
            .client
            .pull_blob_stream(&self.image.reference, digest.as_str())
            .await
            .map_err(|failure| self.explain(&failure))?;
        let (mut hasher, mut length) = (Sha256::new(), 0);
        // The stream's own check of the digest comes after the last byte, and ours says more.
        while length < blob.size {
            let cut = |detail: String| {
                refusal(
                    self.image,
                    &self.login,
                    ErrorKind::Unreachable,
                    &format!("the download was cut: {detail}"),
                )
            };
            let chunk = chunks
                .next()
                .await
                .ok_or_else(|| cut("it ended early".into()))?
                .map_err(|cause| {
                    let is_mismatch = cause
                        .get_ref()
                        .is_some_and(|inner| inner.is::<oci_client::errors::DigestError>());
                    if is_mismatch {
                        broken(invalid(format!("{digest} is corrupt: it is too short")))
                    } else {
                        cut(with_causes(&cause))
                    }
                })?;
            hasher.update(&chunk);
            file.write_all(&chunk).await.map_err(&broken)?;
            length += chunk.len() as u64;
            count(chunk.len() as u64);
        }
        file.flush().await.map_err(&broken)?;
        blob.digest.verify(&hasher.into()).map_err(&broken)?;
        tokio::fs::rename(&partial.0, &path).await.map_err(&broken)?;
        Ok(path)
    }

    fn explain(&self, failure: &Failure) -> Error {
        let of_status = |status: u16| match status {
            401 | 403 => ErrorKind::Unauthorized,
            404 => ErrorKind::ImageNotFound,
            _ => ErrorKind::Unreachable,
        };
        let kind = match failure {
            Failure::AuthenticationFailure(_) | Failure::UnauthorizedError { .. } => ErrorKind::Unauthorized,
            Failure::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
                Some(Code::Unauthorized | Code::Denied) => ErrorKind::Unauthorized,
                Some(Code::Toomanyrequests) => ErrorKind::Unreachable,
                Some(Code::BlobUnknown) => ErrorKind::InvalidImage,
                _ => ErrorKind::ImageNotFound,
            },
            Failure::ServerError { code, .. } => of_status(*code),
            Failure::RequestError(cause) => cause
                .status()
                .map_or(ErrorKind::Unreachable, |status| of_status(status.as_u16())),
            Failure::ImageManifestNotFoundError(_) => ErrorKind::ImageNotFound,
            _ => ErrorKind::InvalidImage,
        };
        refusal(self.image, &self.login, kind, &with_causes(failure))
    }
}

/// Removes a download that did not finish, however that came about.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).ok();
    }
}

fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<_> = std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect();
    messages.dedup();
    messages.join(": ")
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost"
        || host
            .parse::<std::net::IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}
