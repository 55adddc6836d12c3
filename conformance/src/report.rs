//! What a run of the suite found.

use serde::Serialize;

/// How one check went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// The backend kept the contract.
    Passed,
    /// It did not.
    Failed,
    /// The check does not apply.
    Skipped,
}

/// One check's result.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// `GROUP::CHECK`.
    pub name: String,
    /// How it went.
    pub result: Verdict,
    /// Why it failed or was skipped.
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
    /// How many failed.
    pub failed: usize,
    /// How many were skipped.
    pub skipped: usize,
    /// Every check, by name.
    pub checks: Vec<CheckResult>,
}

impl Report {
    pub(crate) fn new(backend: &str, mut checks: Vec<CheckResult>) -> Self {
        checks.sort_by(|a, b| a.name.cmp(&b.name));
        let count = |verdict| checks.iter().filter(|check| check.result == verdict).count();
        let (passed, failed, skipped) = (count(Verdict::Passed), count(Verdict::Failed), count(Verdict::Skipped));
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
