//! Gets images into the engine, and lists and prunes them.
//!
//! The engine pulls a registry's image itself. An image on the client's disk is loaded into the engine once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bollard::auth::DockerCredentials;
use bollard::models::ImageSummary;
use bollard::query_parameters::{
    CreateImageOptions, ImportImageOptions, ListImagesOptions, RemoveImageOptions, TagImageOptions,
};
use futures_util::TryStreamExt;
use sandkit_core::driver::Reporter;
use sandkit_core::{ByteSize, Error, ErrorKind, ImageInfo, Result};
use sandkit_image::{
    BaseImage, Config, Freshness, LocalImage, RegistryCredentials, RegistryImage, SOURCE_LABEL, Source,
    check_base_image, pull_error, pull_from_any,
};
use tokio_util::io::ReaderStream;

use crate::engine::{Engine, LOOKUP_TIMEOUT, OPERATION_TIMEOUT};
use crate::phrases;
use crate::state::BackendState;

/// The repository under which sandkit loads local images.
const LOCAL_REPOSITORY: &str = "sandkit-local";
/// The repository under which sandkit loads the layers of snapshots.
pub(crate) const LAYER_REPOSITORY: &str = "sandkit-layer";
/// How long a pull or a load may go without a progress message. The total time has no limit.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(1800);
const LOAD_CHUNK_BYTES: usize = 1 << 20;
/// How engines word a 429 from a registry or its token server, in lower case.
const RATE_LIMIT_PHRASES: [&str; 3] = ["toomanyrequests", "too many requests", "http 429"];

/// An image that is in the engine.
pub(crate) struct EngineImage {
    /// Containers are created from this id, so a tag that moves meanwhile changes nothing.
    pub(crate) engine_id: String,
    /// The image's [identity](Config::identity), which is the same on every backend.
    pub(crate) identity: String,
    pub(crate) config: Config,
    pub(crate) layer_digests: Vec<String>,
    /// The image's `VOLUME` folders.
    pub(crate) volumes: Vec<String>,
    pub(crate) info: ImageInfo,
}

/// Returns the image `name` for a new sandbox.
///
/// Saved files need the very `base` image on which they were saved. If the tag has moved or gone since,
/// that image is searched for by its identity among all of the engine's images.
pub(crate) async fn for_sandbox(
    backend: &BackendState,
    name: Option<&str>,
    base: Option<&BaseImage>,
    progress: &Reporter,
) -> Result<EngineImage> {
    let by_name = ensure(backend, name, Freshness::Cached, progress)
        .await
        .and_then(|image| {
            check_base_image(base, &image.info.name, &image.identity)?;
            Ok(image)
        });
    if by_name.is_err()
        && let Some(base) = base
        && name == Some(&base.name)
        && let Some(image) = find_base_by_identity(&backend.engine, base).await?
    {
        return Ok(image);
    }
    by_name
}

async fn find_base_by_identity(engine: &Engine, base: &BaseImage) -> Result<Option<EngineImage>> {
    for summary in summaries(engine).await? {
        if let Some(image) = inspect(engine, &summary.id, &base.name).await?
            && image.identity == base.identity
        {
            return Ok(Some(image));
        }
    }
    Ok(None)
}

