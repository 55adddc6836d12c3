//! Reaching a server inside a sandbox.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::{TryStreamExt, future};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::driver::DialRequest;
use crate::{Capability, Error, ErrorKind, Result, Sandbox, Streamed};

const BUFFER: usize = 256 * 1024;
const COPY_BUFFER: usize = 128 * 1024;
/// How long to wait when the host has no descriptor left for a connection.
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// A TCP connection to a server in a sandbox. Shutting it down ends only the sending side.
pub struct PortStream {
    near: DuplexStream,
    /// Why it ended, if that was not the server's doing.
    failure: Arc<OnceLock<String>>,
    /// Tells a drop from a shutdown.
    _held: oneshot::Sender<()>,
}

impl PortStream {
    /// A connection that gets `incoming` and sends through `send`. Either way, an empty chunk ends
    /// that direction. `incoming` is dropped when the connection is over.
    pub fn new<F>(mut incoming: Streamed<Bytes>, send: impl Fn(Bytes) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send,
    {
        let ((near, far), (held, dropped)) = (tokio::io::duplex(BUFFER), oneshot::channel());
        let ((mut reader, mut writer), failure) = (tokio::io::split(far), Arc::new(OnceLock::new()));
        let noted = Arc::clone(&failure);
        tokio::spawn(async move {
            let inward = pin!(async {
                let (mut data, mut is_read) = (vec![0; BUFFER], true);
                loop {
                    let length = reader.read(&mut data).await.unwrap_or(0);
                    if is_read && let Err(error) = send(Bytes::copy_from_slice(&data[..length])).await {
                        // A server that has stopped reading may still answer.
                        if !matches!(error.kind(), ErrorKind::PortClosed | ErrorKind::StdinClosed) {
                            return Err(error);
                        }
                        is_read = false;
                    }
                    if length == 0 {
                        dropped.await.ok();
                        return Ok(());
                    }
                }
            });
            let outward = pin!(async {
                while let Some(data) = incoming.try_next().await? {
                    let passed = if data.is_empty() {
                        writer.shutdown().await
                    } else {
                        writer.write_all(&data).await
                    };
                    if passed.is_err() {
                        break;
                    }
                }
                Ok(())
            });
            if let (Err(error), _) = future::select(inward, outward).await.factor_first() {
                noted.get_or_init(|| error.to_string());
            }
        });
        Self {
            near,
            failure,
            _held: held,
        }
    }
}

impl AsyncRead for PortStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.near).poll_read(cx, buffer))?;
        match self.failure.get().filter(|_| room > 0 && buffer.remaining() == room) {
            Some(why) => Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, why.clone()))),
            None => Poll::Ready(Ok(())),
        }
    }
}

impl AsyncWrite for PortStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.near).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.near).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.near).poll_shutdown(cx)
    }
}

impl fmt::Debug for PortStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortStream").finish_non_exhaustive()
    }
}

/// A port of a sandbox, forwarded from the host's loopback. Dropping it ends its connections.
#[derive(Debug)]
#[must_use = "dropping it stops the forwarding"]
pub struct Preview {
    address: SocketAddr,
    sandbox: Sandbox,
    port: u16,
    _forwarding: JoinSet<()>,
}

/// Whether a [`Preview`] leads anywhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PreviewState {
    /// A server accepts its connections.
    Serving,
    /// Nothing listens on the port. Start a server there, and the same URL serves again.
    Stopped,
    /// The sandbox is paused.
    Paused,
    /// The sandbox has ended.
    Gone,
}

impl Preview {
    /// Such as `http://127.0.0.1:41234`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Where it listens. It carries any protocol over TCP.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Finds its state by trying a connection.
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
    /// Connects to `port` at any of the sandbox's own addresses. If nothing listens there, that is
    /// [`PortClosed`](ErrorKind::PortClosed).
    pub async fn dial(&self, port: u16) -> Result<PortStream> {
        self.call("dial", async {
            self.admit_port(port, "`dial`")?;
            Ok(self.driver().dial(DialRequest::new(port)).await?.stream)
        })
        .await
    }

    /// Forwards a free port of the host's loopback to `port`, where a server may start later.
    /// Every user of the host can connect to it.
    pub async fn expose(&self, port: u16) -> Result<Preview> {
        self.call("expose", async {
            self.admit_port(port, "`expose`")?;
            self.info().await?;
            let failed = |cause| Error::io("cannot listen on the host's loopback", cause);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
            let (address, mut forwarding) = (listener.local_addr().map_err(failed)?, JoinSet::new());
            forwarding.spawn(forward(listener, self.clone(), port));
            Ok(Preview {
                address,
                sandbox: self.clone(),
                port,
                _forwarding: forwarding,
            })
        })
        .await
    }

    fn admit_port(&self, port: u16, operation: &str) -> Result<()> {
        self.capabilities().require(Capability::Ports, operation)?;
        if port == 0 {
            Err(Error::invalid("a port must be from 1 to 65535"))
        } else {
            Ok(())
        }
    }
}

async fn forward(listener: TcpListener, sandbox: Sandbox, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let sandbox = sandbox.clone();
        connections.spawn(async move {
            client.set_nodelay(true).ok();
            match sandbox.dial(port).await {
                Ok(mut server) => drop(
                    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, COPY_BUFFER, COPY_BUFFER).await,
                ),
                Err(error) => tracing::debug!(%error, "a preview's connection was turned away"),
            }
        });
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
