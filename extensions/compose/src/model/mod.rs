//! A project as its files describe it. Each module reads one part of a service's keys.

mod build;
mod dependencies;
mod health;
mod limits;
mod mounts;
mod networks;
mod ports;
mod service;

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit_core::Result;
use sandkit_core::internal::escaped;

pub use self::build::BuildSettings;
pub use self::dependencies::Condition;
pub(crate) use self::mounts::{MountSource, ServiceMount, VolumeSettings};
pub use self::networks::ExtraHost;
pub(crate) use self::networks::NetworkSettings;
pub(crate) use self::service::{PullPolicy, Service};
use crate::yaml::invalid;

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) group: String,
    /// The real path of the first file's folder.
    pub(crate) folder: PathBuf,
    /// The services to start, each after those on which it depends.
    pub(crate) services: Vec<Service>,
    pub(crate) networks: BTreeMap<String, NetworkSettings>,
    pub(crate) volumes: BTreeMap<String, VolumeSettings>,
    pub(crate) notices: Vec<String>,
}

impl Model {
    /// The name of the volume for the service's mount at `index`.
    pub(crate) fn anonymous_volume_name(&self, service: &Service, index: usize) -> String {
        format!("{}_{}_anonymous_{index}", self.group, service.name)
    }
}

/// Checks what the services say of each other and of the top-level entries, and puts the services in order.
pub(crate) fn connect(model: &mut Model) -> Result<()> {
    for mount in model.services.iter().flat_map(|service| &service.mounts) {
        if let MountSource::Volume(name) = &mount.source
            && !model.volumes.contains_key(name)
        {
            let error = invalid(format!(
                "the volume `{}` is not among the top-level `volumes`",
                escaped(name)
            ));
            return Err(mount
                .place
                .blame(error.with_fix("declare it there, or start a host path with ./")));
        }
    }
    networks::check(model)?;
    dependencies::sort(&mut model.services)
}
