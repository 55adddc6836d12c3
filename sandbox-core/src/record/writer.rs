//! Appends to one record, within its bound.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use super::{Activity, Entry, Records};
use crate::{SandboxId, lock};

const MAX_TEXT: usize = 4096;

/// Each entry is one append, made at once. So several processes share a record without a lock,
/// and one that is killed has lost nothing.
pub(super) struct Writer {
    path: PathBuf,
    max_size: u64,
    /// How many entries of each part found no room.
    left_out: Mutex<BTreeMap<&'static str, u64>>,
}

impl Writer {
    pub(super) fn new(records: &Records, id: &SandboxId) -> Self {
        Self {
            path: records.path(id),
            max_size: records.max_size.as_u64(),
            left_out: Mutex::default(),
        }
    }

    pub(super) fn write(&self, activity: Activity) {
        if let Err(error) = self.try_write(activity) {
            tracing::warn!(%error, path = %self.path.display(), "an entry is lost from the record");
        }
    }

    pub(super) fn try_write(&self, activity: Activity) -> io::Result<()> {
        let (part, sixteenths) = share(&activity);
        let appended = self.append(activity, sixteenths);
        if !matches!(appended, Ok(true)) {
            let count = *lock(&self.left_out)
                .entry(part)
                .and_modify(|count| *count += 1)
                .or_insert(1);
            if count == 1 && appended.is_ok() {
                self.append(missing(part, "the record has no room for more of them"), 15)?;
            }
        }
        appended.map(drop)
    }

    /// Writes down how many entries were left out.
    pub(super) fn account(&self) {
        for (part, count) in std::mem::take(&mut *lock(&self.left_out)) {
            self.append(missing(part, format!("entries left out: {count}")), 15)
                .ok();
        }
    }

    /// Whether it fitted within so many sixteenths of the bound.
    fn append(&self, activity: Activity, sixteenths: u64) -> io::Result<bool> {
        let is_start = matches!(activity, Activity::Spawned { .. });
        let mut line = serde_json::to_vec(&Entry::now(activity))?;
        line.push(b'\n');
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.append(true).create(true).open(&self.path)?;
        let size = file.metadata()?.len();
        if size == 0 && !is_start {
            let gap = Entry::now(missing(
                "entries",
                "nothing earlier was recorded, or it has been pruned",
            ));
            line = [serde_json::to_vec(&gap)?, vec![b'\n'], line].concat();
        }
        let fits = size + line.len() as u64 <= self.max_size / 16 * sixteenths;
        if fits {
            file.write_all(&line)?;
        }
        Ok(fits)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.account();
    }
}

/// An entry's part, and how far it may fill the record. What a workload can multiply stops first.
fn share(activity: &Activity) -> (&'static str, u64) {
    match activity {
        Activity::Refused { .. } => ("refusals", 4),
        Activity::File { call, .. } if matches!(&**call, "read" | "stat" | "list") => ("reads", 6),
        Activity::Allowed { .. } | Activity::Closed { .. } | Activity::Inbound { .. } => ("connections", 8),
        Activity::File { .. } => ("files", 10),
        Activity::Command { .. } | Activity::Exit { .. } => ("commands", 12),
        Activity::Changed { .. } => ("diff", 13),
        Activity::Ended { .. } => ("entries", 16),
        _ => ("entries", 14),
    }
}

pub(super) fn missing(part: &str, reason: impl AsRef<str>) -> Activity {
    Activity::Missing {
        part: part.into(),
        reason: cut(reason.as_ref()),
    }
}

pub(super) fn cut(text: impl AsRef<[u8]>) -> String {
    let bytes = text.as_ref();
    let kept = bytes[..bytes.len().min(MAX_TEXT)].utf8_chunks();
    let kept: String = kept
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect();
    if bytes.len() > MAX_TEXT {
        format!("{kept}… ({} bytes)", bytes.len())
    } else {
        kept
    }
}

/// The first of `texts`, up to a few times the length of one, and then how many follow.
pub(super) fn cut_all(texts: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) -> Vec<String> {
    let (count, mut size) = (texts.len(), 0);
    let mut kept: Vec<_> = texts
        .map(cut)
        .take_while(|text| {
            size += text.len() + 4;
            size <= 6 * MAX_TEXT
        })
        .collect();
    kept.extend((kept.len() < count).then(|| format!("… ({} more)", count - kept.len())));
    kept
}
