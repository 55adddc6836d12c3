//! A project that has come up.

use std::collections::BTreeMap;

use sandkit_core::internal::escaped;
use sandkit_core::{Backend, Error, ErrorKind, Preview, Result, Sandbox};

use crate::stop;

/// The running services of a compose file. Dropping this ends them, unless they are detached.
#[derive(Debug)]
pub struct Project {
    pub(crate) backend: Backend,
    pub(crate) group: String,
    pub(crate) services: BTreeMap<String, Sandbox>,
    pub(crate) ports: Vec<PublishedPort>,
}

/// A port of a service that the host's loopback leads to, for as long as this value lives.
#[derive(Debug)]
#[non_exhaustive]
pub struct PublishedPort {
    /// The service's name.
    pub service: String,
    /// The port in the service.
    pub port: u16,
    /// The address on the host.
    pub preview: Preview,
}

impl Project {
    /// The group's name.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// Each service's sandbox, by name. Its [`entrypoint`](Sandbox::entrypoint) has the service's log and exit.
    pub fn services(&self) -> &BTreeMap<String, Sandbox> {
        &self.services
    }

    /// The sandbox of the service `name`.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if no such service was started.
    pub fn service(&self, name: &str) -> Result<&Sandbox> {
        let missing = || {
            Error::new(
                ErrorKind::NotFound,
                format!("the project has no service `{}`", escaped(name)),
            )
        };
        self.services.get(name).ok_or_else(missing)
    }

    /// The published ports.
    pub fn ports(&self) -> &[PublishedPort] {
        &self.ports
    }

    /// Hands the published ports over, so that each can be closed by itself.
    pub fn take_ports(&mut self) -> Vec<PublishedPort> {
        std::mem::take(&mut self.ports)
    }

    /// Does what [`down`](crate::down) does, and closes the ports.
    pub async fn down(self) -> Result<()> {
        stop::down(&self.backend, &self.group).await
    }
}
