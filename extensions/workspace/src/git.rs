//! Runs the host's `git`.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use sandkit_core::{Error, ErrorKind};

pub(crate) fn command(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false"])
        .current_dir(folder)
        .env("GIT_TERMINAL_PROMPT", "0")
        .stdin(Stdio::null());
    // Git sets these variables for its hooks. Inherited, they would point the command at the hook's repository.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(name);
    }
    git
}

/// Git's stdout if it succeeded, or else an error that holds its stderr.
pub(crate) fn stdout_if_success(output: Output) -> io::Result<Vec<u8>> {
    if !output.status.success() {
        return Err(io::Error::other(
            String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        ));
    }
    Ok(output.stdout)
}

/// Runs git in `folder`, and returns its stdout.
pub(crate) async fn run(folder: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Vec<u8>> {
    let mut git = command(folder);
    git.args(args);
    output_of(git).await
}

/// Runs a [`command`], and returns its stdout.
pub(crate) async fn output_of(git: Command) -> io::Result<Vec<u8>> {
    let mut git = tokio::process::Command::from(git);
    stdout_if_success(git.kill_on_drop(true).output().await?)
}

/// The error for a failure of [`run`].
pub(crate) fn explain(action: impl Display, cause: &io::Error) -> Error {
    if cause.kind() == io::ErrorKind::NotFound {
        return Error::new(ErrorKind::Unavailable, "there is no `git` on the PATH")
            .with_fix("install it, or start from a folder and without its history");
    }
    Error::new(ErrorKind::Other, format!("{action}: {cause}"))
}
