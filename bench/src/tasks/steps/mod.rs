//! Tasks that a TOML file gives as steps.
//!
//! A cold run spawns a new sandbox. A warm run takes one from a pool that has already done the task's setup.

mod built_in;
mod parse;
mod run;

use std::sync::Arc;

pub(super) use built_in::names as built_in_names;
use parse::Action;
pub(super) use parse::StepTask;
use run::TaskRun;
use sandkit_core::{Capability, Pool, PoolOptions, Result};

use super::{Case, DEFAULT_RUNS, PhaseClock};
use crate::report::{Phase, Phases, Series, Verdict};
use crate::{Bench, Contender};

pub(super) async fn measure(bench: &Bench, task: &StepTask, contenders: &mut [Contender]) {
    let task = Arc::new(task.clone());
    for case in [Case::Cold, Case::Warm] {
        if bench.measures(case) {
            measure_case(bench, &task, case, contenders).await;
        }
    }
    for contender in contenders {
        let verdict = Verdict::of_runs(contender.results.series_of(&task.name));
        contender.results.verdicts.insert(task.name.clone(), verdict);
    }
}

async fn measure_case(bench: &Bench, task: &Arc<StepTask>, case: Case, contenders: &mut [Contender]) {
    let mut samplers = Vec::new();
    for contender in &*contenders {
        samplers.push(Sampler::new(contender, task, case).await);
    }
    let runs = bench.runs_or(DEFAULT_RUNS);
    for run in 1..=runs {
        for index in bench.next_turn_order(samplers.len()) {
            let (sampler, contender) = (&mut samplers[index], &contenders[index]);
            if sampler.can_run {
                let activity = format!("{}, {case}, {run} of {runs}", task.name);
                bench.begin_turn(&contender.results.name, activity);
                sampler.take_turn(contender, task).await;
            }
        }
    }
    for (mut sampler, contender) in samplers.into_iter().zip(contenders) {
        if let Some(pool) = sampler.pool
            && let Err(error) = pool.shutdown().await
        {
            sampler.series.fail(error);
        }
        contender.results.series.push(sampler.series);
    }
}

/// Collects the times of one case of a task on one backend.
struct Sampler {
    series: Series,
    /// Only the warm case has a pool.
    pool: Option<Pool>,
    can_run: bool,
}

impl Sampler {
    async fn new(contender: &Contender, task: &Arc<StepTask>, case: Case) -> Self {
        let mut series = Series::new(&task.name, case);
        let mut pool = None;
        let capabilities = contender.backend.capabilities();
        if let Some(missing) = required_capabilities(task).find(|needed| !capabilities.supports(*needed)) {
            series.skipped = Some(format!("it needs the capability `{missing}`"));
        } else if case == Case::Warm {
            match start_pool(contender, task).await {
                Ok(started) => pool = Some(started),
                Err(error) => series.fail(error),
            }
        }
        let can_run = series.skipped.is_none() && !series.has_failed();
        Self { series, pool, can_run }
    }

    async fn take_turn(&mut self, contender: &Contender, task: &StepTask) {
        let run = run_once(contender, task, self.pool.as_ref()).await;
        self.series.record_phases(run);
        // Waiting for the refill keeps it out of the next backend's turn.
        if let Some(pool) = &self.pool
            && let Err(error) = pool.fill().await
        {
            self.series.fail(error);
        }
    }
}

fn required_capabilities(task: &StepTask) -> impl Iterator<Item = Capability> {
    task.steps
        .iter()
        .flat_map(|step| match step.action {
            Action::Serve { .. } => &[Capability::Processes, Capability::Ports][..],
            Action::Fork(_) => &[Capability::FilesSnapshot],
            _ => &[],
        })
        .copied()
}

async fn start_pool(contender: &Contender, task: &Arc<StepTask>) -> Result<Pool> {
    let shared_task = Arc::clone(task);
    let options = PoolOptions::new(contender.spec.clone(), 1).prepare(move |sandbox| {
        let task = Arc::clone(&shared_task);
        async move {
            TaskRun::new(sandbox)
                .perform(&task.setup, &mut PhaseClock::start())
                .await
        }
    });
    // The other backends' turns come between two takes, and may be long.
    let idle_time = contender.spec.get_lifetime();
    contender.backend.pool(options.idle(idle_time)).await
}

/// Runs `task` in a sandbox from `pool`, or else in a new sandbox that must first do the task's setup.
async fn run_once(contender: &Contender, task: &StepTask, pool: Option<&Pool>) -> Result<Phases> {
    let mut clock = PhaseClock::start();
    let (sandbox, phase, setup) = match pool {
        Some(pool) => (pool.take().await?, Phase::Queue, &[][..]),
        None => (
            contender.backend.spawn(contender.spec.clone()).await?,
            Phase::Start,
            &task.setup[..],
        ),
    };
    clock.end_phase(phase);
    let mut run = TaskRun::new(sandbox);
    let performed = run.perform(setup.iter().chain(&task.steps), &mut clock).await;
    performed.and(run.tear_down().await)?;
    clock.end_phase(Phase::Teardown);
    Ok(clock.phases)
}
