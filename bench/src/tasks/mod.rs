//! Whole tasks, timed by phase: cold from a new sandbox, and warm from a pool that has done their setup.

mod built_in;
mod file;
mod steps;

use std::collections::BTreeSet;
use std::sync::Arc;

use file::Action;
pub use file::Task;
use sandkit_core::{Backend, Capability, Pool, PoolOptions, Result};
use steps::{Attempt, Clock};

use crate::report::{Measured, Phase, Series};
use crate::{Bench, invalid};

const USUAL_RUNS: usize = 5;

pub(crate) fn validate(tasks: &[Task]) -> Result<()> {
    let mut names = BTreeSet::new();
    let twice = tasks.iter().find(|task| !names.insert(task.name()));
    twice.map_or(Ok(()), |task| {
        Err(invalid(format!("two tasks have the name {:?}", task.name())))
    })
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, measured: &mut Measured) -> Result<()> {
    let usual = built_in::names().filter(|_| bench.tasks.is_empty()).map(Task::built_in);
    for task in usual.chain(bench.tasks.iter().cloned().map(Ok)) {
        let task = Arc::new(task?);
        let (mut cold, mut warm) = (Series::new(task.name(), "cold"), Series::new(task.name(), "warm"));
        if let Some(lacked) = needs(&task).find(|needed| !backend.capabilities().supports(*needed)) {
            cold.skipped = Some(format!("it needs the capability `{lacked}`"));
            warm.skipped.clone_from(&cold.skipped);
        } else {
            let runs = bench.runs_or(USUAL_RUNS);
            for run in 1..=runs {
                bench.tell(backend, format_args!("{}, cold, {run} of {runs}", task.name()));
                cold.record_phases(run_once(bench, backend, &task, None).await);
            }
            run_warm(bench, backend, &task, &mut warm).await;
        }
        measured.series.extend([cold, warm]);
    }
    Ok(())
}

fn needs(task: &Task) -> impl Iterator<Item = Capability> {
    task.steps
        .iter()
        .flat_map(|step| match step.action {
            Action::Serve { .. } => &[Capability::Processes, Capability::Ports][..],
            Action::Fork(_) => &[Capability::FilesSnapshot],
            _ => &[],
        })
        .copied()
}

async fn run_warm(bench: &Bench, backend: &Backend, task: &Arc<Task>, series: &mut Series) {
    let shared = Arc::clone(task);
    let options = PoolOptions::new(bench.spec.clone(), 1).prepare(move |sandbox| {
        let task = Arc::clone(&shared);
        async move { Attempt::new(sandbox).perform(&task.setup, &mut Clock::start()).await }
    });
    let pool = match backend.pool(options).await {
        Ok(pool) => pool,
        Err(error) => return series.fail(error),
    };
    let runs = bench.runs_or(USUAL_RUNS);
    for run in 1..=runs {
        bench.tell(backend, format_args!("{}, warm, {run} of {runs}", task.name()));
        series.record_phases(
            async {
                pool.fill().await?;
                run_once(bench, backend, task, Some(&pool)).await
            }
            .await,
        );
    }
    pool.shutdown().await.unwrap_or_else(|error| series.fail(error));
}

async fn run_once(bench: &Bench, backend: &Backend, task: &Task, pool: Option<&Pool>) -> Result<crate::report::Phases> {
    let mut clock = Clock::start();
    let (sandbox, phase, setup) = match pool {
        Some(pool) => (pool.take().await?, Phase::Queue, &[][..]),
        None => (backend.spawn(bench.spec.clone()).await?, Phase::Start, &task.setup[..]),
    };
    clock.charge(phase);
    let mut attempt = Attempt::new(sandbox);
    let performed = attempt.perform(setup.iter().chain(&task.steps), &mut clock).await;
    performed.and(attempt.tear_down().await)?;
    clock.charge(Phase::Teardown);
    Ok(clock.phases)
}
