//! A note of why a sandbox ended, for the clients that connect after the sandbox is gone.
//!
//! The note is the file `ended-v1/ID` in the state folder. Writing one is never worth a failure: without the note, the
//! sandbox is only unknown.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::plan::EndReason;

/// The name carries the format's version.
const FOLDER: &str = "ended-v1";
const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_COUNT: usize = 4096;
/// Pruning lists the whole folder, so only the ids that end in this, which are one in 256, cause it.
const PRUNING_SUFFIX: &str = "00";

/// The place of one sandbox's note.
#[derive(Debug)]
pub struct Tombstone(PathBuf);

impl Tombstone {
    /// The note of the sandbox whose keeper's folder is, or would be, `STATE/BACKEND/ID`.
    pub fn of(sandbox_folder: &Path) -> Self {
        let backend_folder = sandbox_folder.parent().unwrap_or(sandbox_folder);
        let id = sandbox_folder.file_name().unwrap_or_default();
        Self(backend_folder.with_file_name(FOLDER).join(id))
    }

    /// The noted reason, if there is one.
    pub fn read(&self) -> Option<EndReason> {
        serde_json::from_slice(&fs::read(&self.0).ok()?).ok()
    }

    /// Notes `reason`, unless an earlier reason is noted.
    pub fn write_if_absent(&self, reason: &EndReason) {
        let Some(folder) = self.0.parent() else { return };
        fs::create_dir(folder).ok();
        if let (Ok(mut file), Ok(json)) = (File::create_new(&self.0), serde_json::to_vec(reason)) {
            file.write_all(&json).ok();
        }
        if self.0.to_string_lossy().ends_with(PRUNING_SUFFIX) {
            prune(folder);
        }
    }

    /// Notes `reason`, in place of any other.
    pub fn write(&self, reason: &EndReason) {
        fs::remove_file(&self.0).ok();
        self.write_if_absent(reason);
    }
}

fn prune(folder: &Path) {
    let age_and_path =
        |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?.elapsed().ok()?, entry.path()));
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut notes: Vec<_> = entries.filter_map(age_and_path).collect();
    notes.sort();
    for (index, (age, path)) in notes.into_iter().enumerate() {
        if index >= MAX_COUNT || age > MAX_AGE {
            fs::remove_file(path).ok();
        }
    }
}
