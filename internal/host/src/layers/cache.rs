//! The forms in which runtimes mount a layer. Each can be made again from the layer.
//!
//! ```text
//! layers-v1/NAME/layer    a hard link to the layer, whose link count shows whether anything else has the layer
//!           NAME/KEY/     the layer unpacked over certain lower layers, for certain ids
//! ```
//!
//! Whoever unpacks or mounts a layer holds a shared `flock` on `NAME`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandkit_core::internal::Home;
use sandkit_protocol::Role;

use super::{LayerRef, Stack};
use crate::StaticProgram;

/// The name carries the format's version.
const FOLDER: &str = "layers-v1";
const LAYER_LINK: &str = "layer";
/// The extension of an entry that is being removed.
const REMOVED: &str = "removed";

/// The cache in one home. It is in the state folder, since a hard link cannot leave its file system. Every method blocks.
#[derive(Debug, Clone)]
pub struct LayerCache {
    home: Home,
}

impl LayerCache {
    pub(crate) fn new(home: Home) -> Self {
        Self { home }
    }

    pub(crate) fn entry(&self, name: &str) -> PathBuf {
        self.home.state_path(FOLDER).join(name)
    }

    /// Whether the layer `name` has an entry, which is removed when nothing needs the layer.
    pub fn has(&self, name: &str) -> bool {
        self.entry(name).exists()
    }

    /// Makes the layer's entry unless it exists, and keeps it from being collected until the result is dropped.
    pub fn hold(&self, stack: &Stack, layer: &LayerRef) -> io::Result<File> {
        let entry = self.entry(&layer.name);
        loop {
            fs::create_dir_all(&entry)?;
            let lock = match File::open(&entry) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            lock.lock_shared()?;
            if is_same_file(&lock, &entry) {
                // The link may be there already. Without one, the entry is only collected sooner.
                fs::hard_link(stack.path_of(layer), entry.join(LAYER_LINK)).ok();
                return Ok(lock);
            }
        }
    }

    /// Removes the entry of each layer that no snapshot and no sandbox has.
    pub(crate) fn collect(&self) -> io::Result<()> {
        let is_needed = |entry: &Path| entry.join(LAYER_LINK).metadata().is_ok_and(|link| link.nlink() > 1);
        let entries = self.home.state_path(FOLDER).read_dir().into_iter().flatten().flatten();
        for entry in entries.map(|entry| entry.path()).filter(|entry| !is_needed(entry)) {
            let Ok(lock) = File::open(&entry) else { continue };
            if lock.try_lock().is_ok() && is_same_file(&lock, &entry) && !is_needed(&entry) {
                // No sandbox may find half an entry.
                let removed = entry.with_extension(format!("{REMOVED}{}", lock.metadata()?.ino()));
                fs::rename(&entry, &removed)?;
                let children = removed.read_dir()?.flatten().map(|child| child.path());
                self.remove_unpacked(&Vec::from_iter(children.filter(|child| child.is_dir())))?;
                fs::remove_dir_all(removed)?;
            }
        }
        Ok(())
    }

    /// The static program does the removal, since the files may belong to subordinate ids.
    pub(crate) fn remove_unpacked(&self, folders: &[PathBuf]) -> io::Result<()> {
        if folders.is_empty() {
            return Ok(());
        }
        let mut command = Command::new(StaticProgram::GUEST.install(&self.home).map_err(io::Error::other)?);
        command.args([Role::Sweep.argument(), "--other"]).args(folders);
        let output = command.env_clear().stdin(Stdio::null()).output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
        }
        Ok(())
    }
}

/// Whether `path` still leads to `file`. A collection may have moved the file since it was opened.
fn is_same_file(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(open), Ok(named)) if open.ino() == named.ino())
}
