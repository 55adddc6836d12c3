//! Sums the suite `tasks` up: each backend's verdicts, and its times beside another's.

use std::collections::{BTreeMap, BTreeSet};

use super::backend::NOT_MEASURED;
use super::ratio::Ratio;
use super::{BackendResults, Phase, Report, Series, Verdict, median};
use crate::Case;

/// A view of a report, with each backend's series indexed.
pub(super) struct Summary<'a> {
    /// In the order in which they ran.
    pub(super) tasks: Vec<&'a str>,
    pub(super) backends: Vec<BackendSummary<'a>>,
    /// `None` if the baseline has run no task.
    pub(super) baseline: Option<BackendSummary<'a>>,
    /// The case by which the backends are compared: `warm`, unless only `cold` was measured.
    pub(super) main_case: Case,
    /// The tasks that every backend passes, of the backends that pass any.
    pub(super) common_tasks: Vec<&'a str>,
}

pub(super) struct BackendSummary<'a> {
    pub(super) results: &'a BackendResults,
    series: BTreeMap<(&'a str, &'a str), &'a Series>,
    verdicts: BTreeMap<&'a str, Verdict>,
}

impl<'a> BackendSummary<'a> {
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

    /// Whether the task got as far as its tests, or at least its solution.
    pub(super) fn has_tried(&self, task: &str) -> bool {
        !matches!(self.verdict(task), None | Some(Verdict::Refused | Verdict::Error))
    }

    pub(super) fn has_run(&self) -> bool {
        self.verdicts.values().any(|verdict| *verdict != Verdict::Refused)
    }

    pub(super) fn has_passed(&self, task: &str) -> bool {
        self.verdict(task) == Some(Verdict::Passed)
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
}

impl<'a> Summary<'a> {
    pub(super) fn new(report: &'a Report) -> Self {
        let mut seen = BTreeSet::new();
        let measured = || {
            report
                .all_series()
                .map(|(_, series)| series)
                .filter(|series| series.case != NOT_MEASURED)
        };
        let has_warm_runs = measured().any(|series| series.case == Case::Warm.name());
        let mut summary = Self {
            tasks: measured()
                .map(|series| &*series.name)
                .filter(|name| seen.insert(*name))
                .collect(),
            backends: report.data.backends.iter().map(BackendSummary::new).collect(),
            baseline: report
                .data
                .baseline
                .as_ref()
                .map(BackendSummary::new)
                .filter(BackendSummary::has_run),
            main_case: if has_warm_runs { Case::Warm } else { Case::Cold },
            common_tasks: Vec::new(),
        };
        let passing = Vec::from_iter(summary.all().filter(|backend| backend.passed_count() > 0));
        let is_common = |task: &&str| !passing.is_empty() && passing.iter().all(|backend| backend.has_passed(task));
        summary.common_tasks = summary.tasks.iter().copied().filter(is_common).collect();
        summary
    }

    /// The backends, and then the baseline.
    pub(super) fn all(&self) -> impl Iterator<Item = &BackendSummary<'a>> {
        self.backends.iter().chain(&self.baseline)
    }

    pub(super) fn find(&self, name: &str) -> Option<&BackendSummary<'a>> {
        self.all().find(|backend| backend.name() == name)
    }

    /// The baseline, for any `backend` but the baseline's own.
    pub(super) fn baseline_for(&self, backend: &BackendSummary) -> Option<&BackendSummary<'a>> {
        self.baseline
            .as_ref()
            .filter(|baseline| baseline.name() != backend.name())
    }

    /// Whose verdict on `task` the others are held against: the baseline's, or else the first backend's that ran it.
    pub(super) fn reference(&self, task: &str) -> Option<&BackendSummary<'a>> {
        self.baseline
            .iter()
            .chain(&self.backends)
            .find(|backend| backend.has_tried(task))
    }

    pub(super) fn differs(&self, backend: &BackendSummary, task: &str) -> bool {
        let is_baseline = self.baseline.is_some() && self.baseline_for(backend).is_none();
        match (backend.verdict(task), self.reference(task)) {
            (Some(verdict), Some(reference)) => !is_baseline && Some(verdict) != reference.verdict(task),
            _ => false,
        }
    }

    pub(super) fn differing_tasks(&self, backend: &BackendSummary) -> Vec<&'a str> {
        self.tasks
            .iter()
            .copied()
            .filter(|task| self.differs(backend, task))
            .collect()
    }

    /// The two backends' series of each common task. Empty if either backend passes no task.
    fn pairs(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Vec<(&'a Series, &'a Series)> {
        let case = self.main_case.name();
        let pair = |task: &&str| backend.series(task, case).zip(other.series(task, case));
        let tasks = self
            .common_tasks
            .iter()
            .filter(|task| backend.has_passed(task) && other.has_passed(task));
        tasks.filter_map(pair).collect()
    }

    fn task_ratios(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Vec<Ratio> {
        let pairs = self.pairs(backend, other).into_iter();
        pairs.filter_map(|(own, other)| Ratio::of_series(own, other)).collect()
    }

    /// `backend`'s time over `other`'s, as a geometric mean over the common tasks.
    pub(super) fn time_ratio(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Option<Ratio> {
        Ratio::mean_of(&self.task_ratios(backend, other))
    }

    pub(super) fn median_time_ratio(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Option<f64> {
        let ratios = Vec::from_iter(self.task_ratios(backend, other).iter().map(|ratio| ratio.value));
        // `median` takes the lower of two middle values, which would favour `backend`.
        let inverses = Vec::from_iter(ratios.iter().map(|ratio| ratio.recip()));
        Some((median(&ratios)? / median(&inverses)?).sqrt())
    }

    /// The sum of `backend`'s overheads in a round of the common tasks, over the same of `other`'s.
    pub(super) fn overhead_ratio(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Option<Ratio> {
        let sums_by_round = |series: Vec<&Series>| {
            let add =
                |sums: Vec<f64>, next: Vec<f64>| Vec::from_iter(sums.iter().zip(next).map(|(sum, time)| sum + time));
            series.into_iter().filter_map(Series::overheads).reduce(add)
        };
        let (own, others) = self.pairs(backend, other).into_iter().unzip();
        Ratio::of_times(&sums_by_round(own)?, &sums_by_round(others)?)
    }

    /// Whether there are task folders, and none was run without its solution.
    pub(super) fn lacks_unsolved_runs(&self) -> bool {
        let mut series = self.all().flat_map(|backend| &backend.results.series);
        let has_folders = self
            .all()
            .flat_map(|backend| &backend.results.series)
            .any(|series| series.phases_ms.contains_key(&Phase::Tests));
        has_folders && series.all(|series| series.case != Case::Unsolved.name())
    }

    /// The mean of `figure` over the common tasks, if each of them has that figure.
    pub(super) fn mean(&self, backend: &BackendSummary, case: Case, figure: fn(&Series) -> Option<f64>) -> Option<f64> {
        let values = self
            .common_tasks
            .iter()
            .map(|task| figure(backend.series(task, case.name())?));
        let mean = values.sum::<Option<f64>>()? / self.common_tasks.len() as f64;
        mean.is_finite().then_some(mean)
    }
}
