//! Measures one task on every backend and on the baseline, which take turns at each run.

use sandkit_core::{Capability, Error, ErrorKind, Result};

use super::attempts::Attempts;
use super::definition::Definition;
use super::docker_cli::DockerCli;
use super::project::Project;
use super::sandkit_runner::SandkitRunner;
use super::staging::StagedFiles;
use crate::report::{BASELINE_NAME, BackendResults};
use crate::tasks::{Case, DEFAULT_RUNS};
use crate::{Bench, Contender};

pub(super) struct TaskTurns<'a> {
    pub(super) bench: &'a Bench,
    pub(super) name: &'a str,
    /// The task's number, and the number of tasks.
    pub(super) position: (usize, usize),
}

impl<'a> TaskTurns<'a> {
    /// `task` has the reason if the task's folder could not be read.
    pub(super) async fn measure(
        &self,
        task: Result<&'a Definition, &Error>,
        contenders: &'a mut [Contender],
        baseline: Option<(&'a DockerCli, &'a mut BackendResults)>,
    ) {
        let task = match task {
            Ok(task) => task,
            Err(error) => return self.give_up(contenders, error).await,
        };
        let files = match StagedFiles::new(task) {
            Ok(files) => files,
            Err(error) => return self.give_up(contenders, &error).await,
        };
        let mut all_attempts = Vec::new();
        for contender in contenders {
            all_attempts.push(self.prepare_backend(task, contender).await);
        }
        if let Some((docker, results)) = baseline {
            all_attempts.push(self.prepare_baseline(task, docker, results).await);
        }
        for case in self.cases() {
            self.take_turns(case, &files, &mut all_attempts).await;
        }
        for attempts in all_attempts {
            self.finish(attempts).await;
        }
    }

    fn cases(&self) -> Vec<Case> {
        let cases = [Case::Cold, Case::Warm, Case::Unsolved].into_iter();
        cases.filter(|case| self.bench.measures(*case)).collect()
    }

    fn ready_image(&self, backend_name: &str) -> Option<String> {
        let image = self.bench.images.get(backend_name)?;
        Some(image.replace("{task}", self.name))
    }

    async fn give_up(&self, contenders: &mut [Contender], error: &Error) {
        for contender in contenders {
            let mut attempts = Attempts::new(&mut contender.results, self.name, &self.cases());
            attempts.stop(None, error);
            self.finish(attempts).await;
        }
    }

    async fn prepare_backend(&self, task: &'a Definition, contender: &'a mut Contender) -> Attempts<'a> {
        let Contender { backend, results, .. } = contender;
        self.bench
            .show_status(&results.name, format_args!("{}, getting the images ready", self.name));
        let image = self.ready_image(&results.name);
        let mut attempts = Attempts::new(results, self.name, &self.cases());
        let prepared = async {
            let has_host_mounts = backend.capabilities().supports(Capability::Mounts);
            let project = Project::new(task, &self.bench.spec, image, has_host_mounts).await?;
            let runner = SandkitRunner::new(backend, &project);
            attempts.prepare(project, Box::new(runner)).await
        };
        if let Err(error) = prepared.await {
            attempts.stop(None, &error);
        }
        attempts
    }

    async fn prepare_baseline(
        &self,
        task: &'a Definition,
        docker: &'a DockerCli,
        results: &'a mut BackendResults,
    ) -> Attempts<'a> {
        self.bench
            .show_status(BASELINE_NAME, format_args!("{}, getting the images ready", self.name));
        let mut attempts = Attempts::new(results, self.name, &self.cases());
        let prepared = async {
            let project = Project::new(task, &self.bench.spec, self.ready_image(BASELINE_NAME), true).await?;
            let runner = docker.runner(&project).await?;
            attempts.prepare(project, Box::new(runner)).await
        };
        match prepared.await {
            Err(error) if error.kind() == ErrorKind::Unsupported => attempts.skip(&error),
            Err(error) => attempts.stop(None, &error),
            Ok(()) => {}
        }
        attempts
    }

    async fn take_turns(&self, case: Case, files: &StagedFiles, all_attempts: &mut [Attempts<'_>]) {
        // Without the solution only the verdict matters, and not the time.
        let runs = if case == Case::Unsolved {
            1
        } else {
            self.bench.runs_or(DEFAULT_RUNS)
        };
        for run in 1..=runs {
            for index in self.bench.next_turn_order(all_attempts.len()) {
                let attempts = &mut all_attempts[index];
                if attempts.can_run() {
                    let backend_name = attempts.backend_name();
                    let log_name = format!("{}/{backend_name}-{case}-{run}.log", self.name);
                    let log_file = self.bench.log_folder.as_ref().map(|folder| folder.join(log_name));
                    self.bench
                        .begin_turn(backend_name, format_args!("{}, {case}, {run} of {runs}", self.name));
                    attempts.take_turn(case, files, log_file).await;
                }
            }
        }
    }

    async fn finish(&self, attempts: Attempts<'_>) {
        let backend_name = attempts.backend_name().to_owned();
        let verdict = attempts.finish().await;
        let (number, count) = self.position;
        self.bench.show_status(
            &backend_name,
            format_args!("{}, task {number} of {count}: {verdict}", self.name),
        );
    }
}
