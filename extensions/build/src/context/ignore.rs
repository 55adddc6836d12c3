//! The rules of a `.dockerignore`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use regex::bytes::RegexSet;
use sandkit_core::internal::read_lines;
use sandkit_core::{ByteSize, Result};

use crate::dockerfile::invalid;
use crate::pattern::{self, Dialect};

const MAX_FILE_SIZE: ByteSize = ByteSize::kib(64);

#[derive(Default)]
pub(super) struct IgnoreRules {
    /// Each matches a path and everything under it.
    expressions: RegexSet,
    /// For each rule that starts with `!`, its text before any wildcard.
    exceptions: Vec<Option<String>>,
}

impl IgnoreRules {
    /// Blocks.
    pub(super) fn read(file: &Path) -> Result<Self> {
        Self::parse(&read_lines(file, MAX_FILE_SIZE)?).map_err(|error| error.with_context(file.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut expressions = Vec::new();
        let mut exceptions = Vec::new();
        for line in text.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let rule = pattern::clean_names(line.strip_prefix('!').unwrap_or(line).trim()).join("/");
            if rule.is_empty() {
                continue;
            }
            expressions.push(format!("^{}(?s-u:/.*)?$", pattern::translate(&rule, Dialect::Path)?));
            let fixed_start = rule.split(['*', '?', '[', '\\']).next().unwrap_or_default();
            exceptions.push(line.starts_with('!').then(|| fixed_start.to_owned()));
        }
        let expressions =
            RegexSet::new(expressions).map_err(|_| invalid("a pattern is malformed, or there are too many"))?;
        Ok(Self {
            expressions,
            exceptions,
        })
    }

    /// The last rule that matches decides. `path` is relative to the context, which itself is never ignored.
    pub(super) fn ignores(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        let last_match = self.expressions.matches(path).into_iter().next_back();
        !path.is_empty() && last_match.is_some_and(|index| self.exceptions[index].is_none())
    }

    /// Whether an exception may bring back something under the ignored `folder`.
    pub(super) fn may_keep_some_of(&self, folder: &Path) -> bool {
        let folder = [folder.as_os_str().as_bytes(), b"/"].concat();
        let mut starts = self.exceptions.iter().flatten().map(String::as_bytes);
        starts.any(|start| start.starts_with(&folder) || folder.starts_with(start))
    }
}
