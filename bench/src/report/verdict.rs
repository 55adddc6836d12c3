//! What became of a task on a backend.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Series;
use crate::Case;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// Every run gave the right result.
    Passed,
    /// No run did.
    Failed,
    /// Some runs did.
    Flaky,
    /// The tests pass even without the solution.
    CannotFail,
    /// The backend, or sandkit, lacks something that the task needs.
    Refused,
    /// The task could not be read, built or started, or its sandbox failed.
    Error,
}

impl Verdict {
    /// From the series of one task on one backend.
    pub(crate) fn of_runs<'a>(series: impl IntoIterator<Item = &'a Series>) -> Self {
        let (unsolved, solved): (Vec<_>, Vec<_>) = series
            .into_iter()
            .partition(|series| series.case == Case::Unsolved.name());
        let has_passed = solved.iter().any(|series| series.runs() > 0);
        let has_failed = solved.iter().any(|series| series.has_failed());
        match (has_passed, has_failed) {
            (false, false) => Self::Refused,
            (false, true) => Self::Failed,
            (true, true) => Self::Flaky,
            (true, false) if unsolved.iter().any(|series| series.has_failed()) => Self::CannotFail,
            (true, false) => Self::Passed,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Flaky => "flaky",
            Self::CannotFail => "cannot fail",
            Self::Refused => "refused",
            Self::Error => "error",
        })
    }
}
