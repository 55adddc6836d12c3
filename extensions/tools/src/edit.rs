//! The tools `write_file` and `edit_file`.

use memchr::memmem;
use sandkit_core::internal::bookkeeping_files;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use sandkit_workspace::internal::{invalid, read_within};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::definition::{Effect, Tool};
use crate::{Tools, text};

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(16);
const MAX_LISTED_LINES: usize = 20;

/// Create a file or replace all of its content. Missing folders are made. To change part of a file, use `edit_file`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteFile {
    /// The file.
    path: String,
    /// Its whole content.
    content: String,
}

impl Tool for WriteFile {
    const NAME: &str = "write_file";
    const EFFECT: Effect = Effect::Replaces;
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let _edit_guard = tools.shared.edit_lock.lock().await;
        let writing = async {
            let verb = if bookkeeping_files(tools.sandbox()).exists(&self.path).await? {
                "Replaced"
            } else {
                "Created"
            };
            tools.files().write(&self.path, &self.content).await?;
            Ok(format!(
                "{verb} {}, with {}.",
                self.path,
                text::count(self.content.lines().count(), "line")
            ))
        };
        tools.with_saves(format!("write_file: {}", self.path), writing).await
    }
}

/// Replace exact text in a file. `old_text` must match one place only, with its indentation, unless `replace_all` is
/// set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EditFile {
    /// The file.
    path: String,
    /// The text to find, without the line numbers that `read_file` shows.
    old_text: String,
    /// The text to put in its place.
    new_text: String,
    /// Replace every match. Default: false.
    replace_all: Option<bool>,
}

impl Tool for EditFile {
    const NAME: &str = "edit_file";
    const EFFECT: Effect = Effect::Replaces;
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let _edit_guard = tools.shared.edit_lock.lock().await;
        let content = read_within(&tools.files(), &(&self.path).into(), MAX_FILE_SIZE.as_u64())
            .await?
            .ok_or_else(too_large);
        let (edited, match_lines) = content
            .and_then(|content| self.apply(&content))
            .map_err(|error| error.with_path(&self.path))?;
        let report = format!("Edited {} at {}.", self.path, list_lines(&match_lines));
        let writing = async { tools.files().write(&self.path, edited).await.map(|()| report) };
        tools.with_saves(format!("edit_file: {}", self.path), writing).await
    }
}

impl EditFile {
    /// The new content, and the line of each match.
    fn apply(&self, content: &[u8]) -> Result<(Vec<u8>, Vec<usize>)> {
        if self.old_text.is_empty() {
            return Err(invalid("`old_text` is empty").with_fix("give the text to replace, or use `write_file`"));
        } else if self.old_text == self.new_text {
            return Err(invalid("`old_text` and `new_text` are the same").with_fix("put the change in `new_text`"));
        }
        // A model never sees the carriage returns of a file whose lines all have one.
        let is_crlf = memchr::memchr(b'\n', content).is_some()
            && memchr::memchr_iter(b'\n', content).all(|index| content[..index].ends_with(b"\r"));
        let [old, new] = [&self.old_text, &self.new_text].map(|text| {
            if is_crlf {
                text.replace("\r\n", "\n").replace('\n', "\r\n")
            } else {
                text.clone()
            }
        });
        let starts: Vec<_> = memmem::find_iter(content, &old).collect();
        let match_lines = line_numbers(content, &starts);
        let Some(first) = starts.first() else {
            return Err(self.no_match_error(content));
        };
        if self.replace_all != Some(true) && memmem::find(&content[first + 1..], old.as_bytes()).is_some() {
            return Err(invalid(format!(
                "`old_text` matches more than one place, at {}",
                list_lines(&match_lines)
            ))
            .with_fix("add the lines around the one that you mean, or set `replace_all`"));
        }
        let kept_bytes = content.len() - starts.len() * old.len();
        let edited_size = kept_bytes.saturating_add(starts.len().saturating_mul(new.len()));
        if edited_size as u64 > MAX_FILE_SIZE.as_u64() {
            return Err(too_large());
        }
        let mut edited = Vec::with_capacity(content.len());
        let mut copied = 0;
        for start in starts {
            edited.extend(content[copied..start].iter().chain(new.as_bytes()));
            copied = start + old.len();
        }
        edited.extend_from_slice(&content[copied..]);
        Ok((edited, match_lines))
    }

    fn no_match_error(&self, content: &[u8]) -> Error {
        let first_line = self.old_text.lines().map(str::trim).find(|line| !line.is_empty());
        let nearby_line = first_line
            .and_then(|first_line| line_numbers(content, &[memmem::find(content, first_line.as_bytes())?]).pop());
        invalid("`old_text` is not in the file").with_fix(match nearby_line {
            Some(line) => format!(
                "its first line is at line {line}, so use `read_file` there and copy the text with its exact whitespace"
            ),
            None => "use `read_file` to see what the file has now".into(),
        })
    }
}

/// The line number of each of the ascending byte `offsets`.
fn line_numbers(content: &[u8], offsets: &[usize]) -> Vec<usize> {
    let mut numbers = Vec::with_capacity(offsets.len());
    let mut line = 1;
    let mut previous_offset = 0;
    for &offset in offsets {
        line += memchr::memchr_iter(b'\n', &content[previous_offset..offset]).count();
        previous_offset = offset;
        numbers.push(line);
    }
    numbers
}

/// Such as "line 3" or "lines 3, 8".
fn list_lines(match_lines: &[usize]) -> String {
    let listed: Vec<_> = match_lines
        .iter()
        .take(MAX_LISTED_LINES)
        .map(usize::to_string)
        .collect();
    let rest = match match_lines.len().saturating_sub(MAX_LISTED_LINES) {
        0 => String::new(),
        unlisted => format!(" and {unlisted} more"),
    };
    format!(
        "line{} {}{rest}",
        if match_lines.len() == 1 { "" } else { "s" },
        listed.join(", ")
    )
}

fn too_large() -> Error {
    Error::new(
        ErrorKind::LimitExceeded,
        format!("a file to edit is at most {MAX_FILE_SIZE}"),
    )
    .with_fix("use `run` with `sed`")
}
