//! Frames: `key (16) | stream (4) | kind (1) | length (4) | payload`, with big-endian numbers.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::Fault;

/// The largest payload, except that of a request.
pub const MAX_DATA: usize = 256 * 1024;
/// The largest request: a 1 MiB command, at JSON's worst.
pub(super) const MAX_REQUEST: usize = 8 << 20;
/// From this size on, a payload is passed along and not copied.
pub(super) const LARGE: usize = MAX_DATA / 8;
const HEADER: usize = 25;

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
pub enum Kind {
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
    /// The host asks for a sign of life, and the agent gives one.
    Ping,
}

impl Kind {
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

/// One unit on the channel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    /// The stream, or 0 for the connection.
    pub stream: u32,
    /// What it means.
    pub kind: Kind,
    /// Its content.
    pub payload: Bytes,
}

impl Frame {
    /// A frame of `kind` on `stream`.
    pub fn new(stream: u32, kind: Kind, payload: impl Into<Bytes>) -> Self {
        Self {
            stream,
            kind,
            payload: payload.into(),
        }
    }

    /// The bytes that go before the payload.
    pub fn header(&self, key: Key) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        let mut rest = &mut header[..];
        rest.put_slice(&key.0);
        rest.put_u32(self.stream);
        rest.put_u8(self.kind as u8);
        rest.put_u32(self.payload.len().try_into().unwrap_or(u32::MAX));
        header
    }
}

/// Cuts frames from a byte stream. It judges each header before waiting for its payload.
#[derive(Debug)]
pub struct Decoder {
    key: Key,
    max_request: usize,
}

impl Decoder {
    /// Reads what a host sends.
    pub fn for_agent(key: Key) -> Self {
        Self {
            key,
            max_request: MAX_REQUEST,
        }
    }

    /// Reads what an agent sends.
    pub fn for_host(key: Key) -> Self {
        Self {
            key,
            max_request: MAX_DATA,
        }
    }

    /// Takes the next whole frame from `buffer`.
    pub fn decode(&self, buffer: &mut BytesMut) -> Result<Option<Frame>, Fault> {
        let Some(mut header) = buffer.get(..HEADER) else {
            return Ok(None);
        };
        // One comparison of the whole key, so that its timing tells nothing.
        if header.get_u128() != u128::from_be_bytes(self.key.0) {
            return Err(Fault::Breach(
                "it sent bytes that are not a frame of this sandbox".into(),
            ));
        }
        let (stream, code, length) = (header.get_u32(), header.get_u8(), header.get_u32() as usize);
        let kind = Kind::ALL.into_iter().find(|kind| *kind as u8 == code);
        let kind = kind.ok_or_else(|| Fault::Breach(format!("it sent a frame of unknown kind {code}")))?;
        let limit = if kind == Kind::Open { self.max_request } else { MAX_DATA };
        if length > limit {
            return Err(Fault::Breach(format!(
                "it sent a frame of {length} bytes, over the limit of {limit}"
            )));
        }
        if let Some(missing) = (HEADER + length)
            .checked_sub(buffer.len())
            .filter(|missing| *missing > 0)
        {
            if buffer.capacity() - buffer.len() < missing {
                // With the next header, which says how much room the next payload needs.
                buffer.reserve(missing + HEADER);
            }
            return Ok(None);
        }
        buffer.advance(HEADER);
        let payload = buffer.split_to(length);
        // A small payload that waits in a queue must not pin the whole read buffer.
        let payload = if length < LARGE {
            Bytes::copy_from_slice(&payload)
        } else {
            payload.freeze()
        };
        Ok(Some(Frame { stream, kind, payload }))
    }
}
