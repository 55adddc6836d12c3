//! `log`: prints a sandbox's record (its audit log), its entry point's output, or its present resource usage.

use std::time::Duration;

use futures_util::TryStreamExt;
use sandkit::internal::escaped;
use sandkit::record::{Activity, Entry};
use sandkit::{ByteSize, ErrorKind, Records, Result, SandboxId};
use serde_json::{Value, json};

use crate::args::{Format, LogArgs};
use crate::backends::BackendChoice;
use crate::{entrypoint, features, print};

/// How long `--follow` waits for an entry before it checks whether the sandbox still runs.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const ASCII_DELETE: u8 = 0x7f;

pub(crate) async fn log(choice: &BackendChoice, args: LogArgs) -> Result<u8> {
    let records = Records::from_env()?;
    let Some(name) = &args.id else {
        let ids = records.list().await?;
        return if args.format.json {
            print::line(json!(ids))
        } else {
            print::lines(ids)
        };
    };
    // A gateway's sandbox that is paused without its memory goes on as another sandbox of the backend.
    let mut earlier_ids = match name.parse() {
        Ok(id) => vec![id],
        Err(_) if name.bytes().all(|byte| byte.is_ascii_hexdigit()) => records.find(name).await?,
        Err(error) => return Err(error),
    };
    let Some(id) = earlier_ids.pop() else { return Ok(0) };
    features::fall_back_unless_built([id.backend()])?;
    if !args.entrypoint && !args.usage {
        for earlier_id in &earlier_ids {
            print_record(choice, &records, earlier_id, &args.format).await?;
        }
    }
    if args.entrypoint {
        entrypoint::print_log(&choice.connect(&id).await?, args.follow, &args.format).await
    } else if args.usage {
        print_usage(choice, &id, &args.format).await
    } else if args.follow {
        follow_record(choice, &records, &id, &args.format).await
    } else {
        print_record(choice, &records, &id, &args.format).await
    }
}

async fn print_record(choice: &BackendChoice, records: &Records, id: &SandboxId, format: &Format) -> Result<u8> {
    let entries = records.read(id).await?;
    let code = print::lines(entries.iter().map(|entry| format_entry(entry, format)))?;
    let is_end_recorded = entries
        .iter()
        .any(|entry| matches!(entry.activity, Activity::Ended { .. }));
    if !is_end_recorded && is_gone(choice, id).await {
        note_unrecorded_end(id);
    }
    Ok(code)
}

async fn follow_record(choice: &BackendChoice, records: &Records, id: &SandboxId, format: &Format) -> Result<u8> {
    let mut entries = records.follow(id);
    let mut has_ended = false;
    loop {
        let Ok(next) = tokio::time::timeout(IDLE_TIMEOUT, entries.try_next()).await else {
            if has_ended {
                note_unrecorded_end(id);
                return Ok(0);
            }
            // Even if the sandbox is gone, wait once more for entries that its teardown is still writing.
            has_ended = is_gone(choice, id).await;
            continue;
        };
        let Some(entry) = next? else {
            return Ok(0);
        };
        let code = print::line(format_entry(&entry, format))?;
        if code != 0 {
            return Ok(code);
        }
    }
}

fn format_entry(entry: &Entry, format: &Format) -> String {
    if format.json {
        ascii_json(&json!(entry))
    } else {
        entry.to_string()
    }
}

async fn is_gone(choice: &BackendChoice, id: &SandboxId) -> bool {
    let connect = async { choice.open_for_id(id.backend()).await?.connect(id).await };
    connect.await.is_err_and(|error| error.kind() == ErrorKind::Gone)
}

fn note_unrecorded_end(id: &SandboxId) {
    print::note(format_args!(
        "{id} has ended with no client to record it, as after its lifetime or a crash"
    ));
}

async fn print_usage(choice: &BackendChoice, id: &SandboxId, format: &Format) -> Result<u8> {
    let usage = choice.connect(id).await?.usage().await?;
    if format.json {
        let processes = usage.processes.iter().map(|process| {
            json!({
                "pid": process.pid,
                "command": process.command,
                "cpu_ms": print::milliseconds(process.cpu),
                "memory": process.memory.as_u64(),
            })
        });
        return print::line(ascii_json(&json!({
            "cpu_ms": print::milliseconds(usage.cpu),
            "memory": usage.memory.as_u64(),
            "processes": processes.collect::<Value>(),
        })));
    }
    let mut rows = vec![["PID", "CPU", "MEMORY", "COMMAND"].map(String::from)];
    for process in &usage.processes {
        let pid = process.pid.to_string();
        rows.push(usage_row(pid, process.cpu, process.memory, &process.command));
    }
    rows.push(usage_row("all".into(), usage.cpu, usage.memory, ""));
    print::line(print::table(&rows))
}

fn usage_row(pid: String, cpu: Duration, memory: ByteSize, command: &str) -> [String; 4] {
    [
        pid,
        format!("{cpu:.2?}"),
        print::megabytes(memory.as_u64()),
        escaped(command),
    ]
}

/// Serialises `value` in printable ASCII.
///
/// serde_json does not escape DEL, C1 control characters or bidirectional marks, and terminals obey some of those.
fn ascii_json(value: &Value) -> String {
    let mut ascii = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte < ASCII_DELETE => ascii.push(byte.into()),
            _ => ascii.push_str(&format!("\\u{unit:04x}")),
        }
    }
    ascii
}
