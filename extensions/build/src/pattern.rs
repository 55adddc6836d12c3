//! Translates Docker's wildcard patterns into regular expressions.

use regex::bytes::Regex;
use sandkit_core::{Error, ErrorKind, Result};

/// Links to a folder above them multiply the matches at each level of a pattern.
const MAX_MATCHES: usize = 100_000;

/// What `*` and `?` match.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    /// Within one name, as in the sources of `COPY`.
    Name,
    /// Within one name, while `**` spans folders, as in `.dockerignore`.
    Path,
}

pub(crate) fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

pub(crate) fn check_match_count(count: usize) -> Result<()> {
    if count > MAX_MATCHES {
        let error = Error::new(
            ErrorKind::LimitExceeded,
            format!("a pattern matches over {MAX_MATCHES} paths"),
        );
        return Err(error.with_fix("copy the folder instead"));
    }
    Ok(())
}

/// Returns an expression with no anchors.
pub(crate) fn translate(pattern: &str, dialect: Dialect) -> Result<String> {
    let malformed = || Error::new(ErrorKind::InvalidInput, format!("the pattern {pattern:?} is malformed"));
    let literal = |c: char| regex::escape(c.encode_utf8(&mut [0; 4]));
    // To Docker, `**.pem` is any path with that end.
    if let Some(end) = pattern
        .strip_prefix("**")
        .filter(|end| dialect == Dialect::Path && !end.starts_with('/') && !has_wildcard(end))
    {
        return Ok(format!("(?s-u:.*){}", translate(end, dialect)?));
    }
    let mut expression = String::new();
    let mut chars = pattern.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '*' if dialect == Dialect::Path && chars.next_if_eq(&'*').is_some() => {
                chars.next_if_eq(&'/');
                expression += if chars.peek().is_some() {
                    "(?s-u:.*/)?"
                } else {
                    "(?s-u:.*)"
                };
            }
            '*' => expression += "(?-u:[^/]*)",
            '?' => expression += "[^/]",
            '\\' => expression += &literal(chars.next().ok_or_else(malformed)?),
            '[' => {
                expression += if chars.next_if_eq(&'^').is_some() { "[^" } else { "[" };
                loop {
                    match chars.next().ok_or_else(malformed)? {
                        ']' => break,
                        '-' => expression.push('-'),
                        '\\' => expression += &literal(chars.next().ok_or_else(malformed)?),
                        member => expression += &literal(member),
                    }
                }
                expression.push(']');
            }
            other => expression += &literal(other),
        }
    }
    Ok(expression)
}

/// Compiles a pattern for one whole name.
pub(crate) fn for_name(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^{}$", translate(pattern, Dialect::Name)?))
        .map_err(|_| Error::new(ErrorKind::InvalidInput, format!("the pattern {pattern:?} is malformed")))
}

/// The names of `path`, with each `..` applied. As in Docker, `..` at the top stays at the top.
pub(crate) fn clean_names(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names
}

/// `path` as an absolute one, which starts at `folder` unless it is absolute already.
pub(crate) fn absolute_in(folder: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { folder };
    format!("/{}", clean_names(&format!("{start}/{path}")).join("/"))
}
