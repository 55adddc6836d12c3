//! Finds and kills process trees.

use std::collections::{HashMap, HashSet};
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// Kills every descendant of `root`, except the children that `spared` picks and theirs.
///
/// All are stopped first, so that none forks into the room that a kill frees. One that forks and
/// exits at just the wrong moment escapes a pass, so callers repeat until `root` has no child.
pub fn kill(root: Pid, spared: impl Fn(Pid) -> bool) {
    let mut stopped = HashSet::new();
    for _ in 0..16 {
        let (family, known) = (Family::read(), stopped.len());
        let mut unvisited: Vec<_> = family
            .children(root)
            .into_iter()
            .filter(|child| !spared(*child))
            .collect();
        let mut visited = HashSet::new();
        while let Some(pid) = unvisited.pop() {
            if stopped.insert(pid) {
                kill_process(pid, Signal::STOP).ok();
            }
            if visited.insert(pid) {
                unvisited.extend(family.children(pid));
            }
        }
        if stopped.len() == known {
            break;
        }
    }
    for pid in stopped {
        kill_process(pid, Signal::KILL).ok();
    }
}

/// The descendants of `roots` that are none of them.
pub fn all_below(roots: &[Pid]) -> Vec<Pid> {
    let (family, mut next) = (Family::read(), 0);
    let mut all: Vec<_> = roots
        .iter()
        .flat_map(|root| family.children(*root))
        .filter(|child| !roots.contains(child))
        .collect();
    while let Some(parent) = all.get(next).copied().filter(|_| next < 1 << 22) {
        all.extend(family.children(parent));
        next += 1;
    }
    all
}

/// Those of them that have memory, with its size.
pub fn largest_first(roots: &[Pid]) -> Vec<(Pid, u64)> {
    let pages = |pid: Pid| {
        fs::read_to_string(format!("/proc/{pid}/statm"))
            .ok()?
            .split(' ')
            .nth(1)?
            .parse::<u64>()
            .ok()
    };
    let sized = |pid| {
        Some((
            pid,
            pages(pid).filter(|pages| *pages > 0)? * rustix::param::page_size() as u64,
        ))
    };
    let mut found: Vec<_> = all_below(roots).into_iter().filter_map(sized).collect();
    found.sort_unstable_by_key(|(_, size)| std::cmp::Reverse(*size));
    found
}

/// The fields of `/proc/PID/stat` that follow the command's name, which may hold anything.
pub fn status_fields(pid: Pid) -> String {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default()).into_owned()
}

pub(super) fn state(pid: Pid) -> Option<char> {
    status_fields(pid).trim_start().chars().next()
}

pub(super) enum Family {
    /// The kernel lists each thread's children.
    Listed,
    /// It does not, so every process was asked for its parent.
    Scanned(HashMap<Pid, Vec<Pid>>),
}

impl Family {
    pub(super) fn read() -> Self {
        if fs::exists("/proc/thread-self/children").unwrap_or(false) {
            Self::Listed
        } else {
            Self::scan()
        }
    }

    fn scan() -> Self {
        let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
        for pid in numbered("/proc") {
            if let Some(parent) = status_fields(pid).split_whitespace().nth(1).and_then(parse_pid) {
                children.entry(parent).or_default().push(pid);
            }
        }
        Self::Scanned(children)
    }

    pub(super) fn children(&self, parent: Pid) -> Vec<Pid> {
        match self {
            Self::Scanned(children) => children.get(&parent).cloned().unwrap_or_default(),
            Self::Listed => numbered(&format!("/proc/{parent}/task"))
                .filter_map(|thread| fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).ok())
                .flat_map(|listed| listed.split_whitespace().filter_map(parse_pid).collect::<Vec<_>>())
                .collect(),
        }
    }
}

pub fn numbered(folder: &str) -> impl Iterator<Item = Pid> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?))
}

pub fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_looking_find_a_child() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let found = [Family::read(), Family::scan()].map(|family| family.children(rustix::process::getpid()));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(found.iter().all(|children| children.contains(&Pid::from_child(&child))));
    }
}
