//! The folders on the host in which sandkit keeps its state and its caches.

use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, Result};

/// The host folders for state and caches: under `SANDKIT_HOME`, or else the XDG folders.
#[derive(Debug, Clone)]
pub struct Home {
    state: PathBuf,
    cache: PathBuf,
}

impl Home {
    /// Reads the environment. Nothing is created.
    pub fn from_env() -> Result<Self> {
        if let Some(home) = path_from_env("SANDKIT_HOME") {
            return Self::at(home);
        }
        let folder = |xdg_variable: &str, default_in_home: &str| {
            let base = path_from_env(xdg_variable).filter(|path| path.is_absolute());
            base.or_else(|| Some(std::env::home_dir()?.join(default_in_home)))
                .map(|base| base.join("sandkit"))
                .ok_or_else(|| {
                    Error::new(ErrorKind::Unavailable, "this user has no home folder")
                        .with_fix("set SANDKIT_HOME to a folder that it can write")
                })
        };
        Ok(Self {
            state: folder("XDG_STATE_HOME", ".local/state")?,
            cache: folder("XDG_CACHE_HOME", ".cache")?,
        })
    }

    /// Keeps everything under `folder`.
    pub fn at(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = std::path::absolute(&folder)
            .map_err(|cause| Error::io(format!("cannot use `{}` as a home", folder.as_ref().display()), cause))?;
        Ok(Self {
            state: folder.join("state"),
            cache: folder.join("cache"),
        })
    }

    /// The folders that hold everything, which no sandbox should see.
    pub fn folders(&self) -> [&Path; 2] {
        [&self.state, &self.cache]
    }

    /// Where [`state_folder`](Self::state_folder) would make `name`.
    pub fn state_path(&self, name: &str) -> PathBuf {
        self.state.join(name)
    }

    /// Creates and returns the folder `name` for live state, private to this user. Blocks.
    pub fn state_folder(&self, name: &str) -> Result<PathBuf> {
        create_private_folder(self.state.join(name))
    }

    /// Like [`state_folder`](Self::state_folder), but for files that can be made again. Blocks.
    pub fn cache_folder(&self, name: &str) -> Result<PathBuf> {
        create_private_folder(self.cache.join(name))
    }
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Creates `path` and its parents with the mode 700, and returns `path`. Blocks.
pub(crate) fn create_private_folder(path: PathBuf) -> Result<PathBuf> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(&path).map_err(|cause| {
        Error::io(format!("cannot create {}", path.display()), cause)
            .with_fix("set SANDKIT_HOME to a folder that this user can write")
    })?;
    #[cfg(unix)]
    clear_setgid_bit(&path)?;
    Ok(path)
}

/// A new folder inherits its parent's setgid bit, and would pass it on to every folder that a sandbox makes.
#[cfg(unix)]
fn clear_setgid_bit(folder: &Path) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    const SETGID: u32 = 0o2000;

    let Ok(metadata) = folder.metadata() else { return Ok(()) };
    let mode = metadata.permissions().mode();
    if mode & SETGID == 0 {
        return Ok(());
    }
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(mode & !SETGID))
        .map_err(|cause| Error::io(format!("cannot clear the setgid bit of {}", folder.display()), cause))
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_setgid_parent_is_not_passed_on() {
        let parent = tempfile::tempdir().unwrap();
        std::fs::set_permissions(parent.path(), std::fs::Permissions::from_mode(0o2775)).unwrap();
        let folder = Home::at(parent.path()).unwrap().state_folder("backend").unwrap();
        assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o7777, 0o700);
    }
}
