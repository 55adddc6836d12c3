//! Connects the keeper's clients to the agent.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::process::Stdio;
use std::time::Duration;

use sandkit_protocol::fd_message;
use sandkit_protocol::plan::{LaunchPlan, Transport};
use sandkit_protocol::wire::{Connection, Item, Key, Message, Request, splice};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, OnceCell};

use super::process::RuntimeStdio;
use super::restorable_stream::RestorableStream;

pub(super) enum AgentLink {
    /// On bubblewrap, the keeper passes each client's socket to the agent over this socket, with SCM_RIGHTS.
    Handover(Mutex<UnixStream>),
    /// On gVisor, Firecracker and Docker, the keeper carries every client over one connection to the agent.
    Tunnel(Tunnel),
}

pub(super) struct Tunnel {
    pub(super) transport: Transport,
    key: Key,
    /// Carries the tunnel across gVisor's restores. `None` on a VM, and once the agent is gone.
    restorable: RefCell<Option<RestorableStream>>,
    /// Becomes `connection` at the first use.
    unconnected: RefCell<Option<Unconnected>>,
    connection: OnceCell<Connection>,
}

struct Unconnected {
    /// The keeper's end of the byte stream to the agent.
    stream: DuplexStream,
    /// What the agent expects before the protocol's handshake.
    preamble: Vec<u8>,
}

impl AgentLink {
    /// A link over the runtime's stdin or stdout. Also returns the stdio to start the runtime with.
    pub(super) fn over_stdio(plan: &LaunchPlan, transport: Transport) -> io::Result<(Self, RuntimeStdio)> {
        if transport == Transport::Handover {
            let (keeper_end, agent_end) = StdUnixStream::pair()?;
            keeper_end.set_nonblocking(true)?;
            let link = Self::Handover(Mutex::new(UnixStream::from_std(keeper_end)?));
            let stdio = RuntimeStdio {
                stdin: into_stdio(agent_end),
                stdout: Stdio::null(),
            };
            return Ok((link, stdio));
        }
        let (restorable, stream) = RestorableStream::new();
        let preamble = fd_message::with_length_prefix(&serde_json::to_vec(&plan.config)?)?;
        let tunnel = Tunnel {
            transport,
            key: plan.config.key,
            restorable: RefCell::new(Some(restorable)),
            unconnected: RefCell::new(Some(Unconnected { stream, preamble })),
            connection: OnceCell::new(),
        };
        let stdio = tunnel.next_stdio()?;
        Ok((Self::Tunnel(tunnel), stdio))
    }

    /// A link to the agent of a VM. The VM's supervisor configures that agent, and carries `stream` over vsock.
    pub(super) fn over_vsock(stream: DuplexStream, key: Key) -> Self {
        let preamble = Vec::new();
        Self::Tunnel(Tunnel {
            transport: Transport::Vsock,
            key,
            restorable: RefCell::default(),
            unconnected: RefCell::new(Some(Unconnected { stream, preamble })),
            connection: OnceCell::new(),
        })
    }

    /// A link over a socket to an agent that runs already. Also returns a future that carries the link until the agent
    /// has hung up.
    pub(super) async fn over_socket(socket: UnixStream, key: Key) -> io::Result<(Self, impl Future<Output = ()>)> {
        let (reader, writer) = socket.into_split();
        let connected = Connection::connect(reader, writer, key, is_silence_expected).await;
        let (connection, io_task) = connected.map_err(io::Error::other)?;
        let tunnel = Tunnel {
            transport: Transport::AgentSocket,
            key,
            restorable: RefCell::default(),
            unconnected: RefCell::default(),
            connection: OnceCell::from(connection),
        };
        Ok((Self::Tunnel(tunnel), io_task))
    }

    /// Sends the agent its configuration. A failure is ignored: the runtime then exits, and its stderr says why.
    pub(super) async fn send_agent_config(&self, plan: &LaunchPlan, oom_counter: Option<&File>) {
        match (self, serde_json::to_vec(&plan.config)) {
            (Self::Handover(socket), Ok(config)) => {
                let oom_counter = oom_counter.map(AsFd::as_fd);
                let mut socket = socket.lock().await;
                fd_message::send(&mut socket, &config, oom_counter.as_slice())
                    .await
                    .ok();
            }
            // The first request connects the tunnel, and `Tunnel::connect` writes the configuration as its preamble. So
            // any request will do.
            _ => {
                self.request(&Request::Check, Duration::MAX).await;
            }
        }
    }

