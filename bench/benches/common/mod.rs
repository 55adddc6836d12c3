//! Measures a sandkit call beside its baseline, in one run.

use std::time::{Duration, Instant};

use criterion::Criterion;

/// How long the two sides of one comparison take turns for.
const MIN_INTERLEAVED_TIME: Duration = Duration::from_secs(10);
/// A turn is more than one call, so that neither side mostly pays for the work that the other leaves behind.
const TURN_DURATION: Duration = Duration::from_millis(100);
const MIN_ROUNDS: usize = 30;

/// Runs comparisons under criterion, and prints their ratios at the end.
pub(crate) struct Comparisons {
    criterion: Criterion,
    lines: Vec<String>,
}

impl Comparisons {
    /// Takes criterion's usual arguments.
    pub(crate) fn from_args() -> Self {
        let criterion = Criterion::default()
            .sample_size(20)
            .warm_up_time(Duration::from_millis(500))
            .measurement_time(Duration::from_secs(2));
        Self {
            criterion: criterion.configure_from_args(),
            lines: Vec::new(),
        }
    }

    /// Each side does its work once and returns the time of the part that counts.
    ///
    /// Criterion measures them one after the other. The ratio comes from a further pass in which
    /// they take turns, so that a change in the machine's load falls on both.
    pub(crate) fn compare(
        &mut self,
        name: &str,
        mut sandkit: impl FnMut() -> Duration,
        mut baseline: impl FnMut() -> Duration,
    ) {
        let mut group = self.criterion.benchmark_group(name);
        let mut matches_filter = false;
        for (side, time_once) in [
            ("sandkit", &mut sandkit as &mut dyn FnMut() -> Duration),
            ("baseline", &mut baseline),
        ] {
            group.bench_function(side, |bencher| {
                matches_filter = true;
                bencher.iter_custom(|rounds| (0..rounds).map(|_| time_once()).sum());
            });
        }
        group.finish();
        if !matches_filter {
            return;
        }
        let started = Instant::now();
        let mut sandkit_times = Vec::new();
        let mut baseline_times = Vec::new();
        while baseline_times.len().min(sandkit_times.len()) < MIN_ROUNDS || started.elapsed() < MIN_INTERLEAVED_TIME {
            take_turn(&mut sandkit, &mut sandkit_times);
            take_turn(&mut baseline, &mut baseline_times);
        }
        let rounds = sandkit_times.len().min(baseline_times.len());
        let sandkit = median(sandkit_times);
        let baseline = median(baseline_times);
        let cost = sandkit.div_duration_f64(baseline);
        let speed = baseline.div_duration_f64(sandkit);
        self.lines.push(format!(
            "{name:20} {sandkit:>10.1?} {baseline:>10.1?} {cost:>10.3} {speed:>10.2} {rounds:>7}"
        ));
    }

    /// Prints the medians and their ratios.
    pub(crate) fn finish(self) {
        self.criterion.final_summary();
        println!(
            "{:20} {:>10} {:>10} {:>10} {:>10} {:>7}",
            "medians", "sandkit", "baseline", "ours/base", "base/ours", "rounds"
        );
        println!("{}", self.lines.join("\n"));
    }
}

fn take_turn(time_once: &mut impl FnMut() -> Duration, times: &mut Vec<Duration>) {
    let started = Instant::now();
    times.push(time_once());
    while started.elapsed() < TURN_DURATION {
        times.push(time_once());
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
