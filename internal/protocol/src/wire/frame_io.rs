//! Reads frames from a channel and writes them to it, with as little copying of large payloads as possible.

use std::io::IoSlice;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::frame::ZERO_COPY_THRESHOLD;
use super::{Decoder, Frame, Key, Sender, TransportError};

const MIN_READ_SIZE: usize = 4096;
/// The read buffer grows when it has less room than this.
const MIN_SPARE_CAPACITY: usize = 1024;

pub(super) struct FrameReader<R> {
    reader: R,
    decoder: Decoder,
    buffer: BytesMut,
    /// How much room to reserve. It grows while reads fill the buffer, so that an idle connection stays small.
    read_size: usize,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub(super) fn new(reader: R, decoder: Decoder) -> Self {
        Self {
            reader,
            decoder,
            buffer: BytesMut::new(),
            read_size: MIN_READ_SIZE,
        }
    }

    pub(super) async fn next(&mut self) -> Result<Frame, TransportError> {
        loop {
            if let Some(frame) = self.decoder.decode(&mut self.buffer)? {
                return Ok(frame);
            }
            // The decoder reserves the room for a large payload. Reserving more would copy the part that has arrived.
            let spare_capacity = self.buffer.capacity() - self.buffer.len();
            if self.buffer.len() < ZERO_COPY_THRESHOLD && spare_capacity < MIN_SPARE_CAPACITY {
                self.buffer.reserve(self.read_size);
            }
            match self.reader.read_buf(&mut self.buffer).await {
                Ok(0) | Err(_) => return Err(TransportError::Disconnected),
                Ok(length) => self.read_size = (length * 2).clamp(MIN_READ_SIZE, ZERO_COPY_THRESHOLD),
            }
        }
    }
}

/// A destination for frames: a byte channel, or a stream of another connection.
pub(super) trait FrameSink {
    async fn write_frames(&mut self, key: Key, frames: &[Frame]) -> Result<(), TransportError>;
}

/// Writes frames to a byte channel.
pub(super) struct FrameWriter<W>(pub(super) W);

impl<W: AsyncWrite + Unpin> FrameSink for FrameWriter<W> {
    async fn write_frames(&mut self, key: Key, frames: &[Frame]) -> Result<(), TransportError> {
        let headers: Vec<_> = frames.iter().map(|frame| frame.header(key)).collect();
        let parts = headers
            .iter()
            .zip(frames)
            .flat_map(|(header, frame)| [&header[..], &frame.payload]);
        let mut slices: Vec<_> = parts.filter(|part| !part.is_empty()).map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            match self.0.write_vectored(unsent).await {
                Ok(0) | Err(_) => return Err(TransportError::Disconnected),
                Ok(length) => IoSlice::advance_slices(&mut unsent, length),
            }
        }
        self.0.flush().await.map_err(|_| TransportError::Disconnected)
    }
}

/// Tunnels frames as the data of another connection's stream. Small frames are sent together.
impl FrameSink for &Sender {
    async fn write_frames(&mut self, key: Key, frames: &[Frame]) -> Result<(), TransportError> {
        let mut batch = BytesMut::new();
        for frame in frames {
            batch.extend_from_slice(&frame.header(key));
            if frame.payload.len() < ZERO_COPY_THRESHOLD {
                batch.extend_from_slice(&frame.payload);
            } else {
                self.data(batch.split().freeze()).await?;
                self.data(frame.payload.clone()).await?;
            }
        }
        self.data(batch.freeze()).await
    }
}
