//! What a benchmark found, and its stored form.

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
const MAX_SIZE: sandkit_core::ByteSize = sandkit_core::ByteSize::mib(256);

/// The results of [`Bench::run`](crate::Bench::run). Its figures are in its [JSON](Self::json).
#[derive(Debug, Clone)]
pub struct Report(Stored);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Stored {
    version: u64,
    suite: Suite,
    sandkit: String,
    optimised: bool,
    started_at: String,
    machine: Machine,
    /// The first backend's.
    ratios: BTreeMap<String, f64>,
    backends: Vec<Measured>,
}

/// One backend's results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Measured {
    name: String,
    isolation: String,
    details: BTreeMap<String, String>,
    image: String,
    pub(crate) caveats: Vec<String>,
    /// The baseline's median time over sandkit's.
    pub(crate) ratios: BTreeMap<String, f64>,
    pub(crate) series: Vec<Series>,
}

impl Measured {
    pub(crate) fn new(backend: &Backend, sandbox: &SandboxInfo) -> Self {
        let host = backend
            .details()
            .get("service")
            .and_then(|url| Some(reqwest::Url::parse(url).ok()?.host_str()?.to_owned()));
        let is_local = host.is_some_and(|host| host.starts_with("127.") || matches!(&*host, "localhost" | "[::1]"));
        Self {
            name: backend.name().into(),
            isolation: backend.isolation().to_string(),
            details: backend.details().clone(),
            image: sandbox.image.clone(),
            caveats: Vec::from_iter(
                is_local.then(|| "Against a server on this machine, and not the hosted service.".into()),
            ),
            ratios: BTreeMap::new(),
            series: Vec::new(),
        }
    }
}

impl Report {
    pub(crate) fn new(suite: Suite) -> Self {
        Self(Stored {
            version: VERSION,
            suite,
            sandkit: env!("CARGO_PKG_VERSION").into(),
            optimised: !cfg!(debug_assertions),
            started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            machine: Machine::this(),
            ratios: BTreeMap::new(),
            backends: Vec::new(),
        })
    }

    /// The same backend with other settings gets a number after its name.
    pub(crate) fn add(&mut self, mut measured: Measured) {
        let Stored { backends, ratios, .. } = &mut self.0;
        match backends
            .iter()
            .filter(|other| other.name.split('#').next() == Some(&measured.name))
            .count()
        {
            0 if backends.is_empty() => ratios.clone_from(&measured.ratios),
            0 => {}
            earlier => measured.name = format!("{}#{}", measured.name, earlier + 1),
        }
        for series in &mut measured.series {
            let usual = [("median_ms", series.median()), ("p99_ms", series.percentile(99))];
            series.figures.extend(
                usual
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.into(), value?))),
            );
        }
        backends.push(measured);
    }

    /// Reads a file that holds [`json`](Self::json).
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let (text, name) = (
            sandkit_core::internal::read_text(file.as_ref(), MAX_SIZE)?,
            file.as_ref().display(),
        );
        let unusable = |message: String| sandkit_core::Error::new(sandkit_core::ErrorKind::InvalidData, message);
        let malformed = |cause| unusable(format!("{name} is not a benchmark's report: {cause}"));
        match serde_json::from_str::<Versioned>(&text).map_err(malformed)?.version {
            VERSION => serde_json::from_str(&text).map(Self).map_err(malformed),
            other => Err(unusable(format!(
                "{name} is a report of version {other}, and this sandkit reads {VERSION}"
            ))
            .with_fix("upgrade sandkit")),
        }
    }

    /// Every run's time, with the ratios.
    pub fn json(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    /// What was measured.
    pub fn suite(&self) -> Suite {
        self.0.suite
    }

    /// How many runs failed.
    pub fn failures(&self) -> usize {
        self.all().map(|(_, series)| series.failures.len()).sum()
    }

    fn all(&self) -> impl Iterator<Item = (&Measured, &Series)> {
        self.0
            .backends
            .iter()
            .flat_map(|backend| backend.series.iter().map(move |series| (backend, series)))
    }

    /// What holds for every figure.
    fn caveats(&self) -> impl Iterator<Item = &'static str> {
        let all = [
            (
                self.0.machine.emulated,
                "The machine is emulated, so these times are no runtime's real speed.",
            ),
            (!self.0.optimised, "This is an unoptimised build of sandkit."),
        ];
        all.into_iter().filter_map(|(holds, caveat)| holds.then_some(caveat))
    }

    /// The lines that say what ran where.
    fn setting(&self) -> Vec<String> {
        let Stored {
            suite,
            sandkit,
            started_at,
            machine,
            backends,
            ..
        } = &self.0;
        let mut lines = vec![
            format!("Suite {suite}, sandkit {sandkit}, {started_at}"),
            format!("Machine: {machine}"),
        ];
        lines.extend(self.caveats().map(String::from));
        for Measured {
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
    fn troubles(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (backend, series) in self.all() {
            let (place, mut counts) = (
                format!("{} {} {}", backend.name, series.name, series.case),
                BTreeMap::new(),
            );
            series
                .failures
                .iter()
                .for_each(|failure| *counts.entry(failure).or_insert(0) += 1);
            lines.extend(
                counts
                    .into_iter()
                    .map(|(failure, count)| format!("FAILED {count} × {place}: {failure}")),
            );
            lines.extend(series.skipped.iter().map(|reason| format!("Skipped {place}: {reason}")));
        }
        lines
    }
}

/// With three significant digits, or more before the point.
fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|bound| value < *bound).count();
    format!("{value:.decimals$}")
}
