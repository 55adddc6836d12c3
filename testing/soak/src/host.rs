//! Reads and changes the host directly, without sandkit: to kill a sandbox, fill a disk, or measure memory.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use sandkit::SandboxId;
use tokio::process::Command;

use crate::Result;

/// The most that [`FullDisk`] writes, in case `SANDKIT_HOME` is not on the small disk that it should be on.
const MAX_FILLER_MIB: usize = 2048;

pub(crate) fn sandkit_home() -> Result<PathBuf> {
    Ok(std::env::var("SANDKIT_HOME")?.into())
}

/// The entries of `folder`. A folder that cannot be read, such as that of a process which just exited, has none.
pub(crate) fn paths_in(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// The arguments of the process whose `/proc` folder is `process`, each followed by a space.
pub(crate) fn command_line(process: &Path) -> String {
    String::from_utf8_lossy(&fs::read(process.join("cmdline")).unwrap_or_default()).replace('\0', " ")
}

/// Runs a program that must succeed, and returns the lines of its stdout.
pub(crate) async fn output_lines(program: &str, args: &[&str]) -> Result<Vec<String>> {
    let output = Command::new(program).args(args).output().await?;
    if !output.status.success() {
        return Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?.lines().map(String::from).collect())
}

/// Kills a sandbox's container or keeper, without telling sandkit. The keeper is recognised by having the sandbox's
/// folder open.
pub(crate) async fn kill_from_outside(id: &SandboxId) -> Result {
    if id.backend() == "docker" {
        let container = output_lines(
            "docker",
            &["ps", "--quiet", "--filter", &format!("name={}", id.local())],
        )
        .await?;
        return output_lines("docker", &["kill", &container.concat()]).await.map(drop);
    }
    let home = sandkit_home()?.display().to_string();
    let id = id.to_string();
    let is_keeper = |process: &PathBuf| {
        let line = command_line(process);
        let mut open_files = paths_in(process.join("fd")).flat_map(fs::read_link);
        line.starts_with(&home) && line.ends_with(" keeper ") && open_files.any(|path| path.ends_with(&id))
    };
    let keeper = paths_in("/proc")
        .find(is_keeper)
        .and_then(|process| process.file_name()?.to_str()?.parse().ok());
    Ok(kill_process(
        keeper.and_then(Pid::from_raw).ok_or("its keeper was not found")?,
        Signal::KILL,
    )?)
}

/// A file that fills the disk of `SANDKIT_HOME`. Dropping this value removes the file.
pub(crate) struct FullDisk {
    path: PathBuf,
}

impl FullDisk {
    /// Fills the disk, except for `spare` bytes.
    pub(crate) fn fill(spare: u64) -> Result<Self> {
        let filler = Self {
            path: sandkit_home()?.join("filler"),
        };
        let mut file = File::create(&filler.path)?;
        let one_mib = vec![1; 1 << 20];
        let is_full = (0..MAX_FILLER_MIB).any(|_| file.write_all(&one_mib).is_err());
        if !is_full {
            return Err("SANDKIT_HOME is on a large disk: run scripts/soak".into());
        }
        file.set_len(file.metadata()?.len().saturating_sub(spare))?;
        Ok(filler)
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

/// This process's resident memory, in KiB.
pub(crate) fn resident_kib() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .ok_or("no VmRSS")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}
