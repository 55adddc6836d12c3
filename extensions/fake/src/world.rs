//! Everything that the clones of a fake, its backends and its sandboxes share.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sandkit_support::{LogFailure, lock};

use crate::SeenSandbox;
use crate::fault::Faults;
use crate::image::Images;
use crate::rules::Rules;
use crate::seen::Seen;
use crate::snapshots::SnapshotStore;

#[derive(Default)]
pub(crate) struct World {
    pub(crate) rules: Rules,
    pub(crate) faults: Faults,
    pub(crate) images: Mutex<Images>,
    /// The images that have been pulled or spawned from.
    pub(crate) pulled_images: Mutex<BTreeSet<String>>,
    pub(crate) snapshots: SnapshotStore,
    pub(crate) seen: Mutex<Seen>,
    pub(crate) home: TemporaryHome,
}

impl World {
    pub(crate) fn alive_sandboxes(&self) -> Vec<SeenSandbox> {
        alive(&lock(&self.seen))
    }
}

pub(crate) fn alive(seen: &Seen) -> Vec<SeenSandbox> {
    let sandboxes = seen.sandboxes.iter();
    sandboxes
        .filter(|sandbox| sandbox.end_cause().is_none())
        .cloned()
        .collect()
}

/// Takes the place of `SANDKIT_HOME`, so that a test never touches the user's volumes. sandkit creates the folder only
/// when a volume is used.
pub(crate) struct TemporaryHome(PathBuf);

impl TemporaryHome {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Default for TemporaryHome {
    fn default() -> Self {
        let random = RandomState::new().hash_one(std::process::id());
        Self(std::env::temp_dir().join(format!("sandkit-fake-{random:016x}")))
    }
}

impl Drop for TemporaryHome {
    fn drop(&mut self) {
        if self.0.exists() {
            std::fs::remove_dir_all(&self.0).log_failure("remove the fake's volumes");
        }
    }
}
