//! POSIX regular expressions with GNU's extensions, and shell globs, on text from a [`Charset`].

use std::ops::Range;
use std::sync::OnceLock;

use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::{Anchored, Input, MatchKind, meta};

use super::call::{Result, error, unsupported};
use crate::shell::charset::{Charset, char_of};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Basic,
    Extended,
    Fixed,
    Perl,
}

/// The place of the whole match, and then of each group that took part.
pub(super) type Groups = Vec<Option<Range<usize>>>;

pub(super) enum Pattern {
    Automaton {
        leftmost: meta::Regex,
        /// POSIX asks for the longest match, and `leftmost` prefers the first alternative. This finds the longest.
        longest: OnceLock<Option<PikeVM>>,
        source: String,
    },
    /// For back-references and Perl's syntax.
    Backtracking(fancy_regex::Regex),
}

impl Pattern {
    /// Compiles the output of [`translate`].
    pub(super) fn new(source: &str, backtracks: bool) -> Result<Self> {
        let refuse = |cause: String| unsupported(format!("this regular expression ({cause})"));
        if backtracks {
            let source = source.replace("(?-u:", "(?:");
            return fancy_regex::Regex::new(&source)
                .map(Self::Backtracking)
                .or_else(|cause| refuse(cause.to_string()));
        }
        match meta::Regex::new(source) {
            Ok(leftmost) => Ok(Self::Automaton {
                leftmost,
                longest: OnceLock::new(),
                source: source.into(),
            }),
            Err(cause) if cause.syntax_error().is_some() => error("invalid regular expression"),
            Err(cause) => refuse(cause.to_string()),
        }
    }

    pub(super) fn is_match(&self, text: &str) -> Result<bool> {
        match self {
            Self::Automaton { leftmost, .. } => Ok(leftmost.is_match(text)),
            Self::Backtracking(_) => Ok(self.find(text, 0)?.is_some()),
        }
    }

    /// The number of groups, with the whole match.
    pub(super) fn group_count(&self) -> usize {
        match self {
            Self::Automaton { leftmost, .. } => leftmost.captures_len(),
            Self::Backtracking(regex) => regex.captures_len(),
        }
    }

    /// The first match at or after `start`, and its groups.
    pub(super) fn find(&self, text: &str, start: usize) -> Result<Option<(Range<usize>, Groups)>> {
        let groups: Groups = match self {
            Self::Backtracking(regex) => match regex.captures_from_pos(text, start) {
                Ok(found) => found
                    .iter()
                    .flat_map(|found| found.iter())
                    .map(|group| Some(group?.range()))
                    .collect(),
                Err(cause) => return unsupported(format!("this regular expression ({cause})")),
            },
            Self::Automaton {
                leftmost,
                longest,
                source,
            } => {
                let mut found = leftmost.create_captures();
                leftmost.search_captures(&Input::new(text).range(start..), &mut found);
                let Some(first) = found.get_match() else {
                    return Ok(None);
                };
                let build = || {
                    let operators = source.replace("(?", "(").replace(r"\x{", "").replace(r"\b{", "");
                    let is_ambiguous =
                        operators.contains(['|', '?', '{']) || operators.contains(")*") || operators.contains(")+");
                    let config = PikeVM::config().match_kind(MatchKind::All);
                    is_ambiguous.then(|| PikeVM::builder().configure(config).build(source).ok())?
                };
                if first.end() < text.len()
                    && let Some(longest) = longest.get_or_init(build)
                {
                    let mut longer = longest.create_captures();
                    let input = Input::new(text).range(first.start()..).anchored(Anchored::Yes);
                    longest.search(&mut longest.create_cache(), &input, &mut longer);
                    if longer.get_match().is_some_and(|longer| longer.end() > first.end()) {
                        found = longer;
                    }
                }
                found.iter().map(|group| Some(group?.range())).collect()
            }
        };
        Ok(groups.first().cloned().flatten().map(|whole| (whole, groups)))
    }
}

/// An expression in the syntax of the `regex` crate.
#[derive(Default)]
pub(super) struct Translation {
    pub(super) source: String,
    pub(super) backtracks: bool,
}

pub(super) fn literal(c: char) -> String {
    if c.is_ascii_alphanumeric() {
        c.into()
    } else {
        format!(r"\x{{{:x}}}", u32::from(c))
    }
}

/// Makes a pattern of `\b` and its relatives follow the charset.
pub(super) fn boundary(assertion: &str, charset: Charset) -> String {
    if charset == Charset::Bytes {
        format!("(?-u:{assertion})")
    } else {
        assertion.into()
    }
}

