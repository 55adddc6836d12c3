//! Runs the `docker` program.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use sandkit_core::{Error, Outcome, Result};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use crate::check_failed;
use crate::tasks::folder::definition::MAX_OUTPUT;
use crate::tasks::folder::runner::ScriptOutput;
use crate::workload::excerpt;

pub(super) fn docker(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new("docker");
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

/// Runs `command`, which must succeed, and returns its stdout without the last line end.
pub(super) async fn stdout_of(command: &mut Command) -> Result<String> {
    let output = output_of(command).await?;
    if output.outcome.success() {
        return Ok(output.stdout.trim_end().to_owned());
    }
    let subcommand = command.as_std().get_args().next().unwrap_or_default().display();
    Err(check_failed(format!(
        "`docker {subcommand}` failed: {}",
        excerpt(&output.stderr)
    )))
}

/// At the timeout only the client is killed. What it has started in a container ends with that container.
pub(super) async fn output_within(command: &mut Command, timeout: Duration) -> Result<ScriptOutput> {
    let timed_out = ScriptOutput {
        outcome: Outcome::TimedOut,
        stdout: String::new(),
        stderr: String::new(),
    };
    tokio::time::timeout(timeout, output_of(command))
        .await
        .unwrap_or(Ok(timed_out))
}

async fn output_of(command: &mut Command) -> Result<ScriptOutput> {
    let run = async {
        let mut child = command.spawn()?;
        let (stdout, stderr) = tokio::try_join!(read_capped(child.stdout.take()), read_capped(child.stderr.take()))?;
        let outcome = Outcome::Exited(child.wait().await?.code().unwrap_or(1));
        Ok(ScriptOutput {
            outcome,
            stdout,
            stderr,
        })
    };
    run.await.map_err(|cause| Error::io("cannot run docker", cause))
}

/// A guest chooses what `docker exec` prints, so the rest is read and dropped.
async fn read_capped(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut kept = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_OUTPUT.as_u64()).read_to_end(&mut kept).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(String::from_utf8_lossy(&kept).into_owned())
}
