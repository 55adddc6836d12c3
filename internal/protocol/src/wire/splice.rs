//! Carries a whole byte stream over one stream of a connection.

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Item, MAX_DATA, Receiver, Sender};

const MIN_READ_SIZE: usize = 4096;

/// Copies both ways between a protocol stream and `socket`, until either ends.
pub async fn splice(sender: &Sender, receiver: &mut Receiver, socket: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let socket_to_stream = async {
        // The buffer grows while reads fill it, so that an idle stream stays small.
        let mut read_size = MIN_READ_SIZE;
        loop {
            let mut data = BytesMut::with_capacity(read_size);
            let Ok(length @ 1..) = reader.read_buf(&mut data).await else {
                return;
            };
            read_size = (length * 2).clamp(MIN_READ_SIZE, MAX_DATA);
            if sender.data(data.freeze()).await.is_err() {
                return;
            }
        }
    };
    let stream_to_socket = async {
        while let Ok(Item::Data(data)) = receiver.next().await {
            if writer.write_all(&data).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = stream_to_socket => {}
        () = socket_to_stream => {}
    }
}
