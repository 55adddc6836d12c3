//! The folder of records: reading them, and pruning the oldest.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sandkit_support::LogFailure;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::entry::VERSION;
use super::liveness::BackendOpener;
use super::output::MAX_OUTPUT_CAP;
use super::writer_thread::flush_all_records;
use super::{Activity, Entry};
use crate::internal::{Home, blocking};
use crate::{ByteSize, Error, ErrorKind, Result, SandboxId, Streamed};

const EXTENSION: &str = "jsonl";
const MAX_RECORDS: usize = 4096;
const MIN_RECORD_SIZE: ByteSize = ByteSize::bytes(64 * 1024);
/// Longer than any line that sandkit writes.
pub(super) const MAX_LINE_BYTES: u64 = 1 << 20;
const FOLLOW_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A folder with a record for each sandbox. See [`Backend::with_records`](crate::Backend::with_records).
#[derive(Debug, Clone)]
pub struct Records {
    pub(super) folder: PathBuf,
    pub(super) max_size: ByteSize,
    max_total: ByteSize,
    pub(super) diff_timeout: Duration,
    pub(super) output_cap: Option<ByteSize>,
    pub(super) diffs_after_commands: bool,
    pub(super) opener: Option<BackendOpener>,
}

impl Records {
    /// The folder that `sandkit log` reads, under `SANDKIT_HOME` or the XDG folders.
    pub fn from_env() -> Result<Self> {
        Ok(Self::at(Home::from_env()?.state_path("records")))
    }

    /// Records in `folder`, which is created when it is first needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            max_size: ByteSize::mib(64),
            max_total: ByteSize::gib(1),
            diff_timeout: Duration::from_secs(10),
            output_cap: None,
            diffs_after_commands: false,
            opener: None,
        }
    }

    /// Limits the size of one record: 64 MiB unless set, and at least 64 KiB. A full record keeps its oldest entries,
    /// and says what it leaves out. Connections, which the workload can make at will, stop at half of the limit.
    #[must_use]
    pub fn max_size(mut self, size: ByteSize) -> Self {
        self.max_size = size;
        self
    }

    /// Limits the size of the folder: 1 GiB unless set. Past that size or 4096 records, the least recently written
    /// records are removed, by `gc` and by about one spawn in sixteen.
    #[must_use]
    pub fn max_total(mut self, size: ByteSize) -> Self {
        self.max_total = size;
        self
    }

    /// How long each of the record's diffs may take: 10 seconds unless set. Zero leaves them out.
    #[must_use]
    pub fn diff_timeout(mut self, limit: Duration) -> Self {
        self.diff_timeout = limit;
        self
    }

    /// Also keeps what commands print: of each stream, the first and the last half of `cap`, with secrets' values
    /// masked. A `cap` over 128 KiB makes each spawn fail as [`InvalidInput`](ErrorKind::InvalidInput).
    ///
    /// The setting is stored in the record, so it holds for every client that connects to the sandbox later.
    ///
    /// ```
    /// # use sandkit_core::{ByteSize, Records};
    /// let records = Records::at("records").keep_output(ByteSize::kib(16));
    /// ```
    #[must_use]
    pub fn keep_output(mut self, cap: ByteSize) -> Self {
        self.output_cap = Some(cap);
        self
    }

    /// Also takes a diff after each command that is not in the background, and records the paths that are new in it.
    /// The record then has the changed files even if the sandbox expires or its owner dies. Each such command's exit
    /// waits for the diff.
    ///
    /// The setting is stored in the record, so it holds for every client that connects to the sandbox later.
    #[must_use]
    pub fn diff_after_commands(mut self, enabled: bool) -> Self {
        self.diffs_after_commands = enabled;
        self
    }

    /// The file that holds the record of `id`.
    pub fn path(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.{EXTENSION}"))
    }

    /// Lists the sandboxes that have a record, from the least to the most recently written.
    pub async fn list(&self) -> Result<Vec<SandboxId>> {
        flush_all_records().await;
        let folder = self.folder.clone();
        let stored = blocking(move || list_oldest_first(&folder)).await?;
        Ok(stored.into_iter().map(|record| record.id).collect())
    }

    /// Reads the record of `id`, with everything that this process recorded before the call.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such record, and [`InvalidData`](ErrorKind::InvalidData) if a
    /// newer sandkit wrote it.
    pub async fn read(&self, id: &SandboxId) -> Result<Vec<Entry>> {
        self.entries(id, AtEndOfFile::Stop).try_collect().await
    }

    /// Streams the record of `id` from its start and as it grows, up to [`Activity::Ended`]. That entry never comes for
    /// a sandbox that expires, or whose owner is killed.
    pub fn follow(&self, id: &SandboxId) -> Streamed<Entry> {
        self.entries(id, AtEndOfFile::Wait)
    }

    fn entries(&self, id: &SandboxId, at_end: AtEndOfFile) -> Streamed<Entry> {
        let path = self.path(id);
        let id = id.clone();
        let opened = async move {
            flush_all_records().await;
            let file = tokio::fs::File::open(&path).await.map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => no_record_error(&id),
                _ => Error::io(format_args!("cannot read {}", path.display()), cause),
            })?;
            let reader = EntryReader {
                file: BufReader::new(file),
                at_end,
                is_finished: false,
                last_time: SystemTime::now(),
            };
            Ok(stream::try_unfold(reader, |mut reader| async move {
                Ok(reader.next_entry().await?.map(|entry| (entry, reader)))
            }))
        };
        opened.try_flatten_stream().boxed()
    }

    /// Checks the settings, and creates the folder.
    pub(super) async fn create_folder(&self) -> Result<()> {
        if self.max_size < MIN_RECORD_SIZE {
            return Err(Error::invalid("a record's `max_size` must be at least 64KiB"));
        }
        if self.output_cap.is_some_and(|cap| cap > MAX_OUTPUT_CAP) {
            return Err(Error::invalid("a record keeps at most 128KiB of a command's output"));
        }
        let folder = self.folder.clone();
        blocking(move || crate::home::create_private_folder(folder).map(drop)).await
    }

    /// Removes the oldest records that are over the folder's limits. The newest record always stays.
    pub(super) async fn prune(&self) -> Result<()> {
        let records = self.clone();
        blocking(move || {
            let mut total_size = 0_u64;
            let mut has_removed = false;
            let stored = list_oldest_first(&records.folder)?;
            for (newer_count, record) in stored.iter().rev().enumerate() {
                total_size = total_size.saturating_add(record.size);
                if newer_count >= MAX_RECORDS || (newer_count > 0 && total_size > records.max_total.as_u64()) {
                    has_removed = true;
                    match std::fs::remove_file(records.path(&record.id)) {
                        // Another process may be pruning too.
                        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                        removed => removed.log_failure("remove an old record"),
                    }
                }
            }
            if has_removed || records.alias_count() > stored.len() {
                records.prune_aliases();
            }
            Ok(())
        })
        .await
    }
}

