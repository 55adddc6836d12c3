//! The folder of records: reading them, and bounding it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::entry::VERSION;
use super::{Activity, Entry};
use crate::internal::{Home, blocking};
use crate::{ByteSize, Error, ErrorKind, Result, SandboxId, Streamed};

const EXTENSION: &str = "jsonl";
const MAX_RECORDS: usize = 4096;
const MIN_SIZE: ByteSize = ByteSize::bytes(64 * 1024);
/// Longer than any that is written.
const MAX_LINE: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(100);

/// A folder with a record for each sandbox. See [`Backend::with_records`](crate::Backend::with_records).
#[derive(Debug, Clone)]
pub struct Records {
    folder: PathBuf,
    pub(super) max_size: ByteSize,
    max_total: ByteSize,
    pub(super) diff_timeout: Duration,
}

impl Records {
    /// The folder that `sandkit log` reads, under `SANDKIT_HOME` or the XDG folders.
    pub fn from_env() -> Result<Self> {
        Ok(Self::at(Home::from_env()?.state_path("records")))
    }

    /// Another folder, which is made when it is needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        let (max_size, max_total) = (ByteSize::mib(64), ByteSize::gib(1));
        Self {
            folder: folder.into(),
            max_size,
            max_total,
            diff_timeout: Duration::from_secs(10),
        }
    }

    /// Bounds one record: 64 MiB unless set, and at least 64 KiB. It keeps its oldest entries, and
    /// says what it leaves out. Connections, which the workload can make at will, stop at half of it.
    #[must_use]
    pub fn max_size(mut self, size: ByteSize) -> Self {
        self.max_size = size;
        self
    }

    /// Bounds the folder: 1 GiB unless set. Past that or 4096 records, those written to longest
    /// ago are removed, by `gc` and by about one spawn in sixteen.
    #[must_use]
    pub fn max_total(mut self, size: ByteSize) -> Self {
        self.max_total = size;
        self
    }

    /// How long a teardown may spend on the record's diff: 10 seconds unless set. Zero leaves it out.
    #[must_use]
    pub fn diff_timeout(mut self, limit: Duration) -> Self {
        self.diff_timeout = limit;
        self
    }

    /// The file that holds the record of `id`.
    pub fn path(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.{EXTENSION}"))
    }

    /// The sandboxes that have a record, the one written to last at the end.
    pub async fn list(&self) -> Result<Vec<SandboxId>> {
        let folder = self.folder.clone();
        Ok(blocking(move || survey(&folder))
            .await?
            .into_iter()
            .map(|(.., id)| id)
            .collect())
    }

    /// The record of `id` so far, or [`NotFound`](ErrorKind::NotFound).
    pub async fn read(&self, id: &SandboxId) -> Result<Vec<Entry>> {
        self.entries(id, false).try_collect().await
    }

    /// The record of `id` from its start and as it grows, up to [`Activity::Ended`]. A sandbox that
    /// expires, or whose owner is killed, has nobody to write that.
    pub fn follow(&self, id: &SandboxId) -> Streamed<Entry> {
        self.entries(id, true)
    }

    fn entries(&self, id: &SandboxId, follows: bool) -> Streamed<Entry> {
        let (path, id) = (self.path(id), id.clone());
        let opened = async move {
            let file = tokio::fs::File::open(&path).await.map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, format!("there is no record of {id}"))
                    .with_fix("check the id; a program records its sandboxes with `Backend::with_records`"),
                _ => Error::io(format_args!("cannot read {}", path.display()), cause),
            })?;
            Ok(stream::try_unfold(
                Some(BufReader::new(file)),
                move |reader| async move {
                    let Some(mut reader) = reader else { return Ok(None) };
                    Ok(next_entry(&mut reader, follows).await?.map(|entry| {
                        let is_last = follows && matches!(entry.activity, Activity::Ended { .. });
                        (entry, (!is_last).then_some(reader))
                    }))
                },
            ))
        };
        opened.try_flatten_stream().boxed()
    }

    /// Makes the folder, and with `prunes` bounds it.
    pub(super) async fn prepare(&self, prunes: bool) -> Result<()> {
        if self.max_size < MIN_SIZE {
            return Err(Error::invalid("a record's `max_size` must be at least 64KiB"));
        }
        let records = self.clone();
        blocking(move || {
            let (folder, mut total) = (crate::home::private_folder(records.folder.clone())?, 0_u64);
            let found = if prunes { survey(&folder)? } else { Vec::new() };
            for (newer, (_, size, id)) in found.iter().rev().enumerate() {
                total = total.saturating_add(*size);
                if newer >= MAX_RECORDS || (newer > 0 && total > records.max_total.as_u64()) {
                    // Another process may be pruning too.
                    std::fs::remove_file(records.path(id)).ok();
                }
            }
            Ok(())
        })
        .await
    }
}

async fn next_entry(reader: &mut BufReader<tokio::fs::File>, follows: bool) -> Result<Option<Entry>> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") && (line.len() as u64) < MAX_LINE {
        let read = (&mut *reader).take(MAX_LINE).read_until(b'\n', &mut line).await;
        match read.map_err(|cause| Error::io("cannot read the record", cause))? {
            0 if follows => tokio::time::sleep(POLL).await,
            0 => return Ok(None),
            _ => {}
        }
    }
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    if let Ok(Versioned { version }) = serde_json::from_slice(&line)
        && version > VERSION
    {
        let message = format!("the record has version {version}, and this sandkit reads up to {VERSION}");
        return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
    }
    // A full disk can tear a line, which must not cost the others.
    Ok(Some(serde_json::from_slice(&line).unwrap_or_else(|_| {
        Entry::now(Activity::Missing {
            part: "entries".into(),
            reason: "a line of the record is damaged".into(),
        })
    })))
}

/// Each record's last write, size and sandbox, oldest first.
fn survey(folder: &Path) -> Result<Vec<(SystemTime, u64, SandboxId)>> {
    let entries = match folder.read_dir() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|cause| Error::io(format_args!("cannot list {}", folder.display()), cause))?,
    };
    let describe = |entry: std::fs::DirEntry| {
        let id = entry
            .file_name()
            .to_str()?
            .strip_suffix(EXTENSION)?
            .strip_suffix('.')?
            .parse()
            .ok()?;
        let found = entry.metadata().ok()?;
        Some((found.modified().ok()?, found.len(), id))
    };
    let mut found: Vec<_> = entries.flatten().filter_map(describe).collect();
    found.sort_unstable();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_records_written_to_longest_ago_are_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path()).max_total(ByteSize::bytes(25));
        let ids = ["c", "a", "b"].map(|name| SandboxId::new("test", name).unwrap());
        for (seconds, id) in (1..).zip(&ids) {
            let file = std::fs::File::create(records.path(id)).unwrap();
            file.set_len(10)
                .and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)))
                .unwrap();
        }
        std::fs::write(folder.path().join("notes.txt"), [0; 100]).unwrap();
        records.prepare(true).await.unwrap();
        assert_eq!(records.list().await.unwrap(), ids[1..]);
        assert!(folder.path().join("notes.txt").exists());
    }
}
