//! The suite `tasks`: whole tasks, timed by phase.
//!
//! A cold run spawns a new sandbox. A warm run takes one from a pool that has already done the task's setup.

mod built_in;
mod parse;
mod run;

use std::collections::BTreeSet;
use std::sync::Arc;

use parse::Action;
pub use parse::Task;
use run::{PhaseClock, TaskRun};
use sandkit_core::{Backend, Capability, Pool, PoolOptions, Result};

use crate::report::{BackendResults, Phase, Phases, Series};
use crate::{Bench, invalid_input};

const DEFAULT_RUNS: usize = 5;

pub(crate) fn validate(tasks: &[Task]) -> Result<()> {
    let mut names = BTreeSet::new();
    for task in tasks {
        if !names.insert(task.name()) {
            return Err(invalid_input(format!("two tasks have the name {:?}", task.name())));
        }
    }
    Ok(())
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, results: &mut BackendResults) -> Result<()> {
    if bench.tasks.is_empty() {
        for name in built_in::names() {
            measure_task(bench, backend, Task::built_in(name)?, results).await;
        }
    }
    for task in &bench.tasks {
        measure_task(bench, backend, task.clone(), results).await;
    }
    Ok(())
}

async fn measure_task(bench: &Bench, backend: &Backend, task: Task, results: &mut BackendResults) {
    let task = Arc::new(task);
    let mut cold = Series::new(task.name(), "cold");
    let mut warm = Series::new(task.name(), "warm");
    if let Some(missing) = required_capabilities(&task).find(|needed| !backend.capabilities().supports(*needed)) {
        cold.skipped = Some(format!("it needs the capability `{missing}`"));
        warm.skipped.clone_from(&cold.skipped);
    } else {
        run_cold(bench, backend, &task, &mut cold).await;
        run_warm(bench, backend, &task, &mut warm).await;
    }
    results.series.extend([cold, warm]);
}

fn required_capabilities(task: &Task) -> impl Iterator<Item = Capability> {
    task.steps
        .iter()
        .flat_map(|step| match step.action {
            Action::Serve { .. } => &[Capability::Processes, Capability::Ports][..],
            Action::Fork(_) => &[Capability::FilesSnapshot],
            _ => &[],
        })
        .copied()
}

async fn run_cold(bench: &Bench, backend: &Backend, task: &Task, series: &mut Series) {
    let runs = bench.runs_or(DEFAULT_RUNS);
    for run in 1..=runs {
        bench.report_status(backend, format_args!("{}, cold, {run} of {runs}", task.name()));
        series.record_phases(run_once(bench, backend, task, None).await);
    }
}

async fn run_warm(bench: &Bench, backend: &Backend, task: &Arc<Task>, series: &mut Series) {
    let shared_task = Arc::clone(task);
    let options = PoolOptions::new(bench.spec.clone(), 1).prepare(move |sandbox| {
        let task = Arc::clone(&shared_task);
        async move {
            TaskRun::new(sandbox)
                .perform(&task.setup, &mut PhaseClock::start())
                .await
        }
    });
    let pool = match backend.pool(options).await {
        Ok(pool) => pool,
        Err(error) => return series.fail(error),
    };
    let runs = bench.runs_or(DEFAULT_RUNS);
    for run in 1..=runs {
        bench.report_status(backend, format_args!("{}, warm, {run} of {runs}", task.name()));
        match pool.fill().await {
            Ok(()) => series.record_phases(run_once(bench, backend, task, Some(&pool)).await),
            Err(error) => series.fail(error),
        }
    }
    if let Err(error) = pool.shutdown().await {
        series.fail(error);
    }
}

/// Runs `task` in a sandbox from `pool`, or else in a new sandbox that must first do the task's setup.
async fn run_once(bench: &Bench, backend: &Backend, task: &Task, pool: Option<&Pool>) -> Result<Phases> {
    let mut clock = PhaseClock::start();
    let (sandbox, phase, setup) = match pool {
        Some(pool) => (pool.take().await?, Phase::Queue, &[][..]),
        None => (backend.spawn(bench.spec.clone()).await?, Phase::Start, &task.setup[..]),
    };
    clock.end_phase(phase);
    let mut run = TaskRun::new(sandbox);
    let performed = run.perform(setup.iter().chain(&task.steps), &mut clock).await;
    performed.and(run.tear_down().await)?;
    clock.end_phase(Phase::Teardown);
    Ok(clock.phases)
}
