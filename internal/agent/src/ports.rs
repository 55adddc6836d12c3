//! Forwards TCP connections over streams of the agent's protocol.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::BytesMut;
use sandkit_protocol::wire::{Failure, FailureKind, Item, MAX_DATA, Message, Receiver, Sender};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

const MIN_READ_SIZE: usize = 16 * 1024;
/// A server whose accept queue is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// `TCP_LISTEN`, as `/proc/net/tcp` writes it.
const LISTEN_STATE: &str = "0A";

/// Connects to a server in the sandbox, and forwards the connection over this stream.
pub(crate) async fn dial(port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    let closed = |reason: &str| Failure::new(FailureKind::PortClosed, format!("port {port} is not open: {reason}"));
    let server = tokio::time::timeout(CONNECT_TIMEOUT, connect(port))
        .await
        .map_err(|_| closed("its server takes no more connections"))?
        .map_err(|_| closed("nothing listens on it"))?;
    sender.message(&Message::Ready).await?;
    forward(server, sender, receiver, None).await
}

/// Tries localhost, and then any other address at which something listens on `port`.
async fn connect(port: u16) -> io::Result<TcpStream> {
    let localhost = [
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
    ];
    match TcpStream::connect(&localhost[..]).await {
        Err(_) => TcpStream::connect(&listening_addresses(port)[..]).await,
        connected => connected,
    }
}

fn listening_addresses(port: u16) -> Vec<SocketAddr> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    tables
        .iter()
        .flat_map(|table| table.lines())
        .filter_map(parse_listener)
        .filter(|address| address.port() == port)
        .collect()
}

/// The local address in a row of `/proc/net/tcp` or `tcp6`, if that socket is listening.
fn parse_listener(row: &str) -> Option<SocketAddr> {
    let [_slot, local, _remote, LISTEN_STATE] = row.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
        return None;
    };
    let (hex_address, hex_port) = local.split_once(':')?;
    let port = u16::from_str_radix(hex_port, 16).ok()?;
    // The kernel prints the address as 32-bit words in native byte order.
    let printed = hex::decode(hex_address).ok()?;
    let (words, _) = printed.as_chunks();
    let bytes: Vec<_> = words
        .iter()
        .flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes())
        .collect();
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(address, port))
}

/// Copies each way until that direction ends. What the client sent before it left is still delivered.
///
/// A socket that was closed looks like one that only stopped sending. So after the socket's end of file, the
/// connection is dropped if the client sends nothing for `half_closed_timeout`.
pub(crate) async fn forward(
    mut socket: TcpStream,
    sender: &Sender,
    receiver: &mut Receiver,
    half_closed_timeout: Option<Duration>,
) -> Result<(), Failure> {
    socket.set_nodelay(true).ok();
    let (reader, mut writer) = socket.split();
    let is_half_closed = Cell::new(false);
    let to_client = async {
        tokio::select! {
            _ = copy_to_client(&reader, sender, &is_half_closed) => Ok(()),
            () = sender.closed() => Ok(()),
        }
    };
    let from_client = copy_from_client(receiver, &mut writer, &is_half_closed, half_closed_timeout);
    let copied = tokio::try_join!(to_client, from_client).map(drop);
    if copied.is_err() {
        // A zero linger makes the close a TCP reset, so that a broken transfer does not look complete.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).ok();
    }
    copied
}

async fn copy_to_client(reader: &ReadHalf<'_>, sender: &Sender, is_half_closed: &Cell<bool>) -> Result<(), Failure> {
    let mut read_size = MIN_READ_SIZE;
    loop {
        reader.readable().await?;
        let mut data = BytesMut::with_capacity(read_size);
        // Reads until the call would block, since an old gVisor's epoll misses a hang-up that arrives with data.
        match reader.try_read_buf(&mut data) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => {
                is_half_closed.set(true);
                return Ok(sender.end().await?);
            }
            Ok(length) => {
                read_size = (length * 2).clamp(MIN_READ_SIZE, MAX_DATA);
                sender.data(data.freeze()).await?;
            }
        }
    }
}

async fn copy_from_client(
    receiver: &mut Receiver,
    writer: &mut WriteHalf<'_>,
    is_half_closed: &Cell<bool>,
    half_closed_timeout: Option<Duration>,
) -> Result<(), Failure> {
    loop {
        let was_half_closed = is_half_closed.get();
        let item = match half_closed_timeout {
            None => receiver.next().await?,
            Some(timeout) => match tokio::time::timeout(timeout, receiver.next()).await {
                Ok(item) => item?,
                Err(_) if was_half_closed => return Err(Failure::new(FailureKind::Other, "it was abandoned")),
                Err(_) => continue,
            },
        };
        let Item::Data(data) = item else { break };
        // A failed write is no error: the peer has stopped reading, and its answer may still be on its way.
        if writer.write_all(&data).await.is_err() {
            break;
        }
    }
    rustix::net::shutdown(writer.as_ref(), rustix::net::Shutdown::Write).ok();
    Ok(())
}