#[derive(Clone, Copy, PartialEq)]
enum AtEndOfFile {
    Stop,
    /// Waits for more entries, until `Ended` has been read.
    Wait,
}

struct EntryReader {
    file: BufReader<tokio::fs::File>,
    at_end: AtEndOfFile,
    is_finished: bool,
    /// The time that a damaged line gets, so that the entries stay in order.
    last_time: SystemTime,
}

impl EntryReader {
    async fn next_entry(&mut self) -> Result<Option<Entry>> {
        if self.is_finished {
            return Ok(None);
        }
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && (line.len() as u64) < MAX_LINE_BYTES {
            let read = (&mut self.file).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await;
            if read.map_err(|cause| Error::io("cannot read the record", cause))? == 0 {
                match self.at_end {
                    AtEndOfFile::Wait => tokio::time::sleep(FOLLOW_POLL_INTERVAL).await,
                    AtEndOfFile::Stop => return Ok(None),
                }
            }
        }
        // A full disk can cut a line short, and the other lines must stay readable.
        let damaged = || {
            Entry::new(
                Activity::missing("entries", "a line of the record is damaged"),
                self.last_time,
            )
        };
        let entry = parse_line(&line)?.unwrap_or_else(damaged);
        self.last_time = entry.time;
        self.is_finished = self.at_end == AtEndOfFile::Wait && matches!(entry.activity, Activity::Ended { .. });
        Ok(Some(entry))
    }
}

pub(super) fn no_record_error(id: &SandboxId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no record of {id}"))
        .with_fix("check the id; a program records its sandboxes with `Backend::with_records`")
}

/// Parses one line, and returns `None` if it is damaged.
pub(super) fn parse_line(line: &[u8]) -> Result<Option<Entry>> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }

    // An editor may have saved the record with a byte order mark.
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    if let Ok(Versioned { version }) = serde_json::from_slice(line)
        && version > VERSION
    {
        let message = format!("the record has version {version}, and this sandkit reads up to {VERSION}");
        return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
    }
    Ok(serde_json::from_slice(line).ok())
}

/// A record's file in the folder. The order of the fields sorts the least recently written first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StoredRecord {
    modified: SystemTime,
    size: u64,
    pub(super) id: SandboxId,
}

impl StoredRecord {
    /// Returns `None` for a file that is not a record, or that has just been removed.
    fn from_dir_entry(entry: std::fs::DirEntry) -> Option<Self> {
        let file_name = entry.file_name();
        let stem = file_name.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
        let id = stem.parse().ok()?;
        let metadata = entry.metadata().ok()?;
        Some(Self {
            modified: metadata.modified().ok()?,
            size: metadata.len(),
            id,
        })
    }
}

pub(super) fn list_oldest_first(folder: &Path) -> Result<Vec<StoredRecord>> {
    let entries = match folder.read_dir() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|cause| Error::io(format_args!("cannot list {}", folder.display()), cause))?,
    };
    let mut records: Vec<_> = entries.flatten().filter_map(StoredRecord::from_dir_entry).collect();
    records.sort_unstable();
    Ok(records)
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
        records.prune().await.unwrap();
        assert_eq!(records.list().await.unwrap(), ids[1..]);
        assert!(folder.path().join("notes.txt").exists());
    }
}
