//! Frames: `key (16) | stream (4) | kind (1) | length (4) | payload`, with big-endian numbers.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::TransportError;

/// The largest payload, except that of a request.
pub const MAX_DATA: usize = 256 * 1024;
/// The largest request: a 2 MiB command line in which JSON escapes every byte.
pub(super) const MAX_REQUEST: usize = 16 << 20;
/// From this size on, a payload is passed along and not copied.
pub(super) const ZERO_COPY_THRESHOLD: usize = MAX_DATA / 8;
const HEADER_SIZE: usize = 25;

/// A sandbox's secret. Every frame carries it, so bytes that a workload manages to put on the
/// channel are never taken for a request or a reply.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Key(pub [u8; 16]);

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key(..)")
    }
}

/// What a frame means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// First in each direction: the lowest and highest version spoken.
    Hello = 1,
    /// Opens a stream with a request.
    Open,
    /// A message on a stream.
    Message,
    /// Bytes of a file, of stdin or of stdout.
    Data,
    /// Bytes of stderr.
    Stderr,
    /// The sender has no more for this stream.
    End,
    /// The sender has left this stream.
    Close,
    /// Lets the other side send this many more bytes on a stream.
    Credit,
    /// The client checks that the agent is alive, and the agent echoes the frame.
    Ping,
}

impl FrameKind {
    /// Every kind.
    pub const ALL: [Self; 9] = [
        Self::Hello,
        Self::Open,
        Self::Message,
        Self::Data,
        Self::Stderr,
        Self::End,
        Self::Close,
        Self::Credit,
        Self::Ping,
    ];
}

/// The unit in which everything travels on the channel.
#[derive(Clone, PartialEq, Eq)]
pub struct Frame {
    /// The stream, or 0 for the connection.
    pub stream: u32,
    /// The type of frame.
    pub kind: FrameKind,
    /// The bytes after the header.
    pub payload: Bytes,
}

/// Hides the payload.
impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Frame")
            .field("stream", &self.stream)
            .field("kind", &self.kind)
            .field("length", &self.payload.len())
            .finish()
    }
}

impl Frame {
    /// A frame of `kind` on `stream`.
    pub fn new(stream: u32, kind: FrameKind, payload: impl Into<Bytes>) -> Self {
        Self {
            stream,
            kind,
            payload: payload.into(),
        }
    }

    /// The bytes that go before the payload.
    pub fn header(&self, key: Key) -> [u8; HEADER_SIZE] {
        let mut header = [0; HEADER_SIZE];
        let mut rest = &mut header[..];
        rest.put_slice(&key.0);
        rest.put_u32(self.stream);
        rest.put_u8(self.kind as u8);
        rest.put_u32(self.payload.len().try_into().unwrap_or(u32::MAX));
        header
    }
}

/// Splits a byte stream into frames. It validates each header before waiting for the payload.
#[derive(Debug)]
pub struct Decoder {
    key: Key,
    max_request: usize,
}

impl Decoder {
    /// The agent's decoder, which reads what a client sends.
    pub fn for_agent(key: Key) -> Self {
        Self {
            key,
            max_request: MAX_REQUEST,
        }
    }

    /// The client's decoder, which reads what an agent sends.
    pub fn for_client(key: Key) -> Self {
        Self {
            key,
            max_request: MAX_DATA,
        }
    }

    /// Takes the next whole frame from `buffer`.
    pub fn decode(&self, buffer: &mut BytesMut) -> Result<Option<Frame>, TransportError> {
        let Some(mut header) = buffer.get(..HEADER_SIZE) else {
            return Ok(None);
        };
        // The key is compared as one integer, so that the timing reveals nothing about it.
        if header.get_u128() != u128::from_be_bytes(self.key.0) {
            return Err(TransportError::ProtocolViolation(
                "it sent bytes that are not a frame of this sandbox".into(),
            ));
        }
        let stream = header.get_u32();
        let code = header.get_u8();
        let length = header.get_u32() as usize;
        let kind = FrameKind::ALL.into_iter().find(|kind| *kind as u8 == code);
        let kind =
            kind.ok_or_else(|| TransportError::ProtocolViolation(format!("it sent a frame of unknown kind {code}")))?;
        let limit = if kind == FrameKind::Open {
            self.max_request
        } else {
            MAX_DATA
        };
        if length > limit {
            return Err(TransportError::ProtocolViolation(format!(
                "it sent a frame of {length} bytes, over the limit of {limit}"
            )));
        }
        let missing = (HEADER_SIZE + length).saturating_sub(buffer.len());
        if missing > 0 {
            if buffer.capacity() - buffer.len() < missing {
                // Includes room for the next header, which says how much room the next payload needs.
                buffer.reserve(missing + HEADER_SIZE);
            }
            return Ok(None);
        }
        buffer.advance(HEADER_SIZE);
        let payload = buffer.split_to(length);
        // A small payload that waits in a queue must not pin the whole read buffer.
        let payload = if length < ZERO_COPY_THRESHOLD {
            Bytes::copy_from_slice(&payload)
        } else {
            payload.freeze()
        };
        Ok(Some(Frame { stream, kind, payload }))
    }
}
