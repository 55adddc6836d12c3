//! Formats a record's entries as lines for people.

use std::fmt;

use super::{Activity, Entry, Witness};
use crate::DifferenceKind;
use crate::internal::escaped;

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let witness = if self.witness == Witness::Host {
            "host "
        } else {
            "guest"
        };
        let (kind, text) = describe(&self.activity);
        write!(
            f,
            "{} {witness} {:8} {}",
            humantime::format_rfc3339_millis(self.time),
            escaped(kind),
            escaped(text.trim())
        )?;
        if let Activity::Output { text, .. } = &self.activity {
            // The bar keeps a line of output from passing for an entry.
            for line in printable_lines(text) {
                write!(f, "\n  | {line}")?;
            }
        }
        Ok(())
    }
}

/// The word for the kind of `activity`, and its details.
pub(super) fn describe(activity: &Activity) -> (&str, String) {
    match activity {
        Activity::Spawned {
            image,
            from,
            network,
            secrets,
            labels,
            ..
        } => {
            let labels: String = labels
                .iter()
                .map(|(key, value)| format!("; label {key}={value}"))
                .collect();
            let secrets: String = secrets.iter().map(|secret| format!("; secret {secret}")).collect();
            (
                "spawned",
                format!(
                    "{image}{}; network: {network}{secrets}{labels}",
                    prefixed(" from ", from)
                ),
            )
        }
        Activity::Lifecycle { call, detail, error } => (call, format!("{detail}{}", prefixed(" failed: ", error))),
        Activity::Ended { cause, .. } => ("ended", cause.clone()),
        Activity::Command {
            process,
            argv,
            cwd,
            user,
            error,
            line,
            session,
            ..
        } => {
            let process = process.as_ref().map_or("-", |id| id.as_str());
            let (line, session) = match line {
                Some(line) => (line.clone(), format!(", session{}", prefixed(" ", session))),
                None => (joined_argv(argv), String::new()),
            };
            (
                "command",
                format!(
                    "[{process}] {line} (in {cwd}{}{session}){}",
                    prefixed(" as ", user),
                    prefixed(" failed: ", error)
                ),
            )
        }
        Activity::Output { process, stream, .. } => (stream, format!("[{process}]")),
        Activity::Exit {
            process,
            outcome,
            code,
            signal,
            duration_ms,
        } => {
            let number = prefixed(" ", &code.or(*signal).map(|number| number.to_string()));
            ("exit", format!("[{process}] {outcome}{number} after {duration_ms} ms"))
        }
        Activity::File {
            call,
            path,
            to,
            user,
            error,
        } => (
            "file",
            format!(
                "{call} {path}{}{}{}",
                prefixed(" to ", to),
                prefixed(" as ", user),
                prefixed(" failed: ", error)
            ),
        ),
        Activity::Allowed { host, port, address } => ("allowed", format!("{host}:{port}{}", prefixed(" at ", address))),
        Activity::Closed {
            host,
            port,
            sent,
            received,
            duration_ms,
        } => (
            "closed",
            format!("{host}:{port} sent {sent} and received {received} bytes in {duration_ms} ms"),
        ),
        Activity::Refused { host, port: 0, reason } => ("refused", format!("{host}: {reason}")),
        Activity::Refused { host, port, reason } => ("refused", format!("{host}:{port}: {reason}")),
        Activity::Inbound { port } => ("inbound", format!("port {port}")),
        Activity::Changed { kind, path, after } => {
            let process = after.as_ref().map(|process| format!("[{process}] "));
            (
                "diff",
                format!("{}{} {path}", process.unwrap_or_default(), kind_name(*kind)),
            )
        }
        Activity::Usage {
            cpu_ms,
            memory,
            processes,
        } => {
            let running: String = processes
                .iter()
                .map(|process| format!("; running: {process}"))
                .collect();
            (
                "usage",
                format!("{cpu_ms} ms of CPU, {memory} bytes of memory{running}"),
            )
        }
        Activity::Missing { part, reason } => ("missing", format!("{part}: {reason}")),
        Activity::Unknown => ("unknown", "written by a later sandkit".into()),
    }
}

pub(super) fn kind_name(kind: DifferenceKind) -> &'static str {
    match kind {
        DifferenceKind::Added => "added",
        DifferenceKind::Changed => "changed",
        DifferenceKind::Deleted => "deleted",
    }
}

/// The lines of `text`, [`escaped`] but for their tabs.
pub(super) fn printable_lines(text: &str) -> impl Iterator<Item = String> {
    text.lines()
        .map(|line| Vec::from_iter(line.split('\t').map(escaped)).join("\t"))
}

/// `argv` as a shell would take it.
pub(super) fn joined_argv(argv: &[String]) -> String {
    Vec::from_iter(argv.iter().map(|word| shell_quoted(word))).join(" ")
}

fn shell_quoted(word: &str) -> String {
    let is_bare = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,@%+".contains(c));
    if is_bare {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// `prefix` followed by `value`, or nothing if there is no value.
fn prefixed(prefix: &str, value: &Option<String>) -> String {
    value
        .as_ref()
        .map(|value| format!("{prefix}{value}"))
        .unwrap_or_default()
}
