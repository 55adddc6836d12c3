//! The snapshots of this process. A snapshot is a clone of a sandbox's [`Tree`], so it shares all unchanged data.

use std::collections::BTreeMap;
use std::sync::Mutex;

use sandkit_core::{ByteSize, Error, ErrorKind, Result, SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind};
use sandkit_support::lock;

use crate::NAME;
use crate::tree::Tree;

static SNAPSHOTS: Mutex<BTreeMap<SnapshotId, Snapshot>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) info: SnapshotInfo,
    pub(crate) tree: Tree,
}

/// Stores `tree` as a new snapshot of the sandbox `source`.
pub(crate) fn save(source: SandboxInfo, tree: Tree) -> Result<SnapshotInfo> {
    let mut info = SnapshotInfo::new(SnapshotId::random(NAME)?, SnapshotKind::Files, source);
    info.size = ByteSize::bytes(tree.used());
    lock(&SNAPSHOTS).insert(
        info.id.clone(),
        Snapshot {
            info: info.clone(),
            tree,
        },
    );
    tracing::debug!(sandbox = %info.source.id, snapshot = %info.id, size = %info.size, "took a snapshot");
    Ok(info)
}

pub(crate) fn find(id: &SnapshotId) -> Result<Snapshot> {
    lock(&SNAPSHOTS).get(id).cloned().ok_or_else(|| not_found(id))
}

pub(crate) fn list() -> Vec<SnapshotInfo> {
    lock(&SNAPSHOTS)
        .values()
        .map(|snapshot| snapshot.info.clone())
        .collect()
}

pub(crate) fn delete(id: &SnapshotId) -> Result<()> {
    // Bound to a variable, so that the tree is freed after the lock is released.
    let removed = lock(&SNAPSHOTS).remove(id);
    removed.map(drop).ok_or_else(|| not_found(id))
}

fn not_found(id: &SnapshotId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no virtual snapshot {id} in this process"),
    )
    .with_fix("a virtual snapshot ends with the process that took it; to keep files, export their folders")
}
