//! The baseline for gVisor: `runsc exec`, with `cat` for files, and `runsc run` for a start.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use sandkit_core::driver::{Reporter, async_trait};
use sandkit_core::internal::Home;
use sandkit_core::{Error, Result};
use sandkit_image::{Freshness, ImageFormat, Store};
use sandkit_support::LogFailure;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::program::{PATH, count_output, run_with_stdin, stdout_of};
use crate::calls::target::Target;
use crate::workload::{SHELL, TRUE_PROGRAM, timed};
use crate::{check_failed, temp_folder_error};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const START_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What is mounted read-only for the image `host`.
const HOST_FOLDERS: [&str; 5] = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"];

pub(super) struct Runsc {
    program: String,
    platform: String,
    folder: TempDir,
    /// The `runsc run` of the sandbox that serves every exec. That sandbox runs `cat`, so it ends when this process
    /// closes its stdin or exits.
    resident: Option<Child>,
}

impl Runsc {
    pub(super) async fn start(program: &str, platform: &str, image: &str) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(temp_folder_error)?;
        let root = folder.path().join("root");
        let mut mounts = Vec::new();
        if image == "host" {
            let present = HOST_FOLDERS.into_iter().filter(|path| Path::new(path).exists());
            mounts.extend(
                present.map(|path| json!({"destination": path, "source": path, "type": "bind", "options": ["ro"]})),
            );
        } else {
            let form = if rustix::process::geteuid().is_root() {
                ImageFormat::FolderWithOwners
            } else {
                ImageFormat::Folder
            };
            let store = Store::new(Home::from_env()?, "gvisor").with_format(form);
            let cached = store.ensure(image, Freshness::Cached, &Reporter::default()).await?;
            // `runsc` writes to its root, so the cached image is copied.
            stdout_of(Command::new("cp").arg("-a").args([&cached.path, &root]))?;
        }
        std::fs::create_dir_all(root.join("work")).map_err(temp_folder_error)?;
        let mut runsc = Self {
            program: program.into(),
            platform: platform.into(),
            folder,
            resident: None,
        };
        runsc.write_bundle("resident", &["/bin/cat"], &mounts)?;
        runsc.write_bundle("once", &[TRUE_PROGRAM], &mounts)?;

        let mut resident = runsc.command(&["run", "--bundle", "resident", "resident"]);
        let child = resident
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        runsc.resident = Some(child.map_err(|cause| Error::io(format!("cannot run {program}"), cause))?);
        runsc.wait_until_resident_runs().await?;
        Ok(runsc)
    }

    async fn wait_until_resident_runs(&mut self) -> Result<()> {
        let started = Instant::now();
        while let Err(error) = self.exec(&[TRUE_PROGRAM]).await {
            let is_running = self
                .resident
                .as_mut()
                .is_some_and(|child| matches!(child.try_wait(), Ok(None)));
            if !is_running || started.elapsed() > START_TIMEOUT {
                return Err(check_failed(format!("the baseline's sandbox did not start: {error}")));
            }
            tokio::time::sleep(START_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Writes the OCI bundle `name`, whose process is `argv`.
    fn write_bundle(&self, name: &str, argv: &[&str], mounts: &[Value]) -> Result<()> {
        let bundle = self.folder.path().join(name);
        let root = self.folder.path().join("root");
        let process = json!({"cwd": "/work", "args": argv, "env": [format!("PATH={PATH}")]});
        let config = json!({"ociVersion": "1.0.2", "root": {"path": root}, "process": process, "mounts": mounts});
        std::fs::create_dir(&bundle)
            .and_then(|()| std::fs::write(bundle.join("config.json"), config.to_string()))
            .map_err(temp_folder_error)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .current_dir(&self.folder)
            .arg("--root")
            .arg(self.folder.path().join("state"));
        command.args([
            "--platform",
            &self.platform,
            "--network=none",
            "--ignore-cgroups",
            "--overlay2=none",
        ]);
        if !rustix::process::geteuid().is_root() {
            command.arg("--rootless");
        }
        command.args(args);
        command
    }

    fn exec_command(&self, argv: &[&str]) -> Command {
        self.command(&[&["exec", "resident"], argv].concat())
    }
}

impl Drop for Runsc {
    fn drop(&mut self) {
        if let Some(mut resident) = self.resident.take() {
            // `wait` closes stdin first, which ends the sandbox.
            resident.wait().log_failure("wait for the baseline's runsc");
        }
    }
}

#[async_trait]
impl Target for Runsc {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        stdout_of(&mut self.exec_command(argv))
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        count_output(&mut self.exec_command(&[SHELL, "-c", line]))
    }

    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        run_with_stdin(
            &mut self.exec_command(&[SHELL, "-c", r#"exec cat >"$0""#, name]),
            content,
        )
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.exec(&["/bin/cat", name]).await
    }

    async fn time_start(&self) -> Result<Duration> {
        timed(async { stdout_of(&mut self.command(&["run", "--bundle", "once", "once"])) }).await
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
