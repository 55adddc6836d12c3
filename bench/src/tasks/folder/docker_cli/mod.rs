//! The baseline of a task folder: the same steps through Docker's own command line, in the quickest plain way.
//!
//! It builds with BuildKit, starts containers with `docker run` since `docker compose` only adds time, asks a health
//! check at sandkit's pace, copies each tree in one call, and ends with `docker rm --force`.

mod arguments;
mod leftovers;
mod program;
mod runner;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Mutex;

use leftovers::{Kind, Leftovers};
use program::{docker, stdout_of};
use runner::DockerRunner;
use sandkit_core::internal::checked_image_reference;
use sandkit_core::{Backend, Capability, Error, ErrorKind, Isolation, Network, Result, Spec};
use sandkit_support::{LogFailure, lock};

use super::project::Project;
use crate::report::BackendResults;
use crate::{Bench, Contender, invalid_input, temp_folder_error};

/// What the backends are compared with, for a task that is a folder.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Baseline {
    /// Docker's command line. It is left out where it cannot hold the spec's limits, such as an allow-list.
    #[default]
    Docker,
    /// The same, with Docker's ordinary network in place of an allow-list.
    Unfiltered,
    /// Nothing.
    None,
}

impl FromStr for Baseline {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "docker" => Ok(Self::Docker),
            "unfiltered" => Ok(Self::Unfiltered),
            "none" => Ok(Self::None),
            _ => Err(invalid_input("the baselines are docker, unfiltered and none")),
        }
    }
}

/// A Docker client whose engine answers.
pub(super) struct DockerCli {
    has_buildkit: bool,
    allows_unfiltered_network: bool,
    /// The backends that may have an image under a local name.
    image_stores: Vec<Backend>,
    loaded_images: Leftovers,
    /// The images that [`fetch_image`](Self::fetch_image) has dealt with.
    fetched_images: Mutex<Vec<String>>,
}

impl DockerCli {
    /// `None` if the benchmark wants no baseline. Otherwise the baseline's empty results, with the client if it can run.
    pub(super) async fn open(bench: &Bench, contenders: &[Contender]) -> Option<(Option<Self>, BackendResults)> {
        let baseline = bench.baseline.unwrap_or_default();
        if baseline == Baseline::None {
            return None;
        }
        let mut results = BackendResults::for_baseline();
        let allows_unfiltered_network = baseline == Baseline::Unfiltered;
        let details = match check_spec(&bench.spec, allows_unfiltered_network) {
            Ok(()) => describe_engine().await,
            Err(refusal) => Err(refusal),
        };
        match details {
            Ok(details) => results.details = details,
            Err(error) => {
                results.add_caveat(format!("It was not run, so there are no ratios: {error}"));
                return Some((None, results));
            }
        }
        // A client that needs the buildx plug-in for BuildKit fails at this when it has none.
        let has_buildkit = stdout_of(docker(["build", "--help"]).env("DOCKER_BUILDKIT", "1"))
            .await
            .is_ok();
        if !has_buildkit {
            results
                .add_caveat("It builds with the slow classic builder, since this Docker client has no buildx.".into());
        }
        if bench.spec.get_network() != Network::None {
            results.add_caveat("It has Docker's ordinary network, with no filter.".into());
        }
        let backends = contenders.iter().map(|contender| contender.backend.clone());
        let client = Self {
            has_buildkit,
            allows_unfiltered_network,
            image_stores: backends
                .filter(|backend| backend.capabilities().supports(Capability::Commit))
                .collect(),
            loaded_images: Leftovers::new(),
            fetched_images: Mutex::default(),
        };
        Some((Some(client), results))
    }

    pub(super) async fn runner(&self, project: &Project<'_>) -> Result<DockerRunner<'_>> {
        // The task may have narrowed the network to an allow-list.
        check_spec(&project.harness().spec, self.allows_unfiltered_network)?;
        Ok(DockerRunner::new(self, project, project.describe().await?))
    }

    pub(super) async fn close(self) {
        let removed = self.loaded_images.remove(&[Kind::Image]).await;
        removed.log_failure("remove the baseline's images");
    }

    /// Gives the engine `image`, from sandkit's local names or else from its registry. Returns a caveat if there is one.
    async fn fetch_image(&self, image: &str) -> Result<Option<String>> {
        if lock(&self.fetched_images).iter().any(|fetched| fetched == image) {
            return Ok(None);
        }
        checked_image_reference(image).map_err(|error| error.with_fix("name the image with `sandkit images tag`"))?;
        let is_in_engine = stdout_of(&mut docker(["image", "inspect", "--format={{.Id}}", image]))
            .await
            .is_ok();
        let mut caveat = None;
        match (self.store_with(image).await, is_in_engine) {
            (Some(store), false) => {
                let folder = tempfile::tempdir().map_err(temp_folder_error)?;
                let archive = folder.path().join("image.tar");
                store.save_image(image, &archive).await?;
                stdout_of(docker(["load", "--quiet", "--input"]).arg(archive)).await?;
                self.loaded_images.add(Kind::Image, image);
            }
            (Some(_), true) => {
                caveat = Some(format!(
                    "It uses the engine's own {image}, and not the image that sandkit has under that name."
                ))
            }
            (None, false) => drop(stdout_of(&mut docker(["pull", "--quiet", image])).await?),
            (None, true) => {}
        }
        lock(&self.fetched_images).push(image.to_owned());
        Ok(caveat)
    }

    async fn store_with(&self, image: &str) -> Option<&Backend> {
        for store in &self.image_stores {
            // A reference with a digest is an error here, and is no local name.
            if let Ok(Some(_)) = store.named_image(image).await {
                return Some(store);
            }
        }
        None
    }
}

/// Refuses a spec that plain Docker would have to weaken or ignore.
fn check_spec(spec: &Spec, allows_unfiltered_network: bool) -> Result<()> {
    let refusal = |what: &str| Error::new(ErrorKind::Unsupported, format!("Docker's command line has no {what}"));
    if matches!(spec.get_network(), Network::Allow(_)) && !allows_unfiltered_network {
        return Err(refusal("allow-list").with_fix("give it Docker's ordinary network with --baseline unfiltered"));
    }
    let features = [
        (
            spec.get_min_isolation() > Some(Isolation::SharedKernel),
            "such `min_isolation`",
        ),
        (!spec.get_secrets().is_empty(), "secrets"),
        (spec.get_limits().disk.is_some(), "`disk` limit"),
        (
            spec.get_mounts().iter().any(|mount| mount.get_volume().is_some()),
            "access to sandkit's volumes",
        ),
    ];
    match features.into_iter().find(|(is_used, _)| *is_used) {
        Some((_, feature)) => Err(refusal(feature)),
        None => Ok(()),
    }
}

async fn describe_engine() -> Result<BTreeMap<String, String>> {
    let versions = stdout_of(&mut docker([
        "version",
        "--format={{.Client.Version}} {{.Server.Version}}",
    ]))
    .await?;
    let storage = stdout_of(&mut docker(["info", "--format={{.Driver}}"])).await?;
    let values = versions.split(' ').chain([storage.as_str()]).map(String::from);
    Ok(["client", "engine", "storage"]
        .map(String::from)
        .into_iter()
        .zip(values)
        .collect())
}
