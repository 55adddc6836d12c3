//! Records how busy the machine is during a benchmark, and notices when its speed drifts.

use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::ratio::Ratio;
use super::{Series, format_number, median};

const MIN_SAMPLE_GAP: Duration = Duration::from_millis(250);
/// Enough for about 20 ms, which is several of the scheduler's time slices.
const PROBE_STEPS: u64 = if cfg!(debug_assertions) { 2_000_000 } else { 20_000_000 };
/// A change of speed by less than this factor is not called drift.
const DRIFT_FACTOR: f64 = 1.25;
/// Drift compares medians, each of at least this many values.
const MIN_PART_LENGTH: usize = 3;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Load {
    samples: Vec<Sample>,
    drifted: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Sample {
    /// Since the first sample.
    seconds: f64,
    /// The kernel's average over one minute, which includes the benchmark's own work.
    load_average: Option<f64>,
    /// The time of a fixed computation on every core at once.
    probe_ms: f64,
}

#[derive(Default)]
pub(crate) struct LoadRecorder {
    /// The times of the first and of the latest sample.
    span: Option<(Instant, Instant)>,
    samples: Vec<Sample>,
}

impl LoadRecorder {
    /// Does nothing if the latest sample is recent. Blocks.
    pub(crate) fn sample(&mut self) {
        if self.span.is_some_and(|(_, latest)| latest.elapsed() < MIN_SAMPLE_GAP) {
            return;
        }
        let first = self.span.map_or_else(Instant::now, |(first, _)| first);
        self.samples.push(Sample {
            seconds: first.elapsed().as_secs_f64(),
            load_average: load_average(),
            probe_ms: time_probe().as_secs_f64() * 1000.0,
        });
        self.span = Some((first, Instant::now()));
    }

    pub(crate) fn finish(&mut self) -> Load {
        let mut load = Load {
            samples: std::mem::take(&mut self.samples),
            drifted: false,
        };
        load.drifted = load.drift().is_some();
        load
    }
}

fn load_average() -> Option<f64> {
    std::fs::read_to_string("/proc/loadavg")
        .ok()?
        .split(' ')
        .next()?
        .parse()
        .ok()
}

/// Unlike the load average, this also shows a virtual machine's neighbours and a throttled processor.
fn time_probe() -> Duration {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| (0..PROBE_STEPS).fold(1_u64, |state, step| black_box(state.wrapping_mul(31) ^ step)));
        }
    });
    started.elapsed()
}

impl Load {
    /// The probe's median in the slowest third of the benchmark over that in the fastest, if that is drift.
    fn drift(&self) -> Option<f64> {
        let probes = Vec::from_iter(self.samples.iter().map(|sample| sample.probe_ms));
        let third = |index: usize| &probes[probes.len() * index / 3..probes.len() * (index + 1) / 3];
        let medians = (0..3)
            .map(third)
            .filter(|part| part.len() >= MIN_PART_LENGTH)
            .filter_map(median);
        let (fastest, slowest) = extremes(medians)?;
        Some(slowest / fastest).filter(|factor| *factor > DRIFT_FACTOR)
    }

    pub(super) fn drift_warning(&self) -> Option<String> {
        let factor = format_number(self.drift()?);
        Some(format!(
            "The machine's speed drifted: a fixed computation took {factor} times as long in one third of the benchmark as in another."
        ))
    }

    pub(super) fn describe(&self) -> Option<String> {
        let (lowest, highest) = extremes(self.samples.iter().filter_map(|sample| sample.load_average))?;
        Some(format!(
            "Load average: {lowest:.2} to {highest:.2}, with the benchmark's own work"
        ))
    }
}

fn extremes(values: impl Iterator<Item = f64> + Clone) -> Option<(f64, f64)> {
    values.clone().reduce(f64::min).zip(values.reduce(f64::max))
}

/// The median of a series' later runs over that of its earlier ones, if that is drift and beyond the noise.
pub(super) fn series_drift(series: &Series) -> Option<f64> {
    let (earlier, later) = series.times_ms.split_at(series.runs() / 2);
    let ratio = Ratio::of_times(later, earlier).filter(|_| earlier.len() >= MIN_PART_LENGTH)?;
    let (low, high) = ratio.interval()?;
    let is_slower = low > 1.0 && ratio.value > DRIFT_FACTOR;
    let is_faster = high < 1.0 && ratio.value < 1.0 / DRIFT_FACTOR;
    (is_slower || is_faster).then_some(ratio.value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_change_is_drift_and_a_spike_is_not() {
        for (times, is_drift) in [
            ([10.0, 10.2, 9.9, 10.1, 20.0, 20.3, 19.8, 20.1, 20.0], true),
            ([10.0, 10.2, 9.9, 10.1, 50.0, 10.3, 9.8, 10.1, 10.0], false),
        ] {
            let samples = times.map(|probe_ms| Sample {
                seconds: 0.0,
                load_average: None,
                probe_ms,
            });
            let mut recorder = LoadRecorder {
                span: None,
                samples: samples.into(),
            };
            assert_eq!(recorder.finish().drifted, is_drift, "{times:?}");
            let series = Series {
                times_ms: times.into(),
                ..Series::default()
            };
            assert_eq!(series_drift(&series).is_some(), is_drift, "{times:?}");
        }
    }
}
