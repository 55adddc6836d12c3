//! Adapts one stream of the channel to `AsyncRead` and `AsyncWrite`.
//!
//! Unlike a call, such a stream does not keep its sandbox alive.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use sandkit_protocol::wire::{Item, MAX_DATA, Receiver, Sender, TransportError};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::StreamReader;

pub(crate) struct ByteStream {
    reader: StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>,
    sender: Sender,
    /// A write that waits for the other side to have room.
    sending: Option<BoxFuture<'static, Result<(), TransportError>>>,
    is_shut_down: bool,
}

impl ByteStream {
    pub(crate) fn new(sender: Sender, receiver: Receiver) -> Self {
        // Dropping the receiver would close both directions, so `chunks` never finishes. It reports a
        // half-close as `UnexpectedEof`, which `poll_read` turns back into an ordinary end of file.
        let chunks = stream::unfold((receiver, false), async |(mut receiver, has_ended)| {
            let item = if has_ended {
                Ok(Item::End)
            } else {
                receiver.next().await
            };
            let chunk = match item {
                Ok(Item::Data(data)) => Ok(data),
                Ok(Item::End) => Err(io::ErrorKind::UnexpectedEof.into()),
                _ => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
            };
            let has_ended = chunk
                .as_ref()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof);
            Some((chunk, (receiver, has_ended)))
        });
        Self {
            reader: StreamReader::new(chunks.boxed()),
            sender,
            sending: None,
            is_shut_down: false,
        }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.reader).poll_read(cx, buffer)) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let length = data.len().min(MAX_DATA);
        let sender = self.sender.clone();
        let data = Bytes::copy_from_slice(&data[..length]);
        self.sending = Some(async move { sender.data(data).await }.boxed());
        // Starts the send. If it has to wait, the next write or flush finishes it.
        let _started = self.poll_flush(cx)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else {
            return Poll::Ready(Ok(()));
        };
        let sent = ready!(sending.poll_unpin(cx));
        self.sending = None;
        Poll::Ready(sent.map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if !std::mem::replace(&mut self.is_shut_down, true) {
            let sender = self.sender.clone();
            self.sending = Some(async move { sender.end().await }.boxed());
        }
        self.poll_flush(cx)
    }
}
