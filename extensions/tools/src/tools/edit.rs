//! `write_file` and `edit_file`.

use memchr::memmem;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::definition::{Effect, Tool};
use super::{Tools, text};
use crate::invalid;
use sandkit_workspace::internal::read_within;

const MAX_EDITED: ByteSize = ByteSize::mib(16);

/// Create a file or replace all of its content. Missing folders are made. To change part of a file, use `edit_file`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    /// The file.
    path: String,
    /// Its whole content.
    content: String,
}

impl Tool for WriteFile {
    const NAME: &str = "write_file";
    const EFFECT: Effect = Effect::Replaces;

    async fn run(self, tools: &Tools) -> Result<String> {
        let _turn = tools.shared.editing.lock().await;
        let writing = async {
            let verb = if tools.files().exists(&self.path).await? {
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
        tools.changing(writing).await
    }
}

/// Replace exact text in a file. `old_text` must match one place only, with its indentation, unless `replace_all` is
/// set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditFile {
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

    async fn run(self, tools: &Tools) -> Result<String> {
        let _turn = tools.shared.editing.lock().await;
        let content = read_within(&tools.files(), &(&self.path).into(), MAX_EDITED.as_u64())
            .await?
            .ok_or_else(too_large);
        let (edited, places) = content
            .and_then(|content| self.apply(&content))
            .map_err(|error| error.with_path(&self.path))?;
        let said = format!("Edited {} at {}.", self.path, lines(&places));
        tools
            .changing(async { tools.files().write(&self.path, edited).await.map(|()| said) })
            .await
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
        let places = line_numbers(content, &starts);
        let Some(first) = starts.first() else {
            return Err(self.missed(content));
        };
        if self.replace_all != Some(true) && memmem::find(&content[first + 1..], old.as_bytes()).is_some() {
            return Err(
                invalid(format!("`old_text` matches more than one place, at {}", lines(&places)))
                    .with_fix("add the lines around the one that you mean, or set `replace_all`"),
            );
        }
        if (content.len() - starts.len() * old.len()).saturating_add(starts.len().saturating_mul(new.len())) as u64
            > MAX_EDITED.as_u64()
        {
            return Err(too_large());
        }
        let (mut edited, mut done) = (Vec::with_capacity(content.len()), 0);
        for start in starts {
            edited.extend(content[done..start].iter().chain(new.as_bytes()));
            done = start + old.len();
        }
        edited.extend_from_slice(&content[done..]);
        Ok((edited, places))
    }

    fn missed(&self, content: &[u8]) -> Error {
        let opening = self.old_text.lines().map(str::trim).find(|line| !line.is_empty());
        let near =
            opening.and_then(|opening| line_numbers(content, &[memmem::find(content, opening.as_bytes())?]).pop());
        invalid("`old_text` is not in the file").with_fix(match near {
            Some(line) => format!(
                "its first line is at line {line}, so use `read_file` there and copy the text with its exact whitespace"
            ),
            None => "use `read_file` to see what the file has now".into(),
        })
    }
}

fn line_numbers(content: &[u8], starts: &[usize]) -> Vec<usize> {
    let (mut line, mut counted) = (1, 0);
    let number = |start: &usize| {
        line += memchr::memchr_iter(b'\n', &content[std::mem::replace(&mut counted, *start)..*start]).count();
        line
    };
    starts.iter().map(number).collect()
}

fn lines(places: &[usize]) -> String {
    let listed: Vec<_> = places.iter().take(20).map(usize::to_string).collect();
    let rest = places
        .len()
        .checked_sub(21)
        .map(|rest| format!(" and {} more", rest + 1))
        .unwrap_or_default();
    format!(
        "line{} {}{rest}",
        if places.len() == 1 { "" } else { "s" },
        listed.join(", ")
    )
}

fn too_large() -> Error {
    Error::new(
        ErrorKind::LimitExceeded,
        format!("a file to edit is at most {MAX_EDITED}"),
    )
    .with_fix("use `run` with `sed`")
}
