//! An `echo` that lets earlier output reach the caller before it adds more.
//!
//! Output waits in the interpreter's stdout and stderr pipes until its task yields, which a busy loop may never do.
//! After a timeout, only one of the two pipes is still read.

use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, ExecResult, Result, async_trait};

use crate::shell::charset::encode;
use crate::shell::context::{ShellContext, yield_turn};

/// The interpreter is polled twice in each turn of its task, and it takes two turns to be sure that both pipes are read.
const YIELDS_TO_FLUSH: usize = 4;

pub(super) struct Echo {
    pub(super) shell: Arc<ShellContext>,
}

#[async_trait]
impl Builtin for Echo {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        for _ in 0..YIELDS_TO_FLUSH {
            yield_turn().await;
        }
        self.shell.adopt_umask(&call);
        let is_flag = |word: &&String| {
            word.strip_prefix('-')
                .is_some_and(|rest| !rest.is_empty() && rest.chars().all(|c| "neE".contains(c)))
        };
        let (flags, words) = call.args.split_at(call.args.iter().take_while(is_flag).count());
        let flags = flags.concat();
        let mut text = words.join(" ");
        let has_escapes = if flags.contains(['e', 'E']) {
            flags.rfind('e') > flags.rfind('E')
        } else {
            call.variables.get("SHOPT_xpg_echo").is_some_and(|value| value == "1")
        };
        if !flags.contains('n') {
            text.push('\n');
        }
        let output = if has_escapes {
            unescape(&text)
        } else {
            text.into_bytes()
        };
        // A word may hold a file's name.
        let output = encode(&output).into_owned();
        self.shell.charge_memory(&output)?;
        Ok(ExecResult {
            stdout: output.into(),
            ..ExecResult::default()
        })
    }
}

/// Expands backslash escapes as bash's `echo -e` does.
fn unescape(mut text: &str) -> Vec<u8> {
    let mut output = Vec::new();
    while let Some((literal, rest)) = text.split_once('\\') {
        output.extend_from_slice(literal.as_bytes());
        let letter = rest.bytes().next().unwrap_or(0);
        let after = rest.get(1..).unwrap_or_default();
        let (radix, max_digits) = match letter {
            b'0' => (8, 3),
            b'x' => (16, 2),
            b'u' => (16, 4),
            b'U' => (16, 8),
            _ => (16, 0),
        };
        let (digits, after) = after.split_at(after.chars().take(max_digits).take_while(|c| c.is_digit(radix)).count());

        text = after;
        match (letter, u32::from_str_radix(digits, radix), escaped_byte(letter)) {
            (b'c', ..) => return output,
            (b'u' | b'U', Ok(value), _) => {
                let c = char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER);
                output.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
            }
            (_, Ok(value), _) => output.push(value.to_le_bytes()[0]),
            (.., Some(byte)) => output.push(byte),
            _ => {
                output.push(b'\\');
                text = rest;
            }
        }
    }
    output.extend_from_slice(text.as_bytes());
    output
}

/// The byte that a backslash and `letter` stand for, with no digits after them.
fn escaped_byte(letter: u8) -> Option<u8> {
    Some(match letter {
        b'a' => 0x07,
        b'b' => 0x08,
        b'e' | b'E' => 0x1b,
        b'f' => 0x0c,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'v' => 0x0b,
        b'\\' => b'\\',
        b'0' => 0,
        _ => return None,
    })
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
