//! The baselines: what a careful user would write for each runtime without sandkit.

#[cfg(feature = "docker-baseline")]
mod docker;
mod host;
#[cfg(feature = "kubernetes-baseline")]
mod kubernetes;
mod program;
mod runsc;

use sandkit_core::{Backend, Error, ErrorKind, Result, Sandbox};

use super::target::Target;
use crate::check_failed;

/// Fails if `backend` has a baseline that this build's Cargo features leave out.
pub(crate) fn check_baseline_is_built(backend: &Backend) -> Result<()> {
    let name = backend.name();
    let is_left_out = (name == "docker" && !cfg!(feature = "docker-baseline"))
        || (name == "kubernetes" && !cfg!(feature = "kubernetes-baseline"));
    if is_left_out {
        let message = format!("this build leaves out the baseline for `{name}`");
        let fix = format!("build sandkit-bench with the Cargo feature `{name}-baseline`");
        return Err(Error::new(ErrorKind::Unsupported, message).with_fix(fix));
    }
    Ok(())
}

/// Starts the baseline on the same runtime and image as `sandbox`. Returns `None` if `backend` has no baseline.
pub(super) async fn start(backend: &Backend, sandbox: &Sandbox) -> Result<Option<Box<dyn Target>>> {
    let baseline: Box<dyn Target> = match backend.name() {
        "bubblewrap" => Box::new(host::Host::new(location_in_details(backend, "runtime")?)?),
        #[cfg(feature = "docker-baseline")]
        "docker" => {
            let location = location_in_details(backend, "engine")?;
            let (address, _api_version) = location.rsplit_once(", API").unwrap_or_default();
            Box::new(docker::Engine::start(address, sandbox.id()).await?)
        }
        "gvisor" => {
            let platform = backend
                .details()
                .get("platform")
                .ok_or_else(|| check_failed("gvisor does not name its platform"))?;
            let program = location_in_details(backend, "runtime")?;
            let image = sandbox.info().await?.image;
            Box::new(runsc::Runsc::start(program, platform, &image).await?)
        }
        #[cfg(feature = "kubernetes-baseline")]
        "kubernetes" => Box::new(kubernetes::Cluster::start(backend.details(), sandbox).await?),
        _ => return Ok(None),
    };
    Ok(Some(baseline))
}

/// The part after ` at ` in one of the backend's details, such as `runsc 20221219 at /usr/bin/runsc`.
fn location_in_details<'a>(backend: &'a Backend, key: &str) -> Result<&'a str> {
    let (_version, location) = backend
        .details()
        .get(key)
        .and_then(|detail| detail.split_once(" at "))
        .ok_or_else(|| check_failed(format!("{} does not say where its {key} is", backend.name())))?;
    Ok(location)
}
