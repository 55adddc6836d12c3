//! Carries a tar between an async stream and a thread that blocks.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{GuestPath, Result, Streamed};
use tokio::sync::mpsc;

use crate::layers::{Changes, Dialect, layer_error};

const QUEUED_CHUNKS: usize = 8;
/// How much may follow a tar's end mark.
const MAX_PADDING_BYTES: u64 = 1 << 20;
/// Bounds the list of left-out paths, whose length the guest decides.
const MAX_LEFT_OUT: usize = 2000;

/// Gives the tar in `items` to `read` as it arrives. Also returns the paths that the tar leaves out.
pub(super) async fn receive<T: Send + 'static>(
    mut items: Streamed<LayerItem>,
    read: impl FnOnce(&mut dyn Read) -> io::Result<T> + Send + 'static,
) -> Result<(T, Vec<GuestPath>)> {
    let (sender, receiver) = mpsc::channel(QUEUED_CHUNKS);
    let forward = async move {
        let mut left_out = Vec::new();
        while let Some(item) = items.try_next().await? {
            match item {
                LayerItem::Data(data) => {
                    // Sending fails once the reader has stopped, and then the reader's result is what counts.
                    let Ok(()) = sender.send(data).await else { break };
                }
                LayerItem::LeftOut(path) if left_out.len() < MAX_LEFT_OUT => left_out.push(path),
                _ => {}
            }
        }
        Ok(left_out)
    };
    let reading = blocking(move || {
        let current = Bytes::new();
        let mut tar = ChannelReader { receiver, current };
        let value = read(&mut tar).map_err(layer_error)?;
        // The stream is read to its end, because an error after the end mark must still fail the call.
        io::copy(&mut tar.take(MAX_PADDING_BYTES), &mut io::sink()).ok();
        Ok(value)
    });
    let (left_out, value): (Result<_>, _) = tokio::join!(forward, reading);
    let left_out = left_out?;
    Ok((value?, left_out))
}

/// Streams `changes` as a tar. A stream that fails has sent data that must be discarded.
pub(super) fn send(changes: Changes, dialect: Dialect) -> Streamed<Bytes> {
    let (sender, mut receiver) = mpsc::channel(QUEUED_CHUNKS);
    let writing = tokio::spawn(blocking(move || {
        changes
            .write_tar(dialect, &mut ChannelWriter(sender))
            .map_err(layer_error)
    }));
    let outcome = async move {
        writing.await.map_err(|cause| layer_error(cause.into()))??;
        Ok(stream::empty())
    };
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
    chunks.chain(outcome.try_flatten_stream()).boxed()
}

struct ChannelReader {
    receiver: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for ChannelReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.receiver.blocking_recv() else {
                return Ok(0);
            };
            self.current = next;
        }
        (&mut self.current).reader().read(buffer)
    }
}

struct ChannelWriter(mpsc::Sender<Bytes>);

impl Write for ChannelWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(data));
        sent.map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
