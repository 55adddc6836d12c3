//! Turns a task's environment into a compose project that is fresh for each run.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_compose::Compose;
use sandkit_compose::harness::{Harness, ServiceDescription};
use sandkit_core::internal::random;
use sandkit_core::{Error, Result, Spec};
use serde_json::json;
use tempfile::TempDir;

use super::definition::Definition;
use super::staging::{copy_tree, private_temp_folder};
use crate::temp_folder_error;

/// The compose file that stands for the layout's own harness.
const DEFAULT_FILE: &str = "defaults/task-settings";
/// What a sandbox's lifetime allows beyond the task's own time limits.
const LIFETIME_MARGIN: Duration = Duration::from_secs(600);

/// One runner's project of one task.
pub(super) struct Project<'a> {
    pub(super) task: &'a Definition,
    /// Names the group, its volumes and the build cache's scope. No other project has this name.
    pub(super) name: String,
    harness: Harness,
    /// Whether the runner can mount a folder of the host.
    has_host_mounts: bool,
    /// Whether the project runs from a copy of the task's folder.
    is_copied: bool,
    scratch: TempDir,
}

impl<'a> Project<'a> {
    /// `image` takes the place of the main service's own. Blocks at times.
    pub(super) async fn new(
        task: &'a Definition,
        spec: &Spec,
        image: Option<String>,
        has_host_mounts: bool,
    ) -> Result<Self> {
        let name = format!("sandkit-bench-{:016x}", u64::from_le_bytes(random()?));
        let environment = &task.environment;
        let mut services_spec = spec.clone().network(environment.network.clone());
        let needed_lifetime = task.solution.script.timeout + task.tests.script.timeout + LIFETIME_MARGIN;
        if !spec.sets_lifetime() && needed_lifetime > spec.get_lifetime() {
            services_spec = services_spec.lifetime(needed_lifetime);
        }
        let mut project = Self {
            task,
            harness: Harness {
                spec: services_spec,
                main_service: environment.main_service.clone(),
                build_network: spec.get_network(),
                cache_scope: name.clone(),
                replaced_images: image
                    .map(|image| (environment.main_service.clone(), image))
                    .into_iter()
                    .collect(),
                ..Harness::default()
            },
            name,
            has_host_mounts,
            is_copied: false,
            scratch: private_temp_folder()?,
        };
        project.write_default_file()?;
        // Through such a mount a run could change the user's files, and what the next run starts from.
        let is_in_task = |path: &Path| path.starts_with(&task.folder.path);
        let services = project.describe().await?;
        let mut mounts = services.iter().flat_map(|service| service.spec.get_mounts());
        project.is_copied = mounts.any(|mount| mount.is_host_path() && mount.is_writable() && is_in_task(mount.host()));
        project.reset()?;
        Ok(project)
    }

    pub(super) fn harness(&self) -> &Harness {
        &self.harness
    }

    pub(super) async fn describe(&self) -> Result<Vec<ServiceDescription>> {
        self.compose(false).describe().await
    }

    pub(super) fn compose(&self, is_cold: bool) -> Compose {
        let environment = &self.task.environment;
        let mut compose = Compose::new(self.default_file())
            .group(&self.name)
            .no_ports()
            .allow_path(self.located(&self.task.folder.path))
            .allow_path(self.run_folder());
        if let Some(file) = &environment.compose_file {
            compose = compose.override_with(self.located(file));
        }
        for (name, value) in self.harness.spec.get_env() {
            compose = compose.variable(name, value);
        }
        for (name, value) in &environment.variables {
            compose = compose.variable(name, value);
        }
        for name in environment.log_variables {
            let source = if self.has_host_mounts {
                self.run_folder().join(name).to_string_lossy().into_owned()
            } else {
                name.to_lowercase()
            };
            compose = compose.variable(*name, source);
        }
        compose.for_harness(Harness {
            project_folder: self.located(&environment.project_folder),
            skips_cache: is_cold,
            ..self.harness.clone()
        })
    }

    /// Removes all that an earlier run has written on the host. Blocks.
    pub(super) fn reset(&self) -> Result<()> {
        let folder = self.run_folder();
        // A service's other users may own files here, which an ordinary user cannot remove but can move aside.
        if folder.exists() && fs::remove_dir_all(&folder).is_err() {
            let aside = tempfile::tempdir_in(self.scratch.path()).map_err(temp_folder_error)?;
            fs::rename(&folder, aside.keep()).map_err(temp_folder_error)?;
        }
        for name in self.task.environment.log_variables {
            let logs = folder.join(name);
            fs::create_dir_all(&logs)
                .and_then(|()| fs::set_permissions(&logs, fs::Permissions::from_mode(0o777)))
                .map_err(temp_folder_error)?;
        }
        if self.is_copied {
            copy_tree(&self.task.folder.path, &self.located(&self.task.folder.path))?;
        }
        Ok(())
    }

    fn write_default_file(&self) -> Result<()> {
        let environment = &self.task.environment;
        let mut document = json!({"services": environment.default_services});
        if !self.has_host_mounts {
            for name in environment.log_variables {
                document["volumes"][name.to_lowercase()] = json!({});
            }
        }
        // JSON is YAML. A compose file writes a plain `$` twice.
        let text = document.to_string().replace('$', "$$");
        let file = self.default_file();
        fs::create_dir(file.parent().unwrap_or(&file))
            .and_then(|()| fs::write(&file, text))
            .map_err(temp_folder_error)
    }

    fn default_file(&self) -> PathBuf {
        self.scratch.path().join(DEFAULT_FILE)
    }

    fn run_folder(&self) -> PathBuf {
        self.scratch.path().join("run")
    }

    /// Where this project finds `path` of the task's folder.
    fn located(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(&self.task.folder.path) {
            Ok(relative) if self.is_copied => self.run_folder().join("task").join(relative),
            _ => path.to_owned(),
        }
    }
}

/// The images that the services run or that their builds start from, but for those that a service builds.
pub(super) async fn outside_images(services: &[ServiceDescription]) -> Result<BTreeSet<String>> {
    let mut images = BTreeSet::new();
    for service in services {
        match service.build() {
            Some(build) => images.extend(build.to_build().base_images().await?),
            None => images.extend(service.image().map(String::from)),
        }
    }
    let built = services.iter().filter(|service| service.build().is_some());
    for name in built.filter_map(ServiceDescription::image) {
        images.remove(name);
    }
    Ok(images)
}

/// A copy of `error` that does not start with a place in the generated compose file, which the user never sees.
pub(super) fn without_generated_place(error: &Error) -> Error {
    let place = format!("{DEFAULT_FILE}:1: ");
    let text = error.to_string();
    let text = text.split_once(&place).map_or(&*text, |(_, rest)| rest);
    Error::new(error.kind(), text)
}
