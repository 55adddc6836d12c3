//! Connections from the host to a server inside a sandbox.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::{TryStreamExt, future};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf, ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::driver::DialRequest;
use crate::{Capability, Error, ErrorKind, Result, Sandbox, Streamed};

const STREAM_BUFFER_BYTES: usize = 256 * 1024;
const COPY_BUFFER_BYTES: usize = 128 * 1024;
/// How long to wait after `accept` fails, as it does when the host has no file descriptor left.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A TCP connection to a server in a sandbox. Shutting it down ends only the sending side.
pub struct PortStream {
    /// The caller's end of an in-memory pipe. A task relays the other end to and from the sandbox.
    pipe: DuplexStream,
    /// Why the connection ended, unless the server closed it.
    failure: Arc<OnceLock<String>>,
    /// Lets the relay task tell a drop from a shutdown: the pipe shows an end of file for both.
    _drop_signal: oneshot::Sender<()>,
}

impl PortStream {
    /// Makes a connection that receives `incoming` and sends through `send`. In either direction, an empty chunk is the
    /// end of file. `incoming` is dropped when the connection is over.
    pub fn new<F>(mut incoming: Streamed<Bytes>, send: impl Fn(Bytes) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send,
    {
        let (pipe, relay_end) = tokio::io::duplex(STREAM_BUFFER_BYTES);
        let (mut reader, mut writer) = tokio::io::split(relay_end);
        let (drop_signal, dropped) = oneshot::channel();
        let failure = Arc::new(OnceLock::new());
        let relay_failure = Arc::clone(&failure);
        // The task owns the pipe's halves, so that the caller sees the end of file only after `failure` is set.
        tokio::spawn(async move {
            let to_server = pin!(async {
                relay_to_server(&mut reader, &send).await?;
                // After a shutdown, the server's reply is still wanted.
                dropped.await.ok();
                Ok(())
            });
            let from_server = pin!(relay_from_server(&mut incoming, &mut writer));
            if let (Err(error), _) = future::select(to_server, from_server).await.factor_first() {
                relay_failure.get_or_init(|| error.to_string());
            }
        });
        Self {
            pipe,
            failure,
            _drop_signal: drop_signal,
        }
    }
}

/// Sends what the caller writes, and then an empty chunk for the end of file.
async fn relay_to_server<F>(reader: &mut ReadHalf<DuplexStream>, send: &impl Fn(Bytes) -> F) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let mut buffer = vec![0; STREAM_BUFFER_BYTES];
    let mut is_server_reading = true;
    loop {
        let length = reader.read(&mut buffer).await.unwrap_or(0);
        if is_server_reading && let Err(error) = send(Bytes::copy_from_slice(&buffer[..length])).await {
            // A server that has stopped reading may still answer.
            if !matches!(error.kind(), ErrorKind::PortClosed | ErrorKind::StdinClosed) {
                return Err(error);
            }
            is_server_reading = false;
        }
        if length == 0 {
            return Ok(());
        }
    }
}

/// Passes the server's bytes to the caller, until the connection is over or the caller has dropped it.
async fn relay_from_server(incoming: &mut Streamed<Bytes>, writer: &mut WriteHalf<DuplexStream>) -> Result<()> {
    while let Some(data) = incoming.try_next().await? {
        let written = if data.is_empty() {
            writer.shutdown().await
        } else {
            writer.write_all(&data).await
        };
        if written.is_err() {
            break;
        }
    }
    Ok(())
}

impl AsyncRead for PortStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let capacity_before = buffer.remaining();
        ready!(Pin::new(&mut self.pipe).poll_read(cx, buffer))?;
        let is_end_of_file = capacity_before > 0 && buffer.remaining() == capacity_before;
        match self.failure.get() {
            Some(failure) if is_end_of_file => {
                Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, failure.clone())))
            }
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl AsyncWrite for PortStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.pipe).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_shutdown(cx)
    }
}

impl fmt::Debug for PortStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortStream").finish_non_exhaustive()
    }
}

/// A port of the host that is forwarded into a sandbox. Dropping this value closes the port's connections.
#[derive(Debug)]
#[must_use = "dropping it stops the forwarding"]
pub struct Preview {
    address: SocketAddr,
    sandbox: Sandbox,
    port: u16,
    accept_task: JoinSet<()>,
}

/// Whether a [`Preview`] reaches a server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PreviewState {
    /// A server in the sandbox accepts connections on the port.
    Serving,
    /// Nothing listens on the port. Start a server there, and the same URL serves again.
    Stopped,
    /// The sandbox is paused.
    Paused,
    /// The sandbox has ended.
    Gone,
}

impl Preview {
    /// The preview's URL, such as `http://127.0.0.1:41234`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The address on the host. The preview carries any protocol over TCP.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Like dropping this value, but returns only once the port is free again.
    pub async fn close(mut self) {
        self.accept_task.shutdown().await;
    }

