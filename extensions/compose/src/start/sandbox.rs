//! Turns a service into a sandbox whose entry point has not started yet.

use sandkit_core::{Backend, Capability, Error, ErrorKind, Network, Result, Sandbox, Spec};

use super::names::{self, Hostnames};
use crate::model::{ExtraHost, Model, MountSource, Service};
use crate::{Compose, labels};

const HOSTS_FILE: &str = "/etc/hosts";

/// The spec of `service`, without its image, its mounts and its place in the group.
///
/// What the project's own spec sets wins over the service's keys.
pub(crate) fn service_spec(compose: &Compose, model: &Model, service: &Service) -> Spec {
    let project = &compose.spec;
    let mut spec = project.clone().network(if names::has_way_out(model, service) {
        project.get_network()
    } else {
        Network::None
    });
    if compose.allows_privilege_escalation && !service.forbids_escalation {
        spec = spec.allow_privilege_escalation();
    }
    for (name, value) in service.env.iter().chain(project.get_env()) {
        spec = spec.env(name, value);
    }
    if project.get_user().is_none() {
        spec = service.user.iter().fold(spec, Spec::user);
    }
    if project.get_workdir().is_none() {
        spec = service.workdir.iter().fold(spec, Spec::workdir);
    }
    let (given, own) = (project.get_limits(), &service.limits);
    spec = given.memory.or(own.memory).into_iter().fold(spec, Spec::memory);
    spec = given.cpus.or(own.cpus).into_iter().fold(spec, Spec::cpus);
    spec = given.pids.or(own.pids).into_iter().fold(spec, Spec::pids);
    let shared_memory = given.shared_memory.or(own.shared_memory);
    spec = shared_memory.into_iter().fold(spec, Spec::shared_memory);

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

pub(super) fn join_group(spec: Spec, model: &Model, hostnames: &Hostnames, service: &Service) -> Spec {
    spec.group(&model.group)
        .hostname(&hostnames[service.name.as_str()])
        .peers(names::peers(model, hostnames, service))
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
