//! The numbers that are derived from the runs. Every form of the report takes them from here, under these names.

use super::ratio::Ratio;
use super::summary::{BackendSummary, Summary};
use super::{BackendResults, Report, Series};
use crate::{Case, Suite};

pub(super) type Figures = Vec<(&'static str, Option<f64>)>;

fn with_interval([value, low, high]: [&'static str; 3], ratio: Option<Ratio>) -> Figures {
    let (low_end, high_end) = ratio.and_then(|ratio| ratio.interval()).unzip();
    vec![
        (value, ratio.map(|ratio| ratio.value)),
        (low, low_end),
        (high, high_end),
    ]
}

const TIME_RATIO: [&str; 3] = ["time_ratio", "time_ratio_low", "time_ratio_high"];
const OVERHEAD_RATIO: [&str; 3] = ["overhead_ratio", "overhead_ratio_low", "overhead_ratio_high"];

impl<'a> Summary<'a> {
    /// The figures of one backend over all tasks.
    pub(super) fn backend_figures(&self, backend: &BackendSummary<'a>) -> Figures {
        let baseline = self.baseline_for(backend);
        let main_time = self.mean(backend, self.main_case, Series::median);
        let mut figures = vec![
            ("tasks", Some(self.tasks.len() as f64)),
            ("tasks_passed", Some(backend.passed_count() as f64)),
            ("cold_ms", self.mean(backend, Case::Cold, Series::median)),
            ("warm_ms", self.mean(backend, Case::Warm, Series::median)),
            (
                "median_time_ratio",
                baseline.and_then(|baseline| self.median_time_ratio(backend, baseline)),
            ),
            ("overhead_ms", self.mean(backend, Case::Warm, Series::overhead)),
            ("cost", backend.results.cost_of(main_time)),
        ];
        let time_ratio = baseline.and_then(|baseline| self.time_ratio(backend, baseline));
        let overhead_ratio = baseline.and_then(|baseline| self.overhead_ratio(backend, baseline));
        figures.extend(with_interval(TIME_RATIO, time_ratio));
        figures.extend(with_interval(OVERHEAD_RATIO, overhead_ratio));
        figures
    }

    /// The figures of one case of a task.
    pub(super) fn task_figures(&self, backend: &BackendResults, series: &Series) -> Figures {
        let baseline = self
            .baseline
            .as_ref()
            .filter(|baseline| baseline.name() != backend.name);
        let baseline_series = baseline.and_then(|baseline| baseline.series(&series.name, &series.case));
        let mut figures = with_interval(
            TIME_RATIO,
            baseline_series.and_then(|other| Ratio::of_series(series, other)),
        );
        figures.extend([
            ("overhead_ms", series.overhead()),
            ("cost", backend.cost_of(series.median())),
        ]);
        figures
    }
}

/// A call's ratio is the other way round from a task's: the baseline's time over sandkit's.
pub(super) fn call_figures(backend: &BackendResults, series: &Series) -> Figures {
    let baseline = backend
        .series_of(&series.name)
        .find(|other| other.case == "baseline" && series.case == "sandkit");
    with_interval(
        ["ratio", "ratio_low", "ratio_high"],
        baseline.and_then(|baseline| Ratio::of_series(baseline, series)),
    )
}

impl Report {
    /// Writes the figures into the data, for the readers of the JSON form.
    pub(super) fn store_figures(&mut self) {
        let source = self.clone();
        let summary = Summary::new(&source);
        let all_results = self.data.backends.iter_mut().chain(&mut self.data.baseline);
        for (backend, source_backend) in all_results.zip(source.all_results()) {
            for series in &mut backend.series {
                let mut figures = vec![("median_ms", series.median()), ("p99_ms", series.p99())];
                match source.suite() {
                    Suite::Tasks => figures.extend(summary.task_figures(source_backend, series)),
                    Suite::Calls => figures.extend(call_figures(source_backend, series)),
                    Suite::Scale | Suite::Workspace => {}
                }
                figures
                    .into_iter()
                    .for_each(|(name, value)| series.set_figure(name, value));
            }
            if let Some(summed) = summary.find(&backend.name).filter(|_| source.suite() == Suite::Tasks) {
                let figures = summary.backend_figures(summed).into_iter();
                backend.figures = figures
                    .filter_map(|(name, value)| Some((name.to_owned(), value?)))
                    .collect();
                backend.differs = summary.differing_tasks(summed).into_iter().map(String::from).collect();
            }
        }
    }
}
