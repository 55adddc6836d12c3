//! Carries TCP connections over the channel.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use sandkit_protocol::wire::{Failure, FailureKind, Item, MAX_DATA, Message, Receiver, Sender};

const SMALLEST_READ: usize = 16 * 1024;
/// A server whose queue is full neither accepts nor refuses.
const PATIENCE: Duration = Duration::from_secs(30);
/// In `/proc/net/tcp`.
const LISTENING: &str = "0A";

pub(super) async fn dial(port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    let closed = |why: &str| Failure::new(FailureKind::PortClosed, format!("port {port} is not open: {why}"));
    let usual = [
        (Ipv4Addr::LOCALHOST, port).into(),
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
    ];
    let connected = async {
        match TcpStream::connect(&usual[..]).await {
            Err(_) => TcpStream::connect(&bound_to(port)[..]).await,
            connected => connected,
        }
    };
    let server = tokio::time::timeout(PATIENCE, connected)
        .await
        .map_err(|_| closed("its server takes no more connections"))?
        .map_err(|_| closed("nothing listens on it"))?;
    sender.message(&Message::Ready).await?;
    carry(server, sender, receiver, None).await
}

/// The addresses at which something listens on `port`.
fn bound_to(port: u16) -> Vec<SocketAddr> {
    let listener = |row: &str| {
        let [_, local, _, LISTENING] = row.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
            return None;
        };
        let (words, _) = local
            .split_once(':')
            .filter(|(_, found)| u16::from_str_radix(found, 16) == Ok(port))?;
        let words = hex::decode(words).ok()?;
        let bytes: Vec<_> = words
            .as_chunks()
            .0
            .iter()
            .flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes())
            .collect();
        let narrow = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
        Some(SocketAddr::new(
            narrow.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?,
            port,
        ))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    tables
        .iter()
        .flat_map(|table| table.lines())
        .filter_map(listener)
        .collect()
}

/// Copies each way until its end. What the host sent before it left is still delivered.
///
/// A socket that was closed looks like one that only stopped sending. So once it has, the host may
/// be silent for only `patience`.
pub(super) async fn carry(
    mut socket: TcpStream,
    sender: &Sender,
    receiver: &mut Receiver,
    patience: Option<Duration>,
) -> Result<(), Failure> {
    socket.set_nodelay(true).ok();
    let (reader, mut writer) = socket.split();
    let has_ended = Cell::new(false);
    let read = async {
        let mut size = SMALLEST_READ;
        loop {
            reader.readable().await.ok()?;
            let mut data = BytesMut::with_capacity(size);
            // Read until it would block: an older gVisor's epoll does not tell of a hang-up that comes with data.
            match reader.try_read_buf(&mut data) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => {
                    has_ended.set(true);
                    return sender.end().await.ok();
                }
                Ok(length) => {
                    size = (length * 2).clamp(SMALLEST_READ, MAX_DATA);
                    sender.data(data.freeze()).await.ok()?;
                }
            }
        }
    };
    let outward = async {
        tokio::select! {
            _ = read => Ok(()),
            () = sender.closed() => Ok(()),
        }
    };
    let inward = async {
        loop {
            let was_ended = has_ended.get();
            let next = match patience {
                Some(patience) => tokio::time::timeout(patience, receiver.next()).await.ok(),
                None => Some(receiver.next().await),
            };
            let data = match next.transpose()? {
                Some(Item::Data(data)) => data,
                Some(_) => break,
                None if was_ended => return Err(Failure::new(FailureKind::Other, "it was abandoned")),
                None => continue,
            };
            // It has stopped reading, and its answer may still be on its way.
            if writer.write_all(&data).await.is_err() {
                break;
            }
        }
        rustix::net::shutdown(writer.as_ref(), rustix::net::Shutdown::Write).ok();
        Ok::<_, Failure>(())
    };
    // A reset, so that a transfer that was cut does not look whole.
    tokio::try_join!(outward, inward).map(drop).inspect_err(|_| {
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).ok();
    })
}