    /// Finds the preview's state by trying a connection.
    pub async fn state(&self) -> Result<PreviewState> {
        match self.sandbox.dial(self.port).await {
            Ok(_) => Ok(PreviewState::Serving),
            Err(error) => match error.kind() {
                ErrorKind::PortClosed => Ok(PreviewState::Stopped),
                ErrorKind::Paused => Ok(PreviewState::Paused),
                ErrorKind::Gone => Ok(PreviewState::Gone),
                _ => Err(error),
            },
        }
    }
}

impl Sandbox {
    /// Connects to `port` at any of the sandbox's own addresses.
    ///
    /// # Errors
    ///
    /// [`PortClosed`](ErrorKind::PortClosed) if nothing listens on the port.
    pub async fn dial(&self, port: u16) -> Result<PortStream> {
        self.call("dial", async {
            self.validate_port(port, "`dial`")?;
            Ok(self.driver().dial(DialRequest::new(port)).await?.stream)
        })
        .await
    }

    /// Forwards a free port of the host's loopback to `port` in the sandbox, where a server may start later. Every user
    /// of the host can connect to the forwarded port.
    pub async fn expose(&self, port: u16) -> Result<Preview> {
        self.expose_at(port, (Ipv4Addr::LOCALHOST, 0).into()).await
    }

    /// Like [`expose`](Self::expose), at an `address` of the host that you choose, so that the preview's URL can be the
    /// same after a restart. Whoever reaches that address reaches the port.
    ///
    /// # Errors
    ///
    /// [`AlreadyExists`](ErrorKind::AlreadyExists) if the address is in use, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is not one of the host's.
    pub async fn expose_at(&self, port: u16, address: SocketAddr) -> Result<Preview> {
        self.call("expose", async {
            self.validate_port(port, "`expose`")?;
            self.info().await?;
            let listen_error = |cause| cannot_listen(address, cause);
            let listener = TcpListener::bind(address).await.map_err(listen_error)?;
            let address = listener.local_addr().map_err(listen_error)?;
            let mut accept_task = JoinSet::new();
            accept_task.spawn(serve_preview(listener, self.clone(), port));
            Ok(Preview {
                address,
                sandbox: self.clone(),
                port,
                accept_task,
            })
        })
        .await
    }

    fn validate_port(&self, port: u16, operation: &str) -> Result<()> {
        self.capabilities().require(Capability::Ports, operation)?;
        if port == 0 {
            Err(Error::invalid("a port must be from 1 to 65535"))
        } else {
            Ok(())
        }
    }
}

fn cannot_listen(address: SocketAddr, cause: io::Error) -> Error {
    let action = format!("cannot listen on {address}");
    match cause.kind() {
        io::ErrorKind::AddrInUse => Error::new(ErrorKind::AlreadyExists, format!("{action}: it is in use"))
            .with_fix("stop the program that has that port, or choose another"),
        io::ErrorKind::AddrNotAvailable => {
            Error::invalid(format!("{action}: it is no address of this host")).with_fix("use 127.0.0.1")
        }
        _ => Error::io(action, cause),
    }
}

/// Connects each of the host's connections to `port` in the sandbox. Dropping the future closes them all.
async fn serve_preview(listener: TcpListener, sandbox: Sandbox, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                // A finished task stays in the set until it is joined.
                while connections.try_join_next().is_some() {}
                connections.spawn(relay_connection(client, sandbox.clone(), port));
            }
            Err(error) => {
                tracing::debug!(%error, delay = ?ACCEPT_RETRY_DELAY, "a preview will retry `accept`");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn relay_connection(mut client: TcpStream, sandbox: Sandbox, port: u16) {
    client.set_nodelay(true).ok();
    match sandbox.dial(port).await {
        Ok(mut server) => {
            // Either side may reset the connection, which is an ordinary end.
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, COPY_BUFFER_BYTES, COPY_BUFFER_BYTES)
                .await
                .ok();
        }
        Err(error) => tracing::debug!(error = ?error.log_text(), port, "a preview cannot reach its server"),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};

    use super::*;

    #[tokio::test]
    async fn a_failure_either_way_is_no_clean_end() {
        let cut = || Error::new(ErrorKind::Unreachable, "it was cut");
        let unread = PortStream::new(stream::iter([Ok("half".into()), Err(cut())]).boxed(), async |_| Ok(()));
        let mut unsent = PortStream::new(stream::pending().boxed(), move |_| future::err(cut()));
        unsent.write_all(b"lost").await.unwrap();
        for mut connection in [unread, unsent] {
            assert_eq!(
                connection.read_to_end(&mut Vec::new()).await.unwrap_err().to_string(),
                "it was cut"
            );
        }
    }
}