    /// The link as a tunnel. Only a tunnel can be checkpointed, or carry the keeper's own requests.
    pub(super) fn tunnel(&self) -> io::Result<&Tunnel> {
        match self {
            Self::Tunnel(tunnel) => Ok(tunnel),
            Self::Handover(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Hands `client` over to the agent, or carries its bytes until it hangs up.
    pub(super) async fn connect_client(&self, client: UnixStream) -> io::Result<()> {
        sandkit_linux::enlarge_send_buffer(&client);
        match self {
            Self::Handover(socket) => fd_message::send(&mut *socket.lock().await, &[], &[client.as_fd()]).await,
            Self::Tunnel(tunnel) => {
                let connection = tunnel.connection().await?;
                let (sender, mut receiver) = connection.open(&Request::Tunnel).map_err(io::Error::other)?;
                splice(&sender, &mut receiver, client).await;
                Ok(())
            }
        }
    }

    /// Makes a request of the keeper's own through the tunnel. Returns whether the agent did it in time.
    pub(super) async fn request(&self, request: &Request, timeout: Duration) -> bool {
        let first_reply = async {
            let connection = self.tunnel().ok()?.connection().await.ok()?;
            let (_sender, mut receiver) = connection.open(request).ok()?;
            receiver.next().await.ok()
        };
        let reply = tokio::time::timeout(timeout, first_reply).await;
        matches!(reply, Ok(Some(Item::Message(Message::Done))))
    }
}

impl Tunnel {
    /// The stdio for the next runtime, which takes the tunnel over. Any earlier runtime must have exited.
    ///
    /// The stream that does not carry the tunnel is hung up. A clone's tunnel is on the other stream
    /// than its source's, so the hang-up tells the restored agent that it is a clone.
    pub(super) fn next_stdio(&self) -> io::Result<RuntimeStdio> {
        let mut restorable = self.restorable.borrow_mut();
        let restorable = restorable.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let live = into_stdio(restorable.next_socket()?);
        let hung_up = into_stdio(StdUnixStream::pair()?.0);
        Ok(if self.transport == Transport::TunnelOnStdin {
            RuntimeStdio {
                stdin: live,
                stdout: hung_up,
            }
        } else {
            RuntimeStdio {
                stdin: hung_up,
                stdout: live,
            }
        })
    }

    /// Stops all traffic. With the runsc of 2022, traffic during a save can leave the agent unable to read for good.
    pub(super) fn suspend_traffic(&self) {
        if let Some(restorable) = &*self.restorable.borrow() {
            restorable.suspend();
        }
    }

    pub(super) fn resume_traffic(&self) {
        if let Some(restorable) = &*self.restorable.borrow() {
            restorable.resume();
        }
    }

    /// Ends the byte stream, so that the clients of an agent that is gone see their channels close.
    pub(super) fn disconnect_clients(&self) {
        self.restorable.take();
    }

    async fn connection(&self) -> io::Result<&Connection> {
        self.connection.get_or_try_init(|| self.connect()).await
    }

    async fn connect(&self) -> io::Result<Connection> {
        let Unconnected { mut stream, preamble } = self.unconnected.take().ok_or(io::ErrorKind::NotConnected)?;
        stream.write_all(&preamble).await?;
        let (reader, writer) = tokio::io::split(stream);
        let connected = Connection::connect(reader, writer, self.key, is_silence_expected).await;
        let (connection, io_task) = connected.map_err(io::Error::other)?;
        tokio::task::spawn_local(io_task);
        Ok(connection)
    }
}

/// The keeper never gives up on a silent agent. Each client has its own timeout.
async fn is_silence_expected() -> bool {
    true
}

fn into_stdio(socket: StdUnixStream) -> Stdio {
    OwnedFd::from(socket).into()
}
