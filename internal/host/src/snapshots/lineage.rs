//! Finds the snapshot on which a sandbox's next snapshot builds.
//!
//! ```text
//! lineage-v1/SANDBOX/NANOSECONDS.SNAPSHOT   an empty file for each of the sandbox's snapshots
//! ```
//!
//! Those files only save time. If one is missing, the next snapshot stores more than it had to.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use sandkit_core::{SandboxId, SnapshotId};
use sandkit_protocol::layer::Cursor;
use sandkit_protocol::persistent::LAST_FORK_FOLDER;

use super::SnapshotStore;
use super::manifest::Manifest;
use crate::layers::{OpenStack, Stack};

/// The name carries the format's version.
const FOLDER: &str = "lineage-v1";

/// What the store already has of a sandbox's files.
#[derive(Default)]
pub(crate) struct Baseline {
    /// The layers that the sandbox started from.
    pub(crate) base: OpenStack,
    /// The sandbox's latest snapshot, and that snapshot's cursor.
    pub(crate) latest: Option<(OpenStack, Option<Cursor>)>,
}

impl Baseline {
    pub(crate) fn parent(&self) -> &OpenStack {
        self.latest.as_ref().map_or(&self.base, |(stack, _)| stack)
    }

    pub(crate) fn cursor(&self) -> Option<Cursor> {
        self.latest.as_ref()?.1.clone()
    }
}

/// Every method blocks.
impl SnapshotStore {
    /// `base` is in the sandbox's own folder. A snapshot that cannot be opened is not built on.
    pub(crate) fn baseline(&self, sandbox: &SandboxId, base: &Stack) -> std::io::Result<Baseline> {
        let open_base = base.open()?;
        let read = |folder: PathBuf| {
            // The id only names the snapshot in errors, which nobody sees here.
            let manifest = Manifest::read(&SnapshotId::new(sandbox.backend(), "latest").ok()?, &folder).ok()?;
            Some((manifest, folder))
        };
        let mut markers = self.markers_of(sandbox);
        markers.sort();
        let latest_snapshot = markers
            .iter()
            .rev()
            .find_map(|marker| read(self.folder_of_marker(marker)?));
        let candidates = latest_snapshot
            .into_iter()
            .chain(read(base.folder.join(LAST_FORK_FOLDER)));
        let latest = candidates
            .max_by_key(|(manifest, _)| manifest.created_at)
            .and_then(|(manifest, folder)| Some((manifest.stack(folder).open_like(&open_base).ok()?, manifest.cursor)));
        Ok(Baseline {
            base: open_base,
            latest,
        })
    }

    /// Has the sandbox's next snapshot build on `base` alone.
    pub(crate) fn forget_lineage(&self, sandbox: &SandboxId, base: &Stack) -> std::io::Result<()> {
        let folders = [
            self.home.state_path(FOLDER).join(sandbox.as_str()),
            base.folder.join(LAST_FORK_FOLDER),
        ];
        folders
            .iter()
            .filter(|folder| folder.exists())
            .try_for_each(fs::remove_dir_all)
    }

    pub(super) fn add_to_lineage(&self, id: &SnapshotId, manifest: &Manifest) {
        let marker = self.marker(id, manifest);
        marker.parent().map(fs::create_dir_all);
        File::create(marker).ok();
    }

    pub(super) fn remove_from_lineage(&self, id: &SnapshotId, manifest: &Manifest) {
        let marker = self.marker(id, manifest);
        fs::remove_file(&marker).ok();
        marker.parent().map(fs::remove_dir);
    }

    /// Removes the markers of snapshots that are gone.
    pub(super) fn prune_lineage(&self) {
        for sandbox in children(self.home.state_path(FOLDER)) {
            for marker in children(sandbox.clone()) {
                if !self.folder_of_marker(&marker).is_some_and(|folder| folder.exists()) {
                    fs::remove_file(marker).ok();
                }
            }
            fs::remove_dir(sandbox).ok();
        }
    }

    fn marker(&self, id: &SnapshotId, manifest: &Manifest) -> PathBuf {
        let nanos = manifest
            .created_at
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos();
        self.home
            .state_path(FOLDER)
            .join(manifest.source.id().as_str())
            .join(format!("{nanos:020}.{id}"))
    }

    fn markers_of(&self, sandbox: &SandboxId) -> Vec<PathBuf> {
        children(self.home.state_path(FOLDER).join(sandbox.as_str()))
    }

    fn folder_of_marker(&self, marker: &std::path::Path) -> Option<PathBuf> {
        Some(self.home.state_path(super::FOLDER).join(marker.extension()?))
    }
}

fn children(folder: PathBuf) -> Vec<PathBuf> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}
