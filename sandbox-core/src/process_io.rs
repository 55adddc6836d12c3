//! A process's standard input and output as Tokio's `AsyncWrite` and `AsyncRead`.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinHandle;

use crate::internal::append_to_tail;
use crate::{Error, ErrorKind, Event, Events, Exit, Process, Result};

/// The most that one write copies and sends.
const MAX_WRITE_BYTES: usize = 256 * 1024;

impl Process {
    /// The standard input that [`Command::open_stdin`](crate::Command::open_stdin) kept open, as an [`AsyncWrite`].
    ///
    /// ```
    /// # use sandkit_core::*;
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    /// # async fn example(sandbox: Sandbox) -> Result<(), Box<dyn std::error::Error>> {
    /// let sort = sandbox.start(Command::new("sort").open_stdin()).await?;
    /// let mut stdin = sort.stdin();
    /// stdin.write_all(b"b\na\n").await?;
    /// stdin.shutdown().await?;
    ///
    /// let mut sorted = String::new();
    /// sort.stdout().read_to_string(&mut sorted).await?;
    /// # Ok(()) }
    /// ```
    pub fn stdin(&self) -> StdinWriter {
        StdinWriter {
            process: self.clone(),
            in_flight: None,
            is_shut_down: false,
        }
    }

    /// Like [`output`](Self::output), as an [`AsyncRead`] of standard output.
    pub fn stdout(&self) -> StdoutReader {
        self.output().into_stdout()
    }
}

impl Events {
    /// Reads the rest of standard output as an [`AsyncRead`].
    pub fn into_stdout(self) -> StdoutReader {
        StdoutReader {
            events: self,
            unread: Bytes::new(),
            stderr_tail: Vec::new(),
            exit: None,
        }
    }
}

/// Writes to a process's standard input. `shutdown` closes the input, and dropping the writer does not.
///
/// A write is sent in the background, so its failure is reported by the next write, `flush` or `shutdown`. The
/// `io::Error` holds sandkit's [`Error`], and is `BrokenPipe` if the process no longer reads its input.
#[derive(Debug)]
pub struct StdinWriter {
    process: Process,
    in_flight: Option<JoinHandle<Result<()>>>,
    is_shut_down: bool,
}

impl AsyncWrite for StdinWriter {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let length = data.len().min(MAX_WRITE_BYTES);
        let chunk = Bytes::copy_from_slice(&data[..length]);
        let process = self.process.clone();
        // A task sends the data even if the caller goes on to wait for an answer without flushing.
        self.in_flight = Some(tokio::spawn(async move { process.write(chunk).await }));
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(task) = &mut self.in_flight else {
            return Poll::Ready(Ok(()));
        };
        let joined = ready!(task.poll_unpin(cx));
        self.in_flight = None;
        Poll::Ready(joined?.map_err(into_io_error))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            ready!(self.as_mut().poll_flush(cx))?;
            let process = self.process.clone();
            self.in_flight = Some(tokio::spawn(async move { process.close_stdin().await }));
            self.is_shut_down = true;
        }
        self.poll_flush(cx)
    }
}

/// Reads a command's standard output, which ends when the command does, whatever its outcome.
///
/// An `io::Error` holds sandkit's [`Error`]. Output that was dropped from the process's log is such an error, of the
/// kind [`OutputLost`](ErrorKind::OutputLost).
pub struct StdoutReader {
    events: Events,
    unread: Bytes,
    stderr_tail: Vec<u8>,
    exit: Option<Exit>,
}

impl StdoutReader {
    /// How the command ended, once a read has reached the end.
    pub fn exit(&self) -> Option<&Exit> {
        self.exit.as_ref()
    }

    /// The last 4 KiB of standard error that the reads have passed.
    pub fn stderr_tail(&self) -> &[u8] {
        &self.stderr_tail
    }
}

impl AsyncBufRead for StdoutReader {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let reader = self.get_mut();
        while reader.unread.is_empty() {
            let Some(event) = ready!(reader.events.poll_next_unpin(cx)) else {
                break;
            };
            match event.map_err(into_io_error)? {
                Event::Stdout(data) => reader.unread = data,
                Event::Stderr(data) => append_to_tail(&mut reader.stderr_tail, &data),
                Event::Exit(exit) => reader.exit = Some(exit),
                Event::Skipped(bytes) => {
                    let message = format!("{bytes} bytes were dropped from the process's log before they were read");
                    return Poll::Ready(Err(into_io_error(Error::new(ErrorKind::OutputLost, message))));
                }
            }
        }
        Poll::Ready(Ok(&reader.unread))
    }

    fn consume(mut self: Pin<&mut Self>, amount: usize) {
        let amount = amount.min(self.unread.len());
        self.unread.advance(amount);
    }
}

impl AsyncRead for StdoutReader {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let available = ready!(self.as_mut().poll_fill_buf(cx))?;
        let length = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..length]);
        self.consume(length);
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for StdoutReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StdoutReader")
            .field("events", &self.events)
            .finish_non_exhaustive()
    }
}

fn into_io_error(error: Error) -> io::Error {
    match error.kind() {
        ErrorKind::StdinClosed => io::Error::new(io::ErrorKind::BrokenPipe, error),
        _ => io::Error::other(error),
    }
}
