//! A series: the times of repeated runs of one task, call or size, and their statistics.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use sandkit_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Case;
use crate::workload::on_one_line;

/// A part of a task's time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Queue,
    Build,
    Start,
    Upload,
    Install,
    Run,
    /// What it takes to start the solution and the tests, and to learn that they have ended.
    Exec,
    Solution,
    Tests,
    HealthCheck,
    Download,
    Teardown,
}

pub(super) const PHASES: [(Phase, &str); 12] = [
    (Phase::Queue, "queue"),
    (Phase::Build, "build"),
    (Phase::Start, "start"),
    (Phase::Upload, "upload"),
    (Phase::Install, "install"),
    (Phase::Run, "run"),
    (Phase::Exec, "exec"),
    (Phase::Solution, "solution"),
    (Phase::Tests, "tests"),
    (Phase::HealthCheck, "health_check"),
    (Phase::Download, "download"),
    (Phase::Teardown, "teardown"),
];

/// With fewer runs, the 99th percentile would only be the slowest run.
const MIN_RUNS_FOR_P99: usize = 100;

pub(crate) type Phases = BTreeMap<Phase, Duration>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Series {
    pub(super) name: String,
    /// `cold`, `warm` or `unsolved`, `sandkit` or `baseline`, or a size.
    pub(super) case: String,
    /// The times of the runs that gave the right result, in order.
    pub(super) times_ms: Vec<f64>,
    /// For each phase, its time in each of those runs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) phases_ms: BTreeMap<Phase, Vec<f64>>,
    /// Derived numbers by name, such as `median_ms`.
    pub(crate) figures: BTreeMap<String, f64>,
    pub(super) failures: Vec<String>,
    /// Why the series was skipped, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) skipped: Option<String>,
}

fn millis(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

/// The nearest-rank percentile: the smallest value that at least `percent` of `values` do not exceed.
fn percentile(values: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let rank = (values.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied()
}

pub(crate) fn median(values: &[f64]) -> Option<f64> {
    percentile(values, 50)
}

impl Series {
    pub(crate) fn new(name: &str, case: impl fmt::Display) -> Self {
        Self {
            name: name.into(),
            case: case.to_string(),
            ..Self::default()
        }
    }

    pub(crate) fn record(&mut self, run: Result<Duration>) {
        match run {
            Ok(time) => self.times_ms.push(millis(time)),
            Err(error) => self.fail(error),
        }
    }

    pub(crate) fn record_phases(&mut self, run: Result<Phases>) {
        for (phase, time) in run.iter().flatten() {
            self.phases_ms.entry(*phase).or_default().push(millis(*time));
        }
        self.record(run.map(|phases| phases.values().sum()));
    }

    /// Stores the figure `name`, if it has a value.
    pub(crate) fn set_figure(&mut self, name: &str, value: Option<f64>) {
        if let Some(value) = value {
            self.figures.insert(name.into(), value);
        }
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.failures.push(on_one_line(&error.to_string()));
    }

    pub(crate) fn runs(&self) -> usize {
        self.times_ms.len()
    }

    pub(crate) fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    pub(crate) fn median(&self) -> Option<f64> {
        self.percentile(50)
    }

    pub(super) fn percentile(&self, percent: usize) -> Option<f64> {
        percentile(&self.times_ms, percent)
    }

    pub(super) fn p99(&self) -> Option<f64> {
        self.percentile(99).filter(|_| self.runs() >= MIN_RUNS_FOR_P99)
    }

    /// For the warm runs of a task folder, each run's time outside the solution and the tests.
    ///
    /// A cold run has no such figure, since its build runs the task's own commands too.
    pub(super) fn overheads(&self) -> Option<Vec<f64>> {
        let (solution, tests) = (
            self.phases_ms.get(&Phase::Solution)?,
            self.phases_ms.get(&Phase::Tests)?,
        );
        let runs = self.times_ms.iter().zip(solution).zip(tests);
        let overheads = Vec::from_iter(runs.map(|((total, solution), tests)| total - solution - tests));
        (self.case == Case::Warm.name()).then_some(overheads)
    }

    pub(super) fn overhead(&self) -> Option<f64> {
        median(&self.overheads()?)
    }

    /// The phase's time in the median run, so that the phases add up to the median.
    pub(super) fn phase(&self, phase: Phase) -> Option<f64> {
        let median = self.median()?;
        let median_run = self.times_ms.iter().position(|time| *time == median)?;
        self.phases_ms.get(&phase)?.get(median_run).copied()
    }

    /// This series' median divided by `other`'s, if neither series has a failure.
    pub(crate) fn median_ratio(&self, other: &Self) -> Option<f64> {
        if self.has_failed() || other.has_failed() {
            return None;
        }
        let ratio = self.median()? / other.median()?;
        ratio.is_finite().then_some(ratio)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let hundred: Vec<_> = (1..=100).rev().map(f64::from).collect();
        assert_eq!(
            [0, 50, 99, 100].map(|percent| percentile(&hundred, percent)),
            [1.0, 50.0, 99.0, 100.0].map(Some)
        );
        assert_eq!((median(&[9.0, 1.0, 3.0]), median(&[])), (Some(3.0), None));
    }
}
