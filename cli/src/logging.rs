//! Writes sandkit's diagnostic log to stderr, for `--verbose` and `SANDKIT_LOG`.
//!
//! This log is not a sandbox's record, which the command `log` prints.

use std::env::VarError;
use std::fmt::Display;
use std::io::{self, Write};

use sandkit::{Error, ErrorKind, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{EnvFilter, filter_fn};
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::{progress, streams, terminal};

const FILTER_VARIABLE: &str = "SANDKIT_LOG";

/// Starts logging, with the filter in `SANDKIT_LOG` or else at `default_level`.
pub(crate) fn init(default_level: LevelFilter) -> Result<()> {
    let filter = match std::env::var(FILTER_VARIABLE) {
        Ok(text) if !text.trim().is_empty() => parse_filter(text.trim())?,
        Err(VarError::NotUnicode(_)) => return Err(invalid_filter("it is not UTF-8")),
        _ if default_level == LevelFilter::OFF => return Ok(()),
        _ => EnvFilter::default().add_directive(default_level.into()),
    };
    // Other crates log request bodies, headers and keys, so no filter may let their events through.
    let only_sandkit = filter_fn(|metadata| is_sandkit_target(metadata.target()));
    let output = fmt::layer()
        .with_writer(|| StderrWriter)
        .with_timer(fmt::time::uptime())
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(only_sandkit)
        .with(filter)
        .with(output)
        .init();
    Ok(())
}

fn parse_filter(text: &str) -> Result<EnvFilter> {
    // `EnvFilter` would take a misspelt level for a target, and then log nothing.
    let is_single_word = text.chars().all(char::is_alphanumeric);
    if is_single_word && text.parse::<LevelFilter>().is_err() && !is_sandkit_target(text) {
        return Err(invalid_filter(format_args!("`{text}` is not a level")));
    }
    EnvFilter::builder().parse(text).map_err(invalid_filter)
}

fn invalid_filter(reason: impl Display) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("{FILTER_VARIABLE} is not a log filter: {reason}"),
    )
    .with_fix("write off, error, warn, info, debug or trace, or a list such as warn,sandkit_docker=debug")
}

/// Whether an event's target, which is a module path, lies in one of sandkit's crates.
fn is_sandkit_target(target: &str) -> bool {
    target == "sandkit" || target.starts_with("sandkit::") || target.starts_with("sandkit_")
}

/// Writes whole log lines to stderr. A line that cannot be written is dropped.
struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if terminal::is_stderr_raw() {
            // In raw mode, a line feed alone does not return the cursor to the first column.
            let line = String::from_utf8_lossy(line).replace('\n', "\r\n");
            streams::write_now(io::stderr(), line.as_bytes()).ok();
        } else {
            progress::clear();
            streams::write_now(io::stderr(), line).ok();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_targets_in_sandkit_may_log() {
        for target in ["sandkit", "sandkit::exec", "sandkit_docker::spawn"] {
            assert!(is_sandkit_target(target), "{target}");
        }
        for target in ["rmcp::service", "hyper_util", "bashkit", "sandkitten", "kube::sandkit"] {
            assert!(!is_sandkit_target(target), "{target}");
        }
    }
}
