//! The right side of `=~` in `[[ … ]]`, when it has expansions.
//!
//! The interpreter does not expand such a word if it also has quotes, and reads a variable's value in the syntax of the
//! `regex` crate. So [`split`] turns the word into the arguments of a hidden built-in, which [`join`]s their values.

use super::script::quote;

/// Starts an argument that is part of the regular expression.
const SYNTAX: char = 'r';
/// Starts an argument that was quoted, and so matches itself.
const QUOTED: char = 'q';

pub(super) struct Operand {
    /// The length of the word.
    pub(super) length: usize,
    /// Shell text with one argument for each piece of the word.
    pub(super) arguments: String,
}

/// Splits the word that `text` starts with. `None` if the word does not end on its line.
pub(super) fn split(text: &str) -> Option<Operand> {
    let mut operand = Operand {
        length: 0,
        arguments: String::new(),
    };
    let mut open_groups = 0;
    loop {
        let rest = &text[operand.length..];
        let piece = &rest[..piece_length(rest, 0)?];
        match piece {
            "\n" => return None,
            " " | "\t" | ")" | "&" | ";" if open_groups == 0 => return Some(operand),
            "(" => open_groups += 1,
            ")" => open_groups -= 1,
            _ => {}
        }
        operand.length += piece.len();
        operand.arguments += &if piece.starts_with(['"', '\'', '\\']) || piece.starts_with("$'") {
            format!(" {QUOTED}{piece}")
        } else if piece.starts_with('$') && piece.len() > 1 {
            format!(" {SYNTAX}\"{piece}\"")
        } else {
            format!(" {SYNTAX}{}", quote(piece))
        };
    }
}

pub(super) fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The length of the quoted string, expansion, escape or other character that `text` starts with.
fn piece_length(text: &str, depth: usize) -> Option<usize> {
    const MAX_DEPTH: usize = 16;
    let mut chars = text.chars();
    let (mut length, closer) = match (chars.next().filter(|_| depth < MAX_DEPTH)?, chars.next()) {
        ('\\', Some(escaped)) => return Some(1 + escaped.len_utf8()),
        ('\'', _) => return Some(2 + text[1..].find('\'')?),
        ('$', Some('\'')) => return Some(3 + text[2..].find('\'')?),
        ('"', _) => (1, '"'),
        ('$', Some('{')) => (2, '}'),
        ('$', Some('(')) => (2, ')'),
        ('(', _) if depth > 0 => (1, ')'),
        ('$', Some('0'..='9' | '?' | '#' | '*' | '@')) => return Some(2),
        ('$', _) => return Some(1 + text[1..].find(|c| !is_in_name(c))?),
        (other, _) => return Some(other.len_utf8()),
    };
    while !text[length..].starts_with(closer) {
        let rest = &text[length..];
        let is_plain = closer == '"' && (rest.starts_with(['\'', '(']) || rest.starts_with("$'"));
        length += if is_plain {
            1
        } else {
            piece_length(rest, depth + 1).filter(|_| !rest.starts_with('\n'))?
        };
    }
    Some(length + 1)
}

/// The POSIX regular expression that the expanded arguments of [`split`] stand for.
pub(super) fn join(arguments: &[String]) -> String {
    let mut regex = String::new();
    // Where the open bracket expression starts. A backslash is not special in one.
    let mut bracket: Option<usize> = None;
    for argument in arguments {
        let is_quoted = argument.starts_with(QUOTED);
        for c in argument.chars().skip(1) {
            match bracket.map(|start| &regex[start..]) {
                Some("[" | "[^") => {}
                Some(_) if c == ']' && !is_quoted && !regex.ends_with(':') => bracket = None,
                None if is_quoted && r"\.[]{}()*+?^$|".contains(c) => regex.push('\\'),
                None if c == '[' && !regex.ends_with('\\') => bracket = Some(regex.len()),
                _ => {}
            }
            regex.push(c);
        }
    }
    regex
}
