//! What a harness needs beyond the public API to run an eval task's environment: the [`Harness`] settings, and a
//! description of each service. None of this is covered by the compatibility promise.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit_core::{Backend, ImageConfig, Mount, Network, Restart, Result, Spec};

use crate::Compose;
pub use crate::model::{BuildSettings, Condition, ExtraHost};
use crate::model::{Model, MountSource, Service, ServiceMount};
use crate::start::{prepare_images, reachable_names, service_spec};

/// Settings of a project whose services are torn down through their handles.
///
/// A lone service of such a project also runs on a backend that has no groups. If its command only waits, the backend
/// needs no entry points either.
#[derive(Debug, Clone, Default)]
pub struct Harness {
    /// What every service's spec starts from. Its settings win over the files' keys.
    pub spec: Spec,
    /// The service that takes the commands. Another one may fail, unless its health or its completion is awaited.
    pub main_service: String,
    /// What the builds may contact.
    pub build_network: Network,
    /// Where the files' relative paths start.
    pub project_folder: PathBuf,
    /// See [`Build::cache_scope`](sandkit_build::Build::cache_scope). If it is empty, the builds share the usual cache.
    pub cache_scope: String,
    /// Whether every step of every build runs again.
    pub skips_cache: bool,
    /// For some services, an image in any form that takes the place of their `build` and `image`.
    pub replaced_images: BTreeMap<String, String>,
}

impl Compose {
    #[doc(hidden)]
    #[must_use]
    pub fn for_harness(mut self, harness: Harness) -> Self {
        self.spec = harness.spec.clone();
        self.harness = Some(harness);
        self
    }

    /// The services, each after those on which it depends. Fails as [`check`](Self::check) does.
    #[doc(hidden)]
    pub async fn describe(&self) -> Result<Vec<ServiceDescription>> {
        let model = self.load().await?;
        let mut parts = Vec::new();
        for service in &model.services {
            let mounts = service.mounts.iter().enumerate();
            let mounts = mounts.map(|(index, mount)| describe_mount(&model, service, index, mount));
            let spec = mounts.fold(service_spec(self, &model, service), Spec::mount);
            let networks = service.networks.keys().map(|name| NetworkDescription {
                name: name.clone(),
                is_internal: model.networks.get(name).is_some_and(|network| network.is_internal),
                aliases: reachable_names(&model, service, name),
            });
            parts.push((spec, networks.collect()));
        }
        let descriptions = model.services.into_iter().zip(parts);
        let descriptions = descriptions.map(|(service, (spec, networks))| ServiceDescription {
            spec,
            networks,
            service,
        });
        Ok(descriptions.collect())
    }

    /// Builds the images as [`up`](Self::up) does, and returns each service's, for [`Harness::replaced_images`].
    #[doc(hidden)]
    pub async fn prepare_images(&self, backend: &Backend) -> Result<BTreeMap<String, String>> {
        let model = self.load().await?;
        let images = prepare_images(self, backend, &model).await?;
        let names = model.services.into_iter().map(|service| service.name);
        Ok(names.zip(images).collect())
    }
}

/// Host paths are as they would be mounted. Volumes have the names that they would be given.
fn describe_mount(model: &Model, service: &Service, index: usize, mount: &ServiceMount) -> Mount {
    mount.with_options(match &mount.source {
        MountSource::Host { path, .. } => Mount::writable(path, &mount.target),
        MountSource::Volume(key) => Mount::volume(&model.volumes[key].name, &mount.target),
        MountSource::AnonymousVolume => Mount::volume(model.anonymous_volume_name(service, index), &mount.target),
        MountSource::Tmpfs(options) => Mount::tmpfs(&mount.target, options.clone()),
    })
}

/// One service as the files describe it, for a program that starts the service by other means.
pub struct ServiceDescription {
    /// The service's variables, user, folder, limits, mounts and way out. It has no image.
    pub spec: Spec,
    /// The networks that the service is on.
    pub networks: Vec<NetworkDescription>,
    service: Service,
}

/// A service's place on one network.
#[derive(Debug)]
pub struct NetworkDescription {
    /// The network's key in the files.
    pub name: String,
    /// Whether the network gives no way out.
    pub is_internal: bool,
    /// The names that lead to the service there.
    pub aliases: Vec<String>,
}

impl ServiceDescription {
    /// The service's key in the files.
    pub fn name(&self) -> &str {
        &self.service.name
    }

    /// The extension `x-default`.
    pub fn is_default(&self) -> bool {
        self.service.is_default
    }

    /// The key `container_name`.
    pub fn container_name(&self) -> Option<&str> {
        self.service.container_name.as_deref()
    }

    /// The key `hostname`.
    pub fn hostname(&self) -> Option<&str> {
        self.service.hostname.as_ref().map(|(_, name)| name.as_str())
    }

    /// The key `image`.
    pub fn image(&self) -> Option<&str> {
        self.service.image.as_ref().map(|(_, name)| name.as_str())
    }

    /// The key `build`.
    pub fn build(&self) -> Option<&BuildSettings> {
        self.service.build.as_ref().map(|(_, settings)| settings)
    }

    /// The key `extra_hosts`.
    pub fn extra_hosts(&self) -> &[(String, ExtraHost)] {
        &self.service.extra_hosts
    }

    /// The key `restart`.
    pub fn restart(&self) -> Restart {
        self.service.restart
    }

    /// The key `tty`.
    pub fn has_terminal(&self) -> bool {
        self.service.has_terminal
    }

    /// The key `stdin_open`.
    pub fn has_open_stdin(&self) -> bool {
        self.service.has_open_stdin
    }

    /// Whether `security_opt` has `no-new-privileges`.
    pub fn forbids_escalation(&self) -> bool {
        self.service.forbids_escalation
    }

    /// What this service waits for in the service `name`, if it depends on that one.
    pub fn dependency_on(&self, name: &str) -> Option<Condition> {
        let dependency = self.service.dependencies.get(name)?;
        Some(dependency.condition)
    }

    /// Applies the service's entry point, command and health check over its image's.
    pub fn apply_to(&self, config: &mut ImageConfig) {
        self.service.apply_to(config);
    }
}

impl std::fmt::Debug for ServiceDescription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ServiceDescription").field(&self.name()).finish()
    }
}
