//! Finds the files that processes can change through memory, which causes no inotify event and often no new mtime.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::users::User;

/// The files under `root` that have a shared, writable mapping, relative to `root`.
///
/// The kernel hides the mappings of other users' processes.
pub(super) fn writable_files_under(root: &Path, user: &User) -> Vec<PathBuf> {
    let find = || {
        let root = root.canonicalize()?;
        let mut files = Vec::new();
        for process in fs::read_dir("/proc")?.flatten() {
            let maps = fs::read(process.path().join("maps")).unwrap_or_default();
            let mapped = maps.split(|byte| *byte == b'\n').filter_map(writable_file);
            files.extend(mapped.filter_map(|file| Some(file.strip_prefix(&root).ok()?.to_owned())));
        }
        Ok(files)
    };
    user.impersonate(find).unwrap_or_default()
}

/// The file in a line such as `7f00-7f10 rw-s 00000000 00:2a 17   /workspace/db`.
fn writable_file(line: &[u8]) -> Option<&Path> {
    let permissions = line.split(|byte| *byte == b' ').nth(1)?;
    let path = &line[line.iter().position(|byte| *byte == b'/')?..];
    matches!(permissions, [_, b'w', _, b's']).then(|| Path::new(OsStr::from_bytes(path)))
}
