//! Appends entries to one record's file, within its size limit. Everything here blocks, and runs on the writer thread.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use sandkit_support::{LogFailure, lock};

use super::file_call::FileCall;
use super::{Activity, Entry, RecordOutcome, ends};

/// Notices of omitted entries may fill all of a record but the last sixteenth, which is kept for `Ended`.
const NOTICE_SIXTEENTHS: u64 = 15;

/// How much of a record one kind of entry may fill. The kinds that a workload can multiply stop first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Budget {
    /// The name of these entries in an [`Activity::Missing`].
    part: &'static str,
    /// Such an entry is omitted if it would take the record past this many sixteenths of its size limit.
    sixteenths: u64,
}

impl Budget {
    pub(super) fn of(activity: &Activity) -> Self {
        let (part, sixteenths) = match activity {
            Activity::Output { .. } => ("output", 3),
            Activity::Refused { .. } => ("refusals", 4),
            Activity::Allowed { .. } | Activity::Closed { .. } | Activity::Inbound { .. } => ("connections", 8),
            Activity::File { .. } => ("files", 10),
            Activity::Command { .. } | Activity::Exit { .. } => ("commands", 12),
            Activity::Changed { after: Some(_), .. } => ("changes", 3),
            Activity::Changed { .. } => ("diff", 13),
            Activity::Ended { .. } => ("entries", 16),
            _ => ("entries", 14),
        };
        Self { part, sixteenths }
    }

    pub(super) fn of_file_call(call: FileCall) -> Self {
        let (part, sixteenths) = match call {
            FileCall::Read | FileCall::Stat | FileCall::List | FileCall::Find => ("reads", 6),
            _ => ("files", 10),
        };
        Self { part, sixteenths }
    }
}

enum Appended {
    Written,
    NoRoom,
}

/// One record's file.
///
/// Each entry is one `write` in append mode, so several processes share the file without a lock. The file is opened
/// for each entry, because another process may prune it, and so that an idle sandbox holds no file descriptor.
pub(super) struct RecordFile {
    path: PathBuf,
    max_size: u64,
    /// For each part, how many entries were not written.
    omitted: Mutex<BTreeMap<&'static str, u64>>,
}

impl RecordFile {
    pub(super) fn new(path: PathBuf, max_size: u64) -> Self {
        Self {
            path,
            max_size,
            omitted: Mutex::default(),
        }
    }

    /// Appends `entry`, and logs a failure.
    pub(super) fn append(&self, entry: &Entry, budget: Budget) {
        if let Err(error) = self.try_append(entry, budget) {
            tracing::warn!(%error, path = %self.path.display(), "an entry is lost from the record");
        }
    }

    /// Appends `entry`, or counts it as omitted. The first entry of a part that finds no room leaves a notice.
    pub(super) fn try_append(&self, entry: &Entry, budget: Budget) -> io::Result<()> {
        let appended = self.append_within(entry, budget.sixteenths);
        if matches!(appended, Ok(Appended::Written)) {
            return Ok(());
        }
        let omitted_count = self.count_omitted(budget.part, 1);
        appended?;
        if omitted_count == 1 {
            self.append_notice(budget.part, "the record has no room for more of them", entry.time)?;
        }
        Ok(())
    }

    /// Appends the end, with `outcome` or else that of the last command. A list then need not search for that command,
    /// which may precede a long diff.
    pub(super) fn append_end(&self, cause: String, outcome: Option<RecordOutcome>, time: SystemTime) {
        let of_last_command = || RecordOutcome::of_last_command(&ends::open(&self.path).ok()?).ok();
        let outcome = outcome.or_else(of_last_command).map(|outcome| outcome.name().into());
        let entry = Entry::new(Activity::Ended { cause, outcome }, time);
        self.append(&entry, Budget::of(&entry.activity));
    }

    /// Writes down that `count` entries found the writer thread's queue full.
    pub(super) fn append_overflow(&self, budget: Budget, count: u64, time: SystemTime) {
        let reason = format!("entries left out: {count}, which came faster than they could be written");
        let notice = Entry::new(Activity::missing(budget.part, reason), time);
        // A workload can repeat an overflow, so the notice gets no more room than the entries that it replaces.
        if !matches!(self.append_within(&notice, budget.sixteenths), Ok(Appended::Written)) {
            self.count_omitted(budget.part, count);
        }
    }

    /// Writes down how many entries of each part were omitted, and resets the counts.
    pub(super) fn append_omitted_counts(&self, time: SystemTime) {
        let omitted = std::mem::take(&mut *lock(&self.omitted));
        for (part, count) in omitted {
            self.append_notice(part, &format!("entries left out: {count}"), time)
                .log_failure("record the number of omitted entries");
        }
    }

    /// Returns the new total for `part`.
    fn count_omitted(&self, part: &'static str, count: u64) -> u64 {
        let mut omitted = lock(&self.omitted);
        let total = omitted.entry(part).or_default();
        *total += count;
        *total
    }

    fn append_notice(&self, part: &str, reason: &str, time: SystemTime) -> io::Result<Appended> {
        self.append_within(&Entry::new(Activity::missing(part, reason), time), NOTICE_SIXTEENTHS)
    }

    fn append_within(&self, entry: &Entry, sixteenths: u64) -> io::Result<Appended> {
        let mut file = self.open()?;
        let size = file.metadata()?.len();
        let mut lines = Vec::new();
        if size == 0 && !matches!(entry.activity, Activity::Spawned { .. }) {
            let gap = Activity::missing("entries", "nothing earlier was recorded, or it has been pruned");
            push_line(&mut lines, &Entry::new(gap, entry.time))?;
        }
        push_line(&mut lines, entry)?;
        if size + lines.len() as u64 > self.max_size / 16 * sixteenths {
            return Ok(Appended::NoRoom);
        }
        file.write_all(&lines)?;
        Ok(Appended::Written)
    }

    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.append(true).create(true).open(&self.path)
    }
}

fn push_line(lines: &mut Vec<u8>, entry: &Entry) -> io::Result<()> {
    serde_json::to_writer(&mut *lines, entry)?;
    lines.push(b'\n');
    Ok(())
}
