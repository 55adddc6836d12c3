//! `sleep` and `timeout`. The interpreter's bundled versions silently cap their durations at 60 s and 300 s.

use std::sync::Arc;
use std::time::Duration;

use bashkit::{Builtin, BuiltinContext, ExecResult, ExecutionPlan, Result, SubCommand, async_trait};

use crate::shell::context::ShellContext;
use crate::shell::interpreter::NEVER;

/// Parses a duration as coreutils does, such as `0.5`, `10s` or `2m`.
fn parse_interval(text: &str) -> Option<Duration> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86400.0)];
    let with_unit = units
        .iter()
        .find_map(|(unit, seconds)| Some((text.strip_suffix(*unit)?, *seconds)));
    let (number, unit) = with_unit.unwrap_or((text, 1.0));
    let number = number
        .trim_start()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)?;
    let seconds = number * unit;
    Some(Duration::try_from_secs_f64(seconds).map_or(NEVER, |interval| interval.min(NEVER)))
}

pub(super) struct Sleep;

#[async_trait]
impl Builtin for Sleep {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let intervals = call
            .args
            .iter()
            .filter(|argument| *argument != "--")
            .map(|argument| parse_interval(argument));
        match intervals.sum::<Option<Duration>>() {
            Some(total) if !call.args.is_empty() => tokio::time::sleep(total.min(NEVER)).await,
            _ => {
                return Ok(ExecResult::err(
                    format!("sleep: invalid time interval '{}'\n", call.args.join(" ")),
                    1,
                ));
            }
        }
        Ok(ExecResult::default())
    }
}

pub(super) struct Timeout(pub(super) Arc<ShellContext>);

#[async_trait]
impl Builtin for Timeout {
    async fn execution_plan(&self, call: &BuiltinContext<'_>) -> Result<Option<ExecutionPlan>> {
        let mut words = call.args.iter();
        let mut is_killed = false;
        let limit = loop {
            // `--kill-after` is ignored: a timed-out command ends at once, so there is never a second signal to send.
            match words.next().map(String::as_str) {
                Some("-sKILL" | "-s9" | "--signal=KILL" | "--signal=9") => is_killed = true,
                Some("-s") => match words.next().map(|signal| signal.trim_start_matches("SIG")) {
                    Some("KILL" | "9") => is_killed = true,
                    Some("TERM" | "15" | "INT" | "2") => {}
                    _ => return Ok(None),
                },
                Some("-k" | "--kill-after") => drop(words.next()),
                Some(flag) if matches!(flag, "--foreground" | "--") || flag.starts_with("--kill-after=") => {}
                other => break other.and_then(parse_interval),
            }
        };
        Ok(limit.zip(words.next()).map(|(limit, name)| {
            let args = words.cloned().collect();
            let stdin = call.stdin.cloned();
            let command = SubCommand {
                name: name.clone(),
                args,
                stdin,
                assignments: Vec::new(),
            };
            ExecutionPlan::Timeout {
                duration: if limit.is_zero() { NEVER } else { limit },
                // This makes the exit code after a timeout 137, and not 124.
                preserve_status: is_killed,
                command,
            }
        }))
    }

    /// The interpreter calls this only when `execution_plan` could not parse the arguments.
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let first = call.args.first().map_or("", String::as_str);
        let what = format!("'{first}' here. It takes: timeout [-s KILL] [-k DURATION] DURATION COMMAND");
        Ok(ExecResult::err(self.0.refuse("timeout", &what), 125))
    }
}
