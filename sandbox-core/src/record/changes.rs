//! Records the changed files after each command, for a sandbox that may never be torn down by a client.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::TryStreamExt;
use tokio::sync::Mutex;

use super::reports::{SandboxReporter, record_part};
use super::{Activity, Records};
use crate::{DifferenceKind, ProcessId, Result, SandboxId};

/// The kind under which each path is in the record.
type RecordedPaths = HashMap<String, DifferenceKind>;

/// Takes a diff after a command, and records the paths that the record lacks.
pub(super) struct ChangeTracker {
    reporter: Arc<SandboxReporter>,
    records: Records,
    id: SandboxId,
    /// `None` until the entries of earlier clients have been read.
    recorded: Mutex<Option<RecordedPaths>>,
}

impl ChangeTracker {
    pub(super) fn new(reporter: Arc<SandboxReporter>, records: Records, id: SandboxId) -> Self {
        Self {
            reporter,
            records,
            id,
            recorded: Mutex::default(),
        }
    }

    pub(super) async fn record_after(&self, process: &ProcessId) {
        let work = self.record_new_changes(process);
        record_part(&self.reporter.writer, "changes", self.records.diff_timeout, work).await;
    }

    async fn record_new_changes(&self, process: &ProcessId) -> Result<()> {
        let mut recorded = self.recorded.lock().await;
        let recorded = match &mut *recorded {
            Some(recorded) => recorded,
            unread => unread.insert(self.read_recorded_paths().await?),
        };
        let mut changes = self.reporter.diff().await?;
        let mut vanished = recorded.clone();
        let mut new_changes = Vec::new();
        while let Some((kind, path)) = changes.try_next().await? {
            if vanished.remove(&path) != Some(kind) {
                new_changes.push((kind, path));
            }
        }
        // A path that was added and then deleted no longer differs from the image.
        vanished.retain(|_, kind| *kind == DifferenceKind::Added);
        let mut vanished: Vec<_> = vanished.into_keys().collect();
        vanished.sort_unstable();
        new_changes.extend(vanished.into_iter().map(|path| (DifferenceKind::Deleted, path)));
        for (kind, path) in new_changes {
            recorded.insert(path.clone(), kind);
            let after = Some(process.clone());
            let activity = Activity::Changed { kind, path, after };
            self.reporter.writer.queue_in_bulk(activity).await;
        }
        Ok(())
    }

    async fn read_recorded_paths(&self) -> Result<RecordedPaths> {
        let mut recorded = RecordedPaths::new();
        for entry in self.records.read(&self.id).await? {
            if let Activity::Changed { kind, path, .. } = entry.activity {
                recorded.insert(path, kind);
            }
        }
        Ok(recorded)
    }
}
