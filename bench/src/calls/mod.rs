//! The suite `calls`: times single calls, with sandkit and a baseline taking turns.

mod baselines;
mod replay;
mod target;

use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use baselines::check_baseline_is_built;
use sandkit_core::{Backend, Pool, PoolOptions, Result, Session};
use target::{SandkitTarget, Target};

use crate::report::{BackendResults, Series};
use crate::workload::{self, COUNT_AND_REMOVE, SHELL, TRUE_PROGRAM, expect_equal, time_to_first_result, timed};
use crate::{Bench, invalid_input};

const DEFAULT_RUNS: usize = 3;
/// The least time for which one call is measured.
const MIN_MEASURING_TIME: Duration = Duration::from_millis(2500);
/// A turn is more than one call, so that neither target mostly pays for the work that the other leaves behind.
const TURN_DURATION: Duration = Duration::from_millis(100);
const MAX_CALLS_PER_TURN: usize = 100;
const SESSION_LINE: &str = "true";
const SMALL_FILE: [u8; 1024] = [b'x'; 1024];
const STREAMED_MIB: u64 = 256;
const UPLOADED_FILES: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Exec,
    Session,
    Write,
    Read,
    Stream,
    Start,
    PooledStart,
    Replay,
    Upload,
}

const CALLS: [(&str, Call); 9] = [
    ("exec", Call::Exec),
    ("session", Call::Session),
    ("write", Call::Write),
    ("read", Call::Read),
    ("stream", Call::Stream),
    ("start", Call::Start),
    ("pooled_start", Call::PooledStart),
    ("replay", Call::Replay),
    ("upload", Call::Upload),
];

pub(crate) fn validate(chosen: &[String]) -> Result<()> {
    let names = CALLS.map(|(name, _)| name);
    match chosen.iter().find(|name| !names.contains(&name.as_str())) {
        Some(unknown) => Err(invalid_input(format!(
            "there is no call {unknown:?}: there are {}",
            names.join(", ")
        ))),
        None => Ok(()),
    }
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, results: &mut BackendResults) -> Result<()> {
    let sandkit = SandkitTarget::start(backend, &bench.spec).await?;
    let baseline = baselines::start(backend, &sandkit.sandbox).await?;
    if baseline.is_none() {
        let caveat = "There is no baseline for this backend, so only `session` has a ratio.";
        results.caveats.push(caveat.into());
    }
    let measured = measure_chosen_calls(bench, &sandkit, baseline.as_deref(), results).await;
    let baseline_closed = match baseline {
        Some(baseline) => baseline.close().await,
        None => Ok(()),
    };
    let sandkit_closed = sandkit.close().await;
    measured.and(baseline_closed).and(sandkit_closed)
}

async fn measure_chosen_calls(
    bench: &Bench,
    sandkit: &SandkitTarget,
    baseline: Option<&dyn Target>,
    results: &mut BackendResults,
) -> Result<()> {
    let backend = &sandkit.backend;
    for (name, call) in CALLS {
        // Only bubblewrap has a baseline for `upload`, and on other backends it would take most of the suite's time.
        let is_default = call != Call::Upload || backend.name() == "bubblewrap";
        let is_chosen = if bench.calls.is_empty() {
            is_default
        } else {
            bench.calls.iter().any(|chosen| chosen == name)
        };
        if !is_chosen {
            continue;
        }
        bench.report_status(backend, name);
        let pool = if call == Call::PooledStart {
            Some(backend.pool(PoolOptions::new(bench.spec.clone(), 1)).await?)
        } else {
            None
        };
        let session = if call == Call::Session {
            Some(sandkit.sandbox.session().await?)
        } else {
            None
        };
        let tree = workload::create_file_tree(if call == Call::Upload { UPLOADED_FILES } else { 0 })?;

        let mut samplers = vec![Sampler {
            target: sandkit,
            pool: pool.as_ref(),
            session: session.as_ref(),
            series: Series::new(name, "sandkit"),
        }];
        // A session is measured against what it adds to: sandkit's own exec, in the same sandbox.
        let baseline = if call == Call::Session {
            Some(sandkit as &dyn Target)
        } else {
            baseline
        };
        if is_default && let Some(baseline) = baseline {
            samplers.push(Sampler {
                target: baseline,
                pool: None,
                session: None,
                series: Series::new(name, "baseline"),
            });
        }
        take_turns(&mut samplers, call, tree.path(), bench.runs_or(DEFAULT_RUNS)).await;

        if let [sandkit, baseline] = &samplers[..]
            && let Some(ratio) = baseline.series.median_ratio(&sandkit.series)
        {
            results.ratios.insert(name.into(), ratio);
        }
        results
            .series
            .extend(samplers.into_iter().map(|sampler| sampler.series));
        if let Some(pool) = pool {
            pool.shutdown().await?;
        }
        if let Some(session) = session {
            session.close().await?;
        }
    }
    Ok(())
}

