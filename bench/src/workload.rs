//! The pieces of work that several suites time.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use sandkit_core::{Command, Event, Output, Result, Sandbox};
use tempfile::TempDir;

use crate::{in_scratch, wrong};

pub(crate) const TRUE: &str = "/bin/true";
pub(crate) const SHELL: &str = "/bin/sh";
const FILES_PER_FOLDER: usize = 100;
const SHOWN_OUTPUT: usize = 600;

pub(crate) async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<Duration> {
    let start = Instant::now();
    work.await.map(|_| start.elapsed())
}

pub(crate) fn expect<T: PartialEq + Debug>(what: &str, actual: T, expected: T) -> Result<()> {
    if actual == expected {
        Ok(())
    } else {
        Err(wrong(format!("{what} gave {actual:?}, and not {expected:?}")))
    }
}

/// The end of `text`, on one line.
pub(crate) fn excerpt(text: &str) -> String {
    let text = text.trim();
    format!(
        "{:?}",
        &text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN_OUTPUT))..]
    )
}

pub(crate) async fn succeed(sandbox: &Sandbox, command: Command) -> Result<Output> {
    let output = sandbox.exec(command).await?;
    if output.success() {
        return Ok(output);
    }
    Err(wrong(format!(
        "a command failed ({}): {}",
        output.outcome,
        excerpt(&output.stderr_text())
    )))
}

/// Takes `sandbox` to its first result, and tears it down if that fails.
pub(crate) async fn first_result(sandbox: impl Future<Output = Result<Sandbox>>) -> Result<(Sandbox, Duration)> {
    let start = Instant::now();
    let sandbox = sandbox.await?;
    match succeed(&sandbox, Command::new(TRUE)).await {
        Ok(_) => Ok((sandbox, start.elapsed())),
        Err(error) => sandbox.teardown().await.and(Err(error)),
    }
}

/// A shell line that prints this much as fast as it can.
pub(crate) fn flood(mebibytes: u64) -> String {
    format!("exec dd if=/dev/zero bs=1048576 count={mebibytes} 2>/dev/null")
}

/// How many bytes `line` prints.
pub(crate) async fn count_output(sandbox: &Sandbox, line: &str) -> Result<u64> {
    let ((_, mut events), mut bytes) = (sandbox.stream(Command::new(SHELL).args(["-c", line])).await?, 0);
    while let Some(event) = events.next().await {
        if let Event::Stdout(data) = event? {
            bytes += data.len() as u64;
        }
    }
    Ok(bytes)
}

/// A folder of files of 1 KiB, a hundred to a subfolder.
pub(crate) fn tree_of(files: usize) -> Result<TempDir> {
    let tree = tempfile::tempdir().map_err(in_scratch)?;
    for index in 0..files {
        let folder = tree.path().join((index / FILES_PER_FOLDER).to_string());
        if index % FILES_PER_FOLDER == 0 {
            std::fs::create_dir(&folder).map_err(in_scratch)?;
        }
        std::fs::write(folder.join(index.to_string()), format!("{index:1024}")).map_err(in_scratch)?;
    }
    Ok(tree)
}

/// A shell line that prints how many files the folder `tree` has, and removes it.
pub(crate) const COUNT_AND_REMOVE: &str = "find tree -type f -size +1 | wc -l && rm -r tree";

pub(crate) fn expect_count(what: &str, printed: &[u8], count: usize) -> Result<()> {
    expect(what, String::from_utf8_lossy(printed).trim(), &count.to_string())
}
