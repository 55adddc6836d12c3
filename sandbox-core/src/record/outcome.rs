//! How a recorded sandbox stands, or how it ended.

use std::collections::HashMap;
use std::fs::File;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Serialize, Serializer};

use super::Activity;
use super::ends::ReverseReader;
use crate::internal::escaped;
use crate::{EndCause, Error, Result};

/// How a recorded sandbox stands, or how it ended. It displays, parses and serialises as its [`name`](Self::name).
///
/// A sandbox that was torn down has the outcome of its last command. A background command counts only if the sandbox
/// ran no other kind, and only if it ended by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RecordOutcome {
    /// The sandbox is running.
    Running,
    /// The sandbox is paused.
    Paused,
    /// The sandbox is persistent and stopped, and can start again.
    Stopped,
    /// The last command exited with 0, or there was no command.
    Succeeded,
    /// The last command exited with another code, or could not start.
    Failed,
    /// The last command reached its timeout.
    TimedOut,
    /// A signal, a cancellation, the memory limit or an eviction ended the last command or the sandbox.
    Killed,
    /// The sandbox's lifetime ran out.
    Expired,
    /// The sandbox's owner died, or its runtime crashed.
    Lost,
    /// The record has no end, and nothing could tell whether the sandbox still runs.
    Unknown,
    /// The record cannot be read.
    Damaged,
}

impl RecordOutcome {
    const ALL: [Self; 11] = [
        Self::Running,
        Self::Paused,
        Self::Stopped,
        Self::Succeeded,
        Self::Failed,
        Self::TimedOut,
        Self::Killed,
        Self::Expired,
        Self::Lost,
        Self::Unknown,
        Self::Damaged,
    ];

    /// The outcome's stable name, such as `timed_out`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::TimedOut => "timed_out",
            Self::Killed => "killed",
            Self::Expired => "expired",
            Self::Lost => "lost",
            Self::Unknown => "unknown",
            Self::Damaged => "damaged",
        }
    }

    /// Whether the sandbox is known to have ended.
    pub fn has_ended(self) -> bool {
        matches!(
            self,
            Self::Succeeded | Self::Failed | Self::TimedOut | Self::Killed | Self::Expired | Self::Lost
        )
    }

    /// The outcome of a sandbox that ended by itself. `None` leaves the outcome to the last command.
    pub(super) fn of_end_cause(cause: EndCause) -> Option<Self> {
        match cause {
            EndCause::TornDown | EndCause::UnknownHere => None,
            EndCause::Expired => Some(Self::Expired),
            EndCause::OutOfMemory | EndCause::Evicted => Some(Self::Killed),
            EndCause::OwnerGone | EndCause::Crashed => Some(Self::Lost),
        }
    }

    /// The outcome that the fields of an [`Activity::Exit`] stand for.
    pub(super) fn of_exit(outcome: &str, code: Option<i32>) -> Self {
        match outcome {
            "exited" if code == Some(0) => Self::Succeeded,
            "exited" | "not_started" => Self::Failed,
            "timed_out" => Self::TimedOut,
            "signalled" | "out_of_memory" | "cancelled" => Self::Killed,
            _ => Self::Lost,
        }
    }

    /// The outcome of the last command in the record of a sandbox that has ended. Blocks.
    pub(super) fn of_last_command(record: &File) -> io::Result<Self> {
        let mut entries = ReverseReader::new(record, u64::MAX)?;
        let mut exits = HashMap::new();
        let mut last_in_background = None;
        while let Some(entry) = entries.previous_with(&[r#""exit""#, r#""command""#])? {
            match entry.activity {
                Activity::Exit {
                    process, outcome, code, ..
                } => {
                    exits.insert(process, Self::of_exit(&outcome, code));
                }
                Activity::Command { internal: true, .. } => {}
                Activity::Command { process: None, .. } => return Ok(Self::Failed),
                Activity::Command {
                    process: Some(process),
                    background,
                    ..
                } => {
                    // A command with no exit was still running when another client ended the sandbox.
                    let outcome = exits.remove(&process).unwrap_or(Self::Killed);
                    if !background {
                        return Ok(outcome);
                    }
                    if outcome != Self::Killed {
                        last_in_background.get_or_insert(outcome);
                    }
                }
                _ => {}
            }
        }
        Ok(last_in_background.unwrap_or(Self::Succeeded))
    }
}

impl fmt::Display for RecordOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for RecordOutcome {
    type Err = Error;

    /// Parses a name in any case, with `-` or a space in place of `_`.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase().replace(['-', ' '], "_");
        let found = Self::ALL.into_iter().find(|outcome| outcome.name() == name);
        found.ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("`{}` is not an outcome", escaped(text))).with_fix(format!("use one of {names}"))
        })
    }
}

impl Serialize for RecordOutcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
