//! Parses a tool's arguments as GNU's `getopt_long` does, and rejects each option that the tool does not declare.
//!
//! A declaration is a list of words, one for each option, such as `r|R|recursive n|lines= color=?`:
//!
//! | Word | Meaning |
//! |---|---|
//! | `a\|b\|long` | One option with several spellings. The first spelling is the option's key |
//! | `…=` | The option takes a value |
//! | `…=?` | The option may have a value attached |
//! | `+` | The first operand ends the options |
//! | `#n` | A number, as in `head -5`, is the value of the option `n` |

use lexopt::Arg;

/// The options of one call, in order, each under its key.
#[derive(Default)]
pub(in crate::shell) struct Options {
    given: Vec<(&'static str, Option<String>)>,
    pub(super) operands: Vec<String>,
}

fn with_dashes(spelling: &str) -> String {
    format!("{}{spelling}", if spelling.len() == 1 { "-" } else { "--" })
}

fn spellings(word: &'static str) -> impl Iterator<Item = &'static str> {
    word.trim_end_matches(['=', '?']).split('|')
}

impl Options {
    /// On failure, returns the words that name what is not supported.
    pub(in crate::shell) fn parse(declaration: &'static str, arguments: &[String]) -> Result<Self, String> {
        let declared = || {
            declaration
                .split_whitespace()
                .filter(|word| !word.starts_with(['+', '#']))
        };
        let number_key = declaration.split_whitespace().find_map(|word| word.strip_prefix('#'));
        let text = |value: std::ffi::OsString| value.to_string_lossy().into_owned();
        let mut options = Self::default();
        let mut parser = lexopt::Parser::from_args(arguments);
        parser.set_short_equals(false);
        while let Some(argument) = parser.next().map_err(|error| format!("these arguments ({error})"))? {
            let flag = match (argument, number_key) {
                (Arg::Value(operand), _) => {
                    options.operands.push(text(operand));
                    if declaration.starts_with('+') {
                        options
                            .operands
                            .extend(parser.raw_args().into_iter().flatten().map(text));
                    }
                    continue;
                }
                (Arg::Short(digit @ '0'..='9'), Some(key)) => {
                    let rest = parser.optional_value().map(text).unwrap_or_default();
                    options.given.push((key, Some(format!("{digit}{rest}"))));
                    continue;
                }
                (Arg::Short(letter), _) => format!("-{letter}"),
                (Arg::Long(name), _) => format!("--{name}"),
            };
            let Some(word) = declared().find(|word| spellings(word).any(|name| with_dashes(name) == flag)) else {
                return Err(format!("the option {flag}"));
            };
            let value = match word.chars().last() {
                Some('=') => Some(
                    parser
                        .value()
                        .map_err(|_| format!("the option {flag} without a value"))?,
                ),
                Some('?') => parser.optional_value(),
                _ => None,
            };
            options
                .given
                .push((spellings(word).next().unwrap_or(word), value.map(text)));
        }
        Ok(options)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.last_of(&[key]).is_some()
    }

    /// Of options that override one another, the key of the one that was given last.
    pub(super) fn last_of(&self, keys: &[&str]) -> Option<&'static str> {
        self.given
            .iter()
            .rev()
            .map(|(key, _)| *key)
            .find(|key| keys.contains(key))
    }

    /// The last value of the option.
    pub(super) fn value(&self, key: &str) -> Option<String> {
        self.values(&[key]).pop().map(|(_, value)| value)
    }

    /// Every value of any of the options, in order, each with its key.
    pub(super) fn values(&self, keys: &[&str]) -> Vec<(&'static str, String)> {
        let given = self.given.iter().filter(|(key, _)| keys.contains(key));
        given.filter_map(|(key, value)| Some((*key, value.clone()?))).collect()
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.given.retain(|(given, _)| *given != key);
    }

    pub(super) fn set(&mut self, key: &'static str, value: String) {
        self.remove(key);
        self.given.push((key, Some(value)));
    }

    /// The same call in the plainest spelling, which is the only one that some bundled tools understand.
    pub(in crate::shell) fn to_arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        for (key, value) in &self.given {
            match value {
                Some(value) if key.len() > 1 => arguments.push(format!("--{key}={value}")),
                value => arguments.extend(std::iter::once(with_dashes(key)).chain(value.clone())),
            }
        }
        if self
            .operands
            .first()
            .is_some_and(|operand| operand.len() > 1 && operand.starts_with('-'))
        {
            arguments.push("--".into());
        }
        arguments.extend_from_slice(&self.operands);
        arguments
    }
}

/// A count with an optional unit, as in `10`, `4K` or `1MB`.
pub(super) fn parse_count(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    if unit.is_empty() {
        return digits.parse().ok();
    }
    let power = match unit.get(..1)? {
        "K" | "k" => 1,
        "M" | "m" => 2,
        "G" => 3,
        "T" => 4,
        _ => return None,
    };
    let base: u64 = match &unit[1..] {
        "" | "iB" => 1024,
        "B" => 1000,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(base.pow(power))
}
