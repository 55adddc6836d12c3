//! Tasks in the layout of Harbor or Terminal-Bench: an environment, a reference solution, and tests that give a verdict.
//!
//! 1. `find` finds the folders, and `harbor` or `terminal_bench` reads each into a `definition`.
//! 2. Each backend, and the baseline, is an `entrant` with a `project` of its own and a `runner`. The runner is the
//!    `sandkit_runner` or `docker_cli`.
//! 3. The entrants take turns at a `trial`, which uploads what `staging` has laid out, and ends in a `grade`.

mod definition;
mod docker_cli;
mod entrant;
mod find;
mod grade;
mod harbor;
mod project;
mod runner;
mod sandkit_runner;
mod staging;
mod terminal_bench;
mod trial;

use definition::Definition;
pub use docker_cli::Baseline;
use docker_cli::DockerCli;
use entrant::Entrant;
pub(super) use find::{TaskFolder, find};
use project::Project;
use sandkit_core::{Capability, Error, ErrorKind, Result, Spec};
use sandkit_runner::SandkitRunner;
use staging::StagedFiles;

use super::{Case, DEFAULT_RUNS, Task};
use crate::report::{BASELINE_NAME, BackendResults};
use crate::{Bench, Contender, invalid_input};

/// Refuses the settings that would have no effect on the tasks at hand.
pub(super) fn validate(bench: &Bench) -> Result<()> {
    if !bench.tasks.iter().any(Task::is_folder) {
        let options = [
            ("`baseline`", bench.baseline.is_some()),
            ("an image for the baseline", bench.images.contains_key(BASELINE_NAME)),
            ("the case `unsolved`", bench.cases.contains(&Case::Unsolved)),
        ];
        return match options.into_iter().find(|(_, is_set)| *is_set) {
            Some((option, _)) => Err(invalid_input(format!("{option} needs a task that is a folder"))),
            None => Ok(()),
        };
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
            tasks.push((folder.name.clone(), load_task(folder, &bench.spec).await));
        }
        if tasks.iter().all(|(_, task)| task.is_err())
            && let Some((_, Err(error))) = tasks.drain(..).next()
        {
            return Err(error);
        }
        Ok(Self(tasks))
    }

    /// Returns the baseline's results, unless the benchmark has no baseline.
    pub(super) async fn measure(self, bench: &Bench, contenders: &mut [Contender]) -> Option<BackendResults> {
        if self.0.is_empty() {
            return None;
        }
        let mut baseline = DockerCli::open(bench, contenders).await;
        for (name, task) in &self.0 {
            measure_task(bench, name, task.as_ref(), contenders, baseline.as_mut()).await;
        }
        let (docker, results) = baseline?;
        if let Some(docker) = docker {
            docker.close().await;
        }
        Some(results)
    }
}

/// Also checks the compose files and the Dockerfiles.
async fn load_task(folder: TaskFolder, spec: &Spec) -> Result<Definition> {
    let mut task = Definition::read(folder, spec)?;
    let services = Project::new(&task, spec, None, true).await?.describe().await?;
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

async fn measure_task(
    bench: &Bench,
    name: &str,
    task: Result<&Definition, &Error>,
    contenders: &mut [Contender],
    baseline: Option<&mut (Option<DockerCli>, BackendResults)>,
) {
    let cases = Vec::from_iter(
        [Case::Cold, Case::Warm, Case::Unsolved]
            .into_iter()
            .filter(|case| bench.measures(*case)),
    );
    let staged = task.map(|task| (task, StagedFiles::new(task)));
    let (task, files) = match &staged {
        Ok((task, Ok(files))) => (*task, files),
        Ok((_, Err(error))) | &Err(error) => {
            for contender in contenders {
                let mut entrant = Entrant::new(&mut contender.results, name, &cases);
                entrant.stop(None, copy_of(error));
                entrant.finish().await;
            }
            return;
        }
    };

    let image_for_task = |image: &String| image.replace("{task}", name);
    let mut entrants = Vec::new();
    for Contender {
        backend,
        image,
        results,
        ..
    } in contenders
    {
        bench.begin_turn(&results.name, format_args!("{name}, getting the images ready"));
        let mut entrant = Entrant::new(results, name, &cases);
        let prepared = async {
            let has_host_mounts = backend.capabilities().supports(Capability::Mounts);
            let project = Project::new(task, &bench.spec, image.as_ref().map(image_for_task), has_host_mounts).await?;
            let runner = SandkitRunner::new(backend, &project);
            entrant.prepare(project, Box::new(runner)).await
        };
        if let Err(error) = prepared.await {
            entrant.stop(None, error);
        }
        entrants.push(entrant);
    }
    if let Some((Some(docker), results)) = baseline {
        bench.begin_turn(BASELINE_NAME, format_args!("{name}, getting the images ready"));
        let mut entrant = Entrant::new(results, name, &cases);
        let prepared = async {
            let image = bench.images.get(BASELINE_NAME).map(image_for_task);
            let project = Project::new(task, &bench.spec, image, true).await?;
            let runner = docker.runner(&project).await?;
            entrant.prepare(project, Box::new(runner)).await
        };
        match prepared.await {
            Err(error) if error.kind() == ErrorKind::Unsupported => entrant.skip(&error),
            Err(error) => entrant.stop(None, error),
            Ok(()) => {}
        }
        entrants.push(entrant);
    }

    take_turns(bench, name, &cases, files, &mut entrants).await;
    for entrant in entrants {
        entrant.finish().await;
    }
}

async fn take_turns(bench: &Bench, name: &str, cases: &[Case], files: &StagedFiles, entrants: &mut [Entrant<'_>]) {
    for &case in cases {
        // Only the verdict of that case matters.
        let runs = if case == Case::Unsolved {
            1
        } else {
            bench.runs_or(DEFAULT_RUNS)
        };
        for run in 1..=runs {
            for index in bench.next_turn_order(entrants.len()) {
                let entrant = &mut entrants[index];
                if entrant.can_run() {
                    bench.begin_turn(entrant.backend_name(), format_args!("{name}, {case}, {run} of {runs}"));
                    entrant.take_turn(case, files).await;
                }
            }
        }
    }
}

/// `Error` cannot be cloned, and each backend's results need the reason.
fn copy_of(error: &Error) -> Error {
    Error::new(error.kind(), error.to_string())
}
