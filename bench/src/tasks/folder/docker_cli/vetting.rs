//! Refuses what plain Docker could not run within the limits that sandkit keeps for a stranger's task.

use std::collections::BTreeSet;

use sandkit_compose::harness::ServiceDescription;
use sandkit_core::{Error, ErrorKind, Isolation, Mount, Network, Result, Spec};

use crate::tasks::folder::project::outside_images;

pub(super) fn refusal(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the baseline cannot have {what}"))
}

/// Refuses a spec that plain Docker would have to weaken or ignore.
pub(super) fn check_spec(spec: &Spec, allows_unfiltered_network: bool) -> Result<()> {
    if matches!(spec.get_network(), Network::Allow(_)) && !allows_unfiltered_network {
        return Err(refusal("an allow-list").with_fix("give it Docker's ordinary network with --baseline unfiltered"));
    }
    let features = [
        (
            spec.get_min_isolation() > Some(Isolation::SharedKernel),
            "more isolation than a shared kernel",
        ),
        (!spec.get_secrets().is_empty(), "secrets"),
        (spec.get_limits().disk.is_some(), "a `disk` limit"),
        (
            spec.get_mounts().iter().any(|mount| mount.get_volume().is_some()),
            "sandkit's volumes",
        ),
    ];
    match features.into_iter().find(|(is_used, _)| *is_used) {
        Some((_, feature)) => Err(refusal(feature)),
        None => Ok(()),
    }
}

/// Checks the services' mounts and Dockerfiles. Returns the images that the engine needs.
pub(super) async fn vet(services: &[ServiceDescription]) -> Result<BTreeSet<String>> {
    let mounts = services.iter().flat_map(|service| service.spec.get_mounts());
    check_host_mounts(&Vec::from_iter(mounts.filter(|mount| mount.is_host_path())))?;
    let images = outside_images(services).await?;
    for settings in services.iter().filter_map(ServiceDescription::build) {
        let build = settings.to_build();
        build.check_for_docker().await?;
        // Docker would find that image only under the name that the task gives it.
        if build.base_images().await?.iter().any(|image| !images.contains(image)) {
            return Err(refusal("a Dockerfile that starts from another service's image"));
        }
    }
    Ok(images)
}

/// Docker follows a mount's path at each start of its container. By then, a service that can write to a folder above
/// that path may have made it a link to anywhere on the host.
fn check_host_mounts(mounts: &[&Mount]) -> Result<()> {
    let writable = BTreeSet::from_iter(
        mounts
            .iter()
            .filter(|mount| mount.is_writable())
            .map(|mount| mount.host()),
    );
    if mounts
        .iter()
        .any(|mount| mount.host().ancestors().skip(1).any(|folder| writable.contains(folder)))
    {
        return Err(refusal("a mount from inside another mount that is writable"));
    }
    Ok(())
}
