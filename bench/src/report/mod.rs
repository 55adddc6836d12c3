//! A benchmark's results and their JSON form. The submodules render and compare reports.

mod answer;
mod backend;
mod chart;
mod compare;
mod csv;
mod figures;
mod html;
mod load;
mod machine;
mod ratio;
mod series;
mod summary;
mod table;
mod verdict;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

pub(crate) use backend::{
    BASELINE_NAME, BackendResults, TASKS_OWN_IMAGE, check_price, distinct_names, unknown_backend,
};
use load::Load;
pub(crate) use load::LoadRecorder;
use machine::Machine;
pub(crate) use machine::used_memory;
use sandkit_core::Result;
use serde::{Deserialize, Serialize};
pub(crate) use series::{Phase, Phases, Series, median};
use summary::Summary;
pub(crate) use verdict::Verdict;

use crate::{Suite, invalid_input};

const VERSION: u64 = 1;
const MAX_FILE_SIZE: sandkit_core::ByteSize = sandkit_core::ByteSize::mib(256);

/// The results of [`Bench::run`](crate::Bench::run). Read the figures from [`json`](Self::json).
#[derive(Debug, Clone)]
pub struct Report {
    data: ReportData,
}

/// The content of the JSON form.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct ReportData {
    version: u64,
    suite: Suite,
    /// The version of sandkit that was measured.
    sandkit: String,
    optimised: bool,
    started_at: String,
    machine: Machine,
    /// A copy of the first backend's ratios.
    ratios: BTreeMap<String, f64>,
    backends: Vec<BackendResults>,
    /// Docker's command line, if a task is a folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    baseline: Option<BackendResults>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    load: Option<Load>,
}

impl Report {
    pub(crate) fn new(suite: Suite) -> Self {
        let data = ReportData {
            version: VERSION,
            suite,
            sandkit: env!("CARGO_PKG_VERSION").into(),
            optimised: !cfg!(debug_assertions),
            started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            machine: Machine::current(),
            ratios: BTreeMap::new(),
            backends: Vec::new(),
            baseline: None,
            load: None,
        };
        Self { data }
    }

    pub(crate) fn finish(&mut self, backends: Vec<BackendResults>, baseline: Option<BackendResults>, load: Load) {
        self.data.ratios = backends.first().map(|first| first.ratios.clone()).unwrap_or_default();
        self.data.backends = backends;
        self.data.baseline = baseline;
        self.data.load = Some(load);
        self.store_figures();
    }

    /// Sets what one second on `backend` costs, as [`Bench::price`](crate::Bench::price) does.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput) if the report is not of tasks or has no such backend, or
    /// if the price is negative.
    pub fn with_price(mut self, backend: &str, per_second: f64) -> Result<Self> {
        check_price(per_second)?;
        if self.suite() != Suite::Tasks {
            return Err(invalid_input(format!(
                "`price` belongs to the suite `tasks`, and this is `{}`",
                self.suite()
            )));
        }
        let mut all_results = self.data.backends.iter_mut().chain(&mut self.data.baseline);
        match all_results.find(|results| results.name == backend) {
            Some(results) => results.price_per_second = Some(per_second),
            None => {
                return Err(unknown_backend(
                    backend,
                    &Vec::from_iter(self.all_results().map(|results| &*results.name)),
                ));
            }
        }
        self.store_figures();
        Ok(self)
    }

