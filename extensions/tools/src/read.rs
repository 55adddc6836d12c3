//! The tool `read_file`.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{ByteSize, Bytes, Error, ErrorKind, Result, Streamed};
use sandkit_workspace::internal::invalid;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::commands::check_range;
use crate::definition::{Effect, Reply, Tool};
use crate::image::{MAX_IMAGE_SIZE, ToolImage, media_type_of};
use crate::{Tools, text};

/// How far into a file a line is looked for.
const MAX_SCANNED: ByteSize = ByteSize::mib(256);
/// More than `text::line` shows, so that it can tell when a line was cut.
const MAX_BUFFERED_LINE_BYTES: usize = 4096;

/// Read a text file, with each line's number and a tab before it. Those are no part of the file. A PNG, JPEG, GIF or
/// WebP file is shown as a picture.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReadFile {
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
    type Output = Reply;

    async fn run(self, tools: &Tools) -> Result<Reply> {
        let mut chunks = tools.files().read_stream(&self.path).await?;
        let start = chunks.try_next().await?.unwrap_or_default();
        if let Some(media_type) = media_type_of(&start) {
            return read_image(media_type, start.into(), chunks)
                .await
                .map_err(|error| error.with_path(self.path));
        }
        if text::is_binary(&start) {
            return Err(invalid("it is a binary file")
                .with_path(self.path)
                .with_fix("look at it with `run`, as with `od -c | head`"));
        }
        let chunks = stream::iter([Ok(start)]).chain(chunks).boxed();
        self.read_lines(tools, chunks).await.map(Reply::from)
    }
}

async fn read_image(media_type: &str, mut data: Vec<u8>, mut rest: Streamed<Bytes>) -> Result<Reply> {
    while data.len() as u64 <= MAX_IMAGE_SIZE.as_u64() {
        let Some(chunk) = rest.try_next().await? else {
            return Ok(Reply {
                text: format!("It is a picture: {media_type}, {}.", text::count(data.len(), "byte")),
                images: vec![ToolImage {
                    media_type: media_type.into(),
                    data: data.into(),
                }],
            });
        };
        data.extend_from_slice(&chunk);
    }
    let message = format!("it is a picture of over {MAX_IMAGE_SIZE}");
    Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("make a smaller copy with `run`, and read that"))
}

impl ReadFile {
    async fn read_lines(self, tools: &Tools, mut chunks: Streamed<Bytes>) -> Result<String> {
        let first = check_range("start_line", self.start_line, 1..=u64::MAX)?.unwrap_or(1);
        let end = first.saturating_add(check_range("max_lines", self.max_lines, 1..=u64::MAX)?.unwrap_or(u64::MAX));
        let mut page = Page {
            first,
            end,
            max_body_bytes: tools.max_body_bytes(),
            next_line: 1,
            shown: String::new(),
        };
        let mut line = Vec::new();
        let mut scanned = 0;
        while let Some(chunk) = chunks.try_next().await? {
            if scanned > MAX_SCANNED.as_u64() {
                let message = format!(
                    "only the first {MAX_SCANNED} of a file are read, and line {} runs past them",
                    page.next_line
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("use `run` with `tail` or `sed -n`"));
            }
            scanned += chunk.len() as u64;
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend(piece.iter().take(MAX_BUFFERED_LINE_BYTES - line.len()));
                if piece.ends_with(b"\n") {
                    if !page.push(&line) {
                        return Ok(page.unfinished());
                    }
                    line.clear();
                }
            }
        }
        if !line.is_empty() && !page.push(&line) {
            return Ok(page.unfinished());
        }
        match page.next_line - 1 {
            0 => Ok("The file is empty.".into()),
            lines if first > lines => Err(invalid(format!("it has only {}", text::count(lines, "line")))
                .with_path(self.path)
                .with_fix("lower `start_line`")),
            lines => Ok(format!("{}[The file ends at line {lines}.]", page.shown)),
        }
    }
}

/// The numbered lines that one call shows.
struct Page {
    first: u64,
    /// The first line that is not wanted.
    end: u64,
    max_body_bytes: usize,
    next_line: u64,
    shown: String,
}

impl Page {
    /// Takes the file's next line. Returns `false` if the page is full.
    fn push(&mut self, line: &[u8]) -> bool {
        if self.next_line >= self.first {
            let numbered = format!("{}\t{}\n", self.next_line, text::line(line));
            if self.next_line == self.end
                || (self.next_line > self.first && self.shown.len() + numbered.len() > self.max_body_bytes)
            {
                return false;
            }
            self.shown += &numbered;
        }
        self.next_line += 1;
        true
    }

    fn unfinished(self) -> String {
        format!(
            "{}[The file goes on. For more, use start_line {}.]",
            self.shown, self.next_line
        )
    }
}
