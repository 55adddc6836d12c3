//! The relay, through which a client reaches the agent in a container or pod, and the agent's socket for relays.
//!
//! A client has the container engine execute the relay, which joins its own stdin and stdout to that socket.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener as StdListener, UnixStream as StdStream};
use std::time::Duration;

use sandkit_linux::{async_streams, block_on, block_signals};
use sandkit_protocol::wire::MAX_DATA;
use tokio::io::{BufReader, copy_buf};
use tokio::net::{UnixListener, UnixStream};

use crate::confine;

/// An abstract socket name, so that no workload can delete the socket and no snapshot holds it.
const SOCKET_NAME: &str = "sandkit-agent";
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Runs the relay: copies between stdin, stdout and the agent's socket until either side closes.
pub fn relay() -> io::Result<()> {
    confine::hide_from_workload()?;
    block_signals();
    rustix::thread::set_name(c"sandkit-relay")?;
    let agent = StdStream::connect_addr(&SocketAddr::from_abstract_name(SOCKET_NAME)?)?;
    agent.set_nonblocking(true)?;
    block_on(async {
        let (from_agent, mut to_agent) = UnixStream::from_std(agent)?.into_split();
        let (from_client, mut to_client) = async_streams(io::stdin(), io::stdout())?;
        let mut from_agent = BufReader::with_capacity(MAX_DATA, from_agent);
        let mut from_client = BufReader::with_capacity(MAX_DATA, from_client);
        tokio::select! {
            copied = copy_buf(&mut from_agent, &mut to_client) => copied.map(drop),
            copied = copy_buf(&mut from_client, &mut to_agent) => copied.map(drop),
        }
    })
}

/// Binds the agent's socket.
pub(crate) fn listen() -> io::Result<StdListener> {
    let listener = StdListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET_NAME)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Accepts the next connection from the agent's own user, as which a relay runs. The peer must still show the key.
pub(crate) async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        if socket
            .peer_cred()
            .is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
        {
            return socket;
        }
    }
}
