//! Carries one byte stream over a series of connections that are each closed in an orderly way.
//!
//! Saving a VM breaks any open vsock connection, so the keeper closes its connection first and opens another
//! afterwards. A connection carries chunks, each after its 4-byte length. Each side ends with an empty chunk, so no
//! byte is lost. For connections that break without warning, see [`ResumableStream`](super::ResumableStream).

use std::io;
use std::pin::pin;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::Notify;

use super::MAX_DATA;

const LENGTH_SIZE: usize = size_of::<u32>();

/// Copies both ways between `stream` and one connection, until `close` is ready or the peer closes.
///
/// # Errors
/// Any end other than an exchange of empty chunks, including the end of `stream`.
pub async fn copy_chunked(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    close: impl Future<Output = ()>,
) -> io::Result<()> {
    let (mut from_stream, mut to_stream) = tokio::io::split(stream);
    let peer_closed = Notify::new();
    let send_chunks = async {
        let mut close = pin!(close);
        let mut chunk = Vec::with_capacity(LENGTH_SIZE + MAX_DATA);
        loop {
            chunk.clear();
            chunk.extend([0; LENGTH_SIZE]);
            let length = tokio::select! {
                biased;
                () = &mut close => break,
                () = peer_closed.notified() => break,
                read = from_stream.read_buf(&mut chunk) => read?,
            };
            let Ok(length @ 1..) = u32::try_from(length) else {
                return Err(io::Error::from(io::ErrorKind::BrokenPipe));
            };
            chunk[..LENGTH_SIZE].copy_from_slice(&length.to_be_bytes());
            writer.write_all(&chunk).await?;
        }
        writer.write_u32(0).await
    };
    let receive_chunks = async {
        let mut reader = BufReader::with_capacity(MAX_DATA, reader);
        while let length @ 1.. = reader.read_u32().await? {
            let mut chunk = (&mut reader).take(length.into());
            tokio::io::copy_buf(&mut chunk, &mut to_stream).await?;
        }
        peer_closed.notify_one();
        Ok(())
    };
    tokio::try_join!(send_chunks, receive_chunks).map(drop)
}
