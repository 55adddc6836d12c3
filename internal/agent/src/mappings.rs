//! Finds the files that processes can change through memory, which causes no inotify event and often no new mtime.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use sandkit_protocol::wire::ByteString;

use crate::users::User;

/// So many bytes of paths fit one message, even if JSON escapes every byte.
const MAX_LISTED_BYTES: usize = 16 << 10;
/// Shared memory has names here, and is no part of a layer.
const SHARED_MEMORY_PREFIXES: [&[u8]; 3] = [b"/dev/", b"/SYSV", b"/memfd:"];

/// The files of which any of `processes` has a shared, writable mapping. `None` if they cannot all be named.
pub(crate) fn writable_files_of(processes: Vec<Pid>) -> Option<Vec<ByteString>> {
    let mut files = BTreeSet::new();
    for pid in processes {
        for file in read_maps(pid)?.split(|byte| *byte == b'\n').filter_map(writable_file) {
            let bytes = file.as_os_str().as_bytes();
            if SHARED_MEMORY_PREFIXES.iter().any(|prefix| bytes.starts_with(prefix)) {
                continue;
            }
            // The kernel escapes a line break in a name, and a deleted name may have other hard links.
            if bytes.contains(&b'\\') || bytes.ends_with(b" (deleted)") {
                return None;
            }
            files.insert(file.to_owned());
        }
    }
    let listed_bytes: usize = files.iter().map(|file| file.as_os_str().len()).sum();
    (listed_bytes <= MAX_LISTED_BYTES).then(|| files.iter().map(ByteString::from_os_str).collect())
}

/// The kernel shows a process's mappings only to the process's own user.
fn read_maps(pid: Pid) -> Option<Vec<u8>> {
    let path = format!("/proc/{pid}/maps");
    fs::read(&path).ok().or_else(|| {
        let owner = fs::metadata(&path).ok()?;
        let user = User::find(&format!("{}:{}", owner.uid(), owner.gid())).ok()?;
        user.impersonate(|| fs::read(&path)).ok()
    })
}

/// The files under `root` that have a shared, writable mapping, relative to `root`.
///
/// The kernel hides the mappings of other users' processes.
pub(crate) fn writable_files_under(root: &Path, user: &User) -> Vec<PathBuf> {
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
