//! Runs a program on the host in the quickest way: with blocking calls, and no async runtime in between.

use std::io::{self, Read, Write};
use std::process::{Command, Output, Stdio};

use sandkit_core::{Error, Result};

use crate::check_failed;
use crate::workload::excerpt;

pub(super) const PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const READ_BUFFER_SIZE: usize = 1024 * 1024;

/// Runs `command`, which must succeed, and returns its stdout.
pub(super) fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output();
    stdout_if_successful(command, output)
}

/// Runs `command`, which must succeed, with `input` on its stdin. `input` must fit in a pipe's buffer.
pub(super) fn run_with_stdin(command: &mut Command, input: &[u8]) -> Result<()> {
    // No stream is inherited, because `runsc` would leave that stream non-blocking.
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let output = command.spawn().and_then(|mut child| {
        let written = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(input));
        let output = child.wait_with_output()?;
        written?;
        Ok(output)
    });
    stdout_if_successful(command, output).map(drop)
}

/// Runs `command`, which must succeed, and counts the bytes on its stdout.
pub(super) fn count_output(command: &mut Command) -> Result<u64> {
    let mut buffer = vec![0; READ_BUFFER_SIZE];
    let mut bytes = 0;
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let output = command.spawn().and_then(|mut child| {
        if let Some(stdout) = &mut child.stdout {
            while let length @ 1.. = stdout.read(&mut buffer)? {
                bytes += length as u64;
            }
        }
        child.wait_with_output()
    });
    stdout_if_successful(command, output)?;
    Ok(bytes)
}

fn stdout_if_successful(command: &Command, output: io::Result<Output>) -> Result<Vec<u8>> {
    let program = command.get_program().display();
    let output = output.map_err(|cause| Error::io(format!("cannot run {program}"), cause))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let stderr = excerpt(&String::from_utf8_lossy(&output.stderr));
    Err(check_failed(format!("{program} failed ({}): {stderr}", output.status)))
}
