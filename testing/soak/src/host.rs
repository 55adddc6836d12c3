//! The host as seen from outside sandkit.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use sandkit::SandboxId;
use tokio::process::Command;

use crate::lifecycles::{LINGERER, Soak};
use crate::{AT_ONCE, Result};

fn home() -> Result<PathBuf> {
    Ok(std::env::var("SANDKIT_HOME")?.into())
}

fn paths_in(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn command_line(process: &Path) -> String {
    String::from_utf8_lossy(&fs::read(process.join("cmdline")).unwrap_or_default()).replace('\0', " ")
}

async fn lines_of(program: &str, args: &[&str]) -> Result<Vec<String>> {
    let output = Command::new(program).args(args).output().await?;
    if !output.status.success() {
        return Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?.lines().map(String::from).collect())
}

/// Kills its container, or its keeper, which is known by the folder that it has open.
pub(crate) async fn kill_from_outside(id: &SandboxId) -> Result {
    if id.backend() == "docker" {
        let container = lines_of(
            "docker",
            &["ps", "--quiet", "--filter", &format!("name={}", id.local())],
        )
        .await?;
        return lines_of("docker", &["kill", &container.concat()]).await.map(drop);
    }
    let (home, id) = (home()?.display().to_string(), id.to_string());
    let is_keeper = |process: &PathBuf| {
        let (line, mut open) = (
            command_line(process),
            paths_in(process.join("fd")).flat_map(fs::read_link),
        );
        line.starts_with(&home) && line.ends_with(" keeper ") && open.any(|path| path.ends_with(&id))
    };
    let keeper = paths_in("/proc")
        .find(is_keeper)
        .and_then(|process| process.file_name()?.to_str()?.parse().ok());
    Ok(kill_process(
        keeper.and_then(Pid::from_raw).ok_or("its keeper was not found")?,
        Signal::KILL,
    )?)
}

/// Takes all but `spare` bytes of the home's disk, until it is dropped.
pub(crate) struct FullDisk(PathBuf);

impl FullDisk {
    pub(crate) fn fill(spare: u64) -> Result<Self> {
        let filler = Self(home()?.join("filler"));
        let (mut file, chunk) = (File::create(&filler.0)?, vec![1; 1 << 20]);
        // Bounded, in case the home is not the small disk that it should be.
        if (0..2048).try_for_each(|_| file.write_all(&chunk)).is_ok() {
            return Err("SANDKIT_HOME is on a large disk: run scripts/soak".into());
        }
        file.set_len(file.metadata()?.len().saturating_sub(spare))?;
        Ok(filler)
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

pub(crate) fn resident_kib() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .ok_or("no VmRSS")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}

/// Docker keeps a numbered socket for each start that is under way at once, and a cancelled start
/// goes on for a while. A higher number means that they pile up.
fn is_reused_socket(path: &Path) -> bool {
    let number = path.file_stem().and_then(|stem| stem.to_str()?.parse::<usize>().ok());
    path.parent().is_some_and(|folder| folder.ends_with("docker-sockets")) && number.is_some_and(|n| n < 4 * AT_ONCE)
}

/// Everything that a sandbox could leave behind.
pub(crate) struct Holdings {
    things: BTreeSet<String>,
    descriptors: Vec<PathBuf>,
}

impl Holdings {
    pub(crate) async fn of(soak: &Soak) -> Result<Self> {
        let (home, own) = (home()?, std::process::id().to_string());
        let mut things = BTreeSet::new();
        for process in
            paths_in("/proc").filter(|process| !process.ends_with("self") && !process.ends_with("thread-self"))
        {
            let (line, status) = (
                command_line(&process),
                fs::read_to_string(process.join("status")).unwrap_or_default(),
            );
            let is_child = status.contains(&format!("\nPPid:\t{own}\n"));
            if is_child || line.contains(LINGERER) || line.contains(&*home.to_string_lossy()) {
                things.insert(format!("process {}: {line}", process.display()));
            }
        }
        things.extend(
            fs::read_to_string("/proc/self/mountinfo")?
                .lines()
                .map(|line| format!("mount {line}")),
        );
        let state = paths_in(home.join("state"))
            .flat_map(paths_in)
            .filter(|path| !is_reused_socket(path));
        things.extend(state.map(|path| format!("folder {}", path.display())));
        things.extend(paths_in(std::env::temp_dir()).map(|path| format!("temporary {}", path.display())));
        let mut folders: Vec<_> = paths_in("/sys/fs/cgroup").collect();
        while let Some(folder) = folders.pop() {
            let is_ours = folder
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"sandkit-"));
            things.extend(is_ours.then(|| format!("cgroup {}", folder.display())));
            folders.extend(paths_in(&folder).filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_dir())));
        }
        things.extend(
            soak.backend
                .list(soak.filter())
                .await?
                .iter()
                .map(|info| format!("sandbox {}", info.id)),
        );
        if soak.backend.name() == "docker" {
            let names = lines_of(
                "docker",
                &["ps", "--all", "--filter", "name=sandkit-", "--format", "{{.Names}}"],
            )
            .await?;
            things.extend(names.iter().map(|name| format!("container {name}")));
        }
        Ok(Self {
            things,
            descriptors: paths_in("/proc/self/fd").flat_map(fs::read_link).collect(),
        })
    }

    /// Idle connections to an engine close only after a while.
    pub(crate) async fn leaked_since(before: &Self, soak: &Soak) -> Result<Vec<String>> {
        let mut leaks = Vec::new();
        for _ in 0..150 {
            soak.settle().await?;
            let now = Self::of(soak).await?;
            leaks = now.things.difference(&before.things).cloned().collect();
            if now.descriptors.len() > before.descriptors.len() {
                leaks.push(format!(
                    "descriptors: {} became {:?}",
                    before.descriptors.len(),
                    now.descriptors
                ));
            }
            if leaks.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(leaks)
    }
}
