//! Converts between bytes and the text that regular expressions and the bundled tools work on, without loss.

use std::borrow::Cow;
use std::collections::HashMap;

use super::names;

/// What a character is to a tool. A byte that is not a character becomes an escape, as in [`names`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Charset {
    /// The `C` locale: each byte is a character, and only ASCII has letters.
    Bytes,
    Utf8,
}

impl Charset {
    /// The charset of the locale that `env` selects. As on a plain Debian image, only `C` and `C.UTF-8` exist.
    pub(super) fn of(env: &HashMap<String, String>) -> Self {
        let mut locales = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .filter_map(|name| env.get(name));
        match locales.find(|locale| !locale.is_empty()).map(String::as_str) {
            Some("C.UTF-8" | "C.utf8" | "C.utf-8" | "C.UTF8") => Self::Utf8,
            _ => Self::Bytes,
        }
    }

    pub(super) fn decode(self, data: &[u8]) -> Cow<'_, str> {
        if data.is_ascii() {
            return String::from_utf8_lossy(data);
        }
        let mut text = String::with_capacity(data.len());
        for chunk in data.utf8_chunks() {
            for c in chunk.valid().chars() {
                if c.is_ascii() || (self == Self::Utf8 && names::unescape(c).is_none()) {
                    text.push(c);
                } else {
                    text.extend(c.encode_utf8(&mut [0; 4]).bytes().map(names::escape));
                }
            }
            text.extend(chunk.invalid().iter().copied().map(names::escape));
        }
        text.into()
    }

    /// Decodes a command's argument, which may hold the escapes of a file name.
    pub(super) fn decode_argument(self, argument: &str) -> String {
        self.decode(&names::to_bytes(argument)).into_owned()
    }
}

/// The inverse of [`Charset::decode`]. Whatever is not an escape stays as it is.
pub(super) fn encode(text: &[u8]) -> Cow<'_, [u8]> {
    if text.is_ascii() {
        return text.into();
    }
    let mut data = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        data.extend(names::to_bytes(chunk.valid()));
        data.extend_from_slice(chunk.invalid());
    }
    data.into()
}

/// The character that stands for `byte` in decoded text.
pub(super) fn char_of(byte: u8) -> char {
    if byte.is_ascii() {
        byte.into()
    } else {
        names::escape(byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_bytes_come_back() {
        let data = [&(0..=255).collect::<Vec<u8>>(), "é日\u{10fe80}".as_bytes()].concat();
        for charset in [Charset::Bytes, Charset::Utf8] {
            assert_eq!(encode(charset.decode(&data).as_bytes()), data);
        }
    }
}
