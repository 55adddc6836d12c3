//! Parses a `sed` script.

use std::collections::HashMap;

use crate::shell::charset::{Charset, char_of};
use crate::shell::tools::call::{Result, error, unsupported};
use crate::shell::tools::pattern::{Pattern, Syntax, take_char, translate};

pub(super) enum Address {
    Line(u64),
    Last,
    /// `FIRST~STEP`
    Step(u64, u64),
    /// `None` stands for the pattern that was used last.
    Match(Option<Pattern>),
    /// `+COUNT`, as the end of a range.
    Following(u64),
}

pub(super) enum Piece {
    Text(char),
    Group(usize),
    /// The letter of `\U`, `\L`, `\E`, `\u` or `\l`.
    Case(char),
}

pub(super) struct Substitution {
    pub(super) pattern: Option<Pattern>,
    pub(super) replacement: Vec<Piece>,
    pub(super) first: u64,
    pub(super) is_global: bool,
    pub(super) prints: bool,
    pub(super) file: Option<String>,
}

pub(super) enum Action {
    /// `{`, with the index of the first command after the block.
    Block(usize),
    Substitute(Substitution),
    Transliterate(HashMap<char, char>),
    /// A command's letter, and its text, label, file name or number.
    Simple(char, String),
}

pub(super) struct Command {
    pub(super) from: Option<Address>,
    pub(super) to: Option<Address>,
    pub(super) is_negated: bool,
    pub(super) action: Action,
}

pub(super) struct Parser<'a> {
    pub(super) rest: &'a str,
    pub(super) syntax: Syntax,
    pub(super) charset: Charset,
}

