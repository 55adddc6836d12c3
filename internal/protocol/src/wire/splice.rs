//! Carries a whole byte stream over one stream of a connection.

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Item, MAX_DATA, Receiver, Sender};

/// Copies both ways until either side ends.
pub async fn splice(sender: &Sender, receiver: &mut Receiver, other: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = tokio::io::split(other);
    let outward = async {
        // Grows while reads fill it, so that an idle stream stays small.
        let mut size = 4096;
        loop {
            let mut data = BytesMut::with_capacity(size);
            size = (reader.read_buf(&mut data).await.ok().filter(|length| *length > 0)? * 2).clamp(4096, MAX_DATA);
            sender.data(data.freeze()).await.ok()?;
        }
    };
    let inward = async {
        while let Item::Data(data) = receiver.next().await.ok()? {
            writer.write_all(&data).await.ok()?;
        }
        Some(())
    };
    let _: Option<()> = tokio::select! {
        ended = inward => ended,
        ended = outward => ended,
    };
}
