//! Forwards TCP connections over streams of the agent's protocol.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::BytesMut;
use rustix::net::sockopt::set_socket_linger;
use sandkit_linux::link::OWN_ADDRESS;
use sandkit_protocol::wire::{Failure, FailureKind, Item, MAX_DATA, Message, Receiver, Sender};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::hosts_file;

const MIN_READ_SIZE: usize = 16 * 1024;
/// A server whose accept queue is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
// States of a socket, as `/proc/net/tcp` writes them.
const TIME_WAIT_STATE: &str = "06";
const CLOSED_STATE: &str = "07";
const LISTEN_STATE: &str = "0A";
const TCP_TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];

/// Connects to a server in the sandbox, and forwards the connection over this stream.
pub(crate) async fn dial(port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    let localhost = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let mut server = connect(&localhost, port, |_| true).await?;
    sender.message(&Message::Ready).await?;
    forward(&mut server, sender, receiver, None).await
}

/// Like [`dial`], but a server on the loopback stays private, as it does on any network.
pub(crate) async fn dial_for_member(port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    // A connection to 0.0.0.0 would come from the loopback, which servers often trust.
    let is_public = |address: IpAddr| !address.is_loopback() && !address.is_unspecified();
    let server = connect(&[OWN_ADDRESS.into()], port, is_public).await?;
    sender.message(&Message::Ready).await?;
    forward_or_reset(server, sender, receiver, None).await
}

/// Like [`dial`], for a program that has asked the proxy for one of the sandbox's own names or addresses.
pub(crate) async fn dial_own(host: &str, port: u16, sender: &Sender, receiver: &mut Receiver) -> Result<(), Failure> {
    let not_own = || Failure::new(FailureKind::NotFound, "it is not the sandbox's own");
    let literal = host.parse::<IpAddr>().ok();
    let mut addresses = match literal {
        Some(address) => vec![address],
        None => hosts_file::addresses_of(host),
    };
    // Only a local address can be bound.
    addresses.retain(|address| !address.is_multicast() && std::net::UdpSocket::bind((*address, 0)).is_ok());
    if addresses.is_empty() {
        return Err(not_own());
    }
    let server = match connect(&addresses, port, |_| false).await {
        // A program that gives the proxy the loopback may mean the host's, which the policy decides.
        Err(_) if host == "localhost" || literal.is_some() => return Err(not_own()),
        connected => connected?,
    };
    sender.message(&Message::Ready).await?;
    forward_or_reset(server, sender, receiver, None).await
}

/// Tries `preferred`, and then each address at which something listens on `port`, if `is_allowed` agrees.
async fn connect(preferred: &[IpAddr], port: u16, is_allowed: impl Fn(IpAddr) -> bool) -> Result<TcpStream, Failure> {
    let attempts = async {
        let preferred: Vec<_> = preferred
            .iter()
            .map(|address| SocketAddr::new(*address, port))
            .collect();
        if let Ok(server) = TcpStream::connect(&preferred[..]).await {
            return Ok(server);
        }
        let mut others = local_addresses(&TCP_TABLES, |state| state == LISTEN_STATE);
        others.retain(|address| address.port() == port && is_allowed(address.ip().to_canonical()));
        TcpStream::connect(&others[..]).await
    };
    let closed = |reason: &str| Failure::new(FailureKind::PortClosed, format!("port {port} is not open: {reason}"));
    tokio::time::timeout(CONNECT_TIMEOUT, attempts)
        .await
        .map_err(|_| closed("its server takes no more connections"))?
        .map_err(|_| closed("nothing listens on it"))
}

/// Whether a socket that is not closed has the local `address`.
pub(crate) fn is_address_in_use(address: IpAddr) -> bool {
    let tcp = local_addresses(&TCP_TABLES, |state| ![CLOSED_STATE, TIME_WAIT_STATE].contains(&state));
    let udp = local_addresses(&["/proc/net/udp", "/proc/net/udp6"], |_| true);
    tcp.iter().chain(&udp).any(|local| local.ip().to_canonical() == address)
}

/// The local addresses of the sockets in `tables` whose state is wanted.
fn local_addresses(tables: &[&str], is_wanted: impl Fn(&str) -> bool) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for table in tables {
        let text = std::fs::read_to_string(table).unwrap_or_default();
        let sockets = text.lines().filter_map(parse_socket);
        addresses.extend(
            sockets
                .filter(|(_, state)| is_wanted(state))
                .map(|(address, _)| address),
        );
    }
    addresses
}

/// The local address and the state in a row of one of the tables of sockets in `/proc/net`.
fn parse_socket(row: &str) -> Option<(SocketAddr, &str)> {
    let [_slot, local, _remote, state] = row.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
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
    Some((SocketAddr::new(address, port), state))
}

/// Like [`forward`], and resets the connection if the future is dropped.
pub(crate) async fn forward_or_reset(
    mut socket: TcpStream,
    sender: &Sender,
    receiver: &mut Receiver,
    half_closed_timeout: Option<Duration>,
) -> Result<(), Failure> {
    set_socket_linger(&socket, Some(Duration::ZERO)).ok();
    forward(&mut socket, sender, receiver, half_closed_timeout).await?;
    set_socket_linger(&socket, None).ok();
    Ok(())
}

/// Copies each way until that direction ends. What the client sent before it left is still delivered.
///
/// A socket that was closed looks like one that only stopped sending. So after the socket's end of file, the
/// connection is dropped if the client sends nothing for `half_closed_timeout`.
pub(crate) async fn forward(
    socket: &mut TcpStream,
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
        set_socket_linger(socket, Some(Duration::ZERO)).ok();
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