    /// Reads a file that holds the output of [`json`](Self::json).
    ///
    /// # Errors
    ///
    /// [`InvalidData`](sandkit_core::ErrorKind::InvalidData) if the file is not a report, or is of another version. An
    /// I/O error if the file cannot be read.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let text = sandkit_core::internal::read_text(file.as_ref(), MAX_FILE_SIZE)?;
        let name = file.as_ref().display();
        let invalid_data = |message: String| sandkit_core::Error::new(sandkit_core::ErrorKind::InvalidData, message);
        let malformed = |cause| invalid_data(format!("{name} is not a benchmark's report: {cause}"));
        match serde_json::from_str::<Versioned>(&text).map_err(malformed)?.version {
            VERSION => serde_json::from_str(&text).map(|data| Self { data }).map_err(malformed),
            other => Err(invalid_data(format!(
                "{name} is a report of version {other}, and this sandkit reads {VERSION}"
            ))
            .with_fix("upgrade sandkit")),
        }
    }

    /// The report as JSON, with every run's time and the ratios.
    pub fn json(&self) -> String {
        serde_json::json!(self.data).to_string()
    }

    /// What was measured.
    pub fn suite(&self) -> Suite {
        self.data.suite
    }

    /// How many runs failed.
    pub fn failures(&self) -> usize {
        self.all_series().map(|(_, series)| series.failures.len()).sum()
    }

    /// The backends' results, and then the baseline's.
    fn all_results(&self) -> impl Iterator<Item = &BackendResults> {
        self.data.backends.iter().chain(&self.data.baseline)
    }

    fn all_series(&self) -> impl Iterator<Item = (&BackendResults, &Series)> {
        self.all_results()
            .flat_map(|backend| backend.series.iter().map(move |series| (backend, series)))
    }

    /// The series of each task or call, in the order in which those ran.
    fn series_by_name(&self) -> Vec<Vec<(&BackendResults, &Series)>> {
        let mut positions = BTreeMap::new();
        let mut groups = Vec::new();
        for (backend, series) in self.all_series() {
            let position = *positions.entry(&series.name).or_insert_with(|| {
                groups.push(Vec::new());
                groups.len() - 1
            });
            groups[position].push((backend, series));
        }
        groups
    }

    /// `None` for any suite but `tasks`.
    fn summary(&self) -> Option<Summary<'_>> {
        (self.suite() == Suite::Tasks).then(|| Summary::new(self))
    }

    /// The warnings that apply to every figure in the report.
    fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.data.machine.emulated {
            caveats.push("The machine is emulated, so these times are no runtime's real speed.".into());
        }
        if !self.data.optimised {
            caveats.push("This is an unoptimised build of sandkit.".into());
        }
        caveats.extend(self.data.load.as_ref().and_then(Load::drift_warning));
        caveats
    }

    /// The lines that name the suite, the machine and the backends.
    fn context_lines(&self) -> Vec<String> {
        let ReportData {
            suite,
            sandkit,
            started_at,
            machine,
            load,
            ..
        } = &self.data;
        let mut lines = vec![
            format!("Suite {suite}, sandkit {sandkit}, {started_at}"),
            format!("Machine: {machine}"),
        ];
        lines.extend(load.as_ref().and_then(Load::describe));
        lines.extend(self.caveats());
        for BackendResults {
            name,
            isolation,
            details,
            image,
            caveats,
            ..
        } in self.all_results()
        {
            let details: String = details.iter().map(|(key, value)| format!("; {key} {value}")).collect();
            lines.push(format!("{name}: isolation {isolation}; image {image}{details}"));
            lines.extend(caveats.iter().map(|caveat| format!("{name}: {caveat}")));
        }
        lines
    }

    /// A line for each different failure, for each skip, and for each series whose times drifted.
    fn failure_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (backend, series) in self.all_series() {
            let label = series_label(backend, series);
            let mut counts = BTreeMap::new();
            for failure in &series.failures {
                *counts.entry(failure).or_insert(0) += 1;
            }
            for (failure, count) in counts {
                lines.push(format!("FAILED {count} × {label}: {failure}"));
            }
            if let Some(reason) = &series.skipped {
                lines.push(format!("Skipped {label}: {reason}"));
            }
            // The suite `scale` lists its sandboxes' times in the order in which they ended.
            if let Some(factor) = load::series_drift(series).filter(|_| self.suite() != Suite::Scale) {
                lines.push(format!(
                    "Drift in {label}: the later runs took {} times as long as the earlier ones",
                    format_number(factor)
                ));
            }
        }
        lines
    }
}

/// Identifies a series within a report, as in `docker repair cold`.
fn series_label(backend: &BackendResults, series: &Series) -> String {
    format!("{} {} {}", backend.name, series.name, series.case)
}

/// Formats `value` with three significant digits, or with more if they all come before the decimal point.
fn format_number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|bound| value < *bound).count();
    format!("{value:.decimals$}")
}

/// Formats `cost` with three significant digits, however small it is.
fn format_cost(cost: f64) -> String {
    const MAX_DECIMALS: i32 = 12;
    let decimals = (0..MAX_DECIMALS)
        .filter(|power| cost > 0.0 && cost * 10_f64.powi(*power) < 100.0)
        .count();
    format!("{cost:.decimals$}")
}
