//! Runs a client's build: finds its base, builds the image, tries the start command, and tags the result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkit_build::{Build, BuildEvent};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Network};
use sandkit_e2b_protocol::templates::{FailureReason, Recipe};

use super::catalogue::FinishedBuild;
use super::dockerfile::{self, BASE_PLACEHOLDER, BadStep, Dockerfile, NEWLINE_ARG};
use super::{BuildJob, StartCommand, Template, TemplateTraits};
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::keys::Tenant;
use crate::manager::{SandboxManager, now};

const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);
/// A start that takes longer than this earns a warning.
const SLOW_START: Duration = Duration::from_secs(5);
const IMAGE_REPOSITORY: &str = "localhost/sandkit-template";
const BASE_STEP: &str = "base";
const LAST_STEP: &str = "finalize";

type Built<T> = Result<T, FailureReason>;

fn failed_at<E: Into<Failure>>(step: &str) -> impl Fn(E) -> FailureReason {
    move |failure| FailureReason {
        message: failure.into().into_message(),
        step: step.to_owned(),
    }
}

fn cache_scope(tenant: &Tenant) -> String {
    format!("gateway-{}", tenant.short_name())
}

impl SandboxManager {
    /// Deletes the tenant's cached steps if the tenant has no template left.
    pub(crate) async fn prune_unused_cache(&self, tenant: &Tenant) -> ApiResult<()> {
        let _no_new_build = self.builds.lock_requests(tenant).await;
        if self.catalogue.names(tenant).await.is_empty() && self.builds.unfinished_templates(tenant).is_empty() {
            sandkit_build::prune_cache_scope(&self.settings.backend, &cache_scope(tenant)).await?;
        }
        Ok(())
    }

    /// Reports to `job`. A build that fails leaves no image.
    pub(crate) async fn run_build(self: Arc<Self>, job: Arc<BuildJob>, recipe: Recipe) {
        let image = format!("{IMAGE_REPOSITORY}:{}", job.id);
        let interrupted = |why: &str| Err(failed_at(LAST_STEP)(Failure::unavailable(why)));
        let built = tokio::select! {
            built = self.build_and_try(&job, recipe, &image) => built,
            () = tokio::time::sleep(BUILD_TIMEOUT) => interrupted("the build is over the limit of an hour"),
            () = self.shutdown_token.cancelled() => interrupted("the server is shutting down"),
        };
        let stored = async {
            let build = FinishedBuild {
                id: job.id.clone(),
                image: image.clone(),
                traits: built?,
                tagged_at: now(),
            };
            let added = self.catalogue.add_build(&self.store, &job, &build).await;
            added.map_err(failed_at(LAST_STEP))
        };
        let (unused_images, outcome) = match stored.await {
            Ok(replaced_images) => (replaced_images, Ok(())),
            Err(reason) => (vec![image.clone()], Err(reason)),
        };
        tracing::debug!(build = %job.id, has_succeeded = outcome.is_ok(), "a template's build has ended");
        self.remove_images(unused_images).await;
        job.finish(outcome);
    }

    async fn build_and_try(&self, job: &Arc<BuildJob>, recipe: Recipe, image: &str) -> Built<TemplateTraits> {
        for (number, step) in (1_usize..).zip(&recipe.steps) {
            refuse_unknown_options(&step.unknown_fields).map_err(failed_at(&number.to_string()))?;
        }
        let base = self.find_base(job, &recipe).await.map_err(failed_at(BASE_STEP))?;
        self.build_image(job, &recipe, &base, image).await?;
        let mut traits = TemplateTraits {
            size: job.size,
            ..base.traits
        };
        if recipe.start_cmd.is_some() || recipe.ready_cmd.is_some() {
            let details = self.settings.backend.inspect_image(image).await;
            let config = details.map_err(failed_at(LAST_STEP))?.config;
            traits.start = Some(StartCommand {
                start: recipe.start_cmd,
                ready: recipe.ready_cmd,
                user: config.user,
                cwd: Some(config.workdir).filter(|folder| !folder.is_empty()),
            });
        }
        let template = Template {
            image: Some(image.to_owned()),
            builder: Some(job.tenant.clone()),
            traits,
        };
        self.try_built_template(job, &template)
            .await
            .map_err(failed_at(LAST_STEP))?;
        Ok(template.traits)
    }

    async fn build_image(&self, job: &Arc<BuildJob>, recipe: &Recipe, base: &Template, image: &str) -> Built<()> {
        let no_image = || Failure::invalid("the base template has no image: start the server with --template");
        let base_image = base
            .image
            .as_deref()
            .ok_or_else(no_image)
            .map_err(failed_at(BASE_STEP))?;
        job.log("info", "Finding the base image".into());
        let details = self.settings.backend.inspect_image(base_image).await;
        let config = details.map_err(failed_at(BASE_STEP))?.config;
        let links = self.check_uploads(job, recipe).await?;
        let dockerfile = Dockerfile::translate(&config, base.builder.is_some(), &recipe.steps, links);
        let dockerfile = dockerfile.map_err(|BadStep(number, message)| FailureReason {
            message,
            step: number.to_string(),
        });
        let dockerfile = Arc::new(dockerfile?);
        for warning in &dockerfile.warnings {
            job.log("warn", warning.clone());
        }
        let text = dockerfile.text();
        let file = blocking(move || {
            let file = tempfile::NamedTempFile::new().and_then(|file| std::fs::write(&file, text).map(|()| file));
            file.map_err(|cause| Error::io("cannot write a Dockerfile", cause))
        });
        let file = file.await.map_err(failed_at(BASE_STEP))?;
        let context = self
            .uploads
            .folder_of(&job.tenant)
            .await
            .map_err(failed_at(BASE_STEP))?;
        let build = Build::new(context)
            .file(file.path())
            .replace_image(BASE_PLACEHOLDER, base_image)
            .on_event(log_events(job, recipe, &dockerfile));
        let built = self
            .with_build_options(build, job, recipe)
            .run(&self.settings.backend, image)
            .await;
        built
            .map(drop)
            .map_err(|error| self.blame_step(&error, &dockerfile, file.path()))
    }

