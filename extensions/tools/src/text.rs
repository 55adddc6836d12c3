//! Puts output and errors into words for a model.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::Regex;
use sandkit_core::{Error, ErrorKind};
pub(crate) use sandkit_find::text::{count, is_binary, line};

pub(crate) fn omission_marker(bytes: u64) -> String {
    format!("\n[... {bytes} bytes left out ...]\n")
}

/// Shortens `text` to `cap` bytes, keeping its head and its tail.
pub(crate) fn truncate_middle(text: String, cap: usize) -> String {
    if text.len() <= cap {
        return text;
    }
    let half = (cap - omission_marker(text.len() as u64).len()) / 2;
    let head = text.floor_char_boundary(half);
    let tail = text.ceil_char_boundary(text.len() - half);
    format!(
        "{}{}{}",
        &text[..head],
        omission_marker((tail - head) as u64),
        &text[tail..]
    )
}

/// A program's output without its colours, cursor moves and NUL bytes.
pub(crate) fn strip_escapes(output: &[u8]) -> String {
    static ANSI_ESCAPES: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"(?-u)\x1b\[[0-9;?]*[ -/]*[@-~]").ok());
    let plain = ANSI_ESCAPES
        .as_ref()
        .map_or(Cow::Borrowed(output), |codes| codes.replace_all(output, &b""[..]));
    String::from_utf8_lossy(&plain).replace('\0', "\u{fffd}")
}

pub(crate) fn explain_error(error: &Error) -> String {
    let path_prefix = error.path().map(|path| format!("{path}: ")).unwrap_or_default();
    // An error with an operation comes from the core or a backend, and its fix is for a programmer or an operator.
    // Only a tool's own fix is written for the model.
    let tool_fix = if error.operation().is_none() { error.fix() } else { None };
    let advice = match error.kind() {
        ErrorKind::Gone => "nothing more can be done in this sandbox; tell the user, who can start a new one",
        ErrorKind::Stopped => "the sandbox is stopped; tell the user",
        ErrorKind::Paused => "the operator has paused the sandbox; wait, or tell the user",
        _ if error.denial().is_some() => {
            "the operator does not allow this; do not work around the rule, and tell the user"
        }
        _ if tool_fix.is_some() => tool_fix.unwrap_or_default(),
        ErrorKind::NotFound | ErrorKind::NotAFolder => "check the path with `list_files`",
        ErrorKind::IsAFolder => "name a file in it; `list_files` shows them",
        ErrorKind::PermissionDenied | ErrorKind::ReadOnly => {
            "use a path in the work folder or in /tmp, or check its mode"
        }
        ErrorKind::StorageFull => "delete files that you no longer need",
        ErrorKind::LimitExceeded => "use less at once, or put large content in a file",
        ErrorKind::OutcomeUnknown | ErrorKind::OutputLost => "it may have taken effect, so check before you repeat it",
        _ if error.is_retry_safe() => "it had no effect, so call it again",
        ErrorKind::InvalidInput => "correct the arguments",
        _ => "another way, or tell the user",
    };
    format!("Error: {path_prefix}{}\nWhat to try: {advice}", error.message())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capped_text_keeps_both_ends_and_whole_characters() {
        let text = truncate_middle(format!("first{}last", "é".repeat(5000)), 4096);
        assert!(
            text.len() <= 4096 && text.starts_with("firsté") && text.ends_with("élast"),
            "{text}"
        );
        let kept = text.matches('é').count() * 2;
        assert!(
            text.contains(&format!("[... {} bytes left out ...]", 10_000 - kept)),
            "{text}"
        );
    }

    #[test]
    fn colours_are_dropped() {
        assert_eq!(strip_escapes(b"\x1b[1;31mred\x1b[0m \xff\0"), "red \u{fffd}\u{fffd}");
    }
}
