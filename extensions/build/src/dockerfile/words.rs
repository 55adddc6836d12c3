//! Splits an instruction's arguments into words. Quotes and escapes stay in, for the expansion to remove.

use sandkit_core::Result;
use serde_json::Value;

use super::invalid;

/// The first word of `text`, and what follows the white space after it.
pub(crate) fn split_first(text: &str, escape: char) -> (&str, &str) {
    let text = text.trim_start();
    let mut open_quote = None;
    let mut chars = text.char_indices();
    while let Some((index, c)) = chars.next() {
        match open_quote {
            None if c.is_ascii_whitespace() => return (&text[..index], text[index..].trim_start()),
            None if c == '"' || c == '\'' => open_quote = Some(c),
            Some(quote) if c == quote => open_quote = None,
            None | Some('"') if c == escape => drop(chars.next()),
            _ => {}
        }
    }
    (text, "")
}

pub(crate) fn split(mut text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    while !text.trim_start().is_empty() {
        let (word, rest) = split_first(text, escape);
        words.push(word);
        text = rest;
    }
    words
}

/// The strings of a JSON array. `None` if `text` is no such array, and so is in the shell form.
pub(super) fn json_array(text: &str) -> Result<Option<Vec<String>>> {
    let Ok(values) = serde_json::from_str::<Vec<Value>>(text) else {
        return Ok(None);
    };
    let strings: Option<_> = values.iter().map(|value| value.as_str().map(str::to_owned)).collect();
    strings
        .map(Some)
        .ok_or_else(|| invalid("a JSON array can hold only strings"))
}
