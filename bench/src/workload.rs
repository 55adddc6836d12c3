//! The pieces of work that several suites time.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use sandkit_core::{Command, Event, Output, Result, Sandbox};
use tempfile::TempDir;

use crate::{check_failed, temp_folder_error};

pub(crate) const TRUE_PROGRAM: &str = "/bin/true";
pub(crate) const SHELL: &str = "/bin/sh";
const FILES_PER_FOLDER: usize = 100;
const MAX_EXCERPT_BYTES: usize = 600;

/// How long `work` takes, if it succeeds.
pub(crate) async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let started = Instant::now();
    work.await.map(|_| started.elapsed())
}

pub(crate) fn expect_equal<T: PartialEq + Debug>(what: &str, actual: T, expected: T) -> Result<()> {
    if actual == expected {
        Ok(())
    } else {
        Err(check_failed(format!("{what} gave {actual:?}, and not {expected:?}")))
    }
}

/// The end of `text`, in quotes, on one line and without its colours.
pub(crate) fn excerpt(text: &str) -> String {
    let plain = anstream::adapter::strip_str(text).to_string();
    let plain = plain.trim();
    let start = plain.ceil_char_boundary(plain.len().saturating_sub(MAX_EXCERPT_BYTES));
    let ellipsis = if start > 0 { "…" } else { "" };
    format!("\"{ellipsis}{}\"", on_one_line(&plain[start..]))
}

/// Puts a bar between the lines of `text`, and leaves the empty ones out.
pub(crate) fn on_one_line(text: &str) -> String {
    let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    Vec::from_iter(lines).join(" | ")
}

pub(crate) async fn exec_successfully(sandbox: &Sandbox, command: Command) -> Result<Output> {
    let output = sandbox.exec(command).await?;
    if output.success() {
        return Ok(output);
    }
    Err(check_failed(format!(
        "a command failed ({}): {}",
        output.outcome,
        excerpt(&output.stderr_text())
    )))
}

/// Times a sandbox from the request for it to the result of its first command. Tears it down if that command fails.
pub(crate) async fn time_to_first_result(
    sandbox: impl Future<Output = Result<Sandbox>>,
) -> Result<(Sandbox, Duration)> {
    let started = Instant::now();
    let sandbox = sandbox.await?;
    match exec_successfully(&sandbox, Command::new(TRUE_PROGRAM)).await {
        Ok(_) => Ok((sandbox, started.elapsed())),
        Err(error) => sandbox.teardown().await.and(Err(error)),
    }
}

/// A shell line that prints `mebibytes` of zeros as fast as it can.
pub(crate) fn flood_line(mebibytes: u64) -> String {
    format!("exec dd if=/dev/zero bs=1048576 count={mebibytes} 2>/dev/null")
}

/// How many bytes `line` prints.
pub(crate) async fn count_output(sandbox: &Sandbox, line: &str) -> Result<u64> {
    let (_, mut events) = sandbox.stream(Command::new(SHELL).args(["-c", line])).await?;
    let mut bytes = 0;
    while let Some(event) = events.next().await {
        if let Event::Stdout(data) = event? {
            bytes += data.len() as u64;
        }
    }
    Ok(bytes)
}

/// Creates a temporary folder with `files` files of 1 KiB each, a hundred to a subfolder.
pub(crate) fn create_file_tree(files: usize) -> Result<TempDir> {
    let tree = tempfile::tempdir().map_err(temp_folder_error)?;
    for index in 0..files {
        let folder = tree.path().join((index / FILES_PER_FOLDER).to_string());
        if index % FILES_PER_FOLDER == 0 {
            std::fs::create_dir(&folder).map_err(temp_folder_error)?;
        }
        std::fs::write(folder.join(index.to_string()), format!("{index:1024}")).map_err(temp_folder_error)?;
    }
    Ok(tree)
}

/// A shell line that prints how many files the folder `tree` has, and removes it.
pub(crate) const COUNT_AND_REMOVE: &str = "find tree -type f -size +1 | wc -l && rm -r tree";

/// Checks that [`COUNT_AND_REMOVE`] printed `count`.
pub(crate) fn expect_count(what: &str, printed: &[u8], count: usize) -> Result<()> {
    expect_equal(what, String::from_utf8_lossy(printed).trim(), &count.to_string())
}
