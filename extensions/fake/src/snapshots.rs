//! The snapshots of one fake.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use sandkit_core::driver::SnapshotRequest;
use sandkit_core::{ByteSize, Error, ErrorKind, Result, SnapshotId, SnapshotInfo, SnapshotKind};
use sandkit_memfs::tree::Tree;
use sandkit_support::lock;
use tokio::time::Instant;

use crate::process_table::ProcessTable;
use crate::state::State;

#[derive(Clone)]
pub(crate) struct SavedState {
    pub(crate) info: SnapshotInfo,
    pub(crate) tree: Tree,
    /// Empty unless the snapshot holds memory.
    processes: ProcessTable,
    /// When the processes last ran.
    frozen_at: Instant,
    expires_at: Option<Instant>,
}

impl SavedState {
    pub(crate) fn of(state: &State, request: SnapshotRequest) -> Result<Self> {
        let id = SnapshotId::random(state.info.id.backend())?;
        let mut info = SnapshotInfo::new(id, request.kind, state.info.clone());
        info.size = ByteSize::bytes(state.tree.used());
        info.labels = request.labels;
        info.expires_at = request.lifetime.map(|lifetime| info.created_at + lifetime);
        let processes = match request.kind {
            SnapshotKind::Memory => state.processes.clone(),
            _ => ProcessTable::default(),
        };
        let now = Instant::now();
        Ok(Self {
            info,
            tree: state.tree.clone(),
            processes,
            frozen_at: state.frozen_at.unwrap_or(now),
            expires_at: request.lifetime.map(|lifetime| now + lifetime),
        })
    }

    /// The saved processes, which continue from now where they were.
    pub(crate) fn continued_processes(&self) -> ProcessTable {
        let saved_for = self.frozen_at.elapsed();
        let mut processes = self.processes.clone();
        processes.update_running(|process| process.continue_after(saved_for));
        processes
    }
}

#[derive(Default)]
pub(crate) struct SnapshotStore(Mutex<BTreeMap<SnapshotId, SavedState>>);

impl SnapshotStore {
    pub(crate) fn add(&self, saved: SavedState) {
        lock(&self.0).insert(saved.info.id.clone(), saved);
    }

    pub(crate) fn find(&self, id: &SnapshotId) -> Result<SavedState> {
        self.unexpired().get(id).cloned().ok_or_else(|| no_such_snapshot(id))
    }

    pub(crate) fn list(&self) -> Vec<SnapshotInfo> {
        self.unexpired().values().map(|saved| saved.info.clone()).collect()
    }

    pub(crate) fn delete(&self, id: &SnapshotId) -> Result<()> {
        self.unexpired()
            .remove(id)
            .map(drop)
            .ok_or_else(|| no_such_snapshot(id))
    }

    fn unexpired(&self) -> MutexGuard<'_, BTreeMap<SnapshotId, SavedState>> {
        let now = Instant::now();
        let mut snapshots = lock(&self.0);
        snapshots.retain(|_, saved| saved.expires_at.is_none_or(|expiry| expiry > now));
        snapshots
    }
}

fn no_such_snapshot(id: &SnapshotId) -> Error {
    Error::new(ErrorKind::NotFound, format!("this fake has no snapshot {id}"))
}
