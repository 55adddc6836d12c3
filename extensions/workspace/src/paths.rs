//! Relative paths in a tree, and their forms on the host.

use std::path::Path;

use sandkit_core::GuestPath;
pub(crate) use sandkit_core::internal::host_path as to_host;
pub(crate) use sandkit_find::ignores::is_in_git;

/// Whether `path` is only names between single slashes, with no `.` or `..`, and so stays under any folder.
pub fn is_normalized(path: &GuestPath) -> bool {
    path.as_bytes()
        .split(|byte| *byte == b'/')
        .all(|name| !matches!(name, b"" | b"." | b"..") && !name.contains(&0))
}

/// The folders that lead to `path`, outermost first, without the root.
pub(crate) fn ancestors(path: &GuestPath) -> impl DoubleEndedIterator<Item = GuestPath> + '_ {
    let bytes = path.as_bytes();
    (0..bytes.len())
        .filter(|index| bytes[*index] == b'/')
        .map(|slash| bytes[..slash].into())
}

/// The folder that holds `path`. The root is the empty path.
pub(crate) fn parent(path: &GuestPath) -> GuestPath {
    ancestors(path).next_back().unwrap_or_else(|| "".into())
}

/// `path` as seen from `folder`, if `path` lies under `folder`.
pub fn relative(path: &GuestPath, folder: &GuestPath) -> Option<GuestPath> {
    let below = path.components().skip(folder.components().count());
    path.starts_with(folder)
        .then(|| below.collect::<Vec<_>>().join(&b'/').into())
}

pub(crate) fn from_host(path: &Path) -> GuestPath {
    if cfg!(unix) {
        path.as_os_str().as_encoded_bytes().into()
    } else {
        path.to_string_lossy().replace('\\', "/").into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_path_cannot_leave_its_folder() {
        assert!(is_normalized(&"a/.../b c".into()));
        for path in ["", "/a", "a/", "a//b", "a/../b", "./a", "a\0"] {
            assert!(!is_normalized(&path.into()), "{path}");
        }
    }
}
