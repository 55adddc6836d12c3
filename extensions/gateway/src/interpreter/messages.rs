//! Streams a cell's events as E2B's messages, one JSON object a line.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use sandkit_core::{Bytes, ErrorKind};
use sandkit_interpreter::{CellEvent, CellEvents, CellOutcome, CellResult, Table};
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

/// A write is also how the gateway learns that a client has vanished.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

/// E2B's name for each MIME type that has a field of its own. Other types go under `extra`.
const FIELDS: [(&str, &str); 11] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    (CellResult::CHART, "chart"),
];

/// The SDK takes any stream that ends cleanly for a success, so every failure ends it with an error of some kind.
pub(super) fn respond(events: CellEvents, shutdown_token: CancellationToken) -> Response {
    let lines = stream::unfold(Some(events), move |events| {
        let shutdown_token = shutdown_token.clone();
        async move {
            let mut events = events?;
            let event = tokio::select! {
                event = events.next() => event?,
                () = tokio::time::sleep(KEEPALIVE_INTERVAL) => {
                    return Some((Ok(line(&json!({ "type": "keepalive" }))), Some(events)));
                }
                () = shutdown_token.cancelled() => {
                    let message = "the gateway is shutting down, which interrupts the cell";
                    return Some((Ok(error_line("Interrupted", message, "")), None));
                }
            };
            Some(match event {
                Ok(event) => (Ok(lines_of(event)), Some(events)),
                // After a broken stream, the SDK finds out by itself that the sandbox has ended.
                Err(error) if error.kind() == ErrorKind::Gone => (Err(io::Error::other(error)), None),
                Err(error) => (Ok(error_line("InterpreterError", error.message(), "")), None),
            })
        }
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

fn line(message: &impl Serialize) -> String {
    serde_json::to_string(message).unwrap_or_default() + "\n"
}

fn text_line(stream: &str, text: &str) -> String {
    let timestamp = chrono::Utc::now().timestamp_nanos_opt();
    line(&json!({ "type": stream, "text": text, "timestamp": timestamp }))
}

/// E2B's protocol has no message for a loss, so the cell's stderr tells of it.
fn notice_line(notice: &str) -> String {
    text_line("stderr", &format!("[sandkit: {notice}]\n"))
}

fn error_line(name: &str, value: &str, traceback: &str) -> String {
    line(&json!({ "type": "error", "name": name, "value": value, "traceback": traceback }))
}

fn lines_of(event: CellEvent) -> String {
    let lines = match event {
        CellEvent::StateLost => notice_line("the context's kernel had ended, so its variables are gone"),
        CellEvent::Started(count) => line(&json!({ "type": "number_of_executions", "execution_count": count })),
        CellEvent::Stdout(text) => text_line("stdout", &text),
        CellEvent::Stderr(text) => text_line("stderr", &text),
        CellEvent::Result(result) => result_lines(&result),
        CellEvent::Dropped { bytes, results, .. } => notice_line(&format!(
            "{bytes} bytes of text and {results} results were over the limit, and are left out"
        )),
        CellEvent::Error(error) => error_line(&error.name, &error.value, &error.traceback),
        CellEvent::Ended(outcome) => {
            let lines = match outcome {
                CellOutcome::Finished | CellOutcome::Raised => String::new(),
                CellOutcome::KernelDied(_) => error_line("KernelDied", &format!("The cell {outcome}"), ""),
                _ => error_line("InterpreterError", &format!("The cell {outcome}"), ""),
            };
            lines + &line(&json!({ "type": "end_of_execution" }))
        }
        _ => line(&json!({ "type": "keepalive" })),
    };
    escape_line_breaks(&lines)
}

/// The Python SDK also splits lines at these three characters, which JSON allows inside a string.
fn escape_line_breaks(lines: &str) -> String {
    lines
        .replace('\u{85}', "\\u0085")
        .replace('\u{2028}', "\\u2028")
        .replace('\u{2029}', "\\u2029")
}

fn result_lines(result: &CellResult) -> String {
    let mut fields = BTreeMap::new();
    let mut extra = BTreeMap::new();
    let mut notices = String::new();
    for (mime_type, content) in &result.formats {
        match FIELDS.iter().find(|(known, _)| known == mime_type) {
            Some((_, field)) => fields.insert(*field, encode(mime_type, content)),
            None if mime_type == CellResult::TABLE => None,
            None => extra.insert(mime_type, encode(mime_type, content)),
        };
    }
    match result.table() {
        Some(table) if table.columns.iter().collect::<HashSet<_>>().len() < table.columns.len() => {
            notices += &notice_line("a table whose columns share a name has no `data`");
        }
        Some(table) if table.rows.len() as u64 == table.total_rows => {
            fields.insert("data", to_raw_value(&Columns(&table)).ok());
        }
        // The SDK could not tell the first rows from the whole table.
        Some(table) => {
            notices += &notice_line(&format!("a table of {} rows is too large for `data`", table.total_rows))
        }
        None => {}
    }
    if !result.left_out.is_empty() {
        notices += &notice_line(&format!("a result's {} was over the limit", result.left_out.join(", ")));
    }
    fields.insert("type", to_raw_value("result").ok());
    fields.insert("is_main_result", to_raw_value(&result.is_main).ok());
    fields.insert("extra", to_raw_value(&extra).ok());
    line(&fields) + &notices
}

/// JSON stays as the cell wrote it, with its keys in their order.
fn encode(mime_type: &str, content: &Bytes) -> Option<Box<RawValue>> {
    if CellResult::is_binary(mime_type) {
        return to_raw_value(&BASE64_STANDARD.encode(content)).ok();
    }
    let text = String::from_utf8_lossy(content);
    if mime_type.ends_with("json") {
        // A message must fit on one line. Valid JSON has line breaks only between tokens, where a space does as well.
        return RawValue::from_string(text.replace(['\n', '\r'], " ")).ok();
    }
    to_raw_value(if mime_type == "text/plain" {
        unquoted(&text)
    } else {
        &text
    })
    .ok()
}

/// E2B shows a string's value without its quotes, and applications rely on that.
fn unquoted(text: &str) -> &str {
    let strip = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    strip('\'').or_else(|| strip('"')).unwrap_or(text)
}

/// A table as E2B gives it: a list of values under each column's name, in the columns' order.
struct Columns<'a>(&'a Table);

impl Serialize for Columns<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Table { columns, rows, .. } = self.0;
        let values = |column| -> Vec<&Value> { rows.iter().map_while(|row| row.get::<usize>(column)).collect() };
        serializer.collect_map(columns.iter().enumerate().map(|(column, name)| (name, values(column))))
    }
}
