//! Measures a sandkit call beside its baseline, in one run.

use std::time::{Duration, Instant};

use criterion::Criterion;
use sandkit::{Backend, Command, Sandbox, Spec};

/// How long the two sides of one comparison take turns for.
const INTERLEAVED_FOR: Duration = Duration::from_secs(10);
/// A turn is more than one call, so that neither side mostly pays for the work that the other leaves behind.
const TURN: Duration = Duration::from_millis(100);
const LEAST_ROUNDS: usize = 30;

/// How long `work` takes. Its result is dropped afterwards.
pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    let _result = work();
    start.elapsed()
}

/// The program that an exec runs.
pub const TRUE: &str = "/usr/bin/true";

/// Runs it, and panics unless it succeeds.
pub async fn exec_true(sandbox: &Sandbox) {
    assert!(sandbox.exec(Command::new(TRUE)).await.expect("the call to work").success());
}

/// From asking for a sandbox to the result of its first command. The teardown is not counted.
pub async fn time_to_first_result(backend: &Backend, spec: &Spec) -> Duration {
    let start = Instant::now();
    let sandbox = backend.spawn(spec.clone()).await.expect("the spawn to work");
    exec_true(&sandbox).await;
    let taken = start.elapsed();
    sandbox.teardown().await.expect("the teardown to work");
    taken
}

/// Runs comparisons under criterion, and prints their ratios at the end.
pub struct Comparisons {
    criterion: Criterion,
    lines: Vec<String>,
}

impl Comparisons {
    /// Takes criterion's usual arguments.
    pub fn from_args() -> Self {
        let criterion = Criterion::default()
            .sample_size(20)
            .warm_up_time(Duration::from_millis(500))
            .measurement_time(Duration::from_secs(2));
        Self { criterion: criterion.configure_from_args(), lines: Vec::new() }
    }

    /// Each side does its work once and returns the time of the part that counts.
    ///
    /// Criterion measures them one after the other. The ratio comes from a further pass in which
    /// they take turns, so that a change in the machine's load falls on both.
    pub fn compare(&mut self, name: &str, mut ours: impl FnMut() -> Duration, mut baseline: impl FnMut() -> Duration) {
        let (mut group, mut chosen) = (self.criterion.benchmark_group(name), false);
        for (side, once) in [("sandkit", &mut ours as &mut dyn FnMut() -> Duration), ("baseline", &mut baseline)] {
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
        let (rounds, ours, baseline) =
            (our_times.len().min(baseline_times.len()), median(our_times), median(baseline_times));
        let (cost, speed) = (ours.div_duration_f64(baseline), baseline.div_duration_f64(ours));
        self.lines.push(format!("{name:20} {ours:>10.1?} {baseline:>10.1?} {cost:>10.3} {speed:>10.2} {rounds:>7}"));
    }

    /// Prints the medians and their ratios.
    pub fn finish(self) {
        self.criterion.final_summary();
        println!(
            "{:20} {:>10} {:>10} {:>10} {:>10} {:>7}",
            "medians", "sandkit", "baseline", "ours/base", "base/ours", "rounds"
        );
        println!("{}", self.lines.join("\n"));
    }
}

impl std::fmt::Debug for Comparisons {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.lines).finish()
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
