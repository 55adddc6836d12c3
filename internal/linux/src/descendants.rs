//! Finds and kills process trees.

use std::collections::{HashMap, HashSet};
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// How many times [`kill`] looks for new processes before it kills those that it has found.
const MAX_STOP_PASSES: usize = 16;
/// Linux's `PID_MAX_LIMIT`. It bounds a walk that reused pids have sent round in a circle.
const MAX_PROCESSES: usize = 1 << 22;

/// Kills every descendant of `root`, except the children for which `is_spared` holds, and their descendants.
///
/// All get SIGSTOP first, so that none can fork when a kill takes the tree below its process limit. A process that
/// forks and exits at just the wrong moment escapes, so callers repeat until `root` has no child.
pub fn kill(root: Pid, is_spared: impl Fn(Pid) -> bool) {
    let mut stopped = HashSet::new();
    for _ in 0..MAX_STOP_PASSES {
        let tree = ProcessTree::read();
        let stopped_before = stopped.len();
        let mut unvisited = tree.children(root);
        unvisited.retain(|child| !is_spared(*child));
        let mut visited = HashSet::new();
        while let Some(pid) = unvisited.pop() {
            if stopped.insert(pid) {
                kill_process(pid, Signal::STOP).ok();
            }
            if visited.insert(pid) {
                unvisited.extend(tree.children(pid));
            }
        }
        if stopped.len() == stopped_before {
            break;
        }
    }
    for pid in stopped {
        kill_process(pid, Signal::KILL).ok();
    }
}

/// The descendants of `roots`, without the roots themselves.
pub fn list_below(roots: &[Pid]) -> Vec<Pid> {
    let tree = ProcessTree::read();
    let mut found: Vec<_> = roots
        .iter()
        .flat_map(|root| tree.children(*root))
        .filter(|child| !roots.contains(child))
        .collect();
    let mut next = 0;
    while next < found.len().min(MAX_PROCESSES) {
        found.extend(tree.children(found[next]));
        next += 1;
    }
    found
}

/// The descendants of `roots` that have resident memory, each with its size in bytes, largest first.
pub fn largest_first(roots: &[Pid]) -> Vec<(Pid, u64)> {
    let mut found: Vec<_> = list_below(roots)
        .into_iter()
        .filter_map(|pid| Some((pid, resident_bytes(pid)?)))
        .filter(|(_, size)| *size > 0)
        .collect();
    found.sort_unstable_by_key(|(_, size)| std::cmp::Reverse(*size));
    found
}

/// A process's resident memory, or `None` if the process is gone.
pub fn resident_bytes(pid: Pid) -> Option<u64> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

/// The fields of `/proc/PID/stat` from the state on. The program's name, before them, may hold any bytes.
pub fn stat_fields(pid: Pid) -> String {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(after_name).into_owned()
}

/// The state letter of a process's first thread, or `None` if the process is gone.
pub(super) fn state(pid: Pid) -> Option<char> {
    stat_fields(pid).trim_start().chars().next()
}

/// Tells the children of any process.
pub(super) enum ProcessTree {
    /// The kernel lists each thread's children in `/proc/PID/task/TID/children`.
    Listed,
    /// The kernel has no such lists, so every process's parent was read. Maps each parent to its children.
    Scanned(HashMap<Pid, Vec<Pid>>),
}

impl ProcessTree {
    pub(super) fn read() -> Self {
        if fs::exists("/proc/thread-self/children").unwrap_or(false) {
            Self::Listed
        } else {
            Self::scan()
        }
    }

    fn scan() -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for pid in pids_in("/proc") {
            if let Some(parent) = stat_fields(pid).split_whitespace().nth(1).and_then(parse_pid) {
                children.entry(parent).or_default().push(pid);
            }
        }
        Self::Scanned(children)
    }

    pub(super) fn children(&self, parent: Pid) -> Vec<Pid> {
        match self {
            Self::Scanned(children) => children.get(&parent).cloned().unwrap_or_default(),
            Self::Listed => pids_in(&format!("/proc/{parent}/task"))
                .filter_map(|thread| fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).ok())
                .flat_map(|listed| listed.split_whitespace().filter_map(parse_pid).collect::<Vec<_>>())
                .collect(),
        }
    }
}

/// The pids or thread ids that name the entries of `folder`, such as `/proc` or `/proc/PID/task`.
pub fn pids_in(folder: &str) -> impl Iterator<Item = Pid> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?))
}

/// Parses a positive decimal pid.
pub fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_looking_find_a_child() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let found = [ProcessTree::read(), ProcessTree::scan()].map(|tree| tree.children(rustix::process::getpid()));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(found.iter().all(|children| children.contains(&Pid::from_child(&child))));
    }
}
