//! The agent's protocol: many streams over one byte channel.
//!
//! The host opens a stream with a [`Request`], and both sides then send [`Item`]s on it. Each
//! stream has its own flow control, so a stalled reader stalls nothing else. Neither side trusts
//! the other: sizes are capped, and any breach ends the connection with a [`Fault`].

mod connection;
mod frame;
mod framing;
mod leg;
mod message;
mod raw;
mod splice;
mod stream;
mod tether;

pub use connection::{Connection, Incoming};
pub use frame::{Decoder, Frame, Key, Kind, MAX_DATA};
pub use leg::carry_leg;
pub use message::*;
pub use raw::Raw;
pub use splice::splice;
pub use stream::{Item, Receiver, Sender};
pub use tether::{Parting, Tether};

/// The protocol versions that this build speaks. A connection uses the highest that both do.
pub const VERSIONS: std::ops::RangeInclusive<u8> = 1..=1;

/// Why a stream or its whole connection can carry no more.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The other side closed this stream.
    #[error("the call was closed by the other side")]
    StreamClosed,
    /// The channel ended.
    #[error("the channel to the sandbox closed")]
    Disconnected,
    /// The other side has stopped answering.
    #[error("the sandbox has not answered for {} s", connection::SILENCE_LIMIT.as_secs())]
    Silent,
    /// A message of ours does not fit in a frame.
    #[error("the message is too large to send")]
    TooLarge,
    /// The other side broke the protocol.
    #[error("{0}")]
    Breach(String),
}
