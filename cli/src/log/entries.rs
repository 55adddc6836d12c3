//! `log ID`: prints a record's entries.

use std::time::Duration;

use futures_util::TryStreamExt;
use sandkit::record::{Activity, Entry};
use sandkit::{ErrorKind, Records, Result, SandboxId};
use serde_json::json;

use super::ascii_json;
use crate::args::Format;
use crate::backends::BackendChoice;
use crate::print;

/// How long `--follow` waits for an entry before it checks whether the sandbox still runs.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn print_record(
    choice: &BackendChoice,
    records: &Records,
    id: &SandboxId,
    format: &Format,
) -> Result<u8> {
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

pub(super) async fn follow_record(
    choice: &BackendChoice,
    records: &Records,
    id: &SandboxId,
    format: &Format,
) -> Result<u8> {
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
