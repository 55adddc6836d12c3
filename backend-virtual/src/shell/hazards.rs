//! Detects shell text that the interpreter would silently get wrong, or crash on.
//!
//! The detectors scan the text without parsing it, so they also see into the strings given to `eval` and `sh -c`.

pub(super) const REDIRECTED_SHELL: &str =
    "the virtual backend cannot redirect stdout or stderr with `exec`; redirect a group: { COMMANDS; } >FILE 2>&1";
const MAX_KEYWORDS: usize = 500;
pub(super) const TOO_MANY_KEYWORDS: &str =
    "the command reached a limit of the virtual backend: `time` and `!` may be chained 500 times";
/// The most words that the interpreter makes of one brace expansion.
pub(super) const MAX_BRACE_WORDS: u64 = 10_000;
/// The interpreter also stops a brace expansion when the number of words times the number of brace groups reaches
/// this.
const MAX_BRACE_WORK: u64 = 100_000;

/// Splits shell text roughly into words, at whitespace, quotes and operators.
fn words(script: &str) -> impl Iterator<Item = &str> {
    script.split(|c: char| c.is_whitespace() || "'\";|&<>()`".contains(c))
}

/// Whether `text` has something like `exec >log` or `exec 2>&1`, after which the interpreter would lose output.
pub(super) fn redirects_the_shell(text: &str) -> bool {
    let redirects_output = |word: &str| word.trim_start_matches(['1', '2', '&']).starts_with('>');
    text.split("exec ").skip(1).any(|rest| {
        let command = rest.split([';', '\n']).next().unwrap_or_default();
        command
            .split(' ')
            .take_while(|word| word.is_empty() || word.contains(['<', '>']))
            .any(redirects_output)
    })
}

/// Whether `text` has more than [`MAX_KEYWORDS`] of `time` and `!` in a row. The interpreter recurses for each, with
/// no limit.
pub(super) fn chains_too_many_keywords(text: &str) -> bool {
    // A cheap filter first: in a chain that is too long, one of the two keywords makes up more than half.
    let is_frequent = |word| text.matches(word).nth(MAX_KEYWORDS / 2).is_some();
    let mut chain = 0;
    let mut previous = "";
    let is_too_long = |word| {
        match word {
            "time" | "!" => chain += 1,
            _ if word.starts_with('-') || previous.starts_with('-') => {}
            _ => chain = 0,
        }
        previous = word;
        chain > MAX_KEYWORDS
    };
    (is_frequent("time") || is_frequent("!")) && text.split_whitespace().any(is_too_long)
}

/// The first word with a brace expansion that the interpreter would truncate or leave unexpanded.
pub(super) fn large_braces(script: &str) -> Option<&str> {
    words(script).find(|word| {
        let groups = word
            .split('{')
            .skip(1)
            .filter_map(|rest| Some(group_size(rest.split_once('}')?.0)));
        let (count, depth) = groups
            .filter(|size| *size > 1)
            .fold((1_u64, 0), |(count, depth), size| {
                (count.saturating_mul(size), depth + 1)
            });
        count > MAX_BRACE_WORDS || count * depth >= MAX_BRACE_WORK
    })
}

/// The bytes that the escapes in a `$'…'` give, if they are not UTF-8. The interpreter takes each for a character.
pub(super) fn quoted_stray_bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for quoted in text.split("$'").skip(1) {
        for escape in quoted
            .split('\'')
            .next()
            .unwrap_or_default()
            .replace(r"\\", " ")
            .split('\\')
            .skip(1)
        {
            let (digits, radix) = escape
                .strip_prefix('x')
                .map_or((escape.get(..3), 8), |hex| (hex.get(..2), 16));
            bytes.extend(digits.and_then(|digits| u8::from_str_radix(digits, radix).ok()));
            bytes.extend((escape.len() != 3).then_some(b' '));
        }
        bytes.push(b' ');
    }
    let strays: std::collections::BTreeSet<u8> =
        bytes.utf8_chunks().flat_map(|chunk| chunk.invalid()).copied().collect();
    strays.into_iter().collect()
}

/// How many words one brace group gives. `group` is the text between the braces, such as `1..9..2` or `a,b`.
fn group_size(group: &str) -> u64 {
    let bounds: Vec<_> = group.splitn(4, "..").collect();
    let value = |bound: &str| match bound.as_bytes() {
        [letter] if letter.is_ascii_alphabetic() => Some(i64::from(*letter)),
        _ => bound.parse().ok(),
    };
    let range = |first, last, step| {
        Some((value(first)?.abs_diff(value(last)?) / value(step)?.unsigned_abs().max(1)).saturating_add(1))
    };
    let in_range = match bounds[..] {
        [first, last] => range(first, last, "1"),
        [first, last, step] => range(first, last, step),
        _ => None,
    };
    in_range.unwrap_or_else(|| group.split(',').count() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirection_of_the_shells_own_output_is_found() {
        for fine in ["exec 3>file", "exec cat >file", "exec <file; echo >file"] {
            assert!(!redirects_the_shell(fine), "{fine}");
        }
        for lossy in ["exec >log", "a; exec 3>&1 2> log", "exec  &>log"] {
            assert!(redirects_the_shell(lossy), "{lossy}");
        }
    }

    #[test]
    fn only_what_would_be_cut_is_found() {
        for fine in [
            "echo {1..10000} {a..z}{0..99}",
            "echo {0..1000000..1000}",
            &r#"{"a":1,"b":2},"#.repeat(50),
        ] {
            assert_eq!(large_braces(fine), None);
        }
        for large in ["{0..10000}", "x{1..100}/{1..100}{a,b}", &"{a,b}".repeat(13)] {
            assert_eq!(large_braces(&format!("eval 'echo {large}'")), Some(large));
        }
    }
}
