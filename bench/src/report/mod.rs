//! A benchmark's results and their JSON form. The submodules render and compare reports.

mod chart;
mod compare;
mod html;
mod machine;
mod series;
mod table;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use machine::Machine;
pub(crate) use machine::used_memory;
use sandkit_core::{Backend, Result, SandboxInfo};
use serde::{Deserialize, Serialize};
pub(crate) use series::{Phase, Phases, Series, median};

use crate::Suite;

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
}

/// One backend's results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct BackendResults {
    name: String,
    isolation: String,
    details: BTreeMap<String, String>,
    image: String,
    pub(crate) caveats: Vec<String>,
    /// For each call, the baseline's median time over sandkit's.
    pub(crate) ratios: BTreeMap<String, f64>,
    pub(crate) series: Vec<Series>,
}

impl BackendResults {
    pub(crate) fn new(backend: &Backend, sandbox: &SandboxInfo) -> Self {
        let host = backend
            .details()
            .get("service")
            .and_then(|url| Some(reqwest::Url::parse(url).ok()?.host_str()?.to_owned()));
        let is_local = host.is_some_and(|host| host.starts_with("127.") || matches!(&*host, "localhost" | "[::1]"));
        let mut caveats = Vec::new();
        if is_local {
            caveats.push("Against a server on this machine, and not the hosted service.".into());
        }
        Self {
            name: backend.name().into(),
            isolation: backend.isolation().to_string(),
            details: backend.details().clone(),
            image: sandbox.image.clone(),
            caveats,
            ratios: BTreeMap::new(),
            series: Vec::new(),
        }
    }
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
        };
        Self { data }
    }

    /// Adds one backend's results. A backend that comes again, with other settings, is named `NAME#2`, `NAME#3`, ….
    pub(crate) fn add(&mut self, mut results: BackendResults) {
        if self.data.backends.is_empty() {
            self.data.ratios.clone_from(&results.ratios);
        }
        let has_same_name = |other: &&BackendResults| other.name.split('#').next() == Some(&results.name);
        let earlier_count = self.data.backends.iter().filter(has_same_name).count();
        if earlier_count > 0 {
            results.name = format!("{}#{}", results.name, earlier_count + 1);
        }
        for series in &mut results.series {
            series.set_figure("median_ms", series.median());
            series.set_figure("p99_ms", series.percentile(99));
        }
        self.data.backends.push(results);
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

    fn all_series(&self) -> impl Iterator<Item = (&BackendResults, &Series)> {
        self.data
            .backends
            .iter()
            .flat_map(|backend| backend.series.iter().map(move |series| (backend, series)))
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
        caveats
    }

    /// The lines that name the suite, the machine and the backends.
    fn context_lines(&self) -> Vec<String> {
        let ReportData {
            suite,
            sandkit,
            started_at,
            machine,
            backends,
            ..
        } = &self.data;
        let mut lines = vec![
            format!("Suite {suite}, sandkit {sandkit}, {started_at}"),
            format!("Machine: {machine}"),
        ];
        lines.extend(self.caveats());
        for BackendResults {
            name,
            isolation,
            details,
            image,
            caveats,
            ..
        } in backends
        {
            let details: String = details.iter().map(|(key, value)| format!("; {key} {value}")).collect();
            lines.push(format!("{name}: isolation {isolation}; image {image}{details}"));
            lines.extend(caveats.iter().map(|caveat| format!("{name}: {caveat}")));
        }
        lines
    }

    /// A line for each different failure, and for each skip.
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
