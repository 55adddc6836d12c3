//! `log`, and the record that it prints.

use std::time::Duration;

use clap::Args;
use futures_util::TryStreamExt;
use sandkit::internal::escaped;
use sandkit::record::{Activity, Entry};
use sandkit::{Backend, Error, ErrorKind, Records, Result, SandboxId};
use serde_json::json;

use crate::args::Format;
use crate::lifecycle::Choice;
use crate::print;

/// How long a record must be quiet before its sandbox is asked whether it lives.
const QUIET: Duration = Duration::from_secs(2);

#[derive(Debug, Args)]
pub(crate) struct LogArgs {
    /// The sandbox
    id: Option<SandboxId>,
    /// Go on printing until the sandbox ends
    #[arg(short, long, requires = "id")]
    follow: bool,
    /// Print its live processes and what it uses now, and not its record
    #[arg(long, requires = "id", conflicts_with = "follow")]
    usage: bool,
    #[command(flatten)]
    format: Format,
}

/// `backend`, keeping a record unless the user has turned that off.
pub(crate) fn recorded(backend: Backend) -> Result<Backend> {
    match std::env::var_os("SANDKIT_RECORD").unwrap_or_default().to_str() {
        Some("" | "on") => Ok(backend.with_records(&Records::from_env()?)),
        Some("off") => Ok(backend),
        _ => Err(Error::new(
            ErrorKind::InvalidInput,
            "SANDKIT_RECORD must be `on` or `off`",
        )),
    }
}

pub(crate) async fn log(
    choice: &Choice,
    LogArgs {
        id,
        follow,
        usage,
        format,
    }: LogArgs,
) -> Result<u8> {
    let records = Records::from_env()?;
    let Some(id) = id else {
        let ids = records.list().await?;
        return if format.json {
            print::line(json!(ids))
        } else {
            print::lines(ids)
        };
    };
    if usage {
        return print_usage(choice, &id, &format).await;
    }
    let show = |entry: &Entry| {
        if format.json {
            ascii(&json!(entry).to_string())
        } else {
            entry.to_string()
        }
    };
    let is_gone = async || {
        let connected = async { choice.open_for_id(id.backend()).await?.connect(&id).await };
        connected.await.is_err_and(|error| error.kind() == ErrorKind::Gone)
    };
    let note_unseen_end = || {
        print::note(format_args!(
            "{id} has ended with no client to record it, as at the end of its lifetime"
        ))
    };
    if !follow {
        let entries = records.read(&id).await?;
        let code = print::lines(entries.iter().map(show))?;
        if !entries
            .iter()
            .any(|entry| matches!(entry.activity, Activity::Ended { .. }))
            && is_gone().await
        {
            note_unseen_end();
        }
        return Ok(code);
    }
    let (mut entries, mut has_ended) = (records.follow(&id), false);
    loop {
        match tokio::time::timeout(QUIET, entries.try_next()).await {
            Ok(entry) => match entry?.map(|entry| print::line(show(&entry))).transpose()? {
                Some(0) => {}
                code => return Ok(code.unwrap_or(0)),
            },
            // Once more, for what its teardown was still writing.
            Err(_) if !has_ended => has_ended = is_gone().await,
            Err(_) => {
                note_unseen_end();
                return Ok(0);
            }
        }
    }
}

async fn print_usage(choice: &Choice, id: &SandboxId, format: &Format) -> Result<u8> {
    let usage = choice.connect(id).await?.usage().await?;
    if format.json {
        let processes: Vec<_> = (usage.processes.iter())
            .map(|each| json!({ "pid": each.pid, "command": each.command, "cpu_ms": millis(each.cpu), "memory": each.memory.as_u64() }))
            .collect();
        let described = json!({ "cpu_ms": millis(usage.cpu), "memory": usage.memory.as_u64(), "processes": processes });
        return print::line(ascii(&described.to_string()));
    }
    let row = |pid: String, cpu: Duration, memory: sandkit::ByteSize, command: &str| {
        [
            pid,
            format!("{cpu:.2?}"),
            print::megabytes(memory.as_u64()),
            escaped(command),
        ]
    };
    let mut rows = vec![["PID", "CPU", "MEMORY", "COMMAND"].map(String::from)];
    rows.extend(
        usage
            .processes
            .iter()
            .map(|each| row(each.pid.to_string(), each.cpu, each.memory, &each.command)),
    );
    rows.push(row("all".into(), usage.cpu, usage.memory, ""));
    print::line(print::table(&rows))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// JSON leaves DEL, the C1 controls and marks of direction as they are, and a terminal obeys some.
fn ascii(json: &str) -> String {
    let escape = |unit| {
        u8::try_from(unit)
            .ok()
            .filter(|byte| *byte < 0x7f)
            .map_or_else(|| format!("\\u{unit:04x}"), |byte| char::from(byte).into())
    };
    json.encode_utf16().map(escape).collect()
}
