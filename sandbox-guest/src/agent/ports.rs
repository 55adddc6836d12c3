//! Carries a connection to a server on the sandbox's loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::wire::{Failure, FailureKind, Item, Message, Receiver, Sender};

const CHUNK: usize = 64 * 1024;
/// A server whose queue is full neither accepts nor refuses.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn dial(port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    let closed = |why: &str| Failure::new(FailureKind::PortClosed, format!("port {port} is not open: {why}"));
    let addresses = [(Ipv4Addr::LOCALHOST, port).into(), std::net::SocketAddr::from((Ipv6Addr::LOCALHOST, port))];
    let mut server = tokio::time::timeout(PATIENCE, TcpStream::connect(&addresses[..]))
        .await
        .map_err(|_| closed("its server takes no more connections"))?
        .map_err(|_| closed("nothing listens on it"))?;
    server.set_nodelay(true).ok();
    sender.message(&Message::Ready).await?;
    let (reader, mut writer) = server.split();
    let outward = async {
        loop {
            reader.readable().await?;
            let mut data = BytesMut::with_capacity(CHUNK);
            // Read until it would block: an older gVisor's epoll does not tell of a hang-up that comes with data.
            match reader.try_read_buf(&mut data) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return Ok::<_, Failure>(sender.end().await?),
                Ok(_) => sender.data(data.freeze()).await?,
            }
        }
    };
    let inward = async {
        while let Item::Data(data) = receiver.next().await? {
            // The server has stopped reading, and its answer may still be on its way.
            if writer.write_all(&data).await.is_err() {
                break;
            }
        }
        rustix::net::shutdown(writer.as_ref(), rustix::net::Shutdown::Write).ok();
        Ok(())
    };
    tokio::try_join!(outward, inward).map(drop)
}
