//! Follows symbolic links as a process inside an image would.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

/// The kernel's own limit, beyond which it fails with `ELOOP`.
const MAX_LINKS: u32 = 40;

/// Resolves `path` inside an image to an absolute path with no symbolic link and no `..`. The path need not exist.
///
/// `to_host_path` maps a resolved path in the image to the host's path for it. Absolute links and `..` stop at
/// the image's root, so the result never leads out of the image.
pub fn resolve_links(path: &Path, to_host_path: impl Fn(&Path) -> PathBuf) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::from("/");
    let mut remaining = reversed_components(path);
    let mut links_followed = 0;
    while let Some(name) = remaining.pop() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        resolved.push(name);
        let Ok(target) = to_host_path(&resolved).read_link() else {
            continue;
        };
        links_followed += 1;
        if links_followed > MAX_LINKS {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "too many levels of symbolic links",
            ));
        }
        resolved.pop();
        if target.has_root() {
            resolved = PathBuf::from("/");
        }
        remaining.extend(reversed_components(&target));
    }
    Ok(resolved)
}

/// The names and `..`s of `path`, last first, for use as a stack.
fn reversed_components(path: &Path) -> Vec<OsString> {
    let names = path
        .components()
        .rev()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    names.map(|part| part.as_os_str().to_owned()).collect()
}

/// The host's path for `path` in the image that is unpacked at `root`.
pub(crate) fn host_path(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// The host's path for `path` in an overlay of `layers`, topmost first. Empty if the overlay has nothing there.
///
/// No symbolic link is followed, so `path` must have been [resolved](resolve_links).
pub fn find_in_layers(layers: &[PathBuf], path: &Path) -> PathBuf {
    let mut merged_folders = layers.to_vec();
    let mut found = layers.first().cloned().unwrap_or_default();
    for name in path.components().filter(|part| matches!(part, Component::Normal(_))) {
        let with_type = |path: PathBuf| Some((path.symlink_metadata().ok()?.file_type(), path));
        let entries: Vec<_> = merged_folders
            .iter()
            .filter_map(|folder| with_type(folder.join(name)))
            .collect();
        found = match entries.first() {
            Some((kind, path)) if !kind.is_char_device() => path.clone(),
            // The device is a whiteout.
            _ => return PathBuf::new(),
        };
        let folders = entries.into_iter().take_while(|(kind, _)| kind.is_dir());
        merged_folders = folders.map(|(_, path)| path).collect();
    }
    found
}
