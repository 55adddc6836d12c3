//! Follows symbolic links as a process inside an image would.

use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

/// The absolute form of `path` with no link and no `..` in it, which need not exist.
///
/// `on_host` says where such a path really is. Absolute links and `..` stop at the image's root,
/// so the result never leads out of it.
pub fn resolve_links(path: &Path, on_host: impl Fn(&Path) -> PathBuf) -> io::Result<PathBuf> {
    let (mut resolved, mut remaining, mut followed) = (PathBuf::from("/"), names_last_first(path), 0);
    while let Some(name) = remaining.pop() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        resolved.push(name);
        let Ok(target) = on_host(&resolved).read_link() else {
            continue;
        };
        followed += 1;
        if followed > 40 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "too many levels of symbolic links",
            ));
        }
        resolved.pop();
        if target.has_root() {
            resolved = PathBuf::from("/");
        }
        remaining.extend(names_last_first(&target));
    }
    Ok(resolved)
}

fn names_last_first(path: &Path) -> Vec<OsString> {
    let names = path
        .components()
        .rev()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    names.map(|part| part.as_os_str().to_owned()).collect()
}

/// Where the absolute `path` is in the image unpacked at `root`.
pub(crate) fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
