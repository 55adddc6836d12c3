//! File names as the interpreter can handle them.
//!
//! It takes only UTF-8, and refuses control and invisible characters. Each byte of those is shown
//! to it as a private-use character, so that globs, `cp -r` and `rm -r` reach every file.

use std::path::{Component, Path};

const FIRST_STAND_IN: u32 = 0x10_FE00;

fn byte_behind(c: char) -> Option<u8> {
    u32::from(c).checked_sub(FIRST_STAND_IN)?.try_into().ok()
}

fn is_refused(c: char) -> bool {
    c.is_control()
        || matches!(u32::from(c), 0x180E | 0x200B..=0x200D | 0x202A..=0x202E | 0x2060 | 0x2066..=0x206F | 0xFEFF)
        || matches!(u32::from(c), 0xFFF9..=0xFFFB | 0xE_0000..=0xE_007F)
}

pub(super) fn to_text(name: &[u8]) -> String {
    let stand_in = |byte: &u8| char::from_u32(FIRST_STAND_IN + u32::from(*byte));
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_refused(c) || byte_behind(c).is_some() {
                text.extend(c.encode_utf8(&mut [0; 4]).as_bytes().iter().filter_map(stand_in));
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().iter().filter_map(stand_in));
    }
    text
}

pub(super) fn to_bytes(text: &str) -> Vec<u8> {
    let mut name = Vec::with_capacity(text.len());
    for c in text.chars() {
        // No name holds a slash or a NUL, so nothing stands in for them.
        match byte_behind(c).filter(|byte| !matches!(byte, b'/' | b'.' | 0)) {
            Some(byte) => name.push(byte),
            None => name.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    name
}

/// An absolute path of the interpreter's, whose separators are the host's.
pub(super) fn absolute(path: &Path) -> Vec<u8> {
    let names = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    let names: Vec<_> = names.map(|name| name.as_os_str().to_string_lossy()).collect();
    to_bytes(&format!("/{}", names.join("/")))
}

/// A command's argument as a path.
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
