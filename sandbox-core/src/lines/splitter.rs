//! Splits one stream of bytes into lines of bounded length.

use bytes::{Buf, BytesMut};

use super::Line;

/// The longest encoding of a character in UTF-8.
const MAX_CHARACTER_BYTES: usize = 4;

/// Holds the bytes that belong to no finished line yet.
#[derive(Default)]
pub(super) struct Splitter {
    pending: BytesMut,
    /// How many of the pending bytes are known not to be LF, so that small chunks are not searched again.
    searched: usize,
}

impl Splitter {
    pub(super) fn push(&mut self, data: &[u8]) {
        self.pending.extend_from_slice(data);
    }

    /// Takes the next finished line, or the next piece of a line that is longer than `max_bytes`.
    pub(super) fn next_line(&mut self, max_bytes: usize) -> Option<Line> {
        let max_bytes = max_bytes.max(MAX_CHARACTER_BYTES);
        let window = &self.pending[..self.pending.len().min(max_bytes.saturating_add(b"\r\n".len()))];
        let start = self.searched.min(window.len());
        let newline = window[start..].iter().position(|byte| *byte == b'\n');
        let end = newline.map_or(window.len(), |index| start + index);
        // A CR at the end is part of the line ending, or may turn out to be.
        let length = end - usize::from(window[..end].ends_with(b"\r"));
        if length > max_bytes {
            return Some(self.take_piece(max_bytes));
        }
        if newline.is_none() {
            self.searched = end;
            return None;
        }
        Some(Line::whole(self.take(length, end + 1)))
    }

    /// Takes what is left when no more data will follow. `make_line` says whether that is the whole of its line.
    pub(super) fn next_remainder(&mut self, max_bytes: usize, make_line: fn(Vec<u8>) -> Line) -> Option<Line> {
        let max_bytes = max_bytes.max(MAX_CHARACTER_BYTES);
        match self.pending.len() {
            0 => None,
            length if length > max_bytes => Some(self.take_piece(max_bytes)),
            length => Some(make_line(self.take(length, length))),
        }
    }

    /// Takes the most that fits in `max_bytes` and ends between two characters.
    fn take_piece(&mut self, max_bytes: usize) -> Line {
        let is_continuation_byte = |index: usize| self.pending[index] & 0b1100_0000 == 0b1000_0000;
        let mut candidates = (max_bytes + 1 - MAX_CHARACTER_BYTES..=max_bytes).rev();
        let length = candidates
            .find(|index| !is_continuation_byte(*index))
            .unwrap_or(max_bytes);
        Line::cut(self.take(length, length))
    }

    /// Returns the first `length` bytes, and removes the first `consumed`.
    fn take(&mut self, length: usize, consumed: usize) -> Vec<u8> {
        let bytes = self.pending[..length].to_vec();
        self.pending.advance(consumed);
        self.searched = 0;
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn split(data: &[u8], chunk_bytes: usize, max_bytes: usize) -> Vec<Line> {
        let mut splitter = Splitter::default();
        let mut lines = Vec::new();
        for chunk in data.chunks(chunk_bytes) {
            splitter.push(chunk);
            lines.extend(std::iter::from_fn(|| splitter.next_line(max_bytes)));
            assert!(splitter.pending.len() <= max_bytes + 1);
        }
        lines.extend(std::iter::from_fn(|| splitter.next_remainder(max_bytes, Line::whole)));
        lines
    }

    proptest! {
        #[test]
        fn the_pieces_join_into_the_lines_of_std(text in "[aé€😀\r\n]{0,60}", chunk in 1..9_usize, max in 4..12_usize) {
            let pieces = split(text.as_bytes(), chunk, max);
            assert_eq!(pieces, split(text.as_bytes(), usize::MAX, max));
            let mut lines = vec![String::new()];
            for piece in &pieces {
                assert!(piece.as_bytes().len() <= max);
                lines.last_mut().unwrap().push_str(str::from_utf8(piece.as_bytes()).unwrap());
                if !piece.is_cut() {
                    lines.push(String::new());
                }
            }
            assert_eq!(lines.pop().unwrap(), "");
            assert_eq!(lines, Vec::from_iter(text.lines()));
        }
    }

    #[test]
    fn a_line_at_the_limit_is_whole_and_binary_data_is_cut_at_the_limit() {
        assert_eq!(split(b"abcd\r\n", 1, 4), [Line::whole(b"abcd".into())]);
        assert_eq!(
            split(&[0x80; 6], 1, 4),
            [Line::cut(vec![0x80; 4]), Line::whole(vec![0x80; 2])]
        );
    }
}
