//! Brings a compose file up, for a user or for the provider of an eval harness.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::compose::harness::{Harness, ServiceDescription};
use sandkit::compose::{self, ComposeEvent};
use sandkit::{Capability, Error, ErrorKind, Result, Spec};
use sandkit_support::{LogFailure, lock};
use serde::Deserialize;
use tokio_util::task::AbortOnDropHandle;

use crate::backend::Backend;
use crate::call::Call;
use crate::cleanup::Cleanup;
use crate::runtime::Local;
use crate::sandbox::Sandbox;
use crate::settings::{DurationText, network_of, parse};
use crate::stream::{Reporter, Stream};
use crate::values::{Raised, convert, record};

/// A harness does not say how long a sample takes, so its sandboxes are kept alive while their handle lasts.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10 * 60);
const RENEWED_LIFETIME: Duration = Duration::from_secs(30 * 60);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// One folder, or a compose file and its overrides.
    files: Vec<PathBuf>,
    group: Option<String>,
    variables: BTreeMap<String, String>,
    env_files: Vec<PathBuf>,
    profiles: Vec<String>,
    allow_paths: Vec<PathBuf>,
    allow_volumes: Vec<String>,
    allow_privilege_escalation: bool,
    tag_images: bool,
    no_ports: bool,
    network: Option<String>,
    allow: Vec<String>,
    lifetime: Option<DurationText>,
    detached: bool,
    harness: Option<HarnessSettings>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HarnessSettings {
    main_service: String,
    project_folder: PathBuf,
    labels: BTreeMap<String, String>,
    build_network: Option<String>,
    build_allow: Vec<String>,
    images: BTreeMap<String, String>,
}

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Compose {
    options: compose::Compose,
    is_detached: bool,
    is_for_harness: bool,
}

fn from_files(files: Vec<PathBuf>) -> Result<compose::Compose> {
    let mut files = files.into_iter();
    let first = files.next();
    let first = first.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "name a compose file, or its folder"))?;
    let options = if first.is_dir() {
        compose::Compose::find(first)?
    } else {
        compose::Compose::new(first)
    };
    Ok(files.fold(options, compose::Compose::override_with))
}

impl HarnessSettings {
    fn into_harness(self) -> Result<Harness> {
        let label = |spec: Spec, (key, value)| spec.label(key, value);
        Ok(Harness {
            spec: self.labels.into_iter().fold(Spec::new(), label),
            main_service: self.main_service,
            build_network: network_of(self.build_network.as_deref(), self.build_allow)?,
            project_folder: self.project_folder,
            replaced_images: self.images,
            ..Harness::default()
        })
    }
}

#[pymethods]
impl Compose {
    #[new]
    fn new(settings: &str) -> Result<Self, Raised> {
        use compose::Compose as Options;
        let settings: Settings = parse(settings)?;
        let is_for_harness = settings.harness.is_some();
        let mut options = from_files(settings.files)?;
        if let Some(harness) = settings.harness {
            options = options.for_harness(harness.into_harness()?);
        }
        options = options.network(network_of(settings.network.as_deref(), settings.allow)?);
        options = settings.group.into_iter().fold(options, Options::group);
        options = settings.env_files.into_iter().fold(options, Options::env_file);
        options = settings.profiles.into_iter().fold(options, Options::profile);
        options = settings.allow_paths.into_iter().fold(options, Options::allow_path);
        options = settings.allow_volumes.into_iter().fold(options, Options::allow_volume);
        for (name, value) in settings.variables {
            options = options.variable(name, value);
        }
        if let Some(DurationText(lifetime)) = settings.lifetime {
            options = options.lifetime(lifetime);
        }
        type Switch = fn(Options) -> Options;
        let switches: [(bool, Switch); 4] = [
            (settings.allow_privilege_escalation, Options::allow_privilege_escalation),
            (settings.tag_images, Options::tag_images),
            (settings.no_ports, Options::no_ports),
            (settings.detached, Options::detached),
        ];
        for (_, switch_on) in switches.into_iter().filter(|(is_on, _)| *is_on) {
            options = switch_on(options);
        }
        Ok(Self {
            options,
            is_detached: settings.detached,
            is_for_harness,
        })
    }

    fn describe(&self) -> Result<Call, Raised> {
        let options = self.options.clone();
        Ok(Call::start(async move { options.describe().await })?)
    }

    /// Streams the builds' log, and then each service's image.
    fn prepare_images(&self, backend: &Backend) -> Result<Stream, Raised> {
        let backend = backend.handle.get()?.clone();
        Ok(Stream::reporting(|reporter| {
            let options = self.reporting_to(reporter);
            async move { options.prepare_images(&backend).await }
        })?)
    }

    /// Streams the builds' log, and then the `Project`.
    fn up(&self, backend: &Backend) -> Result<Stream, Raised> {
        let backend = backend.handle.get()?.clone();
        let (is_detached, is_for_harness) = (self.is_detached, self.is_for_harness);
        Ok(Stream::reporting(|reporter| {
            let options = self.reporting_to(reporter);
            async move {
                let project = options.up(&backend).await?;
                Project::new(backend, project, is_detached, is_for_harness)
            }
        })?)
    }
}

