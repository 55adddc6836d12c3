//! Prints results to stdout and messages to stderr, and formats the values in them.

use std::fmt::Display;
use std::io;
use std::time::{Duration, SystemTime};

use sandkit::{Difference, DifferenceKind, Error, Result};

use crate::progress;
use crate::streams::write_now;

/// The exit code that a shell reports for a program that wrote to a closed pipe: 128 plus SIGPIPE.
pub(crate) const BROKEN_PIPE: u8 = 128 + 13;

/// Prints a line to stdout, and returns the exit code: 0 or [`BROKEN_PIPE`].
pub(crate) fn line(text: impl Display) -> Result<u8> {
    lines([text])
}

/// Prints lines to stdout, and returns the exit code: 0 or [`BROKEN_PIPE`].
pub(crate) fn lines(texts: impl IntoIterator<Item = impl Display>) -> Result<u8> {
    progress::clear();
    let output: String = texts.into_iter().map(|text| text.to_string() + "\n").collect();
    code_after(write_now(io::stdout(), output.as_bytes()))
}

/// Prints each path after a letter: added, changed or deleted.
pub(crate) fn differences(differences: &[Difference]) -> Result<u8> {
    lines(differences.iter().map(|Difference { kind, path, .. }| match kind {
        DifferenceKind::Added => format!("A {path}"),
        DifferenceKind::Deleted => format!("D {path}"),
        _ => format!("C {path}"),
    }))
}

/// The exit code after a write. A reader that closes the pipe early, such as `head`, gives [`BROKEN_PIPE`] and no error.
pub(crate) fn code_after(written: io::Result<()>) -> Result<u8> {
    match written {
        Ok(()) => Ok(0),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(BROKEN_PIPE),
        Err(cause) => Err(Error::io("cannot write the output", cause)),
    }
}

/// Prints `sandkit: TEXT` to stderr.
pub(crate) fn note(text: impl Display) {
    progress::clear();
    write_now(io::stderr(), format!("sandkit: {text}\n").as_bytes()).ok();
}

pub(crate) fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

pub(crate) fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Formats the whole seconds from `from` to `to`, as in `1h 5s`.
pub(crate) fn time_between(from: SystemTime, to: SystemTime) -> String {
    let seconds = to.duration_since(from).unwrap_or_default().as_secs();
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

/// Formats a timestamp as RFC 3339.
pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Formats rows with their columns aligned. A column with no text at all takes no room.
pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let column_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(column_width);
    let mut lines = Vec::new();
    for row in rows {
        let cells = row.iter().zip(widths);
        let cells = cells.filter(|(_, width)| *width > 0);
        let padded: String = cells.map(|(cell, width)| format!("{cell:width$}  ")).collect();
        lines.push(padded.trim_end().to_owned());
    }
    lines.join("\n")
}

/// Like [`table`], but leaves out each column with one of the `optional` headings that has nothing under its heading.
pub(crate) fn table_without_unused<const N: usize>(mut rows: Vec<[String; N]>, optional: &[&str]) -> String {
    if let Some((headings, body)) = rows.split_first_mut() {
        for (column, heading) in headings.iter_mut().enumerate() {
            if optional.contains(&heading.as_str()) && body.iter().all(|row| row[column].is_empty()) {
                heading.clear();
            }
        }
    }
    table(&rows)
}

/// Labels as one cell of a table.
pub(crate) fn labels(labels: &std::collections::BTreeMap<String, String>) -> String {
    let pair = |(key, value): (&String, &String)| format!("{}={}", key.escape_debug(), value.escape_debug());
    Vec::from_iter(labels.iter().map(pair)).join(",")
}
