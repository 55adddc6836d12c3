//! The baseline for bubblewrap: the host with no sandbox, and a bare `bwrap` for a start.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sandkit_core::Result;
use sandkit_core::driver::async_trait;
use tempfile::TempDir;

use super::program::{PATH, count_output, stdout_of};
use crate::calls::target::Target;
use crate::temp_folder_error;
use crate::workload::{SHELL, timed};

/// The fewest arguments that run `true` in the same kinds of namespace as the backend uses.
const MINIMAL_BWRAP_ARGS: &str = "--unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev /usr/bin/true";

pub(super) struct Host {
    bwrap: String,
    folder: TempDir,
}

impl Host {
    pub(super) fn new(bwrap: &str) -> Result<Self> {
        Ok(Self {
            bwrap: bwrap.into(),
            folder: tempfile::tempdir().map_err(temp_folder_error)?,
        })
    }

    fn command(&self, argv: &[&str]) -> Command {
        let mut command = Command::new(argv[0]);
        command
            .args(&argv[1..])
            .env_clear()
            .env("PATH", PATH)
            .current_dir(&self.folder);
        command
    }
}

#[async_trait]
impl Target for Host {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        stdout_of(&mut self.command(argv))
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        count_output(&mut self.command(&[SHELL, "-c", line]))
    }

    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        std::fs::write(self.folder.path().join(name), content).map_err(temp_folder_error)
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        std::fs::read(self.folder.path().join(name)).map_err(temp_folder_error)
    }

    async fn list(&self) -> Result<Vec<String>> {
        let entries = std::fs::read_dir(&self.folder).map_err(temp_folder_error)?;
        entries
            .map(|entry| {
                Ok(entry
                    .map_err(temp_folder_error)?
                    .file_name()
                    .to_string_lossy()
                    .into_owned())
            })
            .collect()
    }

    async fn upload(&self, tree: &Path) -> Result<()> {
        let line = r#"mkdir tree && tar -C "$0" -cf - . | tar -C tree -xf -"#;
        stdout_of(self.command(&[SHELL, "-c", line]).arg(tree)).map(drop)
    }

    async fn time_start(&self) -> Result<Duration> {
        timed(async { stdout_of(self.command(&[&self.bwrap]).args(MINIMAL_BWRAP_ARGS.split(' '))) }).await
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
