//! Results go to stdout, and messages to stderr.

use std::fmt::Display;
use std::io;
use std::time::{Duration, SystemTime};

use sandkit::{Error, Result};

use crate::streams::write_now;

/// What a shell reports for a program that wrote to a closed pipe.
pub(crate) const BROKEN_PIPE: u8 = 128 + 13;

/// Prints a result, and gives the exit code.
pub(crate) fn line(text: impl Display) -> Result<u8> {
    lines([text])
}

pub(crate) fn lines(texts: impl IntoIterator<Item = impl Display>) -> Result<u8> {
    crate::progress::clear();
    let whole: String = texts.into_iter().map(|text| text.to_string() + "\n").collect();
    code_after(write_now(io::stdout(), whole.as_bytes()))
}

/// A reader that has had enough, such as `head`, is no error.
pub(crate) fn code_after(written: io::Result<()>) -> Result<u8> {
    match written {
        Ok(()) => Ok(0),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(BROKEN_PIPE),
        Err(cause) => Err(Error::io("cannot write the output", cause)),
    }
}

pub(crate) fn note(text: impl Display) {
    crate::progress::clear();
    write_now(io::stderr(), format!("sandkit: {text}\n").as_bytes()).ok();
}

pub(crate) fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

pub(crate) fn span(from: SystemTime, to: SystemTime) -> String {
    humantime::format_duration(Duration::from_secs(
        to.duration_since(from).unwrap_or_default().as_secs(),
    ))
    .to_string()
}

pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Rows with their columns aligned.
pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let padded: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        padded.trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}
