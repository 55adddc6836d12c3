//! Chooses the commands that a rule answers.

use std::fmt;
use std::sync::Arc;

use crate::SeenCommand;

/// Chooses commands by their [`line`](SeenCommand::line).
///
/// A string converts to a [glob](Self::glob), so most tests never name this type.
///
/// ```
/// use sandkit_fake::{Fake, Pattern, Reply};
///
/// let fake = Fake::new();
/// fake.on("git commit *", Reply::success());
/// fake.on(Pattern::exact("rm *.o"), Reply::success());
/// fake.on(Pattern::predicate(|command| command.cwd == "/tmp"), Reply::exit(1));
/// ```
#[derive(Clone)]
pub struct Pattern(Matcher);

#[derive(Clone)]
enum Matcher {
    Glob(String),
    Exact(String),
    Predicate(Arc<dyn Fn(&SeenCommand) -> bool + Send + Sync>),
}

impl Pattern {
    /// Matches the whole line. `*` stands for any text, with spaces, slashes and newlines. Every other character stands
    /// for itself, because `?`, `[` and `{` are common in commands.
    pub fn glob(glob: impl Into<String>) -> Self {
        Self(Matcher::Glob(glob.into()))
    }

    /// Matches exactly this line.
    pub fn exact(line: impl Into<String>) -> Self {
        Self(Matcher::Exact(line.into()))
    }

    /// Matches the commands for which `predicate` is true.
    pub fn predicate(predicate: impl Fn(&SeenCommand) -> bool + Send + Sync + 'static) -> Self {
        Self(Matcher::Predicate(Arc::new(predicate)))
    }

    pub(crate) fn matches(&self, command: &SeenCommand) -> bool {
        match &self.0 {
            Matcher::Glob(glob) => glob_matches(glob, &command.line),
            Matcher::Exact(line) => *line == command.line,
            Matcher::Predicate(predicate) => predicate(command),
        }
    }
}

impl From<&str> for Pattern {
    fn from(glob: &str) -> Self {
        Self::glob(glob)
    }
}

impl From<String> for Pattern {
    fn from(glob: String) -> Self {
        Self::glob(glob)
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Matcher::Glob(glob) => write!(f, "{glob:?}"),
            Matcher::Exact(line) => write!(f, "exactly {line:?}"),
            Matcher::Predicate(_) => f.write_str("a predicate"),
        }
    }
}

/// Whether `text` matches `glob`, in which only `*` is special. Taking the first occurrence of each literal part is
/// enough, so nothing backtracks.
pub(crate) fn glob_matches(glob: &str, text: &str) -> bool {
    let Some((prefix, rest)) = glob.split_once('*') else {
        return glob == text;
    };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(between) = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)) else {
        return false;
    };
    middle
        .split('*')
        .try_fold(between, |unread, part| Some(unread.split_once(part)?.1))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_star_is_special() {
        for (glob, text, is_match) in [
            ("*", "", true),
            ("ls", "ls -l", false),
            ("ls*", "ls", true),
            ("git * origin *", "git push -f origin a/b", true),
            ("*b*a*", "ab", false),
            ("ab*ba", "aba", false),
            ("a**b", "a\né\nb", true),
            ("[ -f ? ]", "[ -f ? ]", true),
            ("a?", "ab", false),
        ] {
            assert_eq!(glob_matches(glob, text), is_match, "{glob:?} on {text:?}");
        }
    }
}
