//! What a list shows of one record, which comes from the record's first and last entries.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::ends::{self, ReverseReader};
use super::entry::rfc3339;
use super::{Activity, Entry, RecordOutcome, owner};
use crate::spec::NAME_LABEL;
use crate::{Error, Result, SandboxId};

/// How far from the file's end an `ended` entry is looked for. A proxy or another client may write after that entry.
const MAX_BYTES_AFTER_END: u64 = 256 * 1024;

/// One record in a list. The texts are as the user wrote them, so escape them before they reach a terminal or a page.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RecordSummary {
    /// The sandbox's id, which also names its backend.
    pub id: SandboxId,
    /// The sandbox's name, which is its label `sandkit.name`.
    pub name: Option<String>,
    /// The time of the first entry. For a damaged record, this is when the file was last written.
    #[serde(with = "rfc3339")]
    pub started_at: SystemTime,
    /// The time of the last entry.
    #[serde(with = "rfc3339")]
    pub last_entry_at: SystemTime,
    /// The image, unless the record lacks the sandbox's start.
    pub image: Option<String>,
    /// The sandbox's other labels.
    pub labels: BTreeMap<String, String>,
    /// How the sandbox stands, or how it ended.
    pub outcome: RecordOutcome,
    /// Why the outcome is [`Damaged`](RecordOutcome::Damaged) or [`Unknown`](RecordOutcome::Unknown).
    pub problem: Option<String>,
    /// The record's size in bytes.
    pub size: u64,
    #[serde(skip)]
    pub(super) lifetime: Duration,
}

impl RecordSummary {
    /// Summarises the record at `path`, or returns `None` if there is no such file. Blocks.
    pub(super) fn read(id: SandboxId, path: &Path) -> Option<Self> {
        let metadata = path.symlink_metadata().ok()?;
        // A file's time can be set to anything, and only a time from 1970 until now is sure to be printable.
        let modified = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        let modified = modified.min(SystemTime::now()).max(SystemTime::UNIX_EPOCH);
        let mut summary = Self {
            id,
            name: None,
            started_at: modified,
            last_entry_at: modified,
            image: None,
            labels: BTreeMap::new(),
            outcome: RecordOutcome::Unknown,
            problem: None,
            size: metadata.len(),
            lifetime: Duration::ZERO,
        };
        if let Err(error) = summary.fill_in(path) {
            summary.outcome = RecordOutcome::Damaged;
            summary.problem = Some(error.to_string());
        }
        Some(summary)
    }

    fn fill_in(&mut self, path: &Path) -> Result<()> {
        let unreadable = |cause| Error::io("cannot read the record", cause);
        let file = ends::open(path).map_err(unreadable)?;
        let first = ends::first_entry(&file)?;
        self.started_at = first.time;
        self.last_entry_at = last_entry_time(&file).map_err(unreadable)?.unwrap_or(first.time);
        let owner = self.fill_in_start(first);
        self.outcome = match recorded_outcome(&file).map_err(unreadable)? {
            Some(outcome) => outcome,
            None => match owner.as_deref().and_then(owner::is_alive) {
                Some(true) => RecordOutcome::Running,
                // The owner may have recorded the end and exited since the record was read.
                Some(false) => recorded_outcome(&file)
                    .map_err(unreadable)?
                    .unwrap_or(RecordOutcome::Lost),
                None => RecordOutcome::Unknown,
            },
        };
        Ok(())
    }

    /// Takes what the first entry says of the sandbox. Returns the sandbox's owner.
    fn fill_in_start(&mut self, first: Entry) -> Option<String> {
        let Activity::Spawned {
            image,
            mut labels,
            owner,
            lifetime_ms,
            ..
        } = first.activity
        else {
            return None;
        };
        self.image = Some(image);
        self.name = labels.remove(NAME_LABEL);
        self.labels = labels;
        self.lifetime = Duration::from_millis(lifetime_ms.unwrap_or_default());
        owner
    }
}

fn last_entry_time(file: &File) -> io::Result<Option<SystemTime>> {
    let last = ReverseReader::new(file, super::store::MAX_LINE_BYTES)?.previous_with(&[r#""time""#])?;
    Ok(last.map(|entry| entry.time))
}

/// The outcome, if the record has an end.
fn recorded_outcome(file: &File) -> io::Result<Option<RecordOutcome>> {
    let mut entries = ReverseReader::new(file, MAX_BYTES_AFTER_END)?;
    while let Some(entry) = entries.previous_with(&[r#""ended""#, r#""command""#])? {
        match entry.activity {
            Activity::Ended { outcome, .. } => {
                return match outcome.and_then(|name| name.parse().ok()) {
                    Some(outcome) => Ok(Some(outcome)),
                    None => RecordOutcome::of_last_command(file).map(Some),
                };
            }
            // The sandbox was alive to start this command, so no earlier entry is its end.
            Activity::Command { process: Some(_), .. } => break,
            _ => {}
        }
    }
    Ok(None)
}
