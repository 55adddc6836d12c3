//! Gets an image into the engine: the engine pulls a reference, and loads a local image once.

use std::collections::HashMap;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::{ImageConfig, ImageSummary};
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, ListImagesOptions, RemoveImageOptions};
use futures_util::TryStreamExt;
use sandkit_core::driver::{Layer, Reporter};
use sandkit_core::{ByteSize, Error, ErrorKind, ImageInfo, Result};
use sandkit_image::{Config, Freshness, Local, Login, Remote, Source, refusal, require_base, with_retries};
use tokio_util::io::ReaderStream;

use crate::Host;
use crate::engine::{Engine, QUICK, SLOW};

/// The repository of the images that sandkit loads, and their label, which holds the path.
const LOADED: &str = "sandkit-local";
const SOURCE_LABEL: &str = "sandkit.source";
/// How long a pull or a load may go without a word. The whole may take any time.
const SILENCE_LIMIT: Duration = Duration::from_secs(1800);

pub(crate) struct Ready {
    /// The engine's id, so that a tag that moves meanwhile changes nothing.
    pub(crate) id: String,
    /// The same on every backend.
    pub(crate) identity: String,
    pub(crate) config: Config,
    pub(crate) volumes: Vec<String>,
    pub(crate) info: ImageInfo,
}

/// The image `name` for a sandbox. Under a layer that names it, that is the image which the name
/// meant then, if the engine still has it.
pub(crate) async fn base(host: &Host, name: Option<&str>, layer: Option<&Layer>, progress: &Reporter) -> Result<Ready> {
    let named = ready(host, name, Freshness::Cached, progress).await;
    let named = named.and_then(|image| require_base(layer, &image.info.name, &image.identity).map(|()| image));
    let Some(layer) = layer.filter(|layer| named.is_err() && name == Some(&layer.image)) else {
        return named;
    };
    for summary in host
        .engine
        .call(SLOW, host.engine.api.list_images(None::<ListImagesOptions>))
        .await?
    {
        if let Some(image) = inspect(&host.engine, &summary.id, &layer.image)
            .await?
            .filter(|image| image.identity == layer.image_id)
        {
            return Ok(image);
        }
    }
    named
}

pub(crate) async fn ready(host: &Host, name: Option<&str>, freshness: Freshness, progress: &Reporter) -> Result<Ready> {
    let name = name.filter(|name| *name != "host").ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "Docker has no default image, and cannot run `host`",
        )
        .with_fix("name an image, such as python:3.12")
    })?;
    let source = Source::parse(name).await?;
    let (tag, shown, reuse) = match &source {
        Source::Local(local) => (
            format!("{LOADED}:{}", local.key),
            local.path.display().to_string(),
            true,
        ),
        Source::Remote(_) => (name.to_owned(), name.to_owned(), freshness == Freshness::Cached),
    };
    let present = async || inspect(&host.engine, &tag, &shown).await;
    if reuse && let Some(ready) = present().await? {
        return Ok(ready);
    }
    let _turn = host.store.turn(&format!("{} {tag}", host.engine.address)).await?;
    if reuse && let Some(ready) = present().await? {
        return Ok(ready);
    }
    match &source {
        Source::Local(local) => load(host, local, name, &tag, progress).await?,
        Source::Remote(remote) => with_retries(|| pull(&host.engine, remote, name, progress)).await?,
    }
    present().await?.ok_or_else(|| {
        Error::new(
            ErrorKind::ImageNotFound,
            format!("`{name}` left the engine as soon as it arrived"),
        )
    })
}

async fn inspect(engine: &Engine, tag: &str, shown: &str) -> Result<Option<Ready>> {
    let Some(found) = engine.find(QUICK, engine.api.inspect_image(tag)).await? else {
        return Ok(None);
    };
    let ImageConfig {
        env,
        user,
        working_dir,
        volumes,
        ..
    } = found.config.unwrap_or_default();
    let (config, layers) = (
        Config { env, user, working_dir },
        found.root_fs.and_then(|root| root.layers),
    );
    Ok(Some(Ready {
        id: found.id.unwrap_or_else(|| tag.to_owned()),
        identity: config.identity(&layers.unwrap_or_default()),
        config,
        volumes: volumes.unwrap_or_default(),
        info: ImageInfo::new(crate::NAME, shown, size(found.size.unwrap_or(0))),
    }))
}