/// Returns the image `name`, after pulling or loading it if need be.
pub(crate) async fn ensure(
    backend: &BackendState,
    name: Option<&str>,
    freshness: Freshness,
    progress: &Reporter,
) -> Result<EngineImage> {
    let name = name.filter(|name| *name != "host").ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "Docker has no default image, and cannot run `host`",
        )
        .with_fix("name an image, such as python:3.12")
    })?;
    let engine = &backend.engine;
    let source = backend.image_store.resolve(name).await;
    // After `docker build -t app app`, the name `app` means the engine's image, and not the Dockerfile's folder.
    if source.is_err()
        && Source::could_be_reference(name)
        && let Some(image) = inspect(engine, name, name).await?
    {
        return Ok(image);
    }
    let source = source?;
    let (tag, display_name) = match &source {
        Source::Local(local) => (
            format!("{LOCAL_REPOSITORY}:{}", local.fingerprint),
            local.listed_name.clone(),
        ),
        Source::Remote(_) => (name.to_owned(), name.to_owned()),
    };
    // A local image's tag changes whenever its files do, so the engine's copy is never stale.
    let may_reuse = matches!(source, Source::Local(_)) || freshness == Freshness::Cached;
    if may_reuse && let Some(image) = find(engine, &source, &tag, &display_name).await? {
        tracing::debug!(image = ?name, "the engine already has the image");
        return Ok(image);
    }
    let _fetch_lock = backend
        .image_store
        .lock_task(&format!("{} {tag}", engine.address))
        .await?;
    if may_reuse && let Some(image) = find(engine, &source, &tag, &display_name).await? {
        tracing::debug!(image = ?name, "another spawn has fetched the image");
        return Ok(image);
    }

    let started = Instant::now();
    match &source {
        Source::Local(local) => {
            tracing::debug!(image = ?name, "loading the image into the engine");
            load(backend, local, name, &tag, progress).await?;
        }
        Source::Remote(remote) => {
            tracing::debug!(image = ?name, "having the engine pull the image");
            pull_from_any(remote, |source| pull_as(engine, source, remote, name, progress)).await?;
        }
    }
    tracing::debug!(image = ?name, elapsed = ?started.elapsed(), "the engine has received the image");
    let image = find(engine, &source, &tag, &display_name).await?;
    image.ok_or_else(|| {
        Error::new(
            ErrorKind::ImageNotFound,
            format!("`{name}` left the engine as soon as it arrived"),
        )
    })
}

/// Looks for `source` under `tag`. An engine cannot rename a digest, so it knows one from a mirror by the mirror's name.
async fn find(engine: &Engine, source: &Source, tag: &str, display_name: &str) -> Result<Option<EngineImage>> {
    let mut names = vec![tag.to_owned()];
    if let Source::Remote(remote) = source
        && remote.is_pinned()
    {
        names.extend(remote.at_mirrors()?.iter().map(RegistryImage::full_name));
    }
    for name in names {
        if let Some(image) = inspect(engine, &name, display_name).await? {
            return Ok(Some(image));
        }
    }
    Ok(None)
}

pub(crate) async fn inspect(engine: &Engine, tag_or_id: &str, display_name: &str) -> Result<Option<EngineImage>> {
    let Some(image) = engine
        .call_optional(LOOKUP_TIMEOUT, engine.api.inspect_image(tag_or_id))
        .await?
    else {
        return Ok(None);
    };
    let config: Config = serde_json::to_value(image.config.unwrap_or_default())
        .and_then(serde_json::from_value)
        .map_err(|cause| Error::io("cannot read the image's configuration", cause.into()))?;
    let layer_digests = image.root_fs.and_then(|root| root.layers).unwrap_or_default();
    Ok(Some(EngineImage {
        engine_id: image.id.unwrap_or_else(|| tag_or_id.to_owned()),
        identity: config.identity(&layer_digests),
        volumes: config
            .volumes
            .iter()
            .flat_map(|volumes| volumes.keys().cloned())
            .collect(),
        config,
        layer_digests,
        info: ImageInfo::new(crate::NAME, display_name, byte_size(image.size.unwrap_or(0))),
    }))
}

/// The progress of one layer's download, in bytes.
struct LayerProgress {
    done: u64,
    total: u64,
}

