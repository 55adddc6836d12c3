//! Expands variables, and removes quotes and escapes, by BuildKit's rules.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use regex::{NoExpand, Regex};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

use super::{excerpt, invalid};

/// The most that the variables of one Dockerfile may expand to, since each line can double a value.
const MAX_EXPANDED_SIZE: ByteSize = ByteSize::mib(8);
const MAX_NESTING: usize = 32;

pub(crate) type Variables = BTreeMap<String, String>;

pub(crate) struct Expander {
    escape: char,
    expanded_bytes: u64,
}

impl Expander {
    pub(crate) fn new(escape: char) -> Self {
        Self {
            escape,
            expanded_bytes: 0,
        }
    }

    pub(crate) fn word(&mut self, text: &str, variables: &Variables) -> Result<String> {
        self.scan(text, variables, self.escape, true)
    }

    /// Counts anything else that a short line makes much of, such as a range of ports.
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<()> {
        spend(&mut self.expanded_bytes, bytes)
    }

    /// Quotes in a heredoc are ordinary characters.
    pub(crate) fn heredoc(&mut self, text: &str, variables: &Variables) -> Result<String> {
        self.scan(text, variables, '\\', false)
    }

    fn scan(&mut self, text: &str, variables: &Variables, escape: char, removes_quotes: bool) -> Result<String> {
        let mut scanner = Scanner {
            chars: text.chars().peekable(),
            variables,
            escape,
            removes_quotes,
            expanded_bytes: &mut self.expanded_bytes,
            depth: 0,
        };
        Ok(scanner.read_until(&[], Escapes::Removed)?.0)
    }
}

fn spend(expanded_bytes: &mut u64, bytes: usize) -> Result<()> {
    *expanded_bytes = expanded_bytes.saturating_add(bytes as u64);
    if *expanded_bytes > MAX_EXPANDED_SIZE.as_u64() {
        let message = format!("the variables, ports and stages expand to over {MAX_EXPANDED_SIZE}");
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    Ok(())
}

/// A pattern keeps its escapes, which tell `\*` from `*`.
#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    Removed,
    Kept,
}

struct Scanner<'a> {
    chars: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
    removes_quotes: bool,
    expanded_bytes: &'a mut u64,
    depth: usize,
}

