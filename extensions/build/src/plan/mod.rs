//! Works out every step of a build, and each stage's configuration, before the first step runs.

mod copy_step;
mod outline;
mod run_step;
mod stage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandkit_core::internal::blocking;
use sandkit_core::{Backend, Capability, ImageConfig, ImageDetails, Result};

pub(crate) use self::copy_step::{CopyStep, Sources};
pub(crate) use self::outline::{Base, Outline};
pub(crate) use self::run_step::{CacheMount, MountOwner, RunStep, SecretMount};
use self::stage::StagePlanner;
use crate::context::Context;
use crate::dockerfile::{Dockerfile, Instruction, Origin, excerpt, unsupported};
use crate::{Build, BuildEvent};

pub(crate) struct Plan {
    pub(crate) context: Arc<Context>,
    /// Each stage after all that it needs. The target is last.
    pub(crate) stages: Vec<StagePlan>,
    /// The images that `FROM` and `COPY --from` name.
    pub(crate) images: BTreeMap<String, ImageDetails>,
}

pub(crate) struct StagePlan {
    /// The stage's index in the Dockerfile.
    pub(crate) index: usize,
    pub(crate) origin: Origin,
    pub(crate) base: Base,
    pub(crate) steps: Vec<(Origin, Step)>,
    pub(crate) config: ImageConfig,
    /// The variables and arguments that a stage which starts from this one has.
    variables: crate::dockerfile::expand::Variables,
}

/// An instruction that changes files.
pub(crate) enum Step {
    Run(RunStep),
    Copy(CopyStep),
    /// Makes the folder if it is missing, for the user if one is set.
    Workdir {
        path: String,
        user: Option<String>,
    },
}

impl Step {
    /// Text that differs whenever the step would do something else to the same files.
    pub(crate) fn fingerprint(&self) -> String {
        match self {
            Self::Run(run) => run.fingerprint(),
            Self::Copy(copy) => copy.fingerprint(),
            Self::Workdir { path, user } => serde_json::json!(["workdir", path, user]).to_string(),
        }
    }

    fn check_against(&self, backend: &Backend) -> Result<()> {
        let (user, has_cache_mount) = match self {
            Self::Run(run) => (&run.user, !run.caches.is_empty()),
            Self::Copy(copy) => (&copy.owner, false),
            Self::Workdir { user, .. } => (user, false),
        };
        if user
            .as_ref()
            .is_some_and(|user| user.split(':').any(|part| part != "root" && part != "0"))
        {
            backend
                .capabilities()
                .require(Capability::SeveralUsers, "a user other than root")?;
        }
        if has_cache_mount {
            backend
                .capabilities()
                .require(Capability::Mounts, "`--mount=type=cache`")?;
        }
        Ok(())
    }
}

/// Pulls the images that are missing, and reads the files that the steps copy from the context.
pub(crate) async fn make(
    build: &Build,
    backend: &Backend,
    dockerfile: &Dockerfile,
    mut outline: Outline,
) -> Result<Plan> {
    let (folder, file) = (build.context.clone(), dockerfile.path.clone());
    let mut plan = Plan {
        context: blocking(move || Context::open(&folder, &file)).await?.into(),
        stages: Vec::new(),
        images: BTreeMap::new(),
    };
    for (index, base) in std::mem::take(&mut outline.stages) {
        let stage = &dockerfile.stages[index];
        let (config, variables) = match plan.stages.iter().find(|earlier| Base::Stage(earlier.index) == base) {
            Some(parent) => (parent.config.clone(), parent.variables.clone()),
            None => {
                let config = plan
                    .starting_config(build, backend, &base)
                    .await
                    .map_err(|error| stage.origin.blame(error))?;
                let variables = config.env.iter().cloned().collect();
                (config, variables)
            }
        };
        let inherited_bytes = serde_json::json!([config, variables]).to_string().len();
        outline
            .expander
            .spend(inherited_bytes)
            .map_err(|error| stage.origin.blame(error))?;
        let mut planner = StagePlanner::new(build, &mut outline, config, variables);
        let mut steps = Vec::new();
        for (origin, instruction) in &stage.instructions {
            let step = async {
                let source = outline::copy_source_or_refusal(dockerfile, instruction)?;
                if let Some(Base::Image(name)) = &source {
                    plan.inspect(build, backend, name).await?;
                }
                let step = planner.apply(instruction, source, &plan.context).await?;
                step.iter().try_for_each(|step| step.check_against(backend))?;
                Ok(step)
            };
            steps.extend(
                step.await
                    .map_err(|error| origin.blame(error))?
                    .map(|step| (origin.clone(), step)),
            );
        }
        plan.stages.push(StagePlan {
            index,
            origin: stage.origin.clone(),
            base,
            steps,
            config: planner.config,
            variables: planner.variables,
        });
    }
    report_unused_arguments(build, dockerfile, &outline);
    Ok(plan)
}

impl Plan {
    async fn inspect(&mut self, build: &Build, backend: &Backend, name: &str) -> Result<&ImageDetails> {
        if !self.images.contains_key(name) {
            self.images
                .insert(name.to_owned(), backend.inspect_image(build.image_for(name)).await?);
        }
        Ok(&self.images[name])
    }

    async fn starting_config(&mut self, build: &Build, backend: &Backend, base: &Base) -> Result<ImageConfig> {
        let Base::Image(name) = base else {
            return Ok(ImageConfig::default());
        };
        let config = &self.inspect(build, backend, name).await?.config;
        if !config.on_build.is_empty() {
            return Err(unsupported(
                &format!("the ONBUILD in `{name}`"),
                "start from an image that has none",
            ));
        }
        Ok(config.clone())
    }
}

fn report_unused_arguments(build: &Build, dockerfile: &Dockerfile, outline: &Outline) {
    let in_stages = dockerfile.stages.iter().flat_map(|stage| &stage.instructions);
    let in_stages = in_stages.filter_map(|(_, instruction)| match instruction {
        Instruction::Arg(arguments) => Some(arguments),
        _ => None,
    });
    let declared: BTreeSet<_> = in_stages.flatten().map(|argument| &argument.name).collect();
    for name in build.args.keys() {
        if !declared.contains(name)
            && !outline.global_arguments.contains_key(name)
            && !run_step::is_proxy_argument(name)
        {
            build.report(BuildEvent::Notice(&format!(
                "the Dockerfile has no ARG {}",
                excerpt(name)
            )));
        }
    }
}
