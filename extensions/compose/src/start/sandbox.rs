//! Turns a service into a sandbox whose entry point has not started yet.

use sandkit_core::{Backend, Capability, Error, ErrorKind, Mount, Network, Result, Sandbox, Spec};

use super::names::{self, Hostnames};
use crate::model::{ExtraHost, Model, MountSource, Service};
use crate::{Compose, labels};

const HOSTS_FILE: &str = "/etc/hosts";

pub(super) fn spec(
    compose: &Compose,
    model: &Model,
    hostnames: &Hostnames,
    service: &Service,
    image: String,
    mounts: Vec<Mount>,
) -> Spec {
    let mut spec = compose
        .spec
        .clone()
        .with_image(image)
        .image_as_is()
        .group(&model.group)
        .hostname(&hostnames[service.name.as_str()])
        .peers(names::peers(model, hostnames, service))
        .network(if names::has_way_out(model, service) {
            compose.spec.get_network()
        } else {
            Network::None
        });
    if compose.allows_privilege_escalation && !service.forbids_escalation {
        spec = spec.allow_privilege_escalation();
    }
    spec = mounts.into_iter().fold(spec, Spec::mount);
    spec = service
        .env
        .iter()
        .fold(spec, |spec, (name, value)| spec.env(name, value));
    spec = service.user.iter().fold(spec, Spec::user);
    spec = service.workdir.iter().fold(spec, Spec::workdir);
    spec = service.limits.memory.into_iter().fold(spec, Spec::memory);
    spec = service.limits.cpus.into_iter().fold(spec, Spec::cpus);
    spec = service.limits.pids.into_iter().fold(spec, Spec::pids);
    spec = service.limits.shared_memory.into_iter().fold(spec, Spec::shared_memory);

    spec = service
        .labels
        .iter()
        .fold(spec, |spec, (key, value)| spec.label(key, value));
    spec = service
        .stop_signal
        .iter()
        .fold(spec, |spec, name| spec.label(labels::STOP_SIGNAL, name));
    if let Some(period) = service.stop_grace_period {
        spec = spec.label(
            labels::STOP_GRACE_PERIOD,
            humantime::format_duration(period).to_string(),
        );
    }
    spec.label(labels::SERVICE_LABEL, &service.name)
        .label(labels::LEVEL, service.level.to_string())
}

pub(super) async fn spawn(backend: &Backend, service: &Service, spec: Spec) -> Result<Sandbox> {
    backend.spawn(spec).await.map_err(|error| blame_key(service, error))
}

/// Gives a backend's refusal the key that needs the capability. Any other error gets the service's line.
fn blame_key(service: &Service, error: Error) -> Error {
    let is_refused = |capability: &Capability| {
        error.kind() == ErrorKind::Unsupported && error.message().contains(&format!("`{capability}`"))
    };
    match service.needs.iter().find(|(capability, ..)| is_refused(capability)) {
        Some((_, place, key)) => place.blame(error.with_context(key)),
        None => blame_service(service, error),
    }
}

pub(super) fn blame_service(service: &Service, error: Error) -> Error {
    service
        .place
        .blame(error.with_context(format_args!("the service `{}`", service.name)))
}

/// Writes what a container would have from its start: `extra_hosts`, and the folders of volumes that stay in the sandbox.
pub(super) async fn complete(service: &Service, sandbox: &Sandbox) -> Result<()> {
    let mut files = sandbox.files();
    if sandbox.capabilities().supports(Capability::SeveralUsers) {
        files = files.as_user("root");
    }
    if !sandbox.capabilities().supports(Capability::Mounts) {
        for mount in service
            .mounts
            .iter()
            .filter(|mount| !matches!(mount.source, MountSource::Tmpfs(_)))
        {
            files.mkdir(&mount.target).await?;
        }
    }
    let line = |(name, host): &(String, ExtraHost)| match host {
        ExtraHost::Address(address) => Some(format!("{address}\t{name}\n")),
        ExtraHost::Gateway => None,
    };
    let lines: String = service.extra_hosts.iter().filter_map(line).collect();
    if !lines.is_empty() {
        let old = files.read(HOSTS_FILE).await?;
        files
            .write(HOSTS_FILE, [old.trim_ascii_end(), b"\n", lines.as_bytes()].concat())
            .await?;
    }
    Ok(())
}
