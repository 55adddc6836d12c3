//! Finds what would make a checkpoint fail, since that costs the sandbox its processes.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use sandkit_linux::descendants;
use sandkit_protocol::wire::{Failure, FailureKind, Raw, Saves};

const DELETED: &str = " (deleted)";
const IN_MEMORY: [&str; 4] = ["/dev/", "/memfd:", "/SYSV", "/proc/"];

pub(super) fn refuse(saves: Saves) -> Result<(), Failure> {
    let tcp_sockets = if saves.polled_tcp {
        HashSet::new()
    } else {
        tcp_sockets()
    };
    for pid in descendants::numbered("/proc") {
        let refusal = |what: &str| {
            let name = read(format!("/proc/{pid}/comm"));
            Failure::new(
                FailureKind::Unsupported,
                format!("`{}` (pid {pid}) {what}, which this runtime cannot save", name.trim()),
            )
        };
        let held = held_by(pid);
        if let Some(path) = held.iter().find_map(|(name, link)| lost(name, link.as_deref(), saves)) {
            return Err(Failure {
                path: Some(Raw::os(path)),
                ..refusal("still uses this file as it was before it was deleted or replaced")
            });
        }
        let holds = |wanted: &dyn Fn(&str) -> bool| held.iter().any(|(name, _)| wanted(name));
        if holds(&|name| name == "anon_inode:[eventpoll]") && holds(&|name| tcp_sockets.contains(name)) {
            return Err(refusal("has a TCP socket and uses epoll"));
        }
    }
    Ok(())
}

/// The names of what a process has open or mapped, each with its link in `/proc` if it has one.
fn held_by(pid: Pid) -> Vec<(String, Option<PathBuf>)> {
    let folder = Path::new("/proc").join(pid.to_string());
    let descriptors = fs::read_dir(folder.join("fd"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let links = descriptors.chain(["cwd", "exe"].map(|name| folder.join(name)));
    let opened = links.filter_map(|link| Some((link.read_link().ok()?.to_string_lossy().into_owned(), Some(link))));
    let maps = read(folder.join("maps"));
    opened
        .chain(
            maps.lines()
                .filter_map(|line| Some((line[line.find('/')?..].to_owned(), None))),
        )
        .collect()
}

/// A restore opens each file again by its path. In a mount, the host may have changed what is there.
fn lost<'a>(name: &'a str, link: Option<&Path>, saves: Saves) -> Option<&'a str> {
    if !name.starts_with('/') || IN_MEMORY.iter().any(|place| name.starts_with(place)) {
        return None;
    }
    if let Some(path) = name.strip_suffix(DELETED) {
        return (!saves.deleted_files).then_some(path);
    }
    let link = link?;
    let (held, named) = (link.metadata().ok()?.ino(), link.read_link().ok()?.symlink_metadata());
    named.map_or(true, |named| named.ino() != held).then_some(name)
}

/// As `/proc/PID/fd` names them.
fn tcp_sockets() -> HashSet<String> {
    let tables = read("/proc/net/tcp") + &read("/proc/net/tcp6");
    tables
        .lines()
        .filter_map(|row| Some(format!("socket:[{}]", row.split_whitespace().nth(9)?)))
        .collect()
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
