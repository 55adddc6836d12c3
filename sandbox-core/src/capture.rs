//! Collects a command's output in bounded memory.

use std::collections::VecDeque;

use futures_util::{Stream, StreamExt};

use crate::{ByteSize, Error, ErrorKind, Event, Output, Result};

/// Reads `events` to their exit, keeping at most `cap` of each stream.
pub(crate) async fn collect(mut events: impl Stream<Item = Result<Event>> + Unpin, cap: ByteSize) -> Result<Output> {
    let mut stdout = HeadAndTail::new(cap);
    let mut stderr = HeadAndTail::new(cap);
    while let Some(event) = events.next().await {
        match event? {
            Event::Stdout(data) => stdout.push(&data),
            Event::Stderr(data) => stderr.push(&data),
            Event::Skipped(bytes) => {
                let message = format!("{bytes} bytes of the command's output were lost");
                return Err(Error::new(ErrorKind::OutcomeUnknown, message));
            }
            Event::Exit(exit) => {
                return Ok(Output {
                    outcome: exit.outcome,
                    duration: exit.duration,
                    stdout_dropped: stdout.dropped,
                    stderr_dropped: stderr.dropped,
                    stdout: stdout.into_bytes(),
                    stderr: stderr.into_bytes(),
                });
            }
        }
    }
    Err(crate::events::missing_exit_error())
}

/// A collected stream before and after the place where `dropped` bytes are missing. With no gap, the first part is
/// empty.
pub(crate) fn split_at_gap(bytes: &[u8], dropped: u64) -> (&[u8], &[u8]) {
    bytes.split_at(if dropped == 0 { 0 } else { bytes.len() / 2 })
}

/// Keeps the start and the end of a stream, and counts the bytes dropped between them.
struct HeadAndTail {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_cap: usize,
    tail_cap: usize,
    dropped: u64,
}

impl HeadAndTail {
    fn new(cap: ByteSize) -> Self {
        let cap = usize::try_from(cap.as_u64()).unwrap_or(usize::MAX);
        Self {
            head: Vec::new(),
            tail: VecDeque::new(),
            head_cap: cap / 2,
            tail_cap: cap - cap / 2,
            dropped: 0,
        }
    }

    fn push(&mut self, data: &[u8]) {
        let (head, rest) = data.split_at(data.len().min(self.head_cap - self.head.len()));
        self.head.extend_from_slice(head);
        let kept = &rest[rest.len().saturating_sub(self.tail_cap)..];
        let displaced = (self.tail.len() + kept.len()).saturating_sub(self.tail_cap);
        self.tail.drain(..displaced);
        self.tail.extend(kept);
        self.dropped += (displaced + rest.len() - kept.len()) as u64;
    }

    fn into_bytes(mut self) -> Vec<u8> {
        self.head.extend_from_slice(self.tail.make_contiguous());
        self.head
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_does_not_depend_on_chunking() {
        let data: Vec<u8> = (0..=255).collect();
        for cap in [0_u8, 1, 7, 100, 255] {
            let head = usize::from(cap / 2);
            let tail = usize::from(cap - cap / 2);
            for chunk in [1, 3, 64, 256] {
                let mut capture = HeadAndTail::new(ByteSize::bytes(cap.into()));
                for part in data.chunks(chunk) {
                    capture.push(part);
                }
                assert_eq!(capture.dropped, 256 - u64::from(cap));
                assert_eq!(capture.into_bytes(), [&data[..head], &data[256 - tail..]].concat());
            }
        }
    }
}
