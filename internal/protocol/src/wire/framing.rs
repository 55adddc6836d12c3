//! Moves frames on and off a channel, copying large payloads as little as can be.

use std::io::IoSlice;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::frame::LARGE;
use super::{Decoder, Fault, Frame, Key, Sender};

const LEAST_READ: usize = 4096;

pub(super) struct FrameReader<R> {
    reader: R,
    decoder: Decoder,
    buffer: BytesMut,
    /// Grows while reads fill it, so that an idle connection stays small.
    read_size: usize,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub(super) fn new(reader: R, decoder: Decoder) -> Self {
        Self {
            reader,
            decoder,
            buffer: BytesMut::new(),
            read_size: LEAST_READ,
        }
    }

    pub(super) async fn next(&mut self) -> Result<Frame, Fault> {
        loop {
            if let Some(frame) = self.decoder.decode(&mut self.buffer)? {
                return Ok(frame);
            }
            // The decoder makes the room for a large payload, and more would move what has come of it.
            if self.buffer.len() < LARGE && self.buffer.capacity() - self.buffer.len() < 1024 {
                self.buffer.reserve(self.read_size);
            }
            match self.reader.read_buf(&mut self.buffer).await {
                Ok(0) | Err(_) => return Err(Fault::Disconnected),
                Ok(length) => self.read_size = (length * 2).clamp(LEAST_READ, LARGE),
            }
        }
    }
}

/// Where frames go.
pub(super) trait Outlet {
    async fn put(&mut self, key: Key, frames: &[Frame]) -> Result<(), Fault>;
}

pub(super) struct Written<W>(pub(super) W);

impl<W: AsyncWrite + Unpin> Outlet for Written<W> {
    async fn put(&mut self, key: Key, frames: &[Frame]) -> Result<(), Fault> {
        let headers: Vec<_> = frames.iter().map(|frame| frame.header(key)).collect();
        let parts = headers
            .iter()
            .zip(frames)
            .flat_map(|(header, frame)| [&header[..], &frame.payload]);
        let mut slices: Vec<_> = parts.filter(|part| !part.is_empty()).map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            match self.0.write_vectored(unsent).await {
                Ok(0) | Err(_) => return Err(Fault::Disconnected),
                Ok(length) => IoSlice::advance_slices(&mut unsent, length),
            }
        }
        self.0.flush().await.map_err(|_| Fault::Disconnected)
    }
}

impl Outlet for &Sender {
    async fn put(&mut self, key: Key, frames: &[Frame]) -> Result<(), Fault> {
        let mut small = BytesMut::new();
        for frame in frames {
            small.extend_from_slice(&frame.header(key));
            if frame.payload.len() < LARGE {
                small.extend_from_slice(&frame.payload);
            } else {
                self.data(small.split().freeze()).await?;
                self.data(frame.payload.clone()).await?;
            }
        }
        self.data(small.freeze()).await
    }
}
