//! Reads and writes this program's standard streams, which the parent process may have left non-blocking.

use std::io;
use std::os::fd::AsFd;

use futures_util::{Stream, stream};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sandkit::Bytes;
use tokio::task::spawn_blocking;

const STDIN_CHUNK_SIZE: usize = 256 * 1024;

/// Writes all of `data` on a blocking thread.
pub(crate) async fn write(stream: impl AsFd + Send + 'static, data: Bytes) -> io::Result<()> {
    spawn_blocking(move || write_now(stream, &data)).await?
}

/// Writes all of `data`, blocking the current thread.
pub(crate) fn write_now(stream: impl AsFd, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let written = retry_when_ready(&stream, PollFlags::OUT, || rustix::io::write(&stream, data))?;
        data = &data[written..];
    }
    Ok(())
}

pub(crate) fn stdin_chunks() -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    stream::try_unfold((), |()| async {
        let chunk = spawn_blocking(read_stdin_chunk).await??;
        if chunk.is_empty() {
            Ok(None)
        } else {
            Ok(Some((chunk, ())))
        }
    })
}

/// Returns an empty chunk at the end of the input.
fn read_stdin_chunk() -> io::Result<Bytes> {
    let mut chunk = Vec::with_capacity(STDIN_CHUNK_SIZE);
    retry_when_ready(io::stdin(), PollFlags::IN, || {
        rustix::io::read(io::stdin(), spare_capacity(&mut chunk))
    })?;
    Ok(chunk.into())
}

/// Calls `attempt` again after each EAGAIN or EINTR, once `stream` has the given readiness.
fn retry_when_ready(
    stream: impl AsFd,
    readiness: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) => {
                // If the poll fails, the next attempt reports the cause.
                poll(&mut [PollFd::new(&stream, readiness)], None).ok();
            }
            result => return Ok(result?),
        }
    }
}
