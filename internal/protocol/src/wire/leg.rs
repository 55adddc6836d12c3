//! One byte stream over a series of connections, its *legs*. Saving a machine cuts any that is open.
//!
//! A leg carries chunks, each after its 4-byte length. Each side ends with an empty one, so nothing is lost.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::MAX_DATA;

/// Copies both ways until `leave` is ready or the other side leaves. Any other end is an error.
pub async fn carry_leg(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    leave: impl Future<Output = ()>,
) -> io::Result<()> {
    let ((mut from_stream, mut to_stream), other_left) = (tokio::io::split(stream), Notify::new());
    let outward = async {
        let (mut leave, mut chunk) = (std::pin::pin!(leave), Vec::with_capacity(4 + MAX_DATA));
        loop {
            chunk.clear();
            chunk.extend([0; 4]);
            let length = tokio::select! {
                biased;
                () = &mut leave => break,
                () = other_left.notified() => break,
                read = from_stream.read_buf(&mut chunk) => read?,
            };
            let length = u32::try_from(length)
                .ok()
                .filter(|length| *length > 0)
                .ok_or(io::ErrorKind::BrokenPipe)?;
            chunk[..4].copy_from_slice(&length.to_be_bytes());
            writer.write_all(&chunk).await?;
        }
        writer.write_u32(0).await
    };
    let inward = async {
        let mut reader = tokio::io::BufReader::with_capacity(MAX_DATA, reader);
        while let length @ 1.. = reader.read_u32().await? {
            tokio::io::copy_buf(&mut (&mut reader).take(length.into()), &mut to_stream).await?;
        }
        other_left.notify_one();
        Ok(())
    };
    tokio::try_join!(outward, inward).map(drop)
}
