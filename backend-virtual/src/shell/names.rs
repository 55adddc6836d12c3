//! Converts file names between the tree's bytes and the interpreter's text.
//!
//! The interpreter takes only UTF-8, and refuses control and invisible characters. Each byte that it would refuse is
//! escaped as a private-use character, so that globs, `cp -r` and `rm -r` reach every file.

use std::path::{Component, Path};

/// The byte `b` is escaped as the code point `ESCAPE_BASE + b`.
const ESCAPE_BASE: u32 = 0x10_FE00;

pub(super) fn escape(byte: u8) -> char {
    char::from_u32(ESCAPE_BASE + u32::from(byte)).unwrap_or(char::REPLACEMENT_CHARACTER)
}

/// The byte that `c` escapes, if `c` is an escape.
pub(super) fn unescape(c: char) -> Option<u8> {
    u32::from(c).checked_sub(ESCAPE_BASE)?.try_into().ok()
}

/// Whether the interpreter refuses `c` in a path: control, zero-width, bidirectional and tag characters.
fn is_refused(c: char) -> bool {
    c.is_control()
        || matches!(u32::from(c), 0x180E | 0x200B..=0x200D | 0x202A..=0x202E | 0x2060 | 0x2066..=0x206F | 0xFEFF)
        || matches!(u32::from(c), 0xFFF9..=0xFFFB | 0xE_0000..=0xE_007F)
}

pub(super) fn to_text(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_refused(c) || unescape(c).is_some() {
                text.extend(c.encode_utf8(&mut [0; 4]).bytes().map(escape));
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().iter().copied().map(escape));
    }
    text
}

pub(super) fn to_bytes(text: &str) -> Vec<u8> {
    if text.is_ascii() {
        return text.into();
    }
    let mut name = Vec::with_capacity(text.len());
    for c in text.chars() {
        // `to_text` never escapes `/`, `.` or NUL. Unescaping those would let one name become a path, such as `../x`.
        match unescape(c).filter(|byte| !matches!(byte, b'/' | b'.' | 0)) {
            Some(byte) => name.push(byte),
            None => name.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    name
}

/// Converts an absolute path from the interpreter, which uses the host's separator, to a path in the tree.
pub(super) fn absolute(path: &Path) -> Vec<u8> {
    let names = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    let names: Vec<_> = names.map(|name| name.as_os_str().to_string_lossy()).collect();
    to_bytes(&format!("/{}", names.join("/")))
}

/// Converts a command's argument, which may be relative to `cwd`, to a path in the tree.
pub(super) fn resolve(cwd: &Path, argument: &str) -> Vec<u8> {
    if argument.starts_with('/') {
        to_bytes(argument)
    } else {
        [absolute(cwd), to_bytes(argument)].join(&b'/')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_comes_back() {
        for name in [&b"plain"[..], b"a\nb\xff", "日本\u{200b}\u{10fe41}".as_bytes()] {
            assert!(!to_text(name).contains(is_refused));
            assert_eq!(to_bytes(&to_text(name)), name);
        }
    }
}
