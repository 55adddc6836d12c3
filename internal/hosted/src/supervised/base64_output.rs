//! Decodes a script's stdout on a service that carries only text, where `base64_output.pl` prints lines of base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use futures_util::StreamExt;
use sandkit_core::{Result, Streamed};

use super::frames::malformed;
use super::transport::ProgramEvent;

const MAX_LINE_BYTES: usize = 1 << 20;

pub(super) fn decode(events: Streamed<ProgramEvent>) -> Streamed<ProgramEvent> {
    let mut decoder = LineDecoder::default();
    let decoded = events.map(move |event| match event? {
        ProgramEvent::Stdout(text) => decoder.push(&text).map(ProgramEvent::Stdout),
        other => Ok(other),
    });
    decoded.boxed()
}

#[derive(Default)]
struct LineDecoder {
    /// The start of a line whose newline has not yet arrived.
    buffer: Vec<u8>,
}

impl LineDecoder {
    /// Takes more text, and returns the bytes of the lines that it completes.
    fn push(&mut self, text: &[u8]) -> Result<Bytes> {
        let text_start = self.buffer.len();
        self.buffer.extend_from_slice(text);
        let mut decoded = Vec::new();
        let mut line_start = 0;
        for newline in memchr::memchr_iter(b'\n', text) {
            let line_end = text_start + newline;
            BASE64_STANDARD_NO_PAD
                .decode_vec(&self.buffer[line_start..line_end], &mut decoded)
                .map_err(|_| malformed())?;
            line_start = line_end + 1;
        }
        self.buffer.drain(..line_start);
        if self.buffer.len() > MAX_LINE_BYTES {
            return Err(malformed());
        }
        Ok(decoded.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_the_same_for_any_chunk_size() {
        let text = b"AP8\nYQ\nYmNk\n";
        for chunk_size in 1..=text.len() {
            let mut decoder = LineDecoder::default();
            let chunks = text.chunks(chunk_size);
            let decoded: Vec<u8> = chunks.flat_map(|chunk| decoder.push(chunk).unwrap()).collect();
            assert_eq!(decoded, b"\0\xffabcd", "chunks of {chunk_size}");
        }
    }

    #[test]
    fn a_line_that_is_not_base64_or_is_too_long_is_malformed() {
        assert!(LineDecoder::default().push(b"not base64\n").is_err());
        assert!(LineDecoder::default().push(&vec![b'A'; MAX_LINE_BYTES + 1]).is_err());
    }
}
