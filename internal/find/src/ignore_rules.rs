//! One file of ignore rules, of any size.

use std::path::Path;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// How many bytes of patterns share a matcher. A matcher with many more wildcards exceeds the regex engine's size limit.
const BYTES_PER_MATCHER: usize = 16 * 1024;

/// The compiled patterns of one file in the syntax of `.gitignore`.
#[derive(Debug)]
pub struct Rules {
    /// In the file's order.
    matchers: Vec<Gitignore>,
}

impl Rules {
    /// As in git, a malformed pattern matches nothing.
    pub fn compile(content: &[u8]) -> Self {
        let text = String::from_utf8_lossy(content);
        let mut matchers = Vec::new();
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        for line in text.trim_start_matches('\u{feff}').lines() {
            if batch_bytes + line.len() > BYTES_PER_MATCHER {
                matchers.extend(matcher_of(&std::mem::take(&mut batch)));
                batch_bytes = 0;
            }
            batch.push(line);
            batch_bytes += line.len();
        }
        matchers.extend(matcher_of(&batch));
        Self { matchers }
    }

    /// Whether the file has no valid pattern.
    pub fn is_empty(&self) -> bool {
        self.matchers.is_empty()
    }

    /// The verdict of the last pattern that matches `path` itself.
    pub fn matched(&self, path: impl AsRef<Path>, is_folder: bool) -> Match<()> {
        let verdicts = self
            .matchers
            .iter()
            .rev()
            .map(|matcher| matcher.matched(&path, is_folder));
        let mut verdicts = verdicts.map(|verdict| verdict.map(drop));
        verdicts.find(|verdict| !verdict.is_none()).unwrap_or(Match::None)
    }

    /// Whether the relative path `folder` is ignored, by its own verdict or else by that of the nearest folder above it.
    pub fn ignores_folder(&self, folder: &Path) -> bool {
        let folders = folder.ancestors().filter(|folder| folder.file_name().is_some());
        let mut verdicts = folders.map(|folder| self.matched(folder, true));
        verdicts
            .find(|verdict| !verdict.is_none())
            .is_some_and(|verdict| verdict.is_ignore())
    }
}

/// `None` if no line is a valid pattern.
fn matcher_of(lines: &[&str]) -> Option<Gitignore> {
    let mut builder = GitignoreBuilder::new(".");
    builder.allow_unclosed_class(false);
    for line in lines {
        // The crate `ignore` reads `{a,b}` as alternatives and git does not, so each brace gets exactly one backslash.
        let unescaped = line.replace(r"\{", "{").replace(r"\}", "}");
        let literal = unescaped.replace('{', r"\{").replace('}', r"\}");
        builder.add_line(None, &literal).ok();
    }
    builder.build().ok().filter(|matcher| !matcher.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_that_exceed_one_matcher_all_hold_and_the_last_wins() {
        let wildcards = format!("{}\n", "?".repeat(1000)).repeat(300);
        let rules = Rules::compile(format!(".env\n*.log\n{wildcards}!kept.log\n").as_bytes());
        for path in [".env", "other.log", &"x".repeat(1000)] {
            assert!(rules.matched(path, false).is_ignore(), "{path}");
        }
        assert!(rules.matched("kept.log", false).is_whitelist());
    }
}