impl Scanner<'_> {
    /// Reads up to one of `stops`, or to the end if there are none. Also returns the stop that it met.
    fn read_until(&mut self, stops: &[char], escapes: Escapes) -> Result<(String, Option<char>)> {
        let mut text = String::new();
        while let Some(c) = self.chars.next() {
            match c {
                c if stops.contains(&c) => return Ok((text, Some(c))),
                '$' => text += &self.read_substitution()?,
                '\'' | '"' if self.removes_quotes => text += &self.read_quoted(c)?,
                c if c == self.escape => {
                    text.extend((escapes == Escapes::Kept).then_some('\\'));
                    text.extend(self.chars.next());
                }
                c => text.push(c),
            }
        }
        if stops.is_empty() {
            Ok((text, None))
        } else {
            Err(invalid("a `${` has no `}`"))
        }
    }

    fn read_quoted(&mut self, quote: char) -> Result<String> {
        let mut text = String::new();
        let escape = self.escape;
        loop {
            match self
                .chars
                .next()
                .ok_or_else(|| invalid(format!("a {quote} is never closed")))?
            {
                c if c == quote => return Ok(text),
                '$' if quote == '"' => text += &self.read_substitution()?,
                c if c == escape && quote == '"' => {
                    text.push(
                        self.chars
                            .next_if(|next| ['"', '$', escape].contains(next))
                            .unwrap_or(c),
                    );
                }
                c => text.push(c),
            }
        }
    }

    /// Reads what follows a `$`.
    fn read_substitution(&mut self) -> Result<String> {
        let has_braces = self.chars.next_if_eq(&'{').is_some();
        let name = self.read_name();
        let value = self.variables.get(&name).map(String::as_str);
        spend(self.expanded_bytes, value.map_or(0, str::len))?;
        match (has_braces, name.is_empty()) {
            (false, true) => Ok("$".into()),
            (false, false) => Ok(value.unwrap_or_default().to_owned()),
            (true, true) => Err(invalid("a `${` is followed by no name")),
            (true, false) if self.depth == MAX_NESTING => {
                let message = format!("`${{` can nest at most {MAX_NESTING} deep");
                Err(Error::new(ErrorKind::LimitExceeded, message))
            }
            (true, false) => {
                self.depth += 1;
                let modified = self.read_modifier(&name, value);
                self.depth -= 1;
                modified
            }
        }
    }

    fn read_name(&mut self) -> String {
        if let Some(special) = self.chars.next_if(|c| "@*#?-$!".contains(*c)) {
            return special.into();
        }
        let is_number = self.chars.peek().is_some_and(char::is_ascii_digit);
        let belongs = |c: &char| c.is_ascii_digit() || (!is_number && (c.is_alphanumeric() || *c == '_'));
        std::iter::from_fn(|| self.chars.next_if(belongs)).collect()
    }

    /// Reads from after the name in `${NAME…}` to the closing brace.
    fn read_modifier(&mut self, name: &str, value: Option<&str>) -> Result<String> {
        let has_colon = self.chars.next_if_eq(&':').is_some();
        let text = value.unwrap_or_default();
        let is_set = value.is_some() && !(has_colon && text.is_empty());
        match self.chars.next() {
            Some('}') if !has_colon => Ok(text.to_owned()),
            Some(operator @ ('-' | '+' | '?')) => {
                let (word, _) = self.read_until(&['}'], Escapes::Removed)?;
                match (operator, is_set) {
                    ('-', false) | ('+', true) => Ok(word),
                    ('+', false) => Ok(String::new()),
                    ('?', false) => Err(invalid(format!("{name} must be set: {}", excerpt(&word)))),
                    _ => Ok(text.to_owned()),
                }
            }
            Some(operator @ ('#' | '%')) if !has_colon => {
                let is_greedy = self.chars.next_if_eq(&operator).is_some();
                let (pattern, _) = self.read_until(&['}'], Escapes::Kept)?;
                let pattern = pattern_to_expression(&pattern, is_greedy);
                let expression = match (operator, is_greedy) {
                    ('#', _) => format!("^{pattern}(.*)$"),
                    (_, true) => format!("^(.*?){pattern}$"),
                    (_, false) => format!("^(.*){pattern}$"),
                };
                Ok(compile(&expression)?.replace(text, "$1").into_owned())
            }
            Some('/') if !has_colon => self.read_replacement(text),
            _ => Err(invalid(format!("`${{{name}` goes on with no known modifier"))),
        }
    }

    /// `${NAME/PATTERN/NEW}` replaces the first match, and `${NAME//PATTERN/NEW}` each.
    fn read_replacement(&mut self, text: &str) -> Result<String> {
        let replaces_all = self.chars.next_if_eq(&'/').is_some();
        let (pattern, stop) = self.read_until(&['/', '}'], Escapes::Kept)?;
        let new = match stop {
            Some('/') => self.read_until(&['}'], Escapes::Removed)?.0,
            _ => String::new(),
        };
        let expression = compile(&pattern_to_expression(&pattern, true))?;
        let count = if replaces_all {
            expression.find_iter(text).count().max(1)
        } else {
            1
        };
        spend(self.expanded_bytes, count.saturating_mul(new.len()))?;
        Ok(expression.replacen(text, count, NoExpand(&new)).into_owned())
    }
}

fn pattern_to_expression(pattern: &str, is_greedy: bool) -> String {
    let mut expression = String::new();
    let mut chars = pattern.chars();
    while let Some(c) = chars.next() {
        match c {
            '*' => expression += if is_greedy { ".*" } else { ".*?" },
            '?' => expression.push('.'),
            '\\' => expression += &regex::escape(&chars.next().unwrap_or(c).to_string()),
            c => expression += &regex::escape(&c.to_string()),
        }
    }
    expression
}

fn compile(expression: &str) -> Result<Regex> {
    Regex::new(&format!("(?s){expression}")).map_err(|_| invalid("a variable's pattern is too long"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String> {
        let variables = [("A", "a/b.tar.gz"), ("EMPTY", "")].map(|(name, value)| (name.into(), value.into()));
        Expander::new('\\').word(text, &variables.into())
    }

    #[test]
    fn words_expand_as_in_a_shell() {
        for (text, expected) in [
            (r#"$A-${A}x'$A'"\$A \n"\ "#, r"a/b.tar.gz-a/b.tar.gzx$A$A \n "),
            ("${NO:-${A:+set}} ${EMPTY-x}|${EMPTY:-x} ${NO+x}$", "set |x $"),
            (
                "${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x}",
                "tar.gz gz a/b.tar a/b a/b.tar.gz",
            ),
            (r"${A/./-} ${A//./-} ${A/\//$}", "a/b-tar.gz a/b-tar-gz a$b.tar.gz"),
        ] {
            assert_eq!(expand(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn malformed_words_are_refused() {
        for text in ["${A", "${}", "'open", "${A:1}", "${NO:?needed}", &"${A:-".repeat(100)] {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