/// Alternates between the samplers, so that a change in the machine's load falls on all of them.
///
/// Stops at the first failure, which would only repeat.
async fn take_turns(samplers: &mut [Sampler<'_>], call: Call, tree: &Path, min_runs: usize) {
    for sampler in &mut *samplers {
        if let Err(error) = sampler.set_up(call).await {
            return sampler.series.fail(error);
        }
    }
    let started = Instant::now();
    while started.elapsed() < MIN_MEASURING_TIME || samplers.iter().any(|sampler| sampler.series.runs() < min_runs) {
        for sampler in &mut *samplers {
            let turn_started = Instant::now();
            for _ in 0..MAX_CALLS_PER_TURN {
                if turn_started.elapsed() >= TURN_DURATION {
                    break;
                }
                sampler.series.record(sampler.time_call(call, tree).await);
                if sampler.series.has_failed() {
                    return;
                }
            }
        }
    }
}

/// Collects the times of one call on one target.
struct Sampler<'a> {
    target: &'a dyn Target,
    /// Only sandkit's `pooled_start` has a pool. The baseline for that call is an ordinary start.
    pool: Option<&'a Pool>,
    /// Only sandkit's `session` has a session. The baseline for that call is an exec of the same line.
    session: Option<&'a Session>,
    series: Series,
}

impl Sampler<'_> {
    async fn set_up(&self, call: Call) -> Result<()> {
        self.target.exec(&[SHELL, "-c", "rm -f file replay-*"]).await?;
        match call {
            Call::Write | Call::Read => self.target.write("file", &SMALL_FILE).await,
            Call::Replay => replay::set_up(self.target).await,
            _ => Ok(()),
        }
    }

    /// Makes `call` once and checks its result. `tree` is the host folder that `upload` copies.
    async fn time_call(&self, call: Call, tree: &Path) -> Result<Duration> {
        let target = self.target;
        match (call, self.pool) {
            (Call::Exec, _) => timed(target.exec(&[TRUE_PROGRAM])).await,
            (Call::Session, _) => match self.session {
                Some(session) => {
                    timed(async { expect_equal("a session's call", session.run(SESSION_LINE).await?.success(), true) })
                        .await
                }
                None => timed(target.run_line(SESSION_LINE)).await,
            },
            (Call::Write, _) => timed(target.write("file", &SMALL_FILE)).await,
            (Call::Read, _) => timed(async { expect_equal("a read", &*target.read("file").await?, &SMALL_FILE) }).await,
            (Call::Stream, _) => {
                let line = workload::flood_line(STREAMED_MIB);
                timed(async { expect_equal("a stream", target.count_output(&line).await?, STREAMED_MIB << 20) }).await
            }
            (Call::PooledStart, Some(pool)) => {
                let (sandbox, elapsed) = time_to_first_result(pool.take()).await?;
                sandbox.teardown().await?;
                // Waiting for the refill keeps it out of the baseline's turn.
                pool.fill().await?;
                Ok(elapsed)
            }
            (Call::Start | Call::PooledStart, _) => target.time_start().await,
            (Call::Replay, _) => timed(replay::run(target)).await,
            (Call::Upload, _) => {
                let elapsed = timed(target.upload(tree)).await?;
                let counted = target.exec(&[SHELL, "-c", COUNT_AND_REMOVE]).await?;
                workload::expect_count("the upload", &counted, UPLOADED_FILES)?;
                Ok(elapsed)
            }
        }
    }
}
