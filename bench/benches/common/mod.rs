//! Measures a sandkit call beside its baseline, in one run.

use std::time::{Duration, Instant};

use criterion::Criterion;

/// How long the two sides of one comparison take turns for.
const INTERLEAVED_FOR: Duration = Duration::from_secs(10);
/// A turn is more than one call, so that neither side mostly pays for the work that the other leaves behind.
const TURN: Duration = Duration::from_millis(100);
const LEAST_ROUNDS: usize = 30;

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
        mut ours: impl FnMut() -> Duration,
        mut baseline: impl FnMut() -> Duration,
    ) {
        let (mut group, mut chosen) = (self.criterion.benchmark_group(name), false);
        for (side, once) in [
            ("sandkit", &mut ours as &mut dyn FnMut() -> Duration),
            ("baseline", &mut baseline),
        ] {
            group.bench_function(side, |bencher| {
                chosen = true;
                bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum());
            });
        }
        group.finish();
        if !chosen {
            return;
        }
        let (start, mut our_times, mut baseline_times) = (Instant::now(), Vec::new(), Vec::new());
        while baseline_times.len().min(our_times.len()) < LEAST_ROUNDS || start.elapsed() < INTERLEAVED_FOR {
            take_turn(&mut ours, &mut our_times);
            take_turn(&mut baseline, &mut baseline_times);
        }
        let (rounds, ours, baseline) = (
            our_times.len().min(baseline_times.len()),
            median(our_times),
            median(baseline_times),
        );
        let (cost, speed) = (ours.div_duration_f64(baseline), baseline.div_duration_f64(ours));
        self.lines.push(format!(
            "{name:20} {ours:>10.1?} {baseline:>10.1?} {cost:>10.3} {speed:>10.2} {rounds:>7}"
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

fn take_turn(once: &mut impl FnMut() -> Duration, times: &mut Vec<Duration>) {
    let start = Instant::now();
    times.push(once());
    while start.elapsed() < TURN {
        times.push(once());
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
