//! Keeps a compose file to its own folder, and to the paths that the caller has allowed.

use std::path::{Component, Path, PathBuf};

use sandkit_core::internal::escaped;
use sandkit_core::{Error, ErrorKind, Result};

/// The real paths at and under which a file may reach the host. Every method blocks.
pub(crate) struct HostPaths(Vec<PathBuf>);

impl HostPaths {
    pub(crate) fn new<'a>(roots: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        roots.into_iter().map(real_path).collect::<Result<_>>().map(Self)
    }

    /// The real path of `written`, which may be relative to `folder` and need not exist.
    pub(crate) fn resolve(&self, folder: &Path, written: &str) -> Result<PathBuf> {
        let path = match (Path::new(written).strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.join(written),
        };
        self.confine(&path)
    }

    pub(crate) fn confine(&self, path: &Path) -> Result<PathBuf> {
        let real = real_path(path)?;
        if self.0.iter().any(|root| real.starts_with(root)) {
            return Ok(real);
        }
        let shown = escaped(&real.to_string_lossy());
        let error = Error::new(
            ErrorKind::PermissionDenied,
            format!("{shown} is outside the compose file's folder"),
        );
        Err(error.with_fix("if you trust the file with that path, grant it with --allow-path"))
    }
}

/// Follows every link in the part of `path` that exists.
fn real_path(path: &Path) -> Result<PathBuf> {
    let cannot_resolve = |cause| {
        Error::io(
            format_args!("cannot resolve {}", escaped(&path.to_string_lossy())),
            cause,
        )
    };
    let mut real = PathBuf::new();
    for component in std::path::absolute(path).map_err(cannot_resolve)?.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(component);
        if real.is_symlink() {
            real = real.canonicalize().map_err(cannot_resolve)?;
        }
    }
    Ok(real)
}

/// The folder that has `file`, which is `.` for a bare name.
pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