impl Parser<'_> {
    pub(super) fn commands(mut self) -> Result<Vec<Command>> {
        let mut commands: Vec<Command> = Vec::new();
        let mut open_blocks = Vec::new();
        loop {
            self.take_while(|c| c.is_ascii_whitespace() || c == ';');
            if self.rest.is_empty() {
                return if open_blocks.is_empty() {
                    Ok(commands)
                } else {
                    error("unmatched `{'")
                };
            }
            let from = self.address()?;
            let to = if from.is_some() && self.take(',') {
                self.address()?
            } else {
                None
            };
            if matches!(from, Some(Address::Line(0))) && !matches!(to, Some(Address::Match(_))) {
                return error("invalid usage of line address 0");
            }
            let is_negated = self.take('!');
            self.skip_blanks();
            let action = match take_char(&mut self.rest) {
                Some('#') => {
                    self.take_while(|c| c != '\n');
                    continue;
                }
                Some('{') => {
                    open_blocks.push(commands.len());
                    Action::Block(0)
                }
                Some('}') => {
                    let Some(start) = open_blocks.pop() else {
                        return error("unexpected `}'");
                    };
                    commands[start].action = Action::Block(commands.len());
                    continue;
                }
                Some(letter) => self.action(letter)?,
                None => return error("missing command"),
            };
            commands.push(Command {
                from,
                to,
                is_negated,
                action,
            });
        }
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &str {
        let taken;
        (taken, self.rest) = self
            .rest
            .split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn skip_blanks(&mut self) {
        self.take_while(|c| c == ' ' || c == '\t');
    }

    /// Skips blanks, and then `wanted` if that is next.
    fn take(&mut self, wanted: char) -> bool {
        self.skip_blanks();
        self.rest.strip_prefix(wanted).map(|rest| self.rest = rest).is_some()
    }

    fn number(&mut self) -> Option<u64> {
        self.skip_blanks();
        self.take_while(|c| c.is_ascii_digit()).parse().ok()
    }

    fn address(&mut self) -> Result<Option<Address>> {
        if let Some(line) = self.number() {
            let step = if self.take('~') {
                self.number().filter(|step| *step > 0)
            } else {
                None
            };
            return Ok(Some(step.map_or(Address::Line(line), |step| Address::Step(line, step))));
        }
        let delimiter = match self.rest.chars().next() {
            Some('$') => return Ok(self.take('$').then_some(Address::Last)),
            Some('+') if self.take('+') => return Ok(self.number().map(Address::Following)),
            Some('~') => return unsupported("an address of the form ~N"),
            Some('\\') if self.take('\\') => take_char(&mut self.rest),
            Some('/') => take_char(&mut self.rest),
            _ => return Ok(None),
        };
        let source = self.delimited(delimiter, true)?;
        let flags = self.take_while(|c| c == 'I' || c == 'M').to_owned();
        Ok(Some(Address::Match(self.pattern(&source, &flags)?)))
    }

    /// Takes the text up to `delimiter`. An escape for a character, such as `\t`, becomes a literal.
    fn delimited(&mut self, delimiter: Option<char>, is_pattern: bool) -> Result<String> {
        let mut text = String::new();
        // The length of `text` at which a `]` would be the first character of the open bracket expression.
        let mut bracket: Option<usize> = None;
        loop {
            let c = take_char(&mut self.rest).filter(|c| *c != '\n');
            let Some(c) = c else {
                return error("unterminated `s' command, `y' command or address");
            };
            match (c, bracket) {
                (_, None) if Some(c) == delimiter => return Ok(text),
                ('\\', None) if self.rest.starts_with('c') => return unsupported(r"the escape \c"),
                ('\\', _) => match self.character_escape() {
                    Some(c) if bracket.is_none() && (c == '\\' || (!is_pattern && c == '&')) => text.extend(['\\', c]),
                    Some(c) => text.push(c),
                    None if bracket.is_some() && !self.rest.starts_with('\\') => text.push('\\'),
                    None => match take_char(&mut self.rest) {
                        Some(c) if Some(c) == delimiter && (is_pattern || c != '&') => text.push(c),
                        c => text.extend(['\\'].into_iter().chain(c)),
                    },
                },
                ('[', None) if is_pattern => {
                    text.push(c);
                    bracket = Some(text.len() + usize::from(self.rest.starts_with('^')));
                }
                ('[', Some(_)) if self.rest.starts_with(':') && self.rest.contains(":]") => {
                    text.push(c);
                    text += self.take_while(|c| c != ']');
                    text.extend(take_char(&mut self.rest));
                }
                (']', Some(first)) if text.len() > first => {
                    text.push(c);
                    bracket = None;
                }
                _ => text.push(c),
            }
        }
    }

    /// After a backslash, takes an escape that stands for one character.
    fn character_escape(&mut self) -> Option<char> {
        let (radix, max_digits) = match self.rest.chars().next()? {
            'x' => (16, 2),
            'o' => (8, 3),
            'd' => (10, 3),
            letter => {
                let c = "\n\t\r\x07\x0c\x0b".chars().nth("ntrafv".find(letter)?);
                self.rest = &self.rest[1..];
                return c;
            }
        };
        let length = self.rest[1..]
            .chars()
            .take(max_digits)
            .take_while(|c| c.is_digit(radix))
            .count();
        let byte = u8::from_str_radix(&self.rest[1..=length], radix).ok()?;
        self.rest = &self.rest[1 + length..];
        Some(char_of(byte))
    }

    fn pattern(&self, source: &str, flags: &str) -> Result<Option<Pattern>> {
        if source.is_empty() {
            return Ok(None);
        }
        if self.syntax == Syntax::Extended && source.starts_with('{') {
            return error("Invalid preceding regular expression");
        }
        // Escapes for bytes may together be a character.
        let translation = translate(&self.charset.decode_argument(source), self.syntax, self.charset)?;
        let case = if flags.contains(['i', 'I']) { "i" } else { "" };
        let lines = if flags.contains(['m', 'M']) { "m" } else { "s" };
        Pattern::new(
            &format!("(?{case}{lines}){}", translation.source),
            translation.backtracks,
        )
        .map(Some)
    }

    fn action(&mut self, letter: char) -> Result<Action> {
        let action = match letter {
            's' => Action::Substitute(self.substitution()?),
            'y' => {
                let delimiter = take_char(&mut self.rest);
                let from = self.delimited(delimiter, false)?.replace(r"\\", r"\");
                let to = self.delimited(delimiter, false)?.replace(r"\\", r"\");
                if from.chars().count() != to.chars().count() {
                    return error("strings for `y' command are different lengths");
                }
                Action::Transliterate(from.chars().zip(to.chars()).collect())
            }
            'a' | 'i' | 'c' => return Ok(Action::Simple(letter, self.text()?)),
            'r' | 'R' | 'w' | 'W' => Action::Simple(letter, self.file_name()),
            ':' | 'b' | 't' | 'T' => {
                self.skip_blanks();
                let label = self.take_while(|c| !c.is_ascii_whitespace() && c != ';' && (letter == ':' || c != '}'));
                return Ok(Action::Simple(letter, label.into()));
            }
            'q' | 'Q' | 'l' => Action::Simple(
                letter,
                self.number().map(|number| number.to_string()).unwrap_or_default(),
            ),
            _ if "=dDFgGhHnNpPxz".contains(letter) => Action::Simple(letter, String::new()),
            'e' | 'v' => return unsupported(format!("the command `{letter}'")),
            _ => return error(format!("unknown command: `{letter}'")),
        };
        self.skip_blanks();
        if self.rest.is_empty() || self.rest.starts_with([';', '\n', '}', '#']) {
            Ok(action)
        } else {
            error(format!("extra characters after command `{letter}'"))
        }
    }

    fn file_name(&mut self) -> String {
        self.skip_blanks();
        self.take_while(|c| c != '\n').into()
    }

    /// The text of `a`, `i` or `c`, with a final line break unless it is empty.
    fn text(&mut self) -> Result<String> {
        self.skip_blanks();
        if self.rest.is_empty() {
            return error("expected \\ after `a', `c' or `i'");
        }
        if let Some(rest) = self.rest.strip_prefix('\\') {
            self.rest = rest.trim_start_matches(' ').strip_prefix('\n').unwrap_or(rest);
            if self.rest.is_empty() {
                return Ok(String::new());
            }
        }
        let mut text = String::new();
        while let Some(c) = take_char(&mut self.rest).filter(|c| *c != '\n') {
            text.extend(if c == '\\' {
                self.character_escape().or_else(|| take_char(&mut self.rest))
            } else {
                Some(c)
            });
        }
        Ok(text + "\n")
    }

    fn substitution(&mut self) -> Result<Substitution> {
        let delimiter = take_char(&mut self.rest);
        let source = self.delimited(delimiter, true)?;
        let text = self.delimited(delimiter, false)?;
        let flags = self
            .take_while(|c| c.is_ascii_digit() || "gpiImMe ".contains(c))
            .to_owned();
        if flags.contains('e') {
            return unsupported("the flag `e' of the command `s'");
        }
        let pattern = self.pattern(&source, &flags)?;
        let mut replacement = Vec::new();
        let mut rest = text.as_str();
        while let Some(c) = take_char(&mut rest) {
            replacement.push(match (c, if c == '\\' { take_char(&mut rest) } else { None }) {
                ('&', _) => Piece::Group(0),
                (_, Some(digit @ '0'..='9')) => {
                    let group = digit as usize - '0' as usize;
                    if pattern.as_ref().is_some_and(|pattern| group >= pattern.group_count()) {
                        return error(format!("invalid reference \\{group} on `s' command's RHS"));
                    }
                    Piece::Group(group)
                }
                (_, Some(letter @ ('U' | 'L' | 'E' | 'u' | 'l'))) => Piece::Case(letter),
                (c, escaped) => Piece::Text(escaped.unwrap_or(c)),
            });
        }
        let first = flags.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(1);
        if first == 0 {
            return error("number option to `s' command may not be zero");
        }
        Ok(Substitution {
            pattern,
            replacement,
            first,
            is_global: flags.contains('g'),
            prints: flags.contains('p'),
            file: self.take('w').then(|| self.file_name()),
        })
    }
}
