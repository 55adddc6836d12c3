//! The suite `scale`: many sandboxes at once, and ten times the files or the output.

use std::num::NonZero;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandkit_core::{Backend, Command, Result, Sandbox};

use crate::Bench;
use crate::report::{BackendResults, Series, median, used_memory};
use crate::workload::{
    self, COUNT_AND_REMOVE, TRUE_PROGRAM, count_output, exec_successfully, expect_equal, time_to_first_result, timed,
};

const DEFAULT_COUNTS: [usize; 3] = [1, 10, 100];
const DEFAULT_RUNS: usize = 3;
const UPLOAD_FILE_COUNTS: [usize; 2] = [1000, 10_000];
const OUTPUT_SIZES_MIB: [u64; 2] = [32, 320];
const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;

/// A series with the size of its work: a number of sandboxes, of files or of MiB.
struct SizedSeries {
    size: u64,
    series: Series,
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, results: &mut BackendResults) -> Result<()> {
    let mut counts: Vec<_> = bench.counts.iter().copied().map(NonZero::get).collect();
    if counts.is_empty() {
        counts.extend(DEFAULT_COUNTS);
    }
    counts.sort_unstable();
    counts.dedup();
    let mut starts = Vec::new();
    for count in counts {
        bench.report_status(backend, format_args!("{count} at once"));
        starts.push(SizedSeries {
            size: count as u64,
            series: measure_concurrent_starts(bench, backend, count).await,
        });
    }
    let all_started_ms = |series: &Series| series.figures.get("all_started_ms").copied();
    results.series.extend(with_tenfold_costs(starts, all_started_ms));
    measure_uploads_and_output(bench, backend, results).await
}

async fn measure_uploads_and_output(bench: &Bench, backend: &Backend, results: &mut BackendResults) -> Result<()> {
    let sandbox = backend.spawn(bench.spec.clone()).await?;
    bench.report_status(backend, "ten times the files and the output");
    let mut uploads = Vec::new();
    let mut outputs = Vec::new();
    for (files, mebibytes) in UPLOAD_FILE_COUNTS.into_iter().zip(OUTPUT_SIZES_MIB) {
        let mut upload = Series::new("files", files);
        let mut output = Series::new("output_mib", mebibytes);
        let tree = workload::create_file_tree(files)?;
        let line = workload::flood_line(mebibytes);
        for _ in 0..bench.runs_or(DEFAULT_RUNS) {
            upload.record(time_upload(&sandbox, tree.path(), files).await);
            let read_output = async { expect_equal("it", count_output(&sandbox, &line).await?, mebibytes << 20) };
            output.record(timed(read_output).await);
        }
        uploads.push(SizedSeries {
            size: files as u64,
            series: upload,
        });
        outputs.push(SizedSeries {
            size: mebibytes,
            series: output,
        });
    }
    results.series.extend(with_tenfold_costs(uploads, Series::median));
    results.series.extend(with_tenfold_costs(outputs, Series::median));
    sandbox.teardown().await
}

async fn time_upload(sandbox: &Sandbox, tree: &Path, files: usize) -> Result<Duration> {
    let elapsed = timed(sandbox.files().upload_dir(tree, "tree")).await?;
    let counted = exec_successfully(sandbox, Command::shell(COUNT_AND_REMOVE)).await?;
    workload::expect_count("the upload", &counted.stdout, files)?;
    Ok(elapsed)
}

/// Gives each series the figure `tenfold_cost`: its time, divided by the time of the series a tenth of its size.
fn with_tenfold_costs(all: Vec<SizedSeries>, time_of: impl Fn(&Series) -> Option<f64>) -> Vec<Series> {
    let tenfold_cost = |large: &SizedSeries| {
        let small = all.iter().find(|small| small.size * 10 == large.size)?;
        Some(time_of(&large.series)? / time_of(&small.series)?)
    };
    let costs: Vec<_> = all.iter().map(tenfold_cost).collect();
    let mut annotated = Vec::new();
    for (SizedSeries { mut series, .. }, cost) in all.into_iter().zip(costs) {
        series.set_figure("tenfold_cost", cost);
        annotated.push(series);
    }
    annotated
}

/// Spawns `count` sandboxes at the same moment. Each sandbox's time runs from that moment to its first result.
async fn measure_concurrent_starts(bench: &Bench, backend: &Backend, count: usize) -> Series {
    let mut series = Series::new("sandboxes", count);
    let mut seconds_to_start_all = Vec::new();
    let mut mib_per_sandbox = Vec::new();
    for _ in 0..bench.runs_or(DEFAULT_RUNS) {
        let memory_before = used_memory();
        let started = Instant::now();
        let start_one = async |_| -> Result<_> {
            let (sandbox, _) = time_to_first_result(backend.spawn(bench.spec.clone())).await?;
            Ok((sandbox, started.elapsed()))
        };
        let outcomes = join_all((0..count).map(start_one)).await;
        let total_time = started.elapsed();
        let memory_after = used_memory();

        let mut sandboxes = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok((sandbox, elapsed)) => {
                    sandboxes.push(sandbox);
                    series.record(Ok(elapsed));
                }
                Err(error) => series.fail(error),
            }
        }
        if sandboxes.len() == count {
            seconds_to_start_all.push(total_time.as_secs_f64());
            if let Some((before, after)) = memory_before.zip(memory_after) {
                mib_per_sandbox.push(after.saturating_sub(before) as f64 / BYTES_PER_MIB / count as f64);
            }
        }
        check_and_tear_down(&sandboxes, &mut series).await;
    }
    let median_seconds = median(&seconds_to_start_all);
    series.set_figure("all_started_ms", median_seconds.map(|seconds| seconds * 1000.0));
    series.set_figure(
        "starts_per_second",
        median_seconds.map(|seconds| count as f64 / seconds),
    );
    // A backend with leases runs its sandboxes elsewhere, where they take none of this machine's memory.
    if backend.driver().describe().lease.is_none() {
        series.set_figure("host_mib_each", median(&mib_per_sandbox));
    }
    series
}

/// Checks that every sandbox answers while all are running, and then tears them down. Failures go to `series`.
async fn check_and_tear_down(sandboxes: &[Sandbox], series: &mut Series) {
    let run_true = async |sandbox| exec_successfully(sandbox, Command::new(TRUE_PROGRAM)).await.map(drop);
    let answers = join_all(sandboxes.iter().map(run_true)).await;
    let teardowns = join_all(sandboxes.iter().map(Sandbox::teardown)).await;
    for error in answers.into_iter().chain(teardowns).filter_map(Result::err) {
        series.fail(error);
    }
}
