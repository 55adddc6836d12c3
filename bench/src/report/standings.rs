//! Sums the suite `tasks` up: each backend's verdicts, and its times beside another's.

use std::collections::{BTreeMap, BTreeSet};

use super::backend::NOT_MEASURED;
use super::ratio::Ratio;
use super::{BackendResults, Report, Series, Verdict, median};
use crate::Case;

/// A view of a report, with each backend's series indexed.
pub(super) struct Standings<'a> {
    /// In the order in which they ran.
    pub(super) tasks: Vec<&'a str>,
    pub(super) backends: Vec<Standing<'a>>,
    /// `None` if the baseline has run no task.
    pub(super) baseline: Option<Standing<'a>>,
    /// The case by which the backends are compared: `warm`, unless only `cold` was measured.
    pub(super) main_case: Case,
    /// The tasks that every backend passes, of the backends that pass any.
    pub(super) common_tasks: Vec<&'a str>,
}

pub(super) struct Standing<'a> {
    pub(super) results: &'a BackendResults,
    series: BTreeMap<(&'a str, &'a str), &'a Series>,
    verdicts: BTreeMap<&'a str, Verdict>,
}

impl<'a> Standing<'a> {
    fn new(results: &'a BackendResults) -> Self {
        let mut by_task: BTreeMap<&str, Vec<&Series>> = BTreeMap::new();
        for series in results.series.iter().filter(|series| series.case != NOT_MEASURED) {
            by_task.entry(&series.name).or_default().push(series);
        }
        // A report of release 0.1.0 stores no verdicts.
        let verdict = |task, series| {
            results
                .verdicts
                .get(task)
                .copied()
                .unwrap_or_else(|| Verdict::of_runs(series))
        };
        Self {
            results,
            series: results
                .series
                .iter()
                .map(|series| ((&*series.name, &*series.case), series))
                .collect(),
            verdicts: by_task
                .into_iter()
                .map(|(task, series)| (task, verdict(task, series)))
                .collect(),
        }
    }

    pub(super) fn name(&self) -> &'a str {
        &self.results.name
    }

    pub(super) fn verdict(&self, task: &str) -> Option<Verdict> {
        self.verdicts.get(task).copied()
    }

    pub(super) fn has_run(&self) -> bool {
        self.verdicts.values().any(|verdict| *verdict != Verdict::Refused)
    }

    pub(super) fn passed_count(&self) -> usize {
        self.verdicts
            .values()
            .filter(|verdict| **verdict == Verdict::Passed)
            .count()
    }

    pub(super) fn series(&self, task: &str, case: &str) -> Option<&'a Series> {
        self.series.get(&(task, case)).copied()
    }

    /// The series of the tasks that pass both here and on `other`, in pairs.
    fn pairs(&self, other: &Self, case: Case) -> Vec<(&'a Series, &'a Series)> {
        let passed = |task: &&&str| {
            [self, other]
                .iter()
                .all(|side| side.verdict(task) == Some(Verdict::Passed))
        };
        let pair = |task: &&str| self.series(task, case.name()).zip(other.series(task, case.name()));
        self.verdicts.keys().filter(passed).filter_map(pair).collect()
    }

    fn task_ratios(&self, other: &Self, case: Case) -> Vec<Ratio> {
        self.pairs(other, case)
            .into_iter()
            .filter_map(|(own, other)| Ratio::of_series(own, other))
            .collect()
    }

    /// This backend's time over `other`'s, as a geometric mean over the tasks that both pass.
    pub(super) fn time_ratio(&self, other: &Self, case: Case) -> Option<Ratio> {
        Ratio::mean_of(&self.task_ratios(other, case))
    }

    pub(super) fn median_time_ratio(&self, other: &Self, case: Case) -> Option<f64> {
        let ratios = Vec::from_iter(self.task_ratios(other, case).iter().map(|ratio| ratio.value));
        // `median` takes the lower of two middle values, which would favour this backend.
        let inverses = Vec::from_iter(ratios.iter().map(|ratio| ratio.recip()));
        Some((median(&ratios)? / median(&inverses)?).sqrt())
    }

    /// The sum of this backend's overheads over the sum of `other`'s.
    pub(super) fn overhead_ratio(&self, other: &Self) -> Option<f64> {
        let pairs = self.pairs(other, Case::Warm).into_iter();
        let overheads = pairs.filter_map(|(own, other)| own.overhead().zip(other.overhead()));
        let (own, other) = overheads.reduce(|sums, next| (sums.0 + next.0, sums.1 + next.1))?;
        Some(own / other)
    }
}

