//! Runs a host's program in the quickest way there is: blocking, with no runtime in between.

use std::io::{self, Read, Write};
use std::process::{Command, Output, Stdio};

use sandkit_core::{Error, Result};

use crate::workload::excerpt;
use crate::wrong;

pub(super) const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

fn checked(command: &Command, output: io::Result<Output>) -> Result<Vec<u8>> {
    let program = command.get_program().display();
    let Output { status, stdout, stderr } =
        output.map_err(|cause| Error::io(format!("cannot run {program}"), cause))?;
    let failure = || {
        wrong(format!(
            "{program} failed ({status}): {}",
            excerpt(&String::from_utf8_lossy(&stderr))
        ))
    };
    if status.success() { Ok(stdout) } else { Err(failure()) }
}

pub(super) fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output();
    checked(command, output)
}

/// `input` must fit in a pipe.
pub(super) fn feed(command: &mut Command, input: &[u8]) -> Result<()> {
    // `runsc` would leave a stream that it inherits non-blocking.
    let output = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .and_then(|mut child| {
            let written = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(input));
            child.wait_with_output().and_then(|output| written.map(|()| output))
        });
    checked(command, output).map(drop)
}

pub(super) fn count_output(command: &mut Command) -> Result<u64> {
    let (mut buffer, mut bytes) = (vec![0; 1 << 20], 0);
    let output = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .and_then(|mut child| {
            while let Some(length @ 1..) = child
                .stdout
                .as_mut()
                .map(|stdout| stdout.read(&mut buffer))
                .transpose()?
            {
                bytes += length as u64;
            }
            child.wait_with_output()
        });
    checked(command, output).map(|_| bytes)
}
