//! How a cell ended, and all that it yielded.

use std::fmt;
use std::time::Duration;

use sandkit_core::internal::as_predicate;
use sandkit_core::{Error, ErrorKind, Outcome, Result};
use serde::Deserialize;

use crate::{CellEvent, CellEvents, CellResult};

/// How a cell ended. The context keeps its state unless the kernel has died.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellOutcome {
    /// The cell ran to its end.
    Finished,
    /// The cell raised an error.
    Raised,
    /// The cell's timeout passed, and the cell was interrupted.
    TimedOut,
    /// The cell's timeout passed, and the cell did not stop within 5 s of being interrupted. Later cells wait for it.
    /// [`Context::restart`](crate::Context::restart) ends it.
    StillRunning,
    /// The cell never ran, because an earlier cell held the kernel until this one's timeout, or until the kernel died.
    Busy,
    /// The kernel's process ended in this way. The next cell runs on a new kernel, with no state.
    KernelDied(Outcome),
}

impl CellOutcome {
    /// The outcome's name in JSON and in Python: `finished`, `raised`, `timed_out`, `still_running`, `busy` or
    /// `kernel_died`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Raised => "raised",
            Self::TimedOut => "timed_out",
            Self::StillRunning => "still_running",
            Self::Busy => "busy",
            Self::KernelDied(_) => "kernel_died",
        }
    }
}

/// The rest of a sentence that starts with "The cell".
impl fmt::Display for CellOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("finished"),
            Self::Raised => f.write_str("raised an error"),
            Self::TimedOut => f.write_str("timed out and was interrupted"),
            Self::StillRunning => f.write_str("timed out, ignored the interrupt and is still running"),
            Self::Busy => f.write_str("did not run, because an earlier cell held the kernel"),
            Self::KernelDied(outcome) => write!(f, "lost its kernel, which {}", as_predicate(*outcome)),
        }
    }
}

/// An error that a cell raised. Each text keeps at most 16,384 characters, from its start and its end.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct CellError {
    /// The error's type, such as `NameError`.
    pub name: String,
    /// The error's message.
    pub value: String,
    /// The traceback as the kernel words it, without colours.
    pub traceback: String,
}

/// A cell that has ended, with its collected output.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Execution {
    /// How the cell ended.
    pub outcome: CellOutcome,
    /// The time from the request to the cell's end, without the start of a kernel.
    pub duration: Duration,
    /// The cell's number in its kernel, from 1. `None` if the cell never started.
    pub count: Option<u64>,
    /// What the cell printed on standard output.
    pub stdout: String,
    /// What the cell printed on standard error.
    pub stderr: String,
    /// What the cell displayed, and the value of its last expression, in order.
    pub results: Vec<CellResult>,
    /// The error that the cell raised. An interrupted Python cell has a `KeyboardInterrupt` here, or on ipykernel a
    /// `CancelledError` if the cell uses `await` at its top level.
    pub error: Option<CellError>,
    /// Bytes cut from the middle of the printed text, at the [output cap](crate::Cell::output_cap).
    pub dropped_bytes: u64,
    /// How many displays after the first 1,000 were left out.
    pub dropped_results: u64,
    /// Whether the context's earlier kernel had ended, so that this cell ran without the earlier cells' variables.
    pub is_state_lost: bool,
}

impl Execution {
    /// Whether the cell ran to its end.
    pub fn success(&self) -> bool {
        self.outcome == CellOutcome::Finished
    }

    /// The value of the last expression, if it has one.
    pub fn value(&self) -> Option<&CellResult> {
        self.results.iter().find(|result| result.is_main)
    }

    /// The value of the last expression as text, as the language prints it.
    pub fn text(&self) -> Option<&str> {
        self.value()?.text()
    }
}

impl CellEvents {
    /// Reads to the cell's end, and collects the events. `observe` sees each event as it arrives.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the last event has been taken already.
    pub async fn into_execution(mut self, mut observe: impl FnMut(&CellEvent)) -> Result<Execution> {
        let mut execution = Execution {
            outcome: CellOutcome::Finished,
            duration: Duration::ZERO,
            count: None,
            stdout: String::new(),
            stderr: String::new(),
            results: Vec::new(),
            error: None,
            dropped_bytes: 0,
            dropped_results: 0,
            is_state_lost: false,
        };
        while let Some(event) = self.next().await.transpose()? {
            observe(&event);
            match event {
                CellEvent::StateLost => execution.is_state_lost = true,
                CellEvent::Started(count) => execution.count = Some(count),
                CellEvent::Stdout(text) => execution.stdout += &text,
                CellEvent::Stderr(text) => execution.stderr += &text,
                CellEvent::Result(result) => execution.results.push(result),
                CellEvent::Dropped { bytes, results } => {
                    execution.dropped_bytes = bytes;
                    execution.dropped_results = results;
                }
                CellEvent::Error(error) => execution.error = Some(error),
                CellEvent::Ended(outcome) => {
                    execution.outcome = outcome;
                    execution.duration = self.started.elapsed();
                    return Ok(execution);
                }
            }
        }
        Err(Error::new(
            ErrorKind::InvalidInput,
            "the cell's events have been read to their end already",
        ))
    }
}
