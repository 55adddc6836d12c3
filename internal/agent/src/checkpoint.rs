//! Finds state that would make a checkpoint fail, since a failed checkpoint costs the sandbox its processes.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use sandkit_linux::descendants::pids_in;
use sandkit_protocol::wire::{CheckpointSupport, Failure, FailureKind};

/// What `/proc` appends to the name of a deleted file.
const DELETED_SUFFIX: &str = " (deleted)";
/// Files under these names live in the runtime's memory, and are saved with it.
const IN_MEMORY_PREFIXES: [&str; 4] = ["/dev/", "/memfd:", "/SYSV", "/proc/"];
const EPOLL_NAME: &str = "anon_inode:[eventpoll]";
/// The index of the inode number in a row of `/proc/net/tcp`.
const INODE_COLUMN: usize = 9;

/// Something that a process has open or mapped.
struct OpenFile {
    /// The name that `/proc` shows.
    name: String,
    /// The link in `/proc/PID` that leads to the file. A mapping has none.
    link: Option<PathBuf>,
}

/// Fails, naming the process, if any process has state that the runtime cannot save.
pub(crate) fn refuse_unsupported_state(support: CheckpointSupport) -> Result<(), Failure> {
    let tcp_sockets = if support.polled_tcp {
        HashSet::new()
    } else {
        tcp_socket_names()
    };
    for pid in pids_in("/proc") {
        let files = open_files(pid);
        if let Some(path) = files.iter().find_map(|file| unrestorable_path(file, support)) {
            let reason = "still uses this file as it was before it was deleted or replaced";
            return Err(refusal(pid, reason).with_path(path));
        }
        let uses_epoll = files.iter().any(|file| file.name == EPOLL_NAME);
        if uses_epoll && files.iter().any(|file| tcp_sockets.contains(&file.name)) {
            return Err(refusal(pid, "has a TCP socket and uses epoll"));
        }
    }
    Ok(())
}

fn refusal(pid: Pid, reason: &str) -> Failure {
    let program = read_or_empty(format!("/proc/{pid}/comm"));
    let message = format!(
        "`{}` (pid {pid}) {reason}, which this runtime cannot save",
        program.trim()
    );
    Failure::new(FailureKind::Unsupported, message)
}

fn open_files(pid: Pid) -> Vec<OpenFile> {
    let folder = Path::new("/proc").join(pid.to_string());
    let fds = fs::read_dir(folder.join("fd"))
        .into_iter()
        .flatten()
        .filter_map(|entry| Some(entry.ok()?.path()));
    let mut files = Vec::new();
    for link in fds.chain([folder.join("cwd"), folder.join("exe")]) {
        if let Ok(target) = link.read_link() {
            let name = target.to_string_lossy().into_owned();
            files.push(OpenFile { name, link: Some(link) });
        }
    }
    for mapping in read_or_empty(folder.join("maps")).lines() {
        if let Some(start) = mapping.find('/') {
            let name = mapping[start..].to_owned();
            files.push(OpenFile { name, link: None });
        }
    }
    files
}

/// The file's path, if a restore could not open the same file by that path again.
fn unrestorable_path(file: &OpenFile, support: CheckpointSupport) -> Option<&str> {
    let name = file.name.as_str();
    if !name.starts_with('/') || IN_MEMORY_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    if let Some(path) = name.strip_suffix(DELETED_SUFFIX) {
        return if support.deleted_files { None } else { Some(path) };
    }
    // In a mount, the host may have replaced the file without the runtime noticing.
    let link = file.link.as_ref()?;
    let open_inode = link.metadata().ok()?.ino();
    match link.read_link().ok()?.symlink_metadata() {
        Ok(current) if current.ino() == open_inode => None,
        _ => Some(name),
    }
}

/// The TCP sockets, as the links in `/proc/PID/fd` name them.
fn tcp_socket_names() -> HashSet<String> {
    let tables = read_or_empty("/proc/net/tcp") + &read_or_empty("/proc/net/tcp6");
    tables
        .lines()
        .filter_map(|row| row.split_whitespace().nth(INODE_COLUMN))
        .map(|inode| format!("socket:[{inode}]"))
        .collect()
}

fn read_or_empty(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
