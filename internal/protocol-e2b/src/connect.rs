//! The Connect RPC protocol, in JSON and uncompressed.
//!
//! A streaming call is a sequence of frames: one byte of flags, a big-endian `u32` length, and that much JSON.

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

/// The content type of a streaming call.
pub const STREAM_TYPE: &str = "application/connect+json";
/// The longest message that a client or a server reads, in bytes.
pub const MAX_MESSAGE: usize = 8 << 20;

const HEADER_BYTES: usize = 5;
const END_FLAG: u8 = 2;

/// A failed call. `code` is one of Connect's error codes, such as `not_found`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RpcError {
    pub code: String,
    #[serde(default)]
    pub message: String,
}

/// The message in the last frame of a streaming response.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<RpcError>,
}

/// A message with no fields.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Empty {}

/// One frame of a stream, with its JSON not yet parsed.
pub enum Frame {
    Message(Bytes),
    /// Holds an [`EndOfStream`].
    End(Bytes),
}

/// Shows only the size, since a message may hold a command, its input or its output.
impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Message(json) => write!(f, "Message({} bytes)", json.len()),
            Self::End(json) => write!(f, "End({} bytes)", json.len()),
        }
    }
}

/// Encodes a frame that holds `message`.
pub fn message(message: &impl Serialize) -> Bytes {
    encode_frame(0, message)
}

/// Encodes the last frame of a response.
pub fn end(error: Option<RpcError>) -> Bytes {
    encode_frame(END_FLAG, &EndOfStream { error })
}

fn encode_frame(flags: u8, message: &impl Serialize) -> Bytes {
    let mut bytes = vec![flags, 0, 0, 0, 0];
    // Serialising fails only for a map whose keys are not strings, and no message has one.
    serde_json::to_writer(&mut bytes, message).ok();
    let length = u32::try_from(bytes.len() - HEADER_BYTES).unwrap_or(u32::MAX);
    bytes[1..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    bytes.into()
}

/// Takes the first frame out of `received`, or returns `None` until all of that frame has arrived.
///
/// # Errors
///
/// A message for the user, if the frame has unknown flags or is longer than [`MAX_MESSAGE`].
pub fn take_frame(received: &mut BytesMut) -> Result<Option<Frame>, String> {
    let Some(&[flags, ref length @ ..]) = received.first_chunk::<HEADER_BYTES>() else {
        return Ok(None);
    };
    let length = u32::from_be_bytes(*length) as usize;
    if flags & !END_FLAG != 0 {
        return Err(format!(
            "a frame is compressed, or is no frame: its flags are {flags:#04x}"
        ));
    }
    if length > MAX_MESSAGE {
        return Err(format!("a message of {length} bytes is over the limit of 8MiB"));
    }
    if received.len() < HEADER_BYTES + length {
        return Ok(None);
    }
    received.advance(HEADER_BYTES);
    let body = received.split_to(length).freeze();
    Ok(Some(if flags == END_FLAG {
        Frame::End(body)
    } else {
        Frame::Message(body)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_the_same_for_any_chunk_size() {
        let stream = [message(&"text"), end(None)].concat();
        for chunk_size in 1..=stream.len() {
            let mut received = BytesMut::new();
            let mut frames = Vec::new();
            for chunk in stream.chunks(chunk_size) {
                received.extend_from_slice(chunk);
                while let Some(frame) = take_frame(&mut received).unwrap() {
                    frames.push(frame);
                }
            }
            let [Frame::Message(first), Frame::End(last)] = &frames[..] else {
                panic!("{frames:?} from chunks of {chunk_size}");
            };
            assert_eq!(first, r#""text""#);
            assert_eq!(last, "{}");
        }
    }

    #[test]
    fn a_compressed_or_huge_frame_is_refused_from_its_header() {
        for header in [b"\x01\0\0\0\x02", b"\0\xff\0\0\0"] {
            assert!(take_frame(&mut BytesMut::from(&header[..])).is_err());
        }
    }
}
