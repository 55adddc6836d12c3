//! Tasks in the layout of Harbor or Terminal-Bench: an environment, a reference solution, and tests that give a verdict.
//!
//! 1. `find` finds the folders, and `harbor` or `terminal_bench` reads each into a `definition`.
//! 2. Each backend, and the baseline, gets a `project` of its own and a `runner`: `sandkit_runner` or `docker_cli`.
//! 3. In `turns`, they take turns at a `trial`, which uploads what `staging` has laid out, and ends in a `grade`.
//! 4. Each one's `attempts` add up to a verdict.

mod attempts;
mod definition;
mod docker_cli;
mod find;
mod grade;
mod harbor;
mod project;
mod runner;
mod sandkit_runner;
mod staging;
mod terminal_bench;
mod trial;
mod turns;

use definition::Definition;
pub use docker_cli::Baseline;
use docker_cli::DockerCli;
pub(super) use find::{TaskFolder, find};
use project::{Project, without_generated_place};
use sandkit_core::{Error, Result};
use turns::TaskTurns;

use super::{Case, Task};
use crate::report::{BASELINE_NAME, BackendResults};
use crate::{Bench, Contender, invalid_input};

/// Refuses the settings that would have no effect on the tasks at hand.
pub(super) fn validate(bench: &Bench) -> Result<()> {
    if !bench.tasks.iter().any(Task::is_folder) {
        let options = [
            ("`baseline`", bench.baseline.is_some()),
            ("`logs`", bench.log_folder.is_some()),
            ("an image for the baseline", bench.images.contains_key(BASELINE_NAME)),
            ("the case `unsolved`", bench.cases.contains(&Case::Unsolved)),
        ];
        return match options.into_iter().find(|(_, is_set)| *is_set) {
            Some((option, _)) => Err(invalid_input(format!("{option} needs a task that is a folder"))),
            None => Ok(()),
        };
    }
    if let Some(folder) = &bench.log_folder {
        let made = std::fs::create_dir_all(folder);
        made.map_err(|cause| Error::io(format_args!("cannot make {}", folder.display()), cause))?;
    }
    let spec = &bench.spec;
    if spec.get_image().is_some() && !bench.needs_image() {
        let error = invalid_input("a task's folder has its own environment, so `image` would have no effect");
        return Err(error.with_fix("leave out --image, or replace the environment with --image-for BACKEND=IMAGE"));
    }
    let options = [
        ("group", spec.get_group().is_some()),
        ("hostname", spec.get_hostname().is_some()),
        ("run_entrypoint", spec.runs_entrypoint()),
        ("snapshot", spec.get_origin().is_some()),
        ("after_restore", spec.get_after_restore().is_some()),
    ];
    match options.into_iter().find(|(_, is_set)| *is_set) {
        Some((option, _)) => Err(invalid_input(format!(
            "a task's folder starts its own services, so it takes no `{option}`"
        ))),
        None => Ok(()),
    }
}

/// The task folders of one benchmark, each with its name, and its definition or the reason why it has none.
pub(super) struct FolderSuite(Vec<(String, Result<Definition>)>);

impl FolderSuite {
    /// A task that cannot be read does not stop the others. If no task can be read, the first one's error is returned.
    pub(super) async fn load(bench: &Bench, folders: Vec<TaskFolder>) -> Result<Self> {
        let mut tasks = Vec::new();
        for folder in folders {
            tasks.push((folder.name.clone(), load_task(folder, bench).await));
        }
        if tasks.iter().all(|(_, task)| task.is_err())
            && let Some((_, Err(error))) = tasks.drain(..).next()
        {
            return Err(without_generated_place(&error));
        }
        Ok(Self(tasks))
    }

    /// Returns the baseline's results, unless the benchmark has no baseline.
    pub(super) async fn measure(self, bench: &Bench, contenders: &mut [Contender]) -> Option<BackendResults> {
        if self.0.is_empty() {
            return None;
        }
        let mut baseline_results = BackendResults::for_baseline(bench.images.get(BASELINE_NAME));
        let wants_baseline = bench.baseline != Some(Baseline::None);
        let mut docker = None;
        if wants_baseline {
            match DockerCli::open(bench, contenders, &mut baseline_results).await {
                Ok(client) => docker = Some(client),
                Err(error) => baseline_results.add_caveat(format!("It was not run, so there are no ratios: {error}")),
            }
        }
        let all_results = contenders.iter_mut().map(|contender| &mut contender.results);
        for results in all_results.filter(|results| bench.images.contains_key(&results.name)) {
            results.add_caveat("It ran a ready image, so its times leave out the main service's build.".into());
        }
        for (index, (name, task)) in self.0.iter().enumerate() {
            let turns = TaskTurns {
                bench,
                name,
                position: (index + 1, self.0.len()),
            };
            let baseline = docker.as_ref().map(|client| (client, &mut baseline_results));
            turns.measure(task.as_ref(), contenders, baseline).await;
        }
        if let Some(docker) = docker {
            docker.close().await;
        }
        wants_baseline.then_some(baseline_results)
    }
}

/// Also checks the compose files and the Dockerfiles.
async fn load_task(folder: TaskFolder, bench: &Bench) -> Result<Definition> {
    let mut task = Definition::read(folder, &bench.spec)?;
    // If any backend has a ready image, the main service's Dockerfile concerns only the others.
    let ready_image = bench.images.values().next().cloned();
    let services = Project::new(&task, &bench.spec, ready_image, true)
        .await?
        .describe()
        .await?;
    let main_service = &mut task.environment.main_service;
    let marked = services
        .iter()
        .find(|service| service.container_name() == Some(terminal_bench::MAIN_CONTAINER));
    match marked.or_else(|| services.iter().find(|service| service.name() == main_service)) {
        Some(service) => *main_service = service.name().into(),
        None => {
            return Err(invalid_input(format!(
                "the compose file of {:?} has no service `{main_service}`",
                task.folder.name
            )));
        }
    }
    Ok(task)
}
