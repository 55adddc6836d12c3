//! For gVisor: `runsc exec`, with `cat` for files, and `runsc run` for a start.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use sandkit_core::driver::{Reporter, async_trait};
use sandkit_core::internal::Home;
use sandkit_core::{Error, Result};
use sandkit_image::{Form, Freshness, Store};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::program::{PATH, count_output, feed, stdout_of};
use crate::calls::side::Side;
use crate::workload::{SHELL, TRUE, timed};
use crate::{in_scratch, wrong};

const STARTS_WITHIN: Duration = Duration::from_secs(120);
const HOST_FOLDERS: [&str; 5] = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"];

pub(super) struct Runsc {
    program: String,
    platform: String,
    folder: TempDir,
    /// It ends when its stdin does, and so with this process.
    resident: Option<Child>,
}

impl Runsc {
    pub(super) async fn start(program: &str, platform: &str, image: &str) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(in_scratch)?;
        let (root, mut mounts) = (folder.path().join("root"), Vec::new());
        if image == "host" {
            let present = HOST_FOLDERS.into_iter().filter(|path| Path::new(path).exists());
            mounts.extend(
                present.map(|path| json!({"destination": path, "source": path, "type": "bind", "options": ["ro"]})),
            );
        } else {
            let form = if rustix::process::geteuid().is_root() {
                Form::FolderWithOwners
            } else {
                Form::Folder
            };
            let store = Store::new(Home::from_env()?, "gvisor").in_form(form);
            let cached = store.root(image, Freshness::Cached, &Reporter::default()).await?;
            // A copy, since `runsc` writes to its root.
            stdout_of(Command::new("cp").arg("-a").args([&cached.path, &root]))?;
        }
        std::fs::create_dir_all(root.join("work")).map_err(in_scratch)?;
        let mut runsc = Self {
            program: program.into(),
            platform: platform.into(),
            folder,
            resident: None,
        };
        runsc.bundle("resident", &["/bin/cat"], &mounts)?;
        runsc.bundle("once", &[TRUE], &mounts)?;

        let mut resident = runsc.command(&["run", "--bundle", "resident", "resident"]);
        let started = resident
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        runsc.resident = Some(started.map_err(|cause| Error::io(format!("cannot run {program}"), cause))?);
        let start = Instant::now();
        while let Err(error) = runsc.exec(&[TRUE]).await {
            let has_ended = runsc
                .resident
                .as_mut()
                .is_none_or(|child| !matches!(child.try_wait(), Ok(None)));
            if has_ended || start.elapsed() > STARTS_WITHIN {
                return Err(wrong(format!("the baseline's sandbox did not start: {error}")));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(runsc)
    }

    fn bundle(&self, name: &str, argv: &[&str], mounts: &[Value]) -> Result<()> {
        let (bundle, root) = (self.folder.path().join(name), self.folder.path().join("root"));
        let process = json!({"cwd": "/work", "args": argv, "env": [format!("PATH={PATH}")]});
        let config = json!({"ociVersion": "1.0.2", "root": {"path": root}, "process": process, "mounts": mounts});
        std::fs::create_dir(&bundle)
            .and_then(|()| std::fs::write(bundle.join("config.json"), config.to_string()))
            .map_err(in_scratch)
    }

    fn command(&self, words: &[&str]) -> Command {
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
        command
            .args((!rustix::process::geteuid().is_root()).then_some("--rootless"))
            .args(words);
        command
    }

    fn inside(&self, argv: &[&str]) -> Command {
        self.command(&[&["exec", "resident"], argv].concat())
    }
}

impl Drop for Runsc {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        self.resident.take().map(|mut resident| resident.wait());
    }
}

#[async_trait]
impl Side for Runsc {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        stdout_of(&mut self.inside(argv))
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        count_output(&mut self.inside(&[SHELL, "-c", line]))
    }

    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        feed(&mut self.inside(&[SHELL, "-c", r#"exec cat >"$0""#, name]), content)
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
