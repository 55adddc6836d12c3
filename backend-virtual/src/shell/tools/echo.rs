//! `echo`, which gets earlier output to the caller before it adds more.
//!
//! Output waits in the interpreter's two pipes until its task yields, which a busy loop may never
//! do, and after a timeout only one of them is read.

use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, ExecResult, Result, async_trait};

use crate::shell::workplace::{Workplace, give_way};

pub(super) struct Echo(pub(super) Arc<Workplace>);

#[async_trait]
impl Builtin for Echo {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        // The interpreter is polled twice a turn, and it takes two turns to be sure that both pipes are read.
        for _ in 0..4 {
            give_way().await;
        }
        let is_flag = |word: &&String| {
            word.strip_prefix('-')
                .is_some_and(|rest| !rest.is_empty() && rest.chars().all(|c| "neE".contains(c)))
        };
        let (flags, words) = call.args.split_at(call.args.iter().take_while(is_flag).count());
        let (flags, mut text) = (flags.concat(), words.join(" "));
        let has_escapes = flags.rfind('e') > flags.rfind('E');
        if !flags.contains('n') {
            text.push('\n');
        }
        let output = if has_escapes {
            unescape(&text)
        } else {
            text.into_bytes()
        };
        self.0.hold(&output)?;
        Ok(ExecResult {
            stdout: output.into(),
            ..ExecResult::default()
        })
    }
}

fn unescape(mut text: &str) -> Vec<u8> {
    let mut output = Vec::new();
    while let Some((plain, rest)) = text.split_once('\\') {
        output.extend_from_slice(plain.as_bytes());
        let (letter, after) = (rest.bytes().next().unwrap_or(0), rest.get(1..).unwrap_or_default());
        let (radix, most) = match letter {
            b'0' => (8, 3),
            b'x' => (16, 2),
            b'u' => (16, 4),
            b'U' => (16, 8),
            _ => (16, 0),
        };
        let (digits, after) = after.split_at(after.chars().take(most).take_while(|c| c.is_digit(radix)).count());
        let named = br"abeEfnrtv\0"
            .iter()
            .zip(b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b\\\0")
            .find(|(name, _)| **name == letter);
        text = after;
        match (letter, u32::from_str_radix(digits, radix), named) {
            (b'c', ..) => return output,
            (b'u' | b'U', Ok(value), _) => {
                let c = char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER);
                output.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
            }
            (_, Ok(value), _) => output.push(value.to_le_bytes()[0]),
            (.., Some((_, byte))) => output.push(*byte),
            _ => {
                output.push(b'\\');
                text = rest;
            }
        }
    }
    output.extend_from_slice(text.as_bytes());
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_bashs() {
        assert_eq!(
            unescape(r"a\tb\\\0101\0\xff\u00e9\xz\q\é\"),
            b"a\tb\\A\0\xff\xc3\xa9\\xz\\q\\\xc3\xa9\\"
        );
        assert_eq!(unescape("kept\\c dropped\n"), b"kept");
    }
}
