//! Empty files in a workspace's folder, which name its holder when the state cannot. Every function blocks.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use sandkit_core::SandboxId;

#[derive(Clone, Copy)]
pub(crate) enum Marker {
    /// Repeats the state's holder, so that the sandbox is not removed unsaved while the state is damaged.
    Held,
    /// Overrules the state's holder, whose release could not be written to a full disk.
    Released,
}

impl Marker {
    fn prefix(self) -> &'static str {
        match self {
            Self::Held => "held-by-",
            Self::Released => "released-by-",
        }
    }

    fn file_name(self, id: &SandboxId) -> String {
        format!("{}{id}", self.prefix())
    }

    pub(crate) fn exists(self, folder: &Path, id: &SandboxId) -> bool {
        folder.join(self.file_name(id)).exists()
    }

    pub(crate) fn create(self, folder: &Path, id: &SandboxId) -> io::Result<()> {
        File::create(folder.join(self.file_name(id))).map(drop)
    }
}

/// Removes every marker but the one that says that `holder` holds the workspace.
pub(crate) fn remove_outdated(folder: &Path, holder: Option<&SandboxId>) -> io::Result<()> {
    let current = holder.map(|id| Marker::Held.file_name(id));
    for entry in folder.read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_marker = name.starts_with(Marker::Held.prefix()) || name.starts_with(Marker::Released.prefix());
        if is_marker && current.as_ref() != Some(&name) {
            fs::remove_file(folder.join(name))?;
        }
    }
    Ok(())
}
