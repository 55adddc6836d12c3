//! Runs the static program on the host, in one of its roles.

use std::io;
use std::path::Path;
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use sandkit_protocol::Role;
use tokio::process::{Child, Command};

/// Executing the program gives ETXTBSY if another thread forked while the program was being
/// installed. That child holds the file open for writing until the child calls `exec`.
const MAX_BUSY_RETRIES: u32 = 100;
const BUSY_RETRY_DELAY: Duration = Duration::from_millis(10);

/// The installed static program.
#[derive(Debug, Clone)]
pub(super) struct Program {
    pub(super) path: Arc<Path>,
}

impl Program {
    /// Starts a keeper whose stdin is `owner_socket`. Returns once the keeper has forked into the background.
    pub(super) async fn start_keeper(&self, owner_socket: Stdio) -> Result<()> {
        let mut command = self.command(Role::Keeper);
        command.stdin(owner_socket).stdout(Stdio::null()).stderr(Stdio::null());
        self.run(command).await?;
        Ok(())
    }

    /// Removes each of `folders` whose keeper is dead, and returns the ids of those sandboxes.
    pub(super) async fn sweep(&self, folders: &[impl AsRef<Path>]) -> Result<Vec<SandboxId>> {
        let mut command = self.sweep_command();
        command.args(folders.iter().map(AsRef::as_ref));
        let output = self.run(command).await?;
        let names = String::from_utf8_lossy(&output.stdout);
        Ok(names.lines().filter_map(|name| name.parse().ok()).collect())
    }

    /// Waits for the keeper of `folder` to exit, and removes whatever the keeper left.
    pub(super) async fn sweep_after_exit(&self, folder: &Path) -> Result<()> {
        let mut command = self.sweep_command();
        command.arg("--wait").arg(folder);
        self.run(command).await?;
        Ok(())
    }

    fn sweep_command(&self) -> Command {
        let mut command = self.command(Role::Sweep);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn command(&self, role: Role) -> Command {
        let mut command = Command::new(&*self.path);
        command.arg(role.argument()).env_clear();
        command
    }

    async fn run(&self, mut command: Command) -> Result<Output> {
        let cannot_run = |cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot run {}: {cause}", self.path.display()),
            )
            .with_fix("set SANDKIT_HOME to a folder from which programs may run")
        };
        let child = spawn_when_not_busy(&mut command).await.map_err(cannot_run)?;
        let output = child.wait_with_output().await.map_err(cannot_run)?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(output.stderr.trim_ascii());
            let message = format!("sandkit's helper failed ({}) {stderr}", output.status);
            return Err(Error::new(ErrorKind::Other, message));
        }
        Ok(output)
    }
}

/// Starts a program that may just have been installed.
pub async fn spawn_when_not_busy(command: &mut Command) -> io::Result<Child> {
    let mut retries = 0;
    loop {
        match command.spawn() {
            Err(cause) if cause.kind() == io::ErrorKind::ExecutableFileBusy && retries < MAX_BUSY_RETRIES => {
                retries += 1;
                tracing::debug!(retries, delay = ?BUSY_RETRY_DELAY, "retrying: the program is busy (ETXTBSY)");
                tokio::time::sleep(BUSY_RETRY_DELAY).await;
            }
            spawned => return spawned,
        }
    }
}
