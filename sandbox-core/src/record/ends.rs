//! Reads a record's first and last entries, without the rest of the file. Everything here blocks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use super::Entry;
use super::store::{MAX_LINE_BYTES, parse_line};
use crate::{Error, ErrorKind, Result};

/// How many damaged lines may precede the first entry.
const MAX_DAMAGED_FIRST_LINES: usize = 8;
const BLOCK_BYTES: u64 = 8 * 1024;

/// Opens a record for reading.
pub(super) fn open(path: &Path) -> io::Result<File> {
    // Opening a FIFO would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path)
}

/// The first entry of a record that has just been opened.
pub(super) fn first_entry(file: &File) -> Result<Entry> {
    let mut reader = BufReader::new(file);
    for _ in 0..=MAX_DAMAGED_FIRST_LINES {
        let mut line = Vec::new();
        let read = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.map_err(|cause| Error::io("cannot read the record", cause))?;
        if let Some(entry) = parse_line(&line)? {
            return Ok(entry);
        }
    }
    Err(Error::new(
        ErrorKind::InvalidData,
        "the record starts with no valid entry",
    ))
}

/// Reads a record's entries from the last to the first. It skips damaged lines.
pub(super) struct ReverseReader<'a> {
    file: &'a File,
    /// The length of the part of the file that precedes `buffer`.
    unread: u64,
    /// Where reading stops.
    floor: u64,
    buffer: Vec<u8>,
}

impl<'a> ReverseReader<'a> {
    /// A reader of at most the last `max_bytes` of `file`.
    pub(super) fn new(file: &'a File, max_bytes: u64) -> io::Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self {
            file,
            unread: size,
            floor: size.saturating_sub(max_bytes),
            buffer: Vec::new(),
        })
    }

    /// The previous entry whose line has one of `words`. The other lines are not parsed, which is far quicker.
    pub(super) fn previous_with(&mut self, words: &[&str]) -> io::Result<Option<Entry>> {
        while let Some(line) = self.previous_line()? {
            let is_wanted = str::from_utf8(&line).is_ok_and(|line| words.iter().any(|word| line.contains(word)));
            if is_wanted && let Ok(Some(entry)) = parse_line(&line) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn previous_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(line_end) = self.buffer.iter().rposition(|&byte| byte == b'\n') {
                return Ok(Some(self.buffer.split_off(line_end)));
            }
            if self.unread == self.floor {
                return Ok((!self.buffer.is_empty()).then(|| std::mem::take(&mut self.buffer)));
            }
            if self.buffer.len() as u64 > MAX_LINE_BYTES {
                self.buffer.clear();
            }
            self.read_previous_block()?;
        }
    }

    fn read_previous_block(&mut self) -> io::Result<()> {
        // The blocks double within a long line, so that the line is not copied once for each block.
        let length = BLOCK_BYTES.max(self.buffer.len() as u64).min(self.unread - self.floor);
        self.unread -= length;
        self.file.seek(SeekFrom::Start(self.unread))?;
        let mut block = Vec::with_capacity(usize::try_from(length).unwrap_or_default());
        self.file.take(length).read_to_end(&mut block)?;
        block.append(&mut self.buffer);
        self.buffer = block;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::record::Activity;

    #[test]
    fn lines_of_any_length_come_back_in_reverse_past_damage() {
        let lengths = [1, 9000, 2, 70_000, 8100, 3];
        let mut file = tempfile::tempfile().unwrap();
        for length in lengths {
            let entry = Entry::now(Activity::refused("h".repeat(length), 1, String::new()));
            write!(file, "{}\r\n{{\"refused\n", serde_json::json!(entry)).unwrap();
        }
        let mut reader = ReverseReader::new(&file, u64::MAX).unwrap();
        let mut found = Vec::new();
        while let Some(entry) = reader.previous_with(&["refused"]).unwrap() {
            if let Activity::Refused { host, .. } = entry.activity {
                found.insert(0, host.len());
            }
        }
        assert_eq!(found, lengths);
    }
}
