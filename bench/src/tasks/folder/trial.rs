//! One run of a task: the same steps on every runner.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};

use super::definition::{Script, Upload};
use super::grade::{Grade, grade};
use super::project::Project;
use super::runner::{Runner, ScriptOutput, wait_until_healthy};
use super::staging::StagedFiles;
use crate::report::{Phase, Phases};
use crate::tasks::{Case, PhaseClock};
use crate::workload::excerpt;

const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Trial<'a> {
    pub(super) project: &'a Project<'a>,
    pub(super) files: &'a StagedFiles,
    pub(super) case: Case,
}

impl Trial<'_> {
    /// An error is the runner's or the environment's. What the solution and the tests do is in the grade.
    pub(super) async fn run(&self, runner: &mut dyn Runner) -> Result<(Grade, Phases)> {
        self.project.reset()?;
        let mut clock = PhaseClock::start();
        let graded = self.solve_and_test(runner, &mut clock).await;
        let torn_down = runner.tear_down().await;
        clock.end_phase(Phase::Teardown);
        let grade = graded?;
        torn_down.map(|()| (grade, clock.phases))
    }

    async fn solve_and_test(&self, runner: &mut dyn Runner, clock: &mut PhaseClock) -> Result<Grade> {
        let task = self.project.task;
        start(runner, self.project, self.case == Case::Cold, clock).await?;
        self.upload_start_files(runner).await?;
        clock.end_phase(Phase::Upload);
        let runner = &*runner;
        if let Some((test, timing)) = &task.health_check {
            wait_until_healthy(timing, || runner.run(test)).await?;
            clock.end_phase(Phase::HealthCheck);
        }

        let mut solution = None;
        if self.case != Case::Unsolved {
            let output = solution.insert(runner.run(&task.solution.script).await?);
            clock.end_phase(Phase::Solution);
            if output.code.is_none() {
                return Ok(Grade::Failed("the solution timed out".into()));
            }
        }

        // The tests arrive only now, so that the solution cannot read them.
        runner.upload(&self.files.tests, "/").await?;
        clock.end_phase(Phase::Upload);
        let tests = runner.run(&task.tests.script).await?;
        clock.end_phase(Phase::Tests);
        Ok(match (grade(task.folder.layout, &tests), solution) {
            (
                Grade::Failed(reason),
                Some(ScriptOutput {
                    code: Some(code @ 1..),
                    stdout,
                    stderr,
                }),
            ) => {
                let printed = excerpt(&(stdout + &stderr));
                Grade::Failed(format!(
                    "the solution exited with code {code}: {printed}. Then {reason}"
                ))
            }
            (grade, _) => grade,
        })
    }

    async fn upload_start_files(&self, runner: &dyn Runner) -> Result<()> {
        let tree = match self.case {
            Case::Unsolved => self.files.unsolved_start.as_ref(),
            Case::Cold | Case::Warm => Some(&self.files.solved_start),
        };
        if let Some(tree) = tree {
            runner.upload(tree, "/").await?;
        }
        for upload in &self.project.task.setup {
            if let Upload::IntoWorkdir(folder) = upload {
                let query = Script {
                    line: "pwd".into(),
                    user: None,
                    env: BTreeMap::new(),
                    timeout: QUERY_TIMEOUT,
                };
                let workdir = runner.run(&query).await?.stdout;
                runner.upload(folder, workdir.trim_end_matches('\n')).await?;
            }
        }
        Ok(())
    }
}

/// Builds and starts the project within the task's time limit.
pub(super) async fn start(
    runner: &mut dyn Runner,
    project: &Project<'_>,
    is_cold: bool,
    clock: &mut PhaseClock,
) -> Result<()> {
    let limit = project.task.environment.start_timeout;
    let timed_out = |_| {
        let message = format!(
            "the environment was not built and started within {} s",
            limit.as_secs_f64()
        );
        Error::new(ErrorKind::NotReady, message)
    };
    tokio::time::timeout(limit, runner.start(project, is_cold, clock))
        .await
        .map_err(timed_out)??;
    clock.end_phase(Phase::Start);
    Ok(())
}
