//! The baseline of a task folder: the same steps through Docker's own command line, in the quickest plain way.
//!
//! It builds with BuildKit, starts containers with `docker run` since `docker compose` only adds time, asks a health
//! check at sandkit's pace, copies each tree in one call, and ends with `docker rm --force`.

mod arguments;
mod leftovers;
mod program;
mod runner;
mod vetting;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Mutex;

use leftovers::{Kind, Leftovers};
use program::{docker, stdout_of};
use runner::DockerRunner;
use sandkit_core::internal::checked_image_reference;
use sandkit_core::{Backend, Capability, Error, ImageConfig, Network, Result};
use sandkit_support::{LogFailure, lock};
use vetting::{check_spec, refusal};

use super::project::Project;
use crate::report::BackendResults;
use crate::{Bench, Contender, check_failed, invalid_input, temp_folder_error};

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
    /// Adds the engine's details and caveats to `results`.
    pub(super) async fn open(bench: &Bench, contenders: &[Contender], results: &mut BackendResults) -> Result<Self> {
        let allows_unfiltered_network = bench.baseline == Some(Baseline::Unfiltered);
        check_spec(&bench.spec, allows_unfiltered_network)?;
        results.details = describe_engine().await?;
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
        Ok(Self {
            has_buildkit,
            allows_unfiltered_network,
            image_stores: backends
                .filter(|backend| backend.capabilities().supports(Capability::Commit))
                .collect(),
            loaded_images: Leftovers::new(),
            fetched_images: Mutex::default(),
        })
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
                self.loaded_images.add(Kind::Image, image);
                stdout_of(docker(["load", "--quiet", "--input"]).arg(archive)).await?;
            }
            (Some(_), true) => {
                caveat = Some(format!(
                    "It uses the engine's own {image}, and not the image that sandkit has under that name."
                ))
            }
            (None, false) => drop(stdout_of(&mut docker(["pull", "--quiet", image])).await?),
            (None, true) => {}
        }
        // Docker would run those instructions, which nothing has checked.
        if !read_image_config(image).await?.on_build.is_empty() {
            return Err(refusal("an image with ONBUILD"));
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

async fn read_image_config(image: &str) -> Result<ImageConfig> {
    let json = stdout_of(&mut docker(["image", "inspect", "--format={{json .Config}}", image])).await?;
    let config = serde_json::from_str::<sandkit_image::Config>(&json);
    config
        .map(ImageConfig::from)
        .map_err(|cause| check_failed(format!("cannot read the configuration of {image}: {cause}")))
}