/// Pulls `source`, which is either `wanted` or its copy at a mirror, and leaves it under the tag of `wanted`.
async fn pull_as(
    engine: &Engine,
    source: RegistryImage,
    wanted: &RegistryImage,
    name: &str,
    progress: &Reporter,
) -> Result<()> {
    let pulled_name = source.full_name();
    if wanted.is_pinned() || pulled_name == wanted.full_name() {
        return pull(engine, &source, name, progress).await;
    }
    let had_pulled_name = inspect(engine, &pulled_name, name).await?.is_some();
    pull(engine, &source, name, progress).await?;
    let options = TagImageOptions {
        repo: Some(wanted.repository()),
        tag: Some(wanted.digest_or_tag().to_owned()),
    };
    let tag = engine.api.tag_image(&pulled_name, Some(options));
    engine.call(OPERATION_TIMEOUT, tag).await?;
    if !had_pulled_name {
        let untag = engine.api.remove_image(&pulled_name, None::<RemoveImageOptions>, None);
        engine.call_optional(OPERATION_TIMEOUT, untag).await?;
    }
    Ok(())
}

async fn pull(engine: &Engine, image: &RegistryImage, name: &str, progress: &Reporter) -> Result<()> {
    let credentials = RegistryCredentials::find(image).await?;
    let options = CreateImageOptions {
        from_image: Some(image.repository()),
        tag: Some(image.digest_or_tag().to_owned()),
        ..Default::default()
    };
    let mut updates = engine
        .api
        .create_image(Some(options), None, to_docker_credentials(credentials.clone()));
    let as_pull_error = |error: Error| match error.kind() {
        ErrorKind::Unreachable | ErrorKind::StorageFull => error,
        status_kind => {
            let kind = pull_failure_kind(status_kind, error.message());
            pull_error(image, &credentials, &Error::new(kind, error.message()))
        }
    };
    let step = format!("pulling {name}");
    let mut layers = HashMap::new();
    while let Some(update) = engine
        .call(IDLE_TIMEOUT, updates.try_next())
        .await
        .map_err(as_pull_error)?
    {
        if update.status.as_deref() == Some("Downloading")
            && let Some(detail) = update.progress_detail
        {
            let done = byte_size(detail.current.unwrap_or(0)).as_u64();
            let total = byte_size(detail.total.unwrap_or(0)).as_u64();
            layers.insert(update.id, LayerProgress { done, total });
        }
        let done = layers.values().map(|layer| layer.done).sum();
        let total: u64 = layers.values().map(|layer| layer.total).sum();
        progress.report(&step, done, if total > 0 { Some(total) } else { None });
    }
    Ok(())
}

/// Adds the failures of token servers and rate limits to [`phrases::pull_failure_kind`].
fn pull_failure_kind(status_kind: ErrorKind, message: &str) -> ErrorKind {
    let lower_case = message.to_lowercase();
    if RATE_LIMIT_PHRASES.iter().any(|phrase| lower_case.contains(phrase)) {
        ErrorKind::RateLimited
    } else if lower_case.contains("invalid_grant") {
        // OAuth's word for an identity token that has expired.
        ErrorKind::Unauthorized
    } else {
        phrases::pull_failure_kind(status_kind, message)
    }
}

fn to_docker_credentials(credentials: RegistryCredentials) -> Option<DockerCredentials> {
    match credentials {
        RegistryCredentials::Anonymous | RegistryCredentials::Unreadable(_) => None,
        RegistryCredentials::Password { username, password } => Some(DockerCredentials {
            username: Some(username),
            password: Some(password),
            ..Default::default()
        }),
        RegistryCredentials::IdentityToken(token) => Some(DockerCredentials {
            identitytoken: Some(token),
            ..Default::default()
        }),
    }
}

/// Sends a local image to the engine, as `docker load` does.
async fn load(backend: &BackendState, image: &LocalImage, name: &str, tag: &str, progress: &Reporter) -> Result<()> {
    let engine = &backend.engine;
    let step = format!("loading {name} into Docker");
    progress.report(&step, 0, None);
    let archive = backend
        .image_store
        .docker_archive(image, &engine.architecture, tag)
        .await?;
    load_archive(engine, archive, name, step, progress).await
}

