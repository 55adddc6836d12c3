//! Single calls, each beside its baseline, in turns.

mod baselines;
mod replay;
mod side;

use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use baselines::check_baseline_is_built;
use sandkit_core::{Backend, Command, Pool, PoolOptions, Result};
use side::{Ours, Side};

use crate::report::{Measured, Series};
use crate::workload::{self, COUNT_AND_REMOVE, SHELL, TRUE, expect, first_result, timed};
use crate::{Bench, invalid};

const USUAL_RUNS: usize = 3;
const TURNS_FOR: Duration = Duration::from_millis(2500);
/// A turn is more than one call, so that neither side mostly pays for the work that the other leaves behind.
const TURN: Duration = Duration::from_millis(100);
const CALLS_PER_TURN: usize = 100;
const SMALL_FILE: [u8; 1024] = [b'x'; 1024];
const STREAMED_MIB: u64 = 256;
const UPLOADED_FILES: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Exec,
    Write,
    Read,
    Stream,
    Start,
    PooledStart,
    Replay,
    Upload,
}

const CALLS: [(&str, Call); 8] = [
    ("exec", Call::Exec),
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
    let unknown = chosen.iter().find(|name| !names.contains(&name.as_str()));
    unknown.map_or(Ok(()), |name| {
        Err(invalid(format!(
            "there is no call {name:?}: there are {}",
            names.join(", ")
        )))
    })
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, measured: &mut Measured) -> Result<()> {
    let ours = Ours::start(backend, &bench.spec).await?;
    let baseline = baselines::start(backend, &ours.sandbox).await?;
    if baseline.is_none() {
        measured
            .caveats
            .push("There is no baseline for this backend, so there are no ratios.".into());
    }
    let compared = compare(bench, &ours, baseline.as_deref(), measured).await;
    let closed = match baseline {
        Some(baseline) => baseline.close().await,
        None => Ok(()),
    };
    compared.and(closed).and(ours.close().await)
}

async fn compare(bench: &Bench, ours: &Ours, baseline: Option<&dyn Side>, measured: &mut Measured) -> Result<()> {
    let backend = &ours.backend;
    // Only the host has a baseline for `upload`, and elsewhere it would take most of the minute.
    let is_usual = |call| call != Call::Upload || backend.name() == "bubblewrap";
    for (name, call) in CALLS {
        let is_wanted = if bench.calls.is_empty() {
            is_usual(call)
        } else {
            bench.calls.iter().any(|chosen| chosen == name)
        };
        if !is_wanted {
            continue;
        }
        bench.tell(backend, name);
        let options = PoolOptions::new(bench.spec.clone(), 1).check(Command::new(TRUE));
        let pool = if call == Call::PooledStart {
            Some(backend.pool(options).await?)
        } else {
            None
        };
        let tree = workload::tree_of(if call == Call::Upload { UPLOADED_FILES } else { 0 })?;
        let mut turns = vec![Turns {
            side: ours,
            pool: pool.as_ref(),
            series: Series::new(name, "sandkit"),
        }];
        let baseline = baseline.filter(|_| is_usual(call));
        turns.extend(baseline.map(|side| Turns {
            side,
            pool: None,
            series: Series::new(name, "baseline"),
        }));
        alternate(&mut turns, call, tree.path(), bench.runs_or(USUAL_RUNS)).await;
        if let [ours, baseline] = &turns[..] {
            measured
                .ratios
                .extend(baseline.series.over(&ours.series).map(|ratio| (name.into(), ratio)));
        }
        measured.series.extend(turns.into_iter().map(|turns| turns.series));
        if let Some(pool) = pool {
            pool.shutdown().await?;
        }
    }
    Ok(())
}

struct Turns<'a> {
    side: &'a dyn Side,
    pool: Option<&'a Pool>,
    series: Series,
}

/// Stops at the first failure, which would only repeat.
async fn alternate(sides: &mut [Turns<'_>], call: Call, tree: &Path, least: usize) {
    for turns in &mut *sides {
        if let Err(error) = turns.set_up(call).await {
            return turns.series.fail(error);
        }
    }
    let start = Instant::now();
    while start.elapsed() < TURNS_FOR || sides.iter().any(|turns| turns.series.runs() < least) {
        for turns in &mut *sides {
            let turn = Instant::now();
            for _ in (0..CALLS_PER_TURN).take_while(|_| turn.elapsed() < TURN) {
                turns.series.record(turns.once(call, tree).await);
                if turns.series.has_failed() {
                    return;
                }
            }
        }
    }
}

impl Turns<'_> {
    async fn set_up(&self, call: Call) -> Result<()> {
        self.side.exec(&[SHELL, "-c", "rm -f file replay-*"]).await?;
        match call {
            Call::Write | Call::Read => self.side.write("file", &SMALL_FILE).await,
            Call::Replay => replay::set_up(self.side).await,
            _ => Ok(()),
        }
    }

    async fn once(&self, call: Call, tree: &Path) -> Result<Duration> {
        let side = self.side;
        match (call, self.pool) {
            (Call::Exec, _) => timed(side.exec(&[TRUE])).await,
            (Call::Write, _) => timed(side.write("file", &SMALL_FILE)).await,
            (Call::Read, _) => timed(async { expect("a read", &*side.read("file").await?, &SMALL_FILE) }).await,
            (Call::Stream, _) => {
                let line = workload::flood(STREAMED_MIB);
                timed(async { expect("a stream", side.count_output(&line).await?, STREAMED_MIB << 20) }).await
            }
            (Call::PooledStart, Some(pool)) => {
                let (sandbox, taken) = first_result(pool.take()).await?;
                sandbox.teardown().await?;
                // Now, so that the refill does not run in the baseline's turn.
                pool.fill().await.map(|()| taken)
            }
            (Call::Start | Call::PooledStart, _) => side.time_start().await,
            (Call::Replay, _) => timed(replay::run(side)).await,
            (Call::Upload, _) => {
                let taken = timed(side.upload(tree)).await?;
                let counted = side.exec(&[SHELL, "-c", COUNT_AND_REMOVE]).await?;
                workload::expect_count("the upload", &counted, UPLOADED_FILES).map(|()| taken)
            }
        }
    }
}
