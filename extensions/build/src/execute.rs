//! Carries a plan out, stage by stage, and stores the image.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Backend, Capability, Error, ErrorKind, ImageConfig, Result, SnapshotId};
use serde_json::json;

use crate::cache::{self, Cache, Slot};
use crate::dockerfile::Origin;
use crate::guest_files::{self, Owner};
use crate::plan::{Base, CopyStep, Plan, Sources, StagePlan, Step};
use crate::stage_sandbox::{StageSandbox, State};
use crate::{Build, BuildEvent, BuildReport, copy, run};

struct Execution<'a> {
    build: &'a Build,
    backend: &'a Backend,
    plan: &'a Plan,
    cache: Cache,
    /// The stages that are complete, and the images that steps copy from.
    sources: BTreeMap<Base, StageSandbox<'a>>,
    report: BuildReport,
}

pub(crate) async fn build(build: &Build, backend: &Backend, plan: &Plan, name: &str) -> Result<BuildReport> {
    let mut execution = Execution {
        build,
        backend,
        plan,
        cache: Cache::open(backend).await?,
        sources: BTreeMap::new(),
        report: BuildReport {
            name: name.to_owned(),
            image_id: String::new(),
            steps: 0,
            cached_steps: 0,
        },
    };
    let outcome = execution.build_stages().await;
    join_all(execution.sources.values_mut().map(StageSandbox::stop)).await;
    outcome.map(|()| execution.report)
}

impl<'a> Execution<'a> {
    async fn build_stages(&mut self) -> Result<()> {
        for (position, plan) in self.plan.stages.iter().enumerate() {
            let state = self.source(&plan.base).await?.state.clone();
            let mut stage = StageSandbox::new(self.backend, self.build, state);
            let is_target = position + 1 == self.plan.stages.len();
            let outcome = self.build_stage(plan, &mut stage, is_target).await;
            self.sources.insert(Base::Stage(plan.index), stage);
            outcome?;
        }
        Ok(())
    }

    async fn build_stage(&mut self, plan: &StagePlan, stage: &mut StageSandbox<'a>, is_target: bool) -> Result<()> {
        for (origin, step) in &plan.steps {
            self.take_step(origin, step, stage)
                .await
                .map_err(|error| origin.blame(error))?;
        }
        for path in &stage.left_out {
            let notice = format!("{path} is a socket, a pipe or a device, which the image will not have");
            self.build.report(BuildEvent::Notice(&notice));
        }
        if is_target {
            let mut config = plan.config.clone();
            config.labels.extend(self.build.labels.clone());
            self.report.image_id = self
                .store_image(stage, config)
                .await
                .map_err(|error| plan.origin.blame(error))?;
        }
        Ok(())
    }

    async fn source(&mut self, base: &Base) -> Result<&mut StageSandbox<'a>> {
        let state = match base {
            _ if self.sources.contains_key(base) => None,
            Base::Image(name) => Some(State::Image {
                name: self.build.image_for(name).to_owned(),
                id: self.plan.images.get(name).map(|image| image.id.clone()),
            }),
            Base::Scratch => Some(State::Image {
                name: cache::scratch_image(self.backend).await?,
                id: None,
            }),
            Base::Stage(_) => None,
        };
        self.sources
            .extend(state.map(|state| (base.clone(), StageSandbox::new(self.backend, self.build, state))));
        self.sources
            .get_mut(base)
            .ok_or_else(|| Error::new(ErrorKind::Other, "a stage was needed before it was built"))
    }

    /// A build that meets a step on which another works waits for that build's result.
    async fn take_step(&mut self, origin: &Origin, step: &Step, stage: &mut StageSandbox<'a>) -> Result<()> {
        let source_key = match copy_source(step) {
            Some(base) => Some(self.source(base).await?.state.key().to_owned()),
            None => None,
        };
        let key = json!([
            self.kind_of_sandbox(),
            stage.state.key(),
            source_key,
            step.fingerprint()
        ]);
        let scope = self.build.cache_scope.as_deref().unwrap_or_default();
        let slot = self.cache.slot(&format!("{key}{scope}")).await?;
        let cached = self.find_cached(&slot).await?;
        self.report.steps += 1;
        self.build.report(BuildEvent::Step {
            number: self.report.steps,
            total: self.plan.stages.iter().map(|stage| stage.steps.len()).sum(),
            line: origin.line,
            text: &origin.text,
            is_cached: cached.is_some(),
        });
        match cached {
            Some(id) => {
                self.report.cached_steps += 1;
                stage.skip_to(id).await;
                Ok(())
            }
            None => slot.write(self.perform(origin, step, stage).await?.as_str()).await,
        }
    }

    /// What a snapshot would pass on to a sandbox, or could not be restored without.
    fn kind_of_sandbox(&self) -> serde_json::Value {
        let has_several_users = self.backend.capabilities().supports(Capability::SeveralUsers);
        let spec = &self.build.spec;
        json!([
            self.backend.name(),
            has_several_users,
            spec.get_limits(),
            spec.get_secrets()
        ])
    }

    async fn find_cached(&self, slot: &Slot) -> Result<Option<SnapshotId>> {
        let id = slot.read().await.and_then(|text| text.parse().ok());
        match id.filter(|_| self.build.uses_cache) {
            Some(id) => Ok(none_if_not_found(self.backend.find_snapshot(&id).await)?.map(|snapshot| snapshot.id)),
            None => Ok(None),
        }
    }

    async fn perform(&mut self, origin: &Origin, step: &Step, stage: &mut StageSandbox<'a>) -> Result<SnapshotId> {
        match step {
            Step::Run(run) => return run::perform(self.build, &self.cache, origin, run, stage).await,
            Step::Copy(copy) => {
                let source = match copy_source(step) {
                    Some(base) => Some(self.source(base).await?.get().await?),
                    None => None,
                };
                copy::perform(copy, &self.plan.context, source.as_ref(), &stage.get().await?).await?;
            }
            Step::Workdir { path, user } => {
                let sandbox = stage.get().await?;
                let owner = match user {
                    Some(name) => Owner::look_up(&sandbox, name).await?,
                    None => Owner::default(),
                };
                let path = sandbox.files().real_path(path).await?;
                guest_files::make_folder(&sandbox, &path, owner).await?;
                // This refuses a path that is a file.
                sandbox.files().mkdir(path).await?;
            }
        }
        stage.save().await
    }

    /// Returns the image's id. Leaves alone an image that has the name, the files and the configuration already.
    async fn store_image(&self, stage: &mut StageSandbox<'a>, config: ImageConfig) -> Result<String> {
        let name = &self.report.name;
        let key = json!([self.kind_of_sandbox(), stage.state.key(), name, config]);
        let slot = self.cache.slot(&key.to_string()).await?;
        if let Some(image) = self.backend.named_image(name).await?
            && image.config == config
            && slot.read().await.as_ref() == Some(&image.id)
        {
            return Ok(image.id);
        }
        stage.get().await?.commit_with(name, config).await?;
        let image = self.backend.named_image(name).await?;
        let image = image.ok_or_else(|| {
            Error::new(
                ErrorKind::ImageNotFound,
                format!("`{name}` was removed as soon as it was built"),
            )
        })?;
        slot.write(&image.id).await?;
        Ok(image.id)
    }
}

fn copy_source(step: &Step) -> Option<&Base> {
    match step {
        Step::Copy(CopyStep {
            sources: Sources::Other(base, _),
            ..
        }) => Some(base),
        _ => None,
    }
}