    /// Checks that each step's files are there. Returns the steps that copy a link, with what each link points to.
    async fn check_uploads(&self, job: &BuildJob, recipe: &Recipe) -> Built<HashMap<usize, String>> {
        let mut links = HashMap::new();
        for (number, step) in (1_usize..).zip(&recipe.steps) {
            let (Some(hash), Some(source)) = (&step.files_hash, step.args.first()) else {
                continue;
            };
            let step_name = number.to_string();
            if !self
                .uploads
                .has(&job.tenant, hash)
                .await
                .map_err(failed_at(&step_name))?
            {
                return Err(failed_at(&step_name)(Failure::invalid(
                    "the step's files have not been uploaded",
                )));
            }
            let target = self.uploads.link_target(&job.tenant, hash, source).await;
            links.extend(target.map(|target| (number, target)));
        }
        Ok(links)
    }

    fn with_build_options(&self, build: Build, job: &BuildJob, recipe: &Recipe) -> Build {
        let mut build = build
            .cache_scope(cache_scope(&job.tenant))
            .network(self.settings.default_network());
        let is_multiline = |arg: &String| arg.contains('\n');
        if recipe
            .steps
            .iter()
            .any(|step| step.kind != "RUN" && step.args.iter().any(is_multiline))
        {
            build = build.arg(NEWLINE_ARG, "\n");
        }
        // The builder cannot skip the cache from one step on, so the earlier steps run again too.
        if recipe.force || recipe.steps.iter().any(|step| step.force) {
            build = build.no_cache();
        }
        let limits = job.size.within(&self.settings.limits);
        build = limits.memory.into_iter().fold(build, Build::memory);
        build = limits.cpus.into_iter().fold(build, Build::cpus);
        build = limits.pids.into_iter().fold(build, Build::pids);
        limits.disk.into_iter().fold(build, Build::disk)
    }

    /// The builder's errors start with a line of the Dockerfile, which the client has never seen.
    fn blame_step(&self, error: &Error, dockerfile: &Dockerfile, path: &std::path::Path) -> FailureReason {
        let place = error.message().strip_prefix(&format!("{}:", path.display()));
        let (line, message) = place
            .and_then(|rest| rest.split_once(": "))
            .unwrap_or(("", error.message()));
        let fix = match error.fix() {
            Some(_) if error.kind() == ErrorKind::BuildFailed && self.settings.default_network() == Network::None => {
                "\nfix: this server's builds have no network: start it with --internet or --allow HOST".to_owned()
            }
            fix => fix.map(|fix| format!("\nfix: {fix}")).unwrap_or_default(),
        };
        let step = match dockerfile.step_on(line.parse().unwrap_or(0)) {
            0 => BASE_STEP.to_owned(),
            number => number.to_string(),
        };
        FailureReason {
            message: format!("{message}{fix}"),
            step,
        }
    }

    /// Starts one sandbox, so that a start command that fails does so in the build.
    async fn try_built_template(&self, job: &BuildJob, template: &Template) -> ApiResult<()> {
        job.log("info", "Starting a sandbox to try the template".into());
        let started = Instant::now();
        self.try_template(template).await?;
        let elapsed = started.elapsed();
        if elapsed > SLOW_START && template.traits.start.is_some() {
            let warning = format!(
                "Each sandbox runs the start and ready commands again, which took {} s. \
                 A ready command that checks the service, or the server's --pool, shortens that wait.",
                elapsed.as_secs()
            );
            job.log("warn", warning);
        }
        Ok(())
    }
}

fn log_events(
    job: &Arc<BuildJob>,
    recipe: &Recipe,
    dockerfile: &Arc<Dockerfile>,
) -> impl Fn(BuildEvent<'_>) + Send + Sync + 'static {
    let job = Arc::clone(job);
    let dockerfile = Arc::clone(dockerfile);
    let descriptions: Vec<_> = recipe.steps.iter().map(dockerfile::describe).collect();
    move |event| match event {
        BuildEvent::Step { line, is_cached, .. } => {
            let text = match dockerfile.step_on(line) {
                0 => "Adding the user `user`".to_owned(),
                number => format!("[{number}/{}] {}", descriptions.len(), descriptions[number - 1]),
            };
            job.log("info", if is_cached { format!("{text} (cached)") } else { text });
        }
        BuildEvent::Output(data) => job.log_output(data),
        BuildEvent::Notice(text) => job.log("warn", text.to_owned()),
        _ => {}
    }
}
