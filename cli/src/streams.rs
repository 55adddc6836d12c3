//! This program's standard streams, which the parent may have left non-blocking.

use std::io;
use std::os::fd::AsFd;

use futures_util::{Stream, stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sandkit::Bytes;
use tokio::task::spawn_blocking;

pub(crate) async fn write(stream: impl AsFd + Send + 'static, data: Bytes) -> io::Result<()> {
    spawn_blocking(move || write_now(stream, &data)).await?
}

pub(crate) fn write_now(stream: impl AsFd, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        data = &data[patiently(&stream, PollFlags::OUT, || rustix::io::write(&stream, data))?..];
    }
    Ok(())
}

pub(crate) fn stdin_chunks() -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let read = || {
        let mut chunk = Vec::with_capacity(256 * 1024);
        let length = patiently(io::stdin(), PollFlags::IN, || {
            rustix::io::read(io::stdin(), rustix::buffer::spare_capacity(&mut chunk))
        })?;
        Ok((length > 0).then(|| (chunk.into(), ())))
    };
    stream::try_unfold((), move |()| async move { spawn_blocking(read).await? })
}

fn patiently(
    stream: impl AsFd,
    readiness: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) => poll(&mut [PollFd::new(&stream, readiness)], None).ok(),
            settled => return Ok(settled?),
        };
    }
}
