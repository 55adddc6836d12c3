//! The answer of `search`.

use std::collections::VecDeque;

use futures_util::{StreamExt, stream};
use regex::bytes::{Regex, RegexBuilder};
use sandkit_support::EscapedPath;
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;

use crate::text::{self, LineBuffer};
use crate::walk::{Listing, walk};
use crate::{ChildKind, Detail, FileSource, Finder, InvalidQuery, MAX_DEPTH, SourceError};

const MAX_FILE_MIB: u64 = 8;
/// Only the start of a long line is shown, so one that matches later is shown from near the match.
const MAX_MATCH_COLUMN: usize = 1500;
const BYTES_BEFORE_MATCH: usize = 200;
/// The agent has one thread, so a search lets other calls run after about this many bytes.
const BLOCK_BYTES: usize = 256 * 1024;
/// Stands between two groups of lines that do not adjoin, as in grep's output.
const GROUP_SEPARATOR: &str = "--";

impl Finder {
    pub(crate) async fn search<S: FileSource>(&self, source: &S, pattern: &Pattern) -> Result<String, S::Error> {
        let (listing, paths) = match walk(source, &self.root, MAX_DEPTH, Detail::Kinds).await {
            // The root is no folder. Reading it tells whether it is a file.
            Err(SourceError::Absent(_)) => (Listing::default(), vec![self.root.clone()]),
            walked => {
                let listing = walked.map_err(SourceError::into_inner)?;
                let paths = self.files_to_search(&listing);
                (listing, paths)
            }
        };
        let read = async |path: &Vec<u8>| match source.read(path, MAX_FILE_MIB << 20).await {
            Err(SourceError::Absent(_) | SourceError::Unreadable(_)) if *path != self.root => Ok(None),
            read => read.map_err(SourceError::into_inner),
        };
        let contents = stream::iter(&paths).map(read).buffered(S::CONCURRENT_CALLS);
        let mut files = stream::iter(&paths).zip(contents);
        let mut lines = LineBuffer::new(self.max_bytes);
        let mut unread = listing.unreadable_folders;
        let mut all_fit = true;
        while all_fit && let Some((path, content)) = files.next().await {
            match content? {
                Some(content) => all_fit = pattern.show_matches(path, &content, &mut lines).await,
                None => unread += 1,
            }
            consume_budget().await;
        }

        let mut answer = lines.text;
        if answer.is_empty() {
            answer = format!("No line matches in {}.\n", text::count(paths.len(), "file"));
        }
        if !all_fit || listing.is_truncated {
            answer += "[The search stopped early. Narrow `pattern`, `path` or `glob`.]\n";
        }
        if unread > 0 {
            answer += &format!(
                "[Not searched: {} unreadable or over {MAX_FILE_MIB}MiB. Use `run` with `grep` there.]",
                text::count(unread, "path")
            );
        }
        Ok(answer.trim_end().into())
    }

    fn files_to_search(&self, listing: &Listing) -> Vec<Vec<u8>> {
        (listing.entries.iter())
            .filter(|entry| matches!(entry.kind, ChildKind::File(_)) && !entry.is_ignored)
            .filter(|entry| self.is_chosen(&entry.path))
            .map(|entry| self.full_path(&entry.path))
            .collect()
    }
}

/// A regular expression, and how many lines to show around each match.
#[derive(Debug)]
pub(crate) struct Pattern {
    in_line: Regex,
    /// Matches many lines at once whenever `in_line` matches one of them, which rules most files out quickly.
    in_block: Option<Regex>,
    context: usize,
}

impl Pattern {
    pub(crate) fn new(pattern: &str, ignore_case: bool, context: usize) -> Result<Self, InvalidQuery> {
        let mut builder = RegexBuilder::new(pattern);
        let in_line = builder.case_insensitive(ignore_case).build();
        let in_line = in_line.map_err(|cause| InvalidQuery {
            message: cause.to_string(),
            fix: "put a backslash before each of ()[]{}.*+?^$| that you mean literally",
        })?;
        // These anchors and flags can tie a match to the ends of the whole text.
        let needs_single_lines = [r"\A", r"\z", "(?"].iter().any(|syntax| pattern.contains(syntax));
        builder.multi_line(true).crlf(true).dot_matches_new_line(true);
        Ok(Self {
            in_line,
            in_block: if needs_single_lines { None } else { builder.build().ok() },
            context,
        })
    }

    async fn may_match(&self, content: &[u8]) -> bool {
        let Some(in_block) = &self.in_block else {
            return true;
        };
        let mut rest = content;
        loop {
            let line_end = rest.iter().skip(BLOCK_BYTES).position(|byte| *byte == b'\n');
            let Some(line_end) = line_end else {
                return in_block.is_match(rest);
            };
            let (block, later) = rest.split_at(BLOCK_BYTES + line_end + 1);
            if in_block.is_match(block) {
                return true;
            }
            rest = later;
            yield_now().await;
        }
    }

    /// Adds a text file's matches to `lines` as `path:number:text`, and their context as `path-number-text`. Returns
    /// whether they all fitted.
    async fn show_matches(&self, path: &[u8], content: &[u8], lines: &mut LineBuffer) -> bool {
        if text::is_binary(content) || !self.may_match(content).await {
            return true;
        }
        let path = EscapedPath(path);
        let as_context = |number: usize, line: &[u8]| format!("{path}-{number}-{}", text::line(line));
        let mut last_match = None;
        // The latest lines that were not shown, with one more than the context so that a gap can be told.
        let mut unshown = VecDeque::new();
        let mut bytes_since_yield = 0;
        for (number, line) in (1..).zip(content.split_inclusive(|byte| *byte == b'\n')) {
            let mut shown = Vec::new();
            if let Some(found) = self.in_line.find(text::without_ending(line)) {
                let has_gap = unshown.len() > self.context;
                if has_gap {
                    unshown.pop_front();
                }
                if self.context > 0 && !lines.text.is_empty() && (has_gap || last_match.is_none()) {
                    shown.push(GROUP_SEPARATOR.into());
                }
                shown.extend(unshown.drain(..).map(|(number, line)| as_context(number, line)));
                shown.push(format!("{path}:{number}:{}", line_near(line, found.start())));
                last_match = Some(number);
            } else if last_match.is_some_and(|last_match| number - last_match <= self.context) {
                shown.push(as_context(number, line));
            } else {
                if unshown.len() > self.context {
                    unshown.pop_front();
                }
                unshown.push_back((number, line));
            }
            if !shown.iter().all(|line| lines.push(line)) {
                return false;
            }
            bytes_since_yield += line.len();
            if bytes_since_yield > BLOCK_BYTES {
                bytes_since_yield = 0;
                yield_now().await;
            }
        }
        true
    }
}

/// The part of `line` that shows a match at `column`.
fn line_near(line: &[u8], column: usize) -> String {
    if column > MAX_MATCH_COLUMN {
        format!("[...] {}", text::line(&line[column - BYTES_BEFORE_MATCH..]))
    } else {
        text::line(line)
    }
}
