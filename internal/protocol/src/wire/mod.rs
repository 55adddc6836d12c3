//! The agent's protocol: many streams over one byte channel.
//!
//! The client opens a stream with a [`Request`], and both sides then send [`Item`]s on it. Each
//! stream has its own flow control, so a stalled reader stalls nothing else. Neither side trusts
//! the other: sizes are capped, and any violation ends the connection with a [`TransportError`].
//!
//! From the top down, `request` and `message` define what is said, `stream` adds flow control, `connection`
//! multiplexes the streams, and `frame_io` and `frame` put frames on the channel. Below a connection, `splice`,
//! `chunked` and `resumable` carry the channel itself where one socket is not enough.

mod byte_string;
mod chunked;
mod connection;
mod failure;
mod frame;
mod frame_io;
mod message;
mod request;
mod resumable;
mod splice;
mod stream;

pub use byte_string::ByteString;
pub use chunked::copy_chunked;
pub use connection::{Connection, Incoming};
pub use failure::{Failure, FailureKind};
pub use frame::{Decoder, Frame, FrameKind, Key, MAX_DATA};
pub use message::{ChangeKind, Entry, EntryKind, Exit, Message, Outcome};
pub use request::{
    CaptureSource, CheckpointSupport, EgressListener, Exec, FileCall, MAX_CHECKPOINT_HOLD, MAX_CLIENT_SILENCE,
    OverlayPart, ProcessCall, ProxySettings, Request, RestartPolicy, Scan, WindowSize,
};
pub use resumable::{Disconnect, ResumableStream};
pub use splice::splice;
pub use stream::{Item, Receiver, Sender};

/// The protocol versions that this build speaks. The handshake fails unless the two sides' ranges overlap.
pub const VERSIONS: std::ops::RangeInclusive<u8> = 1..=1;

/// Why a stream or its whole connection can carry no more.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// The other side closed this stream.
    #[error("the call was closed by the other side")]
    StreamClosed,
    /// The channel ended.
    #[error("the channel to the sandbox closed")]
    Disconnected,
    /// The agent has stopped answering pings.
    #[error("the sandbox has not answered for {} s", connection::UNRESPONSIVE_AFTER.as_secs())]
    Unresponsive,
    /// An outgoing request or message does not fit in a frame.
    #[error("the message is too large to send")]
    TooLarge,
    /// The other side broke the protocol, as this text describes.
    #[error("{0}")]
    ProtocolViolation(String),
}
