//! Lets a process that is no client add a sandbox's connections to its record.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::backend::writer_thread;
use super::writer::RecordWriter;
use super::{Activity, Records};
use crate::{ByteSize, Error, Result, SandboxId};

/// Says which record a [`ConnectionLog`] writes to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordTarget {
    /// Absolute, since the writer has another working directory.
    folder: OsString,
    max_size: u64,
    id: SandboxId,
}

impl RecordTarget {
    pub(super) fn new(records: &Records, id: &SandboxId) -> Result<Self> {
        let folder = std::path::absolute(&records.folder)
            .map_err(|cause| Error::io("cannot find the records' folder", cause))?;
        Ok(Self {
            folder: folder.into(),
            max_size: records.max_size.as_u64(),
            id: id.clone(),
        })
    }

    /// Whether both targets are one file, however their folders are spelt. Blocks.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let real_folder = |target: &Self| std::fs::canonicalize(&target.folder).ok();
        self.id == other.id && real_folder(self) == real_folder(other)
    }
}

/// Writes a proxy's activity to one record, within the same limits as a client does.
pub struct ConnectionLog(RecordWriter);

impl ConnectionLog {
    /// Prepares to append to the record. The file is opened for each entry.
    pub fn open(target: &RecordTarget) -> Result<Self> {
        let records = Records::at(&target.folder).max_size(ByteSize::bytes(target.max_size));
        Ok(Self(RecordWriter::new(writer_thread()?, &records, &target.id)))
    }

    /// Queues an entry, without blocking.
    pub fn report(&self, activity: Activity) {
        self.0.queue_or_count(activity);
    }

    /// Writes what is queued, and the numbers of entries that found no room.
    pub async fn finish(&self) {
        self.0.queue_omitted_counts();
        self.0.flush().await;
    }
}

impl std::fmt::Debug for ConnectionLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ConnectionLog").finish_non_exhaustive()
    }
}
