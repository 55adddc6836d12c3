//! Replaces `${NAME}` and its variants, by the rules of the Compose specification.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sandkit_core::internal::escaped;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

use crate::yaml::invalid;

/// The most that one project's variables may expand to, since each line of a `.env` can double a value.
const MAX_EXPANDED_SIZE: ByteSize = ByteSize::mib(8);
const MAX_NESTING: usize = 32;

/// The variables that a file sees. Clones share the limit, and the list of names that were missed.
#[derive(Clone, Default)]
pub(crate) struct Variables {
    /// A later layer wins. A clone copies no value.
    layers: Vec<Rc<BTreeMap<String, String>>>,
    expanded_bytes: Rc<Cell<u64>>,
    missed_names: Rc<RefCell<BTreeSet<String>>>,
}

impl Variables {
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.layers
            .iter()
            .rev()
            .find_map(|layer| layer.get(name))
            .map(String::as_str)
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        let pair = (name.to_owned(), value.to_owned());
        match self.layers.last_mut().and_then(Rc::get_mut) {
            Some(unshared) => unshared.extend([pair]),
            None => self.layers.push(Rc::new([pair].into())),
        }
    }

    /// The value for a name that stands alone in `environment` or `args`.
    pub(crate) fn pass_on(&self, name: &str) -> Result<Option<String>> {
        match self.get(name) {
            Some(value) => self.spend(value.len()).map(|()| Some(value.to_owned())),
            None => {
                self.missed_names.borrow_mut().insert(escaped(name));
                Ok(None)
            }
        }
    }

    /// The variables that were used with no value and no default.
    pub(crate) fn missed_names(&self) -> Vec<String> {
        self.missed_names.borrow().iter().cloned().collect()
    }

    /// Counts `bytes` towards the limit on what the project's files expand to.
    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        self.expanded_bytes.set(self.expanded_bytes.get() + bytes as u64);
        if self.expanded_bytes.get() > MAX_EXPANDED_SIZE.as_u64() {
            let message = format!("the variables expand to over {MAX_EXPANDED_SIZE}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        Ok(())
    }

    pub(crate) fn interpolate(&self, text: &str) -> Result<String> {
        self.interpolate_at_depth(text, 0)
    }

    fn interpolate_at_depth(&self, mut text: &str, depth: usize) -> Result<String> {
        if depth > MAX_NESTING {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("`${{` can nest at most {MAX_NESTING} deep"),
            ));
        }
        let mut result = String::new();
        while let Some((before, after)) = text.split_once('$') {
            result += before;
            let (name, after_name) = split_name(after);
            text = if let Some(braced) = after.strip_prefix('{') {
                let (expression, rest) = split_at_closing_brace(braced)?;
                result += &self.evaluate(expression, depth)?;
                rest
            } else if !name.is_empty() {
                result += &self.evaluate(name, depth)?;
                after_name
            } else {
                result.push('$');
                after.strip_prefix('$').unwrap_or(after)
            };
        }
        Ok(result + text)
    }

    /// `expression` is what stands between the braces.
    fn evaluate(&self, expression: &str, depth: usize) -> Result<String> {
        let (name, modifier) = split_name(expression);
        let value = self.get(name);
        self.spend(value.map_or(0, str::len))?;
        let (value, operation) = match modifier.strip_prefix(':') {
            Some(operation) => (value.filter(|value| !value.is_empty()), operation),
            None => (value, modifier),
        };
        let word = || self.interpolate_at_depth(&operation[1..], depth + 1);
        match (operation.chars().next(), value) {
            _ if name.is_empty() || modifier == ":" => Err(malformed(expression)),
            (None | Some('-' | '?'), Some(value)) => Ok(value.to_owned()),
            (Some('-'), None) | (Some('+'), Some(_)) => word(),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => {
                let error = invalid(format!("the variable {name} is required: {}", escaped(&word()?)));
                Err(error.with_fix(format!("pass it with --env {name}, or set it in .env")))
            }
            (None, None) => {
                self.missed_names.borrow_mut().insert(name.to_owned());
                Ok(String::new())
            }
            _ => Err(malformed(expression)),
        }
    }
}

fn malformed(expression: &str) -> Error {
    let start: String = expression.chars().take(40).collect();
    invalid(format!("`${{{}}}` is malformed", escaped(&start))).with_fix("write $$ for a dollar sign")
}

/// The name at the start of `text`, which may be empty, and the rest.
fn split_name(text: &str) -> (&str, &str) {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return ("", text);
    }
    text.split_at(
        text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(text.len()),
    )
}

fn split_at_closing_brace(text: &str) -> Result<(&str, &str)> {
    let mut open_braces = 1_usize;
    for (index, brace) in text.match_indices(['{', '}']) {
        open_braces = if brace == "{" { open_braces + 1 } else { open_braces - 1 };
        if open_braces == 0 {
            return Ok((&text[..index], &text[index + 1..]));
        }
    }
    Err(invalid("a `${` has no `}`").with_fix("write $$ for a dollar sign"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_replaced() {
        let mut variables = Variables::default();
        variables.set("A", "a");
        variables.set("EMPTY", "");
        let text = "$A ${A}b $$A $1 $ ${NO:-${A:+set}} ${EMPTY-x}|${EMPTY:-{x}} ${NO+x}${A:?$UNUSED}$NO";
        assert_eq!(variables.interpolate(text).unwrap(), "a ab $A $1 $ set |{x} a");
        assert_eq!(variables.missed_names(), ["NO"]);
        for malformed in ["${", "${}", "${A:}", "${A/x}", "${A é}", "${EMPTY:?}"] {
            assert!(variables.interpolate(malformed).is_err(), "{malformed}");
        }
    }
}
