//! Runs a task's project on one of sandkit's backends.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::join_all;
use sandkit_build::prune_cache_scope;
use sandkit_compose::{ComposeEvent, remove_volumes};
use sandkit_core::driver::async_trait;
use sandkit_core::{Backend, Capability, Command, Result, Sandbox, Spec};
use sandkit_support::{CleanupGuard, lock};

use super::definition::{MAX_OUTPUT, Script};
use super::project::{Project, outside_images};
use super::runner::{Runner, ScriptOutput};
use crate::check_failed;
use crate::report::Phase;
use crate::tasks::PhaseClock;

pub(super) struct SandkitRunner {
    backend: Backend,
    project_name: String,
    main_service: String,
    services: Option<sandkit_compose::Project>,
    notices: Arc<Mutex<Vec<String>>>,
    /// The backend's known differences from Docker.
    caveats: Vec<String>,
    /// Removes the builds and the volumes if the benchmark is interrupted.
    _clean_up: CleanupGuard,
}

impl SandkitRunner {
    pub(super) fn new(backend: &Backend, project: &Project<'_>) -> Self {
        let (owned_backend, name) = (backend.clone(), project.name.clone());
        let clean_up = async move {
            remove_builds(&owned_backend, &name).await?;
            remove_volumes(&owned_backend, &name).await.map(drop)
        };
        Self {
            backend: backend.clone(),
            project_name: project.name.clone(),
            main_service: project.task.environment.main_service.clone(),
            services: None,
            notices: Arc::default(),
            caveats: Vec::new(),
            _clean_up: CleanupGuard::new("remove a task's builds", clean_up),
        }
    }

    fn main_sandbox(&self) -> Result<&Sandbox> {
        let services = self.services.as_ref().ok_or_else(|| check_failed("no service runs"))?;
        services.service(&self.main_service)
    }

    /// With a single user, every command is root's already.
    fn has_several_users(&self) -> bool {
        self.backend.capabilities().supports(Capability::SeveralUsers)
    }
}

async fn remove_builds(backend: &Backend, cache_scope: &str) -> Result<()> {
    if backend.capabilities().supports(Capability::Commit) {
        prune_cache_scope(backend, cache_scope).await?;
    }
    Ok(())
}

#[async_trait]
impl Runner for SandkitRunner {
    async fn fetch_images(&mut self, project: &Project<'_>) -> Result<()> {
        self.backend
            .capabilities()
            .require(Capability::NativePrograms, "a task's folder")?;
        let services = project.describe().await?;
        if services.iter().any(|service| service.build().is_some()) {
            let required = self
                .backend
                .capabilities()
                .require(Capability::Commit, "a task's Dockerfile");
            required.map_err(|error| error.with_fix("give the backend a ready image with --image-for"))?;
        }
        for image in outside_images(&services).await? {
            // A start also unpacks the image, or loads it into an engine.
            self.backend.spawn(Spec::image(image)).await?.teardown().await?;
        }
        Ok(())
    }

    async fn start(&mut self, project: &Project<'_>, is_cold: bool, clock: &mut PhaseClock) -> Result<()> {
        let built_at = Arc::new(Mutex::new(Instant::now()));
        let shared_built_at = Arc::clone(&built_at);
        let notices = Arc::clone(&self.notices);
        let task_name = project.task.folder.name.clone();
        let compose = project.compose(is_cold).on_event(move |event| match event {
            ComposeEvent::ImagesReady => *lock(&shared_built_at) = Instant::now(),
            ComposeEvent::Notice(notice) => lock(&notices).push(format!("{task_name}: {notice}")),
            _ => {}
        });
        self.services = Some(compose.up(&self.backend).await?);
        clock.end_phase_at(Phase::Build, *lock(&built_at));
        let caveats = self.main_sandbox()?.caveats().iter();
        self.caveats = caveats.map(|caveat| format!("caveat {caveat}")).collect();
        Ok(())
    }

    async fn upload(&self, folder: &Path, guest_folder: &str) -> Result<()> {
        let mut files = self.main_sandbox()?.files();
        if self.has_several_users() {
            files = files.as_user("root");
        }
        files.upload_dir(folder, guest_folder).await.map(drop)
    }

    async fn run(&self, script: &Script) -> Result<ScriptOutput> {
        let mut command = Command::new("sh")
            .args(["-c", &script.line])
            .timeout(script.timeout)
            .output_cap(MAX_OUTPUT);
        for (name, value) in &script.env {
            command = command.env(name, value);
        }
        if let Some(user) = &script.user
            && (user != "root" || self.has_several_users())
        {
            command = command.user(user);
        }
        let output = self.main_sandbox()?.exec(command).await?;
        Ok(ScriptOutput {
            outcome: output.outcome,
            stdout: output.stdout_text().into_owned(),
            stderr: output.stderr_text().into_owned(),
        })
    }

    async fn tear_down(&mut self) -> Result<()> {
        if let Some(project) = self.services.take() {
            let teardowns = join_all(project.services().values().map(Sandbox::teardown)).await;
            teardowns.into_iter().collect::<Result<()>>()?;
        }
        remove_volumes(&self.backend, &self.project_name).await.map(drop)
    }

    async fn remove_builds(&mut self) -> Result<()> {
        remove_builds(&self.backend, &self.project_name).await
    }

    fn take_caveats(&mut self, has_failed: bool) -> Vec<String> {
        let mut caveats = std::mem::take(&mut *lock(&self.notices));
        if has_failed {
            caveats.append(&mut self.caveats);
        }
        caveats
    }
}
