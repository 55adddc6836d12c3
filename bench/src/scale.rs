//! Many sandboxes at once, and ten times the files or the output.

use std::num::NonZero;
use std::time::Instant;

use futures_util::future::join_all;
use sandkit_core::{Backend, Command, Result, Sandbox};

use crate::Bench;
use crate::report::{Measured, Series, median, used_memory};
use crate::workload::{self, COUNT_AND_REMOVE, TRUE, count_output, expect, first_result, succeed, timed};

const USUAL_COUNTS: [usize; 3] = [1, 10, 100];
const USUAL_RUNS: usize = 3;
const FILES: [usize; 2] = [1000, 10_000];
const MEBIBYTES: [u64; 2] = [32, 320];

pub(crate) async fn measure(bench: &Bench, backend: &Backend, measured: &mut Measured) -> Result<()> {
    let mut counts: Vec<_> = bench.counts.iter().copied().map(NonZero::get).collect();
    counts.extend(USUAL_COUNTS.iter().filter(|_| bench.counts.is_empty()));
    counts.sort_unstable();
    counts.dedup();
    let mut all = Vec::new();
    for count in counts {
        bench.tell(backend, format_args!("{count} at once"));
        all.push((count as u64, crowd(bench, backend, count).await));
    }
    measured.series.extend(with_tenfold_costs(all, |series| {
        series.figures.get("all_started_ms").copied()
    }));

    let sandbox = backend.spawn(bench.spec.clone()).await?;
    bench.tell(backend, "ten times the files and the output");
    let (mut uploads, mut floods) = (Vec::new(), Vec::new());
    for (files, mebibytes) in FILES.into_iter().zip(MEBIBYTES) {
        let (mut upload, mut flood) = (Series::new("files", files), Series::new("output_mib", mebibytes));
        let (tree, line) = (workload::tree_of(files)?, workload::flood(mebibytes));
        for _ in 0..bench.runs_or(USUAL_RUNS) {
            let uploaded = async {
                let taken = timed(sandbox.files().upload_dir(&tree, "tree")).await?;
                let counted = succeed(&sandbox, Command::shell(COUNT_AND_REMOVE)).await?;
                workload::expect_count("the upload", &counted.stdout, files).map(|()| taken)
            };
            upload.record(uploaded.await);
            flood.record(timed(async { expect("it", count_output(&sandbox, &line).await?, mebibytes << 20) }).await);
        }
        uploads.push((files as u64, upload));
        floods.push((mebibytes, flood));
    }
    for sized in [uploads, floods] {
        measured.series.extend(with_tenfold_costs(sized, Series::median));
    }
    sandbox.teardown().await
}

/// Notes on each series how many times longer it took than the one of a tenth of its size.
fn with_tenfold_costs(
    sized: Vec<(u64, Series)>,
    time: impl Fn(&Series) -> Option<f64>,
) -> impl Iterator<Item = Series> {
    let times: Vec<_> = sized.iter().map(|(size, series)| (*size, time(series))).collect();
    sized.into_iter().map(move |(size, mut series)| {
        let tenth = times
            .iter()
            .find(|(other, _)| other * 10 == size)
            .and_then(|(_, time)| *time);
        series.figures.extend(
            time(&series)
                .zip(tenth)
                .map(|(whole, tenth)| ("tenfold_cost".into(), whole / tenth)),
        );
        series
    })
}

/// Asks for all at the same moment. Each one's time runs from then to its first result.
async fn crowd(bench: &Bench, backend: &Backend, count: usize) -> Series {
    let (mut series, mut totals, mut sizes) = (Series::new("sandboxes", count), Vec::new(), Vec::new());
    for _ in 0..bench.runs_or(USUAL_RUNS) {
        let (used_before, start) = (used_memory(), Instant::now());
        let one = async |_| {
            first_result(backend.spawn(bench.spec.clone()))
                .await
                .map(|(one, _)| (one, start.elapsed()))
        };
        let started = join_all((0..count).map(one)).await;
        let (total, used_after, mut live) = (start.elapsed(), used_memory(), Vec::new());
        for outcome in started {
            series.record(outcome.map(|(sandbox, taken)| {
                live.push(sandbox);
                taken
            }));
        }
        if live.len() == count {
            totals.push(total.as_secs_f64());
            let used = used_before
                .zip(used_after)
                .map(|(before, after)| after.saturating_sub(before));
            sizes.extend(used.map(|bytes| bytes as f64 / f64::from(1 << 20) / count as f64));
        }
        // All must answer while all are live.
        let answers = join_all(
            live.iter()
                .map(async |sandbox| succeed(sandbox, Command::new(TRUE)).await.map(drop)),
        )
        .await;
        let ends = join_all(live.iter().map(Sandbox::teardown)).await;
        answers
            .into_iter()
            .chain(ends)
            .filter_map(Result::err)
            .for_each(|error| series.fail(error));
    }
    // A service's sandboxes take none of this machine's memory.
    let is_here = backend.driver().describe().lease.is_none();
    let figures = [
        ("all_started_ms", median(&totals).map(|seconds| seconds * 1000.0)),
        (
            "starts_per_second",
            median(&totals).map(|seconds| count as f64 / seconds),
        ),
        ("host_mib_each", median(&sizes).filter(|_| is_here)),
    ];
    series.figures.extend(
        figures
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?))),
    );
    series
}