impl Compose {
    fn reporting_to(&self, reporter: Reporter) -> compose::Compose {
        self.options.clone().on_event(move |event| match event {
            ComposeEvent::Build(_, event) => crate::build::report(&reporter, event),
            ComposeEvent::Notice(text) => reporter.report(text.to_owned()),
            _ => {}
        })
    }
}

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Project {
    running: Local<Arc<Running>>,
    teardown: Cleanup,
    is_detached: bool,
    #[pyo3(get)]
    group: String,
    /// Each published port's service, its number there, and its address on the host.
    #[pyo3(get)]
    ports: Vec<(String, u16, (String, u16))>,
}

struct Running {
    backend: sandkit::Backend,
    group: String,
    services: BTreeMap<String, sandkit::Sandbox>,
    /// `None` once the project has ended.
    helpers: Mutex<Option<Helpers>>,
}

/// The published ports, and the task that renews the lifetimes.
type Helpers = (Vec<compose::PublishedPort>, Option<AbortOnDropHandle<()>>);

convert! { |value, py|
    Project => {
        if value.is_detached {
            value.teardown.disarm();
        }
        value.into_bound_py_any(py)
    },
    ServiceDescription => {
        let mounts = value.spec.get_mounts().iter();
        let writable = mounts.filter(|mount| mount.is_host_path() && mount.is_writable());
        record!(py, ServiceDescription {
            name: value.name().to_owned(),
            is_default: value.is_default(),
            image: value.image().map(str::to_owned),
            has_way_out: value.networks.iter().any(|network| !network.is_internal),
            writable_host_paths: Vec::from_iter(writable.map(|mount| mount.host().display().to_string())),
        })
    },
}

impl Project {
    fn new(
        backend: sandkit::Backend,
        mut project: compose::Project,
        is_detached: bool,
        is_for_harness: bool,
    ) -> Result<Self> {
        let published = project.take_ports();
        let ports = Vec::from_iter(published.iter().map(|port| {
            let address = port.preview.address();
            (
                port.service.clone(),
                port.port,
                (address.ip().to_string(), address.port()),
            )
        }));
        let renew = || tokio::spawn(renew_lifetimes(project.services().values().cloned().collect()));
        let renewal = is_for_harness.then(|| AbortOnDropHandle::new(renew()));
        let running = Arc::new(Running {
            backend,
            group: project.group().to_owned(),
            services: project.services().clone(),
            helpers: Mutex::new(Some((published, renewal))),
        });
        let teardown = Arc::clone(&running).tear_down(is_for_harness);
        Ok(Self {
            teardown: Cleanup::new("tear down the project", teardown)?,
            is_detached,
            group: running.group.clone(),
            ports,
            running: Local::new(running)?,
        })
    }
}

async fn renew_lifetimes(mut sandboxes: Vec<sandkit::Sandbox>) {
    sandboxes.retain(|sandbox| sandbox.capabilities().supports(Capability::Lifetime));
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        for sandbox in &sandboxes {
            let renewal = sandbox.extend_lifetime(RENEWED_LIFETIME).await;
            renewal.log_failure("extend the sandbox's lifetime");
        }
    }
}

impl Running {
    /// Ends the services at once, with no stop signal.
    async fn tear_down(self: Arc<Self>, removes_volumes: bool) -> Result<()> {
        lock(&self.helpers).take();
        let teardowns = join_all(self.services.values().map(sandkit::Sandbox::teardown)).await;
        teardowns.into_iter().collect::<Result<()>>()?;
        if removes_volumes {
            return compose::remove_volumes(&self.backend, &self.group).await.map(drop);
        }
        compose::remove_anonymous_volumes(&self.backend, &self.group).await
    }
}

/// Stops a group's services gracefully, and tears all its members down.
pub(crate) async fn down(backend: sandkit::Backend, group: String, removes_volumes: bool) -> Result<()> {
    compose::down(&backend, &group).await?;
    if removes_volumes {
        compose::remove_volumes(&backend, &group).await?;
    }
    Ok(())
}

#[pymethods]
impl Project {
    fn is_owner(&self) -> bool {
        self.teardown.is_armed()
    }

    fn services(&self) -> Result<BTreeMap<String, Sandbox>, Raised> {
        let services = self.running.get()?.services.iter();
        let handles = services.map(|(name, sandbox)| Ok((name.clone(), Sandbox::connected(sandbox.clone())?)));
        Ok(handles.collect::<Result<_>>()?)
    }

    fn down(&self, volumes: bool) -> Result<Call, Raised> {
        let running = Arc::clone(self.running.get()?);
        self.teardown.disarm();
        Ok(Call::start_cleanup(async move {
            // After an earlier `down`, the group's name may be another project's.
            let is_up = lock(&running.helpers).take().is_some();
            if is_up {
                return down(running.backend.clone(), running.group.clone(), volumes).await;
            }
            running.tear_down(volumes).await
        })?)
    }

    /// Like `down`, with no stop signal and no grace period.
    fn teardown(&self, volumes: bool) -> Result<Call, Raised> {
        let running = Arc::clone(self.running.get()?);
        self.teardown.disarm();
        Ok(Call::start_cleanup(running.tear_down(volumes))?)
    }
}
