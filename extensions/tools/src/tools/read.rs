//! `read_file`.

use futures_util::TryStreamExt;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::commands::within;
use super::definition::{Effect, Tool};
use super::{Tools, text};

/// How far into a file a line is looked for.
const MAX_SCANNED: ByteSize = ByteSize::mib(256);
/// More of one line than is shown.
const HELD_OF_A_LINE: usize = 4096;

/// Read a text file, with each line's number and a tab before it. Those are no part of the file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// The file.
    path: String,
    /// The first line to show. Default: 1.
    #[schemars(range(min = 1))]
    start_line: Option<u64>,
    /// The most lines to show. Default: as many as fit.
    #[schemars(range(min = 1))]
    max_lines: Option<u64>,
}

impl Tool for ReadFile {
    const NAME: &str = "read_file";
    const EFFECT: Effect = Effect::Reads;

    async fn run(self, tools: &Tools) -> Result<String> {
        let first = within("start_line", self.start_line, 1..=u64::MAX)?.unwrap_or(1);
        let end = first.saturating_add(within("max_lines", self.max_lines, 1..=u64::MAX)?.unwrap_or(u64::MAX));
        let mut page = Page {
            first,
            end,
            room: tools.room(),
            next: 1,
            shown: String::new(),
        };
        let (mut chunks, mut line, mut scanned) = (tools.files().read_stream(&self.path).await?, Vec::new(), 0);
        while let Some(chunk) = chunks.try_next().await? {
            if scanned == 0 && text::is_binary(&chunk) {
                return Err(crate::invalid("it is a binary file")
                    .with_path(self.path)
                    .with_fix("look at it with `run`, as with `od -c | head`"));
            } else if scanned > MAX_SCANNED.as_u64() {
                let message = format!(
                    "only the first {MAX_SCANNED} of a file are read, and line {} runs past them",
                    page.next
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("use `run` with `tail` or `sed -n`"));
            }
            scanned += chunk.len() as u64;
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend(piece.iter().take(HELD_OF_A_LINE - line.len()));
                if piece.ends_with(b"\n") {
                    if !page.take(&line) {
                        return Ok(page.unfinished());
                    }
                    line.clear();
                }
            }
        }
        if !line.is_empty() && !page.take(&line) {
            return Ok(page.unfinished());
        }
        match page.next - 1 {
            0 => Ok("The file is empty.".into()),
            lines if first > lines => Err(crate::invalid(format!("it has only {}", text::count(lines, "line")))
                .with_path(self.path)
                .with_fix("lower `start_line`")),
            lines => Ok(format!("{}[The file ends at line {lines}.]", page.shown)),
        }
    }
}

struct Page {
    first: u64,
    /// The first line that is not wanted.
    end: u64,
    room: usize,
    next: u64,
    shown: String,
}

impl Page {
    /// Says whether there was a place for it.
    fn take(&mut self, line: &[u8]) -> bool {
        if self.next >= self.first {
            let numbered = format!("{}\t{}\n", self.next, text::line(line));
            if self.next == self.end || (self.next > self.first && self.shown.len() + numbered.len() > self.room) {
                return false;
            }
            self.shown += &numbered;
        }
        self.next += 1;
        true
    }

    fn unfinished(self) -> String {
        format!(
            "{}[The file goes on. For more, use start_line {}.]",
            self.shown, self.next
        )
    }
}
