//! Splits a guest's output into lines that are safe to print.

use super::escaped;

/// A longer line is given out in pieces.
const MAX_LINE_BYTES: usize = 4096;

/// Collects output that arrives in chunks, and gives out each line that is not empty, [`escaped`].
#[derive(Debug, Default)]
pub struct PrintableLines {
    unfinished_line: Vec<u8>,
}

impl PrintableLines {
    /// Adds `data`, and returns the lines that `data` completes.
    pub fn push(&mut self, data: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for &byte in data {
            let is_line_end = matches!(byte, b'\n' | b'\r');
            if is_line_end || self.unfinished_line.len() == MAX_LINE_BYTES {
                lines.extend(self.finish_line());
            }
            if !is_line_end {
                self.unfinished_line.push(byte);
            }
        }
        lines
    }

    /// Returns the line that has begun, if any.
    pub fn finish_line(&mut self) -> Option<String> {
        let line = std::mem::take(&mut self.unfinished_line);
        (!line.is_empty()).then(|| escaped(&String::from_utf8_lossy(&line).replace('\t', "    ")))
    }
}
