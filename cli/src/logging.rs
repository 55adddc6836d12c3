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
    let mut filter = EnvFilter::default();
    let directives: Vec<_> = text.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    if directives.is_empty() {
        return Err(invalid_filter("it has only commas"));
    }
    for directive in directives {
        // `EnvFilter` would take a misspelt level for a target, and accept a target that never logs.
        let target = directive.split(['=', '[']).next().unwrap_or_default();
        let is_level = directive.parse::<LevelFilter>().is_ok();
        let names_only_a_span = directive.starts_with('[');
        if !is_level && !names_only_a_span && !is_sandkit_target(target) {
            return Err(invalid_filter(format_args!(
                "`{target}` is neither a level nor a module of sandkit"
            )));
        }
        let invalid_directive = |cause| invalid_filter(format_args!("`{directive}`: {cause}"));
        filter = filter.add_directive(directive.parse().map_err(invalid_directive)?);
    }
    Ok(filter)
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
    fn a_trailing_comma_changes_nothing() {
        assert_eq!(parse_filter("debug,").unwrap().to_string(), "debug");
    }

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
