//! The Connect protocol, in JSON and uncompressed.

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

pub const STREAM_TYPE: &str = "application/connect+json";
/// The longest message that either side reads.
pub const MAX_MESSAGE: usize = 8 << 20;

const HEADER: usize = 5;
const END_FLAG: u8 = 2;

/// A failed call. `code` is such as `not_found`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RpcError {
    pub code: String,
    #[serde(default)]
    pub message: String,
}

/// The last frame of a reply.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<RpcError>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Empty {}

#[derive(Debug)]
pub enum Frame {
    Message(Bytes),
    End(Bytes),
}

pub fn message(message: &impl Serialize) -> Bytes {
    frame(0, message)
}

pub fn end(error: Option<RpcError>) -> Bytes {
    frame(END_FLAG, &EndOfStream { error })
}

fn frame(flags: u8, message: &impl Serialize) -> Bytes {
    let mut bytes = vec![flags, 0, 0, 0, 0];
    // These messages have only text for keys, so none fails.
    serde_json::to_writer(&mut bytes, message).ok();
    let length = u32::try_from(bytes.len() - HEADER).unwrap_or(u32::MAX);
    bytes[1..HEADER].copy_from_slice(&length.to_be_bytes());
    bytes.into()
}

/// Takes the first frame out of `received` if it is whole. The error says what is wrong with it.
pub fn take_frame(received: &mut BytesMut) -> Result<Option<Frame>, String> {
    let Some(&[flags, a, b, c, d]) = received.first_chunk() else {
        return Ok(None);
    };
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if flags & !END_FLAG != 0 {
        return Err(format!(
            "a frame is compressed, or is no frame: its flags are {flags:#04x}"
        ));
    }
    if length > MAX_MESSAGE {
        return Err(format!("a message of {length} bytes is over the limit of 8MiB"));
    }
    if received.len() < HEADER + length {
        return Ok(None);
    }
    received.advance(HEADER);
    let body = received.split_to(length).freeze();
    Ok(Some(if flags == END_FLAG {
        Frame::End(body)
    } else {
        Frame::Message(body)
    }))
}