pub(crate) async fn load_archive(
    engine: &Engine,
    archive: std::fs::File,
    name: &str,
    step: String,
    progress: &Reporter,
) -> Result<()> {
    let total_bytes = archive.metadata().ok().map(|metadata| metadata.len());
    let mut sent_bytes = 0;
    let progress = progress.clone();
    let archive = tokio::fs::File::from_std(archive);
    let chunks = ReaderStream::with_capacity(archive, LOAD_CHUNK_BYTES).inspect_ok(move |chunk| {
        sent_bytes += chunk.len() as u64;
        progress.report(&step, sent_bytes, total_bytes);
    });
    let mut updates = std::pin::pin!(
        engine
            .api
            .import_image_stream(ImportImageOptions::default(), chunks, None)
    );
    let as_load_error = |error: Error| match error.kind() {
        ErrorKind::Unreachable | ErrorKind::StorageFull => error,
        _ => {
            let message = format!("the engine refused the image `{name}`: {}", error.message());
            Error::new(ErrorKind::InvalidImage, message).with_fix("build or save it again")
        }
    };
    while let Some(_update) = engine
        .call(IDLE_TIMEOUT, updates.try_next())
        .await
        .map_err(as_load_error)?
    {}
    Ok(())
}

async fn summaries(engine: &Engine) -> Result<Vec<ImageSummary>> {
    engine
        .call(OPERATION_TIMEOUT, engine.api.list_images(None::<ListImagesOptions>))
        .await
}

struct TaggedImage {
    tag: String,
    /// Names a local image by the path that it came from, and any other image by its tag.
    info: ImageInfo,
}

async fn tagged_images(engine: &Engine) -> Result<Vec<TaggedImage>> {
    let mut images = Vec::new();
    for summary in summaries(engine).await? {
        for tag in summary
            .repo_tags
            .iter()
            .filter(|tag| !tag.starts_with("<none>") && repository_of(tag) != LAYER_REPOSITORY)
        {
            let name = match summary.labels.get(SOURCE_LABEL) {
                Some(path) if is_local_tag(tag) => path,
                _ => tag,
            };
            let info = ImageInfo::new(crate::NAME, name, byte_size(summary.size));
            images.push(TaggedImage { tag: tag.clone(), info });
        }
    }
    Ok(images)
}

/// Whether sandkit loaded the image with this tag from a path.
fn is_local_tag(tag: &str) -> bool {
    repository_of(tag) == LOCAL_REPOSITORY
}

/// Podman puts `localhost/` in front of the repository.
fn repository_of(tag: &str) -> &str {
    tag.trim_start_matches("localhost/")
        .split(':')
        .next()
        .unwrap_or_default()
}

/// Leaves out the copies of images with local names, since such a name may be gone or mean another image by now.
pub(crate) async fn list(engine: &Engine) -> Result<Vec<ImageInfo>> {
    let mut images = tagged_images(engine).await?;
    images.retain(|image| !is_local_tag(&image.tag) || image.info.name.starts_with('/'));
    Ok(images.into_iter().map(|image| image.info).collect())
}

/// Removes the unused images that sandkit loaded, except those in `needed_identities` and any not called `only_name`.
///
/// Images that the engine pulled or built belong to the user, and stay.
pub(crate) async fn prune(
    engine: &Engine,
    needed_identities: &[String],
    only_name: Option<&str>,
) -> Result<Vec<ImageInfo>> {
    let mut removed = Vec::new();
    for TaggedImage { tag, info } in tagged_images(engine).await? {
        if !is_local_tag(&tag) || only_name.is_some_and(|name| name != info.name) {
            continue;
        }
        let image = inspect(engine, &tag, &tag).await?;
        if image.is_some_and(|image| needed_identities.contains(&image.identity)) {
            continue;
        }
        let remove = engine.api.remove_image(&tag, None::<RemoveImageOptions>, None);
        match engine.call_optional(OPERATION_TIMEOUT, remove).await {
            Ok(Some(_)) => removed.push(info),
            Ok(None) => {}
            // A 409: a container uses the image.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    Ok(removed)
}

fn byte_size(bytes: i64) -> ByteSize {
    ByteSize::bytes(bytes.try_into().unwrap_or(0))
}