pub(super) fn translate(pattern: &str, syntax: Syntax, charset: Charset) -> Result<Translation> {
    let mut source = String::new();
    match syntax {
        Syntax::Fixed => {
            return Ok(Translation {
                source: pattern.chars().map(literal).collect(),
                backtracks: false,
            });
        }
        Syntax::Perl => {
            return Ok(Translation {
                source: translate_perl(pattern, charset),
                backtracks: true,
            });
        }
        _ => {}
    }
    let is_extended = syntax == Syntax::Extended;
    let mut backtracks = false;
    let mut open_groups = Vec::new();
    // Where the last thing that can be repeated starts in `source`, and whether it is repeated already.
    let mut atom: Option<(usize, bool)> = None;
    let mut rest = pattern;
    while let Some(mut c) = take_char(&mut rest) {
        let is_escaped = c == '\\';
        if is_escaped {
            c = take_char(&mut rest).map_or_else(|| error("Trailing backslash"), Ok)?;
        }
        // In the basic syntax a backslash makes these operators, and in the extended syntax it makes them literals.
        let is_operator = is_escaped != is_extended;
        let start = source.len();
        let repetition = match c {
            '*' if !is_escaped => Some("*".to_owned()),
            '+' | '?' if is_operator => Some(c.into()),
            '{' if is_operator && atom.is_some() => take_interval(&mut rest, is_extended)?,
            _ => None,
        };
        match (repetition, atom) {
            (Some(repetition), Some((atom_start, is_repeated))) => {
                if is_repeated {
                    source.insert_str(atom_start, "(?:");
                    source.push(')');
                }
                source += &repetition;
                atom = Some((atom_start, true));
                continue;
            }
            (Some(_), None) if is_extended => return unsupported(format!("'{c}' at the start of an expression")),
            _ => {}
        }
        let is_at_start = atom.is_none() && !source.ends_with('^');
        atom = Some((start, false));
        match (c, is_escaped) {
            ('(' | '|', _) if is_operator => {
                open_groups.extend((c == '(').then_some(start));
                source.push(c);
                atom = None;
            }
            (')', _) if is_operator => {
                let Some(group_start) = open_groups.pop() else {
                    return unsupported("an unmatched ')'");
                };
                source.push(')');
                atom = Some((group_start, false));
            }
            ('^', false) if is_extended || is_at_start => {
                source.push('^');
                atom = None;
            }
            ('$', false) if is_extended || rest.is_empty() || rest.starts_with(r"\)") || rest.starts_with(r"\|") => {
                source.push('$');
            }
            ('.', false) => source.push('.'),
            ('[', false) => source += &take_bracket(&mut rest, charset)?,
            ('1'..='9', true) => {
                backtracks = true;
                source += &format!(r"(?:\{c})");
            }
            ('w' | 'W' | 's' | 'S', true) => {
                let class = if c.eq_ignore_ascii_case(&'w') {
                    named_class("alnum", charset)? + "_"
                } else {
                    named_class("space", charset)?
                };
                source += &format!("[{}{class}]", if c.is_uppercase() { "^" } else { "" });
            }
            ('b' | 'B' | '<' | '>', true) => source += &boundary(&format!(r"\{c}"), charset),
            ('`', true) => source += r"\A",
            ('\'', true) => source += r"\z",
            _ => source += &literal(c),
        }
    }
    if open_groups.is_empty() {
        Ok(Translation { source, backtracks })
    } else {
        error(r"Unmatched ( or \(")
    }
}

