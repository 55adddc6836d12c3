//! What a user would write without sandkit, done well.

mod docker;
mod host;
mod kubernetes;
mod program;
mod runsc;

use sandkit_core::{Backend, Result, Sandbox};

use super::side::Side;
use crate::wrong;

/// The baseline on the same runtime and image as `sandbox`, if its backend has one.
pub(super) async fn beside(backend: &Backend, sandbox: &Sandbox) -> Result<Option<Box<dyn Side>>> {
    // A detail such as `runsc 20221219 at /usr/bin/runsc`.
    let location = |key: &str| {
        let found = backend.details().get(key).and_then(|detail| detail.split_once(" at "));
        found
            .map(|(_, place)| place)
            .ok_or_else(|| wrong(format!("{} does not say where its {key} is", backend.name())))
    };
    Ok(Some(match backend.name() {
        "bubblewrap" => Box::new(host::Host::new(location("runtime")?)?),
        "docker" => {
            let address = location("engine")?
                .rsplit_once(", API")
                .map_or("", |(address, _)| address);
            Box::new(docker::Engine::start(address, sandbox.id()).await?)
        }
        "gvisor" => {
            let platform = backend
                .details()
                .get("platform")
                .ok_or_else(|| wrong("gvisor does not name its platform"))?;
            Box::new(runsc::Runsc::start(location("runtime")?, platform, &sandbox.info().await?.image).await?)
        }
        "kubernetes" => Box::new(kubernetes::Cluster::start(backend.details(), sandbox).await?),
        _ => return Ok(None),
    }))
}
