//! The command `s`.

use super::script::{Piece, Substitution};
use crate::shell::tools::call::{Call, Result};
use crate::shell::tools::pattern::{Groups, Pattern};

/// The text after the substitution, or `None` if nothing was replaced.
pub(super) fn apply(
    call: &Call<'_>,
    substitution: &Substitution,
    pattern: &Pattern,
    text: &str,
) -> Result<Option<String>> {
    let mut result = String::new();
    let mut copied = 0;
    let mut start = 0;
    let mut previous_end = None;
    let mut count = 0;
    while start <= text.len()
        && let Some((found, groups)) = pattern.find(text, start)?
    {
        start = found.end;
        if found.is_empty() {
            start += text[start..].chars().next().map_or(1, char::len_utf8);
            if previous_end == Some(found.end) {
                continue;
            }
        }
        previous_end = Some(found.end);
        count += 1;
        if count >= substitution.first {
            result += &text[copied..found.start];
            expand(call, &substitution.replacement, text, &groups, &mut result)?;
            copied = found.end;
            if !substitution.is_global {
                break;
            }
        }
    }
    Ok((count >= substitution.first).then(|| result + &text[copied..]))
}

fn expand(call: &Call<'_>, replacement: &[Piece], text: &str, groups: &Groups, result: &mut String) -> Result {
    let mut lasting_case = 'E';
    let mut next_case = None;
    for piece in replacement {
        let mut buffer = [0; 4];
        let addition = match piece {
            Piece::Text(c) => &*c.encode_utf8(&mut buffer),
            Piece::Group(group) => groups.get(*group).cloned().flatten().map_or("", |range| &text[range]),
            Piece::Case(letter) if letter.is_lowercase() => {
                next_case = Some(*letter);
                continue;
            }
            Piece::Case(letter) => {
                lasting_case = *letter;
                continue;
            }
        };
        call.require_room(result.len() + addition.len())?;
        for c in addition.chars() {
            match next_case.take().unwrap_or(lasting_case) {
                'U' | 'u' => result.extend(c.to_uppercase()),
                'L' | 'l' => result.extend(c.to_lowercase()),
                _ => result.push(c),
            }
        }
    }
    Ok(())
}