pub(super) fn take_char(rest: &mut &str) -> Option<char> {
    let c = rest.chars().next()?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

/// Takes what follows the `{` of `{2,5}`. In the extended syntax, anything else leaves the `{` a literal.
fn take_interval(rest: &mut &str, is_extended: bool) -> Result<Option<String>> {
    let is_valid = |bounds: &str| {
        !bounds.is_empty()
            && bounds
                .splitn(2, ',')
                .all(|bound| bound.bytes().all(|byte| byte.is_ascii_digit()))
    };
    match rest.split_once(if is_extended { "}" } else { r"\}" }) {
        Some((bounds, after)) if is_valid(bounds) => {
            *rest = after;
            Ok(Some(format!(
                "{{{}{bounds}}}",
                if bounds.starts_with(',') { "0" } else { "" }
            )))
        }
        _ if is_extended => Ok(None),
        _ => error(r"Invalid content of \{\}"),
    }
}

/// Takes what follows the `[` of a bracket expression.
fn take_bracket(rest: &mut &str, charset: Charset) -> Result<String> {
    let mut class = String::from("[");
    if let Some(after) = rest.strip_prefix('^') {
        class.push('^');
        *rest = after;
    }
    if rest.starts_with(':')
        && rest
            .split_once(']')
            .is_some_and(|(name, _)| name.len() > 2 && name.ends_with(':'))
    {
        return error("character class syntax is [[:space:]], not [:space:]");
    }
    let empty_length = class.len();
    loop {
        if let Some((name, after)) = rest.strip_prefix("[:").and_then(|rest| rest.split_once(":]")) {
            class += &named_class(name, charset)?;
            *rest = after;
            continue;
        }
        if rest.starts_with("[=") || (rest.starts_with("[.") && rest.contains(".]")) {
            return unsupported("[= =] and [. .] in a bracket expression");
        }
        match take_char(rest) {
            None => return error("Unmatched [, [^, [:, [., or [="),
            Some(']') if class.len() > empty_length => return Ok(class + "]"),
            Some(first) => class += &literal(first),
        }
        if let Some(mut after) = rest.strip_prefix('-').filter(|after| !after.starts_with(']')) {
            class.push('-');
            class.extend(take_char(&mut after).map(literal));
            *rest = after;
        }
    }
}

/// The content of a character class for `[:name:]`.
fn named_class(name: &str, charset: Charset) -> Result<String> {
    let beyond_ascii = match name {
        "alpha" | "alnum" => r"\p{Alphabetic}",
        "upper" => r"\p{Uppercase}",
        "lower" => r"\p{Lowercase}",
        "print" | "graph" => r"[^\x00-\x9f\p{Co}]",
        "punct" => r"\p{P}\p{S}",
        "space" | "blank" | "cntrl" | "digit" | "xdigit" => "",
        _ => return error("Invalid character class name"),
    };
    Ok(format!(
        "[:{name}:]{}",
        if charset == Charset::Utf8 { beyond_ascii } else { "" }
    ))
}

/// Perl's syntax is the backtracking engine's, but in the `C` locale `\xHH` is a byte.
fn translate_perl(pattern: &str, charset: Charset) -> String {
    let mut source = String::new();
    let mut rest = pattern;
    while let Some(c) = take_char(&mut rest) {
        let byte = rest
            .strip_prefix('x')
            .and_then(|digits| u8::from_str_radix(digits.get(..2)?, 16).ok());
        match byte {
            Some(byte) if c == '\\' && charset == Charset::Bytes => {
                source += &literal(char_of(byte));
                rest = &rest[3..];
            }
            // These two are word boundaries to the engine, and literals to Perl.
            _ if c == '\\' && rest.starts_with(['<', '>']) => source.extend(take_char(&mut rest).map(literal)),
            _ if c == '\\' => source.extend([c].into_iter().chain(take_char(&mut rest))),
            _ => source.push(c),
        }
    }
    source
}

/// Shell globs, in which `*` also matches `/`.
pub(super) struct Globs(Option<meta::Regex>);

impl Globs {
    pub(super) fn new(globs: impl IntoIterator<Item = String>) -> Result<Self> {
        let mut alternatives = Vec::new();
        for glob in globs {
            let glob = glob.replace("[!", "[^");
            let mut source = String::new();
            let mut rest = glob.as_str();
            while let Some(c) = take_char(&mut rest) {
                match c {
                    '*' => source += ".*",
                    '?' => source += ".",
                    '[' if rest.contains(']') => source += &take_bracket(&mut rest, Charset::Utf8)?,
                    '\\' => source += &literal(take_char(&mut rest).unwrap_or(c)),
                    c => source += &literal(c),
                }
            }
            alternatives.push(source);
        }
        if alternatives.is_empty() {
            return Ok(Self(None));
        }
        let regex = meta::Regex::new(&format!("(?s)^(?:{})$", alternatives.join("|")));
        regex
            .map(|regex| Self(Some(regex)))
            .or_else(|cause| unsupported(format!("this glob ({cause})")))
    }

    /// The globs that are the values of the option `key`.
    pub(super) fn of_option(options: &super::Options, key: &str) -> Result<Self> {
        Self::new(options.values(&[key]).into_iter().map(|(_, glob)| glob))
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(name))
    }

    /// Whether a glob matches `path`, or what follows any `/` in it.
    pub(super) fn matches_suffix(&self, path: &str) -> bool {
        self.matches(path)
            || path
                .match_indices('/')
                .any(|(index, _)| self.matches(&path[index + 1..]))
    }
}