impl<'a> Standings<'a> {
    pub(super) fn new(report: &'a Report) -> Self {
        let mut seen = BTreeSet::new();
        let measured = || {
            report
                .all_series()
                .map(|(_, series)| series)
                .filter(|series| series.case != NOT_MEASURED)
        };
        let has_warm_runs = measured().any(|series| series.case == Case::Warm.name());
        let mut standings = Self {
            tasks: measured()
                .map(|series| &*series.name)
                .filter(|name| seen.insert(*name))
                .collect(),
            backends: report.data.backends.iter().map(Standing::new).collect(),
            baseline: report
                .data
                .baseline
                .as_ref()
                .map(Standing::new)
                .filter(Standing::has_run),
            main_case: if has_warm_runs { Case::Warm } else { Case::Cold },
            common_tasks: Vec::new(),
        };
        let passing = Vec::from_iter(standings.all().filter(|standing| standing.passed_count() > 0));
        let is_common = |task: &&str| {
            !passing.is_empty()
                && passing
                    .iter()
                    .all(|standing| standing.verdict(task) == Some(Verdict::Passed))
        };
        standings.common_tasks = standings.tasks.iter().copied().filter(is_common).collect();
        standings
    }

    /// The backends, and then the baseline.
    pub(super) fn all(&self) -> impl Iterator<Item = &Standing<'a>> {
        self.backends.iter().chain(&self.baseline)
    }

    pub(super) fn find(&self, name: &str) -> Option<&Standing<'a>> {
        self.all().find(|standing| standing.name() == name)
    }

    /// The baseline, for any `standing` but the baseline's own.
    pub(super) fn baseline_for(&self, standing: &Standing) -> Option<&Standing<'a>> {
        self.baseline
            .as_ref()
            .filter(|baseline| baseline.name() != standing.name())
    }

    /// Whose verdict on `task` the others are held against: the baseline's, or else the first backend's that ran it.
    pub(super) fn reference(&self, task: &str) -> Option<&Standing<'a>> {
        let has_run = |standing: &&Standing| {
            standing
                .verdict(task)
                .is_some_and(|verdict| verdict != Verdict::Refused)
        };
        self.baseline.iter().chain(&self.backends).find(has_run)
    }

    pub(super) fn differs(&self, standing: &Standing, task: &str) -> bool {
        let is_baseline = self.baseline.is_some() && self.baseline_for(standing).is_none();
        match (standing.verdict(task), self.reference(task)) {
            (Some(verdict), Some(reference)) => !is_baseline && Some(verdict) != reference.verdict(task),
            _ => false,
        }
    }

    pub(super) fn differing_tasks(&self, standing: &Standing) -> Vec<&'a str> {
        self.tasks
            .iter()
            .copied()
            .filter(|task| self.differs(standing, task))
            .collect()
    }

    /// The mean of `figure` over the common tasks, if each of them has that figure.
    pub(super) fn mean(&self, standing: &Standing, case: Case, figure: fn(&Series) -> Option<f64>) -> Option<f64> {
        let values = self
            .common_tasks
            .iter()
            .map(|task| figure(standing.series(task, case.name())?));
        let mean = values.sum::<Option<f64>>()? / self.common_tasks.len() as f64;
        mean.is_finite().then_some(mean)
    }
}
