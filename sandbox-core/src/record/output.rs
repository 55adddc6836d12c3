//! Keeps the start and the end of commands' output, with secrets' values masked.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use sandkit_support::lock;

use super::Activity;
use super::truncate::escape_invalid_utf8;
use super::writer::RecordWriter;
use crate::{ByteSize, Event, ProcessId, Secret};

/// With every byte escaped as six, a stream of this size still fits in a line that readers accept.
pub(super) const MAX_OUTPUT_CAP: ByteSize = ByteSize::bytes(128 * 1024);
/// How much is kept beyond each cut until the masking, so that a value that spans the cut is recognised. No secret's
/// value is longer.
const CUT_MARGIN: usize = 16 * 1024;

/// The values of a sandbox's secrets, as far as this client knows them. The sandbox holds only placeholders, but a
/// server can send a value back.
#[derive(Default)]
pub(super) struct SecretValues(Mutex<BTreeMap<String, Vec<String>>>);

impl SecretValues {
    /// Notes a secret. If the secret comes without its value, the variable of the secret's name may have it.
    pub(super) fn add(&self, secret: &Secret) {
        let mut secrets = lock(&self.0);
        let values = secrets.entry(secret.to_string()).or_default();
        let value = match secret.reveal() {
            Some(value) => Some(value.to_owned()),
            None => std::env::var(secret.name()).ok(),
        };
        values.extend(value.filter(|value| !value.is_empty() && !values.contains(value)));
    }

    /// Every value, or else the secret whose value is not known.
    fn all(&self) -> Result<Vec<String>, String> {
        let secrets = lock(&self.0);
        match secrets.iter().find(|(_, values)| values.is_empty()) {
            Some((secret, _)) => Err(secret.clone()),
            None => Ok(secrets.values().flatten().cloned().collect()),
        }
    }
}

/// What one sandbox's record keeps of each command's output.
pub(super) struct OutputPolicy {
    pub(super) cap: ByteSize,
    pub(super) secrets: Arc<SecretValues>,
}

/// One running command's output so far.
pub(super) struct CommandOutput {
    stdout: StreamOutput,
    stderr: StreamOutput,
    has_gap: bool,
    secrets: Arc<SecretValues>,
}

impl CommandOutput {
    pub(super) fn new(policy: &OutputPolicy) -> Self {
        Self {
            stdout: StreamOutput::new(policy.cap),
            stderr: StreamOutput::new(policy.cap),
            has_gap: false,
            secrets: Arc::clone(&policy.secrets),
        }
    }

    pub(super) fn observe(&mut self, event: &Event) {
        match event {
            Event::Stdout(data) => self.stdout.push(data),
            Event::Stderr(data) => self.stderr.push(data),
            Event::Skipped(_) => self.has_gap = true,
            Event::Exit(_) => {}
        }
    }

    /// Queues an entry for each stream that is not empty.
    pub(super) fn record(self, process: &ProcessId, writer: &RecordWriter) {
        if self.has_gap {
            let reason = format!("part of that of [{process}], which came faster than it could be read");
            writer.queue(Activity::missing("output", reason));
        }
        for (stream, output) in [("stdout", self.stdout), ("stderr", self.stderr)] {
            if output.length == 0 {
                continue;
            }
            let values = match self.secrets.all() {
                Ok(values) => values,
                Err(secret) => {
                    let reason = format!("that of [{process}], whose client lacked the value of {secret} to mask it");
                    return writer.queue(Activity::missing("output", reason));
                }
            };
            let (text, dropped) = output.into_text(&values);
            writer.queue(Activity::Output {
                process: process.clone(),
                stream: stream.into(),
                text,
                dropped,
            });
        }
    }
}

struct StreamOutput {
    /// The stream, less a part in its middle that lies at least [`CUT_MARGIN`] from both halves.
    kept: Vec<u8>,
    half_cap: usize,
    length: u64,
}

impl StreamOutput {
    fn new(cap: ByteSize) -> Self {
        Self {
            kept: Vec::new(),
            half_cap: usize::try_from(cap.min(MAX_OUTPUT_CAP).as_u64() / 2).unwrap_or_default(),
            length: 0,
        }
    }

    fn push(&mut self, data: &[u8]) {
        self.kept.extend_from_slice(data);
        self.length += data.len() as u64;
        let end_length = self.half_cap + CUT_MARGIN;
        // The slack keeps small chunks from each moving the whole tail.
        if self.kept.len() > 3 * end_length {
            self.kept.drain(end_length..self.kept.len() - end_length);
        }
    }

    /// The text to store, and the number of bytes that it leaves out.
    fn into_text(self, secret_values: &[String]) -> (String, u64) {
        let bytes = masked(&self.kept, secret_values);
        let dropped = self.length.saturating_sub(2 * self.half_cap as u64);
        if dropped == 0 {
            return (escape_invalid_utf8(&bytes), 0);
        }
        let head = escape_invalid_utf8(&bytes[..self.half_cap]);
        let tail = escape_invalid_utf8(&bytes[bytes.len() - self.half_cap..]);
        (format!("{head}\n… ({dropped} bytes left out)\n{tail}"), dropped)
    }
}

/// `bytes` with each byte of each value replaced by `*`, so that the length stays the same.
fn masked(bytes: &[u8], values: &[String]) -> Vec<u8> {
    let mut masked = bytes.to_vec();
    for value in values.iter().map(String::as_bytes) {
        for (start, window) in bytes.windows(value.len()).enumerate() {
            if window == value {
                masked[start..start + value.len()].fill(b'*');
            }
        }
    }
    masked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_masked_across_chunks_and_across_both_cuts() {
        for filler in [10, 100_000] {
            let mut output = StreamOutput::new(ByteSize::bytes(12));
            let data = format!("ab hunter2{}hunter2 yz", ".".repeat(filler));
            for chunk in data.as_bytes().chunks(4) {
                output.push(chunk);
            }
            let (text, dropped) = output.into_text(&["hunter2".into()]);
            assert_eq!(dropped, data.len() as u64 - 12);
            assert_eq!(text, format!("ab ***\n… ({dropped} bytes left out)\n*** yz"));
        }
    }
}
