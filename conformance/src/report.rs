//! The results of a run of the suite.

use serde::Serialize;

use crate::context::{Checked, Stop};

/// Whether a check passed, failed or was skipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// The backend kept the contract.
    Passed,
    /// The backend broke the contract.
    Failed,
    /// The check does not apply to this backend, or could not test all that its name says.
    Skipped,
}

/// One check's result.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The check's name, as `GROUP::CHECK`.
    pub name: String,
    /// Whether the check passed, failed or was skipped.
    pub result: Verdict,
    /// Why the check failed or was skipped.
    pub reason: Option<String>,
}

/// The results of a run.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The backend's name.
    pub backend: String,
    /// The suite's [scale](crate::Suite::scale).
    pub scale: u32,
    /// Whether the suite was [quick](crate::Suite::quick).
    pub quick: bool,
    /// How many checks passed.
    pub passed: usize,
    /// How many checks failed.
    pub failed: usize,
    /// How many checks were skipped.
    pub skipped: usize,
    /// The result of every check, sorted by name.
    pub checks: Vec<CheckResult>,
}

impl CheckResult {
    pub(crate) fn new(name: String, outcome: Checked) -> Self {
        let (result, reason) = match outcome {
            Ok(()) => (Verdict::Passed, None),
            Err(Stop::Failed(reason)) => (Verdict::Failed, Some(reason)),
            Err(Stop::Skipped(reason)) => (Verdict::Skipped, Some(reason)),
        };
        Self { name, result, reason }
    }
}

impl Report {
    pub(crate) fn new(backend: &str, mut checks: Vec<CheckResult>) -> Self {
        checks.sort_by(|a, b| a.name.cmp(&b.name));
        let count = |verdict| checks.iter().filter(|check| check.result == verdict).count();
        let passed = count(Verdict::Passed);
        let failed = count(Verdict::Failed);
        let skipped = count(Verdict::Skipped);
        Self {
            backend: backend.to_owned(),
            scale: 1,
            quick: false,
            passed,
            failed,
            skipped,
            checks,
        }
    }

    /// The report for a backend that was asked for and could not be opened: one failure.
    pub fn absent(backend: &str, cause: &sandkit_core::Error) -> Self {
        Self::new(
            backend,
            vec![CheckResult {
                name: "open".into(),
                result: Verdict::Failed,
                reason: Some(cause.to_string()),
            }],
        )
    }
}
