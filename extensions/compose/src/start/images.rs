//! Builds or pulls each service's image.

use std::collections::BTreeMap;

use sandkit_build::Build;
use sandkit_core::internal::with_default_tag;
use sandkit_core::{Backend, Capability, Error, ErrorKind, Result};

use crate::model::{Model, PullPolicy, Service};
use crate::{Compose, ComposeEvent};

/// Returns the name of each service's image, in the model's order.
pub(crate) async fn prepare(compose: &Compose, backend: &Backend, model: &Model) -> Result<Vec<String>> {
    let mut built = BTreeMap::new();
    // A service, or its Dockerfile, may name the image that another service builds.
    let mut built_by_written_name = BTreeMap::new();
    for service in &model.services {
        if let Some(name) = build(compose, backend, service, &built_by_written_name).await? {
            built_by_written_name.extend(service.image.iter().map(|(_, written)| (written, name.clone())));
            built.insert(&service.name, name);
        }
    }
    let mut images = Vec::new();
    for service in &model.services {
        let written = service.image.as_ref();
        match (
            built
                .get(&service.name)
                .or_else(|| built_by_written_name.get(&written?.1)),
            written,
        ) {
            (Some(name), _) => images.push(name.clone()),
            (None, Some((place, name))) => {
                apply_pull_policy(backend, service.pull_policy, name)
                    .await
                    .map_err(|error| place.blame(error))?;
                images.push(name.clone());
            }
            (None, None) => {
                return Err(service
                    .place
                    .blame(Error::new(ErrorKind::InvalidInput, "the service has no image")));
            }
        }
    }
    Ok(images)
}

/// Returns the image's name. `None` if the service has no `build`, or the backend can only use its `image`.
async fn build(
    compose: &Compose,
    backend: &Backend,
    service: &Service,
    built_images: &BTreeMap<&String, String>,
) -> Result<Option<String>> {
    let Some((place, settings)) = &service.build else {
        return Ok(None);
    };
    if let Some((_, image)) = service
        .image
        .as_ref()
        // A harness makes up the `image` of a service that it builds, so no registry has that one.
        .filter(|_| !backend.capabilities().supports(Capability::Commit) && compose.harness.is_none())
    {
        compose.report(ComposeEvent::Notice(&format!(
            "{place}: {} cannot `build`, so it runs {image}",
            backend.name()
        )));
        return Ok(None);
    }
    let (listener, name) = (compose.clone(), service.name.clone());
    let mut build = settings
        .to_build()
        .on_event(move |event| listener.report(ComposeEvent::Build(&name, event)));
    build = built_images
        .iter()
        .fold(build, |build, (written, private)| build.replace_image(written, private));
    let mut network = compose.spec.get_network();
    if let Some(harness) = &compose.harness {
        network = harness.build_network.clone();
        if !harness.cache_scope.is_empty() {
            build = build.cache_scope(&harness.cache_scope);
        }
        build = harness.spec.get_secrets().iter().cloned().fold(build, Build::secret);
        if harness.skips_cache {
            build = build.no_cache();
        }
    }
    if !settings.has_no_network {
        build = build.network(network);
    }
    let report = match service.image.as_ref().filter(|_| compose.tags_images) {
        Some((_, name)) => build.run(backend, name).await,
        None => build.run_unnamed(backend).await,
    };
    Ok(Some(report.map_err(|error| place.blame(error))?.name))
}

async fn apply_pull_policy(backend: &Backend, policy: PullPolicy, image: &str) -> Result<()> {
    if policy != PullPolicy::Missing {
        backend.capabilities().require(Capability::Images, "`pull_policy`")?;
    }
    match policy {
        PullPolicy::Always => backend.pull(image).await.map(drop),
        PullPolicy::Never
            if !backend
                .images()
                .await?
                .iter()
                .any(|ready| with_default_tag(&ready.name) == image) =>
        {
            Err(Error::new(
                ErrorKind::ImageNotFound,
                format!("`{image}` is not here, and its `pull_policy` is never"),
            ))
        }
        _ => Ok(()),
    }
}
