//! One backend's part of a report.

use std::collections::BTreeMap;
use std::fmt::Display;

use sandkit_core::{Backend, Error, Isolation, Result};
use serde::{Deserialize, Serialize};

use super::{Series, Verdict};
use crate::invalid_input;
use crate::workload::on_one_line;

/// What a report calls Docker's command line.
pub(crate) const BASELINE_NAME: &str = "baseline";
/// What a report has in place of an image for the tasks that are folders.
pub(crate) const TASKS_OWN_IMAGE: &str = "each task's own";
/// The case of a series that only holds the reason why a backend has stopped.
pub(super) const NOT_MEASURED: &str = "not measured";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct BackendResults {
    pub(crate) name: String,
    pub(super) isolation: String,
    pub(crate) details: BTreeMap<String, String>,
    pub(crate) image: String,
    pub(crate) caveats: Vec<String>,
    /// For each call, the baseline's median time over sandkit's.
    pub(crate) ratios: BTreeMap<String, f64>,
    pub(crate) series: Vec<Series>,
    /// By task.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) verdicts: BTreeMap<String, Verdict>,
    /// The tasks whose verdict is not the reference's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) differs: Vec<String>,
    /// Derived numbers over all tasks, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) figures: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) price_per_second: Option<f64>,
}

impl BackendResults {
    pub(crate) fn new(name: &str, backend: &Backend) -> Self {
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
            name: name.into(),
            isolation: backend.isolation().to_string(),
            details: backend.details().clone(),
            caveats,
            ..Self::default()
        }
    }

    pub(crate) fn for_baseline(image: Option<&String>) -> Self {
        Self {
            name: BASELINE_NAME.into(),
            isolation: Isolation::SharedKernel.to_string(),
            image: image.map_or(TASKS_OWN_IMAGE, String::as_str).into(),
            ..Self::default()
        }
    }

    pub(crate) fn unavailable(name: &str, reason: &str) -> Self {
        let mut results = Self {
            name: name.into(),
            isolation: "unknown".into(),
            image: "none".into(),
            ..Self::default()
        };
        results.give_up("everything", reason);
        results
    }

    /// Records why `what` was not measured.
    pub(crate) fn give_up(&mut self, what: &str, reason: impl Display) {
        let mut unmeasured = Series::new(what, NOT_MEASURED);
        unmeasured.failures.push(on_one_line(&reason.to_string()));
        self.series.push(unmeasured);
    }

    pub(crate) fn add_caveat(&mut self, caveat: String) {
        let caveat = on_one_line(&caveat);
        if !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }

    pub(crate) fn series_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Series> {
        self.series.iter().filter(move |series| series.name == name)
    }

    /// What a run of `milliseconds` costs, if the backend has a price.
    pub(super) fn cost_of(&self, milliseconds: Option<f64>) -> Option<f64> {
        Some(self.price_per_second? * milliseconds? / 1000.0)
    }
}

/// A backend that comes again, with other settings, is named `NAME#2`, `NAME#3`, ….
pub(crate) fn distinct_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut counts = BTreeMap::new();
    let numbered = names.map(
        |name| match counts.entry(name).and_modify(|count| *count += 1).or_insert(1) {
            1 => name.to_owned(),
            count => format!("{name}#{count}"),
        },
    );
    numbered.collect()
}

pub(crate) fn unknown_backend(name: &str, known: &[&str]) -> Error {
    invalid_input(format!(
        "the benchmark has no backend {name:?}: it has {}",
        known.join(", ")
    ))
}

pub(crate) fn check_price(per_second: f64) -> Result<()> {
    if per_second.is_finite() && per_second.is_sign_positive() {
        return Ok(());
    }
    Err(invalid_input(format!(
        "a price is a number from 0 up, and not {per_second}"
    )))
}
