//! Puts the lines of files into words for a model.

const MAX_LINE_BYTES: usize = 2000;
/// How far into a file git looks for a NUL byte.
const BINARY_CHECK_BYTES: usize = 8000;

/// One line of a file, without its ending, and cut short if it is very long.
pub fn line(bytes: &[u8]) -> String {
    let bytes = without_ending(bytes);
    let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_LINE_BYTES)]);
    if bytes.len() > MAX_LINE_BYTES {
        format!("{} [... the line goes on ...]", shown.trim_end_matches('\u{fffd}'))
    } else {
        shown.into()
    }
}

pub(crate) fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Whether a file that starts with these bytes is binary, by git's rule.
pub fn is_binary(start: &[u8]) -> bool {
    start[..start.len().min(BINARY_CHECK_BYTES)].contains(&0)
}

/// Such as "1 file" or "2 files".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As many whole lines as fit in an answer.
pub(crate) struct LineBuffer {
    pub(crate) text: String,
    max_bytes: usize,
}

impl LineBuffer {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self {
            text: String::new(),
            max_bytes,
        }
    }

    /// Adds `line`, and returns whether it fitted.
    pub(crate) fn push(&mut self, line: &str) -> bool {
        let fits = self.text.is_empty() || self.text.len() + line.len() < self.max_bytes;
        if fits {
            self.text.extend([line, "\n"]);
        }
        fits
    }
}
