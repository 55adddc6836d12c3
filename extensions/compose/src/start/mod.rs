//! Brings a model up: gets the `images` and `volumes` ready, makes each service's `sandbox` with its `names`, and then
//! starts the `entrypoints`.

mod entrypoints;
mod images;
mod names;
mod sandbox;
mod settle;
mod volumes;

use futures_util::future::join_all;
use sandkit_core::internal::TeardownGuard;
use sandkit_core::{Backend, Capability, Error, ErrorKind, Result, Sandbox, Spec};
use sandkit_support::LogFailure;

pub(crate) use self::images::prepare as prepare_images;
pub(crate) use self::names::reachable_names;
pub(crate) use self::sandbox::service_spec;
use crate::model::Model;
use crate::{Compose, ComposeEvent, Project, PublishedPort, stop};

pub(crate) async fn up(compose: &Compose, backend: &Backend, model: &Model) -> Result<Project> {
    let supports = |capability| backend.capabilities().supports(capability);
    let lone_service = match &model.services[..] {
        [service] if compose.harness.is_some() => Some(service),
        _ => None,
    };
    if lone_service.is_none() {
        backend.capabilities().require(Capability::Groups, "`up`")?;
    }
    if !lone_service.is_some_and(settle::has_idle_command) {
        backend.capabilities().require(Capability::Entrypoint, "`up`")?;
    }
    if supports(Capability::Groups) && !backend.group(&model.group).members().await?.is_empty() {
        let error = Error::new(
            ErrorKind::AlreadyExists,
            format!("the group `{}` is up already", model.group),
        );
        return Err(error.with_fix(format!(
            "run `sandkit down {}`, or choose another with --group",
            model.group
        )));
    }
    let hostnames = names::choose_hostnames(model, backend)?;
    // An earlier run that expired or was interrupted has left these.
    stop::remove_anonymous_volumes(backend, &model.group).await?;
    volumes::check_access(compose, backend, model).await?;
    let images = images::prepare(compose, backend, model).await?;
    compose.report(ComposeEvent::ImagesReady);

    let mut guards = Vec::new();
    let outcome = async {
        let mut specs = Vec::new();
        for (service, image) in model.services.iter().zip(images) {
            let mounts = volumes::prepare_mounts(compose, backend, model, service).await?;
            let mut spec = service_spec(compose, model, service).with_image(image);
            spec = mounts.into_iter().fold(spec, Spec::mount);
            if supports(Capability::Groups) {
                spec = sandbox::join_group(spec, model, &hostnames, service);
            }
            if supports(Capability::Entrypoint) {
                spec = spec.image_as_is();
            }
            specs.push(spec);
        }
        // Every sandbox starts before any entry point. A running service could otherwise replace a path in the
        // project's folder by a link, between its check and another service's mount.
        let spawns = model.services.iter().zip(specs).map(|(service, spec)| async {
            let sandbox = sandbox::spawn(backend, service, spec).await?;
            Ok((TeardownGuard::new(sandbox.clone()), sandbox))
        });
        let (mut sandboxes, mut first_error) = (Vec::new(), None::<Error>);
        for spawned in join_all(spawns).await {
            match spawned {
                Ok((guard, sandbox)) => {
                    guards.push(guard);
                    sandboxes.push(sandbox);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(()), Err)?;
        let ports = if compose.publishes_ports {
            publish_ports(model, &sandboxes).await?
        } else {
            Vec::new()
        };
        match lone_service {
            Some(service) if !supports(Capability::Entrypoint) => sandbox::complete(service, &sandboxes[0]).await?,
            _ => entrypoints::start_all(compose, model, &sandboxes).await?,
        }
        Ok(Project {
            backend: backend.clone(),
            group: model.group.clone(),
            services: model
                .services
                .iter()
                .map(|service| service.name.clone())
                .zip(sandboxes)
                .collect(),
            ports,
        })
    };
    let outcome = outcome.await;
    let sandboxes = Vec::from_iter(guards.into_iter().map(TeardownGuard::keep));
    if outcome.is_err() {
        for teardown in join_all(sandboxes.iter().map(Sandbox::teardown)).await {
            teardown.log_failure("tear down a service");
        }
        stop::remove_anonymous_volumes(backend, &model.group)
            .await
            .log_failure("remove a service's volume");
    }
    outcome
}

async fn publish_ports(model: &Model, sandboxes: &[Sandbox]) -> Result<Vec<PublishedPort>> {
    let mut published = Vec::new();
    for (service, sandbox) in model.services.iter().zip(sandboxes) {
        for port in &service.ports {
            let preview = sandbox.expose_at(port.guest, port.host).await.map_err(|error| {
                let fix = "free the port, or publish none with --no-ports";
                port.place.blame(error.with_fix(fix).with_context("`ports`"))
            })?;
            published.push(PublishedPort {
                service: service.name.clone(),
                port: port.guest,
                preview,
            });
        }
    }
    Ok(published)
}