async fn pull(engine: &Engine, remote: &Remote, name: &str, progress: &Reporter) -> Result<()> {
    let login = Login::find(remote).await?;
    let credentials = match login.clone() {
        Login::Anonymous => None,
        Login::Password(user, password) => Some(DockerCredentials {
            username: Some(user),
            password: Some(password),
            ..Default::default()
        }),
        Login::IdentityToken(token) => Some(DockerCredentials {
            identitytoken: Some(token),
            ..Default::default()
        }),
    };
    let (repository, version) = remote.parts();
    let options = CreateImageOptions {
        from_image: Some(repository),
        tag: Some(version.to_owned()),
        ..Default::default()
    };
    let (mut updates, mut layers) = (
        engine.api.create_image(Some(options), None, credentials),
        HashMap::new(),
    );
    let step = format!("pulling {name}");
    let explain = |error: Error| match error.kind() {
        ErrorKind::Unreachable | ErrorKind::StorageFull => error,
        kind => refusal(remote, &login, classify(kind, error.message()), error.message()),
    };
    while let Some(update) = engine.call(SILENCE_LIMIT, updates.try_next()).await.map_err(explain)? {
        if let Some(detail) = update
            .progress_detail
            .filter(|_| update.status.as_deref() == Some("Downloading"))
        {
            layers.insert(
                update.id,
                (
                    size(detail.current.unwrap_or(0)).as_u64(),
                    size(detail.total.unwrap_or(0)).as_u64(),
                ),
            );
        }
        let (done, total) = layers
            .values()
            .fold((0, 0), |(done, total), layer| (done + layer.0, total + layer.1));
        progress.report(&step, done, Some(total).filter(|total| *total > 0));
    }
    Ok(())
}

/// The engine passes a registry's answer on only as text.
fn classify(kind: ErrorKind, message: &str) -> ErrorKind {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.to_lowercase().contains(phrase));
    if says(&["toomanyrequests", "too many requests"]) {
        ErrorKind::Unreachable
    } else if says(&[
        "unauthorized",
        "denied",
        "no basic auth",
        "authentication required",
        "incorrect username",
    ]) {
        ErrorKind::Unauthorized
    } else if says(&[
        "verification failed",
        "digest",
        "no matching manifest",
        "failed to register layer",
        "unknown blob",
    ]) {
        ErrorKind::InvalidImage
    } else if kind == ErrorKind::NotFound || says(&["manifest unknown", "not found"]) {
        ErrorKind::ImageNotFound
    } else {
        ErrorKind::Unreachable
    }
}

async fn load(
    Host { engine, store, .. }: &Host,
    local: &Local,
    name: &str,
    tag: &str,
    progress: &Reporter,
) -> Result<()> {
    let (step, progress, mut sent) = (format!("loading {name} into Docker"), progress.clone(), 0);
    progress.report(&step, 0, None);
    let archive = store
        .docker_archive(local, &engine.architecture, tag, SOURCE_LABEL)
        .await?;
    let total = archive.metadata().ok().map(|found| found.len());
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(archive), 1 << 20).inspect_ok(move |chunk| {
        sent += chunk.len() as u64;
        progress.report(&step, sent, total);
    });
    let mut updates = std::pin::pin!(
        engine
            .api
            .import_image_stream(ImportImageOptions::default(), chunks, None)
    );
    let explain = |error: Error| match error.kind() {
        ErrorKind::Unreachable | ErrorKind::StorageFull => error,
        _ => Error::new(
            ErrorKind::InvalidImage,
            format!("the engine refused the image `{name}`: {}", error.message()),
        )
        .with_fix("build or save it again"),
    };
    while engine
        .call(SILENCE_LIMIT, updates.try_next())
        .await
        .map_err(explain)?
        .is_some()
    {}
    Ok(())
}

/// Each tag in the engine, and for what sandkit loaded, the path that it came from.
async fn tagged(engine: &Engine) -> Result<Vec<(String, ImageInfo)>> {
    let summaries = engine
        .call(SLOW, engine.api.list_images(None::<ListImagesOptions>))
        .await?;
    let tags = |image: &ImageSummary| {
        let describe = |tag: &String| {
            let path = image.labels.get(SOURCE_LABEL).filter(|_| is_loaded(tag));
            (
                tag.clone(),
                ImageInfo::new(crate::NAME, path.unwrap_or(tag), size(image.size)),
            )
        };
        image
            .repo_tags
            .iter()
            .filter(|tag| !tag.starts_with("<none>"))
            .map(describe)
            .collect::<Vec<_>>()
    };
    Ok(summaries.iter().flat_map(tags).collect())
}

/// Podman puts `localhost/` in front.
fn is_loaded(tag: &str) -> bool {
    tag.trim_start_matches("localhost/").split(':').next() == Some(LOADED)
}

pub(crate) async fn list(engine: &Engine) -> Result<Vec<ImageInfo>> {
    Ok(tagged(engine).await?.into_iter().map(|(_, info)| info).collect())
}

/// What the engine pulled or built is the user's own, and stays. So do the images whose identity is `needed`.
pub(crate) async fn prune(engine: &Engine, needed: &[String]) -> Result<Vec<ImageInfo>> {
    let mut removed = Vec::new();
    for (tag, info) in tagged(engine).await?.into_iter().filter(|(tag, _)| is_loaded(tag)) {
        if inspect(engine, &tag, &tag)
            .await?
            .is_some_and(|image| needed.contains(&image.identity))
        {
            continue;
        }
        match engine
            .find(SLOW, engine.api.remove_image(&tag, None::<RemoveImageOptions>, None))
            .await
        {
            // A container uses it.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            gone => removed.extend(gone?.map(|_| info)),
        }
    }
    Ok(removed)
}

fn size(bytes: i64) -> ByteSize {
    ByteSize::bytes(bytes.try_into().unwrap_or(0))
}
