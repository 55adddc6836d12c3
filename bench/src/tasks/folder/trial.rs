//! One run of a task: the same steps on every runner.

use std::time::Duration;

use sandkit_core::internal::as_predicate;
use sandkit_core::{Error, ErrorKind, Outcome, Result};

use super::definition::{Script, Stage, Upload, print_log};
use super::grade::{Grade, grade};
use super::project::Project;
use super::runner::{Runner, ScriptOutput, wait_until_healthy};
use super::staging::StagedFiles;
use crate::report::{Phase, Phases};
use crate::tasks::{Case, PhaseClock};
use crate::workload::excerpt;

pub(super) struct Trial<'a> {
    project: &'a Project<'a>,
    files: &'a StagedFiles,
    case: Case,
    /// What the solution and the tests have printed.
    pub(super) log: String,
}

impl<'a> Trial<'a> {
    pub(super) fn new(project: &'a Project<'a>, files: &'a StagedFiles, case: Case) -> Self {
        Self {
            project,
            files,
            case,
            log: String::new(),
        }
    }

    /// An error is the runner's or the environment's. What the solution and the tests do is in the grade.
    pub(super) async fn run(&mut self, runner: &mut dyn Runner) -> Result<(Grade, Phases)> {
        if self.case == Case::Cold {
            runner.remove_builds().await?;
        }
        self.project.reset()?;
        let mut clock = PhaseClock::start();
        let graded = async {
            self.set_up(runner, &mut clock).await?;
            self.solve_and_test(runner, &mut clock).await
        };
        let graded = graded.await;
        let torn_down = runner.tear_down().await;
        clock.end_phase(Phase::Teardown);
        let grade = graded?;
        torn_down.map(|()| (grade, clock.phases))
    }

    async fn set_up(&self, runner: &mut dyn Runner, clock: &mut PhaseClock) -> Result<()> {
        let task = self.project.task;
        start(runner, self.project, self.case == Case::Cold, clock).await?;
        let runner = &*runner;
        self.upload_start_files(runner).await?;
        clock.end_phase(Phase::Upload);
        if let Some((test, timing)) = &task.health_check {
            let healthy = wait_until_healthy(timing, || runner.run(test));
            within(task.environment.start_timeout, "healthy", healthy).await?;
            clock.end_phase(Phase::HealthCheck);
        }
        Ok(())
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
                let workdir = runner.run(&Script::query("pwd".into())).await?.stdout;
                runner.upload(folder, workdir.trim_end_matches('\n')).await?;
            }
        }
        Ok(())
    }

    async fn solve_and_test(&mut self, runner: &dyn Runner, clock: &mut PhaseClock) -> Result<Grade> {
        let task = self.project.task;
        let mut solution_fault = None;
        if self.case != Case::Unsolved {
            let solution = self.run_stage(runner, "solution", &task.solution).await?;
            clock.end_phase(Phase::Solution);
            if !solution.outcome.success() {
                let fault = solution_fault.insert(describe_end("solution", &task.solution, &solution));
                if solution.outcome == Outcome::TimedOut {
                    return Ok(Grade::Failed(fault.clone()));
                }
            }
        }

        // The tests arrive only now, so that the solution cannot read them.
        runner.upload(&self.files.tests, "/").await?;
        clock.end_phase(Phase::Upload);
        let tests = self.run_stage(runner, "tests", &task.tests).await?;
        clock.end_phase(Phase::Tests);
        separate_exec_time(runner, clock).await?;
        let grade = match tests.outcome {
            Outcome::TimedOut => Grade::Failed(describe_end("tests", &task.tests, &tests)),
            _ => grade(task.folder.layout, &tests),
        };
        Ok(match (grade, solution_fault) {
            (Grade::Failed(reason), Some(fault)) => Grade::Failed(format!("{fault}. Then {reason}")),
            (grade, _) => grade,
        })
    }

    async fn run_stage(&mut self, runner: &dyn Runner, name: &str, stage: &Stage) -> Result<ScriptOutput> {
        let mut output = runner.run(&stage.script).await?;
        if output.outcome == Outcome::TimedOut {
            output.stdout = runner.run(&Script::query(print_log(&stage.log))).await?.stdout;
        }
        let ending = as_predicate(output.outcome);
        self.log += &format!("=== The {name} {ending}\n{}{}\n", output.stdout, output.stderr);
        Ok(output)
    }
}

/// Times an empty command, and counts that much of the solution and of the tests as the runner's time, not the task's.
async fn separate_exec_time(runner: &dyn Runner, clock: &mut PhaseClock) -> Result<()> {
    runner.run(&Script::query(":".into())).await?;
    let exec_time = clock.discard_time();
    for phase in [Phase::Solution, Phase::Tests] {
        clock.move_time(exec_time, phase, Phase::Exec);
    }
    Ok(())
}

fn describe_end(name: &str, stage: &Stage, output: &ScriptOutput) -> String {
    let ending = match output.outcome {
        Outcome::TimedOut => format!("timed out after {} s", stage.script.timeout.as_secs_f64()),
        outcome => as_predicate(outcome),
    };
    format!(
        "the {name} {ending}: {}",
        excerpt(&format!("{}{}", output.stdout, output.stderr))
    )
}

/// Builds and starts the project within the task's time limit.
pub(super) async fn start(
    runner: &mut dyn Runner,
    project: &Project<'_>,
    is_cold: bool,
    clock: &mut PhaseClock,
) -> Result<()> {
    let limit = project.task.environment.start_timeout;
    within(limit, "built and started", runner.start(project, is_cold, clock)).await?;
    clock.end_phase(Phase::Start);
    Ok(())
}

async fn within(limit: Duration, state: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    let message = format!("the environment was not {state} within {} s", limit.as_secs_f64());
    let timed_out = |_| Error::new(ErrorKind::NotReady, message);
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}
