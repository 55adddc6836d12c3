//! The tool `run`, and the helpers that it shares with other tools.

use std::time::Duration;

use sandkit_core::internal::bookkeeping_files;
use sandkit_core::{ByteSize, Capability, Command, NotStarted, Outcome, Output, Result, Sandbox, Shell};
use sandkit_workspace::internal::invalid;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::definition::{Effect, Tool};
use crate::{Tools, text};

const DEFAULT_TIMEOUT_SECONDS: u64 = 120;
pub(crate) const MAX_TIMEOUT_SECONDS: u64 = 3600;
const BASH_PATHS: [&str; 3] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"];

/// Run a shell command in the sandbox and wait for it. Gives its exit code, stdout and stderr. Each call is a fresh
/// shell with empty stdin, so `cd` and variables do not carry over.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Run {
    /// The command line.
    command: String,
    /// The folder to run in. Default: the work folder.
    cwd: Option<String>,
    /// Kill the command and its children after this long. Default: 120.
    #[schemars(range(min = 1, max = MAX_TIMEOUT_SECONDS))]
    timeout_seconds: Option<u64>,
}

impl Tool for Run {
    const NAME: &str = "run";
    const EFFECT: Effect = Effect::Runs;
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let timeout = timeout_seconds(self.timeout_seconds)?;
        let call = format!("run: {}", self.command);
        let command = shell_command(tools, self.command, self.cwd)?.timeout(Duration::from_secs(timeout));
        // Stdout and stderr each get half.
        let cap = ByteSize::bytes(tools.max_body_bytes() as u64 / 2);
        tools
            .with_saves(call, async {
                Ok(describe(tools, &tools.sandbox().exec(command.output_cap(cap)).await?))
            })
            .await
    }
}

pub(crate) fn shell_command(tools: &Tools, line: String, cwd: Option<String>) -> Result<Command> {
    if line.trim().is_empty() {
        return Err(invalid("the command is empty").with_fix("give a shell command"));
    }
    let command = Command::shell(line).with_shell(tools.shared.shell.clone());
    Ok(match cwd {
        Some(cwd) if !cwd.is_empty() => command.cwd(cwd),
        _ => command,
    })
}

/// Models write bash, and `/bin/sh` is often dash. So bash replaces the default shell where the image has it.
pub(crate) async fn choose_shell(sandbox: &Sandbox, configured: Shell) -> Result<Shell> {
    if configured != Shell::default() || !sandbox.capabilities().supports(Capability::NativePrograms) {
        return Ok(configured);
    }
    let files = bookkeeping_files(sandbox);
    for path in BASH_PATHS {
        if files.exists(path).await? {
            return Ok(Shell::new([path, "-c"]));
        }
    }
    Ok(configured)
}

/// The timeout that a call asks for, or the default.
pub(crate) fn timeout_seconds(requested: Option<u64>) -> Result<u64> {
    Ok(check_range("timeout_seconds", requested, 1..=MAX_TIMEOUT_SECONDS)?.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

/// Refuses a number that the schema rules out.
pub(crate) fn check_range(name: &str, value: Option<u64>, range: std::ops::RangeInclusive<u64>) -> Result<Option<u64>> {
    if value.is_some_and(|value| !range.contains(&value)) {
        let bounds = if *range.end() == u64::MAX {
            "at least".to_owned()
        } else {
            format!("at most {} and at least", range.end())
        };
        return Err(
            invalid(format!("`{name}` is out of range")).with_fix(format!("make it {bounds} {}", range.start()))
        );
    }
    Ok(value)
}

fn describe(tools: &Tools, output: &Output) -> String {
    let mut report = format!(
        "The command {} after {:.1} s.",
        describe_outcome(output.outcome),
        output.duration.as_secs_f64()
    );
    report += match output.outcome {
        Outcome::TimedOut if tools.sandbox().capabilities().supports(Capability::Processes) => {
            " Raise `timeout_seconds`, or use `start` for a server or a long job."
        }
        Outcome::TimedOut => " Raise `timeout_seconds`, or do less at once.",
        Outcome::OutOfMemory => " The limit is the operator's, so use less memory at once.",
        Outcome::NotStarted(NotStarted::NoSuchCwd) => {
            " Check `cwd`. If the work folder itself is gone, `rollback` restores it."
        }
        _ if output.stdout.is_empty() && output.stderr.is_empty() => " It printed nothing.",
        _ => "",
    };
    for (name, bytes, dropped) in [
        ("stdout", &output.stdout, output.stdout_dropped),
        ("stderr", &output.stderr, output.stderr_dropped),
    ] {
        let (head, tail) = bytes.split_at(if dropped > 0 { bytes.len() / 2 } else { 0 });
        let gap = if dropped > 0 {
            text::omission_marker(dropped)
        } else {
            String::new()
        };
        if !bytes.is_empty() {
            report += format!(
                "\n--- {name} ---\n{}{gap}{}",
                text::strip_escapes(head),
                text::strip_escapes(tail)
            )
            .trim_end_matches('\n');
        }
    }
    if output.dropped_bytes() > 0 {
        report += "\nTo see all of it, redirect it to a file in /tmp and use `search` or `read_file`.";
    }
    report
}

/// How a command ended, as the rest of a sentence that starts with "The command".
pub(crate) fn describe_outcome(outcome: Outcome) -> String {
    match outcome {
        Outcome::Exited(0) => "succeeded (exit code 0)".into(),
        Outcome::Exited(code) => format!("failed with exit code {code}"),
        Outcome::Signalled(signal) => format!("was ended by signal {}", signal.number()),
        Outcome::TimedOut => "timed out and was killed".into(),
        Outcome::NotStarted(reason) => format!("did not start ({reason})"),
        other => other.to_string(),
    }
}
