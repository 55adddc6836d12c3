//! Finds what the lifecycles left behind on the host, by comparing an inventory from before with one from after.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::host::{command_line, output_lines, paths_in, sandkit_home};
use crate::lifecycles::{BACKGROUND_COMMAND, Soak};
use crate::{CONCURRENT_LIFECYCLES, Result};

/// How many times to look again, a second apart. Idle connections to a Docker engine close only after a while.
const MAX_ATTEMPTS: usize = 150;

/// Everything on the host that a sandbox could leave behind.
pub(crate) struct Inventory {
    /// A description of each process, mount, folder, temporary file, cgroup, sandbox and container.
    resources: BTreeSet<String>,
    /// What this process's open file descriptors refer to.
    file_descriptors: Vec<PathBuf>,
}

impl Inventory {
    pub(crate) async fn take(soak: &Soak) -> Result<Self> {
        let home = sandkit_home()?;
        let mut resources = BTreeSet::new();
        resources.extend(processes(&home));
        for line in fs::read_to_string("/proc/self/mountinfo")?.lines() {
            resources.insert(format!("mount {line}"));
        }
        for path in paths_in(home.join("state")).flat_map(paths_in) {
            // A tombstone says why its sandbox ended, and their number has a limit.
            let is_tombstone = path.parent().is_some_and(|folder| folder.ends_with("ended-v1"));
            if !is_reusable_socket(&path) && !is_tombstone {
                resources.insert(format!("folder {}", path.display()));
            }
        }
        for path in paths_in(std::env::temp_dir()) {
            resources.insert(format!("temporary {}", path.display()));
        }
        resources.extend(cgroups());
        for info in soak.backend.list(soak.filter()).await? {
            resources.insert(format!("sandbox {}", info.id));
        }
        if soak.backend.name() == "docker" {
            let args = ["ps", "--all", "--filter", "name=sandkit-", "--format", "{{.Names}}"];
            for name in output_lines("docker", &args).await? {
                resources.insert(format!("container {name}"));
            }
        }
        let file_descriptors = paths_in("/proc/self/fd").flat_map(fs::read_link).collect();
        Ok(Self {
            resources,
            file_descriptors,
        })
    }

    /// Describes what the host has now and lacked in `before`. Waits for such leftovers to go away by themselves.
    pub(crate) async fn leaked_since(before: &Self, soak: &Soak) -> Result<Vec<String>> {
        let mut leaks = Vec::new();
        for _ in 0..MAX_ATTEMPTS {
            soak.settle().await?;
            let now = Self::take(soak).await?;
            leaks = now.resources.difference(&before.resources).cloned().collect();
            let count_before = before.file_descriptors.len();
            if now.file_descriptors.len() > count_before {
                leaks.push(format!("descriptors: {count_before} became {:?}", now.file_descriptors));
            }
            if leaks.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(leaks)
    }
}

/// This process's children, the workloads' background commands, and any process whose command line names `home`.
fn processes(home: &Path) -> Vec<String> {
    let parent_line = format!("\nPPid:\t{}\n", std::process::id());
    let mut processes = Vec::new();
    for process in paths_in("/proc") {
        if process.ends_with("self") || process.ends_with("thread-self") {
            continue;
        }
        let line = command_line(&process);
        let status = fs::read_to_string(process.join("status")).unwrap_or_default();
        let is_child = status.contains(&parent_line);
        if is_child || line.contains(BACKGROUND_COMMAND) || line.contains(&*home.to_string_lossy()) {
            processes.push(format!("process {}: {line}", process.display()));
        }
    }
    processes
}

/// The cgroups that sandkit has made, at any depth.
fn cgroups() -> Vec<String> {
    let mut cgroups = Vec::new();
    let mut pending: Vec<_> = paths_in("/sys/fs/cgroup").collect();
    while let Some(folder) = pending.pop() {
        let name = folder.file_name().unwrap_or_default();
        if name.as_encoded_bytes().starts_with(b"sandkit-") {
            cgroups.push(format!("cgroup {}", folder.display()));
        }
        let is_folder = |path: &PathBuf| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        pending.extend(paths_in(&folder).filter(is_folder));
    }
    cgroups
}

/// Whether `path` is a socket that the Docker backend keeps for reuse, and so no leak.
///
/// That backend keeps a numbered socket for each concurrent start, and a cancelled start goes on for a while. A
/// number well above the soak's concurrency means that the sockets are piling up.
fn is_reusable_socket(path: &Path) -> bool {
    let is_docker_socket = path.parent().is_some_and(|folder| folder.ends_with("docker-sockets"));
    let number = path.file_stem().and_then(|stem| stem.to_str()?.parse::<usize>().ok());
    is_docker_socket && number.is_some_and(|number| number < 4 * CONCURRENT_LIFECYCLES)
}
