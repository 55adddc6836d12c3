//! How the keeper gets its clients to the agent.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, OnceCell};

use super::cord::Cord;
use sandkit_protocol::parcel;
use sandkit_protocol::plan::{Plan, Transport};
use sandkit_protocol::wire::{Connection, Item, Key, Message, Request, splice};

pub(super) enum Link {
    Handover(Mutex<UnixStream>),
    Tunnel(Tunnel),
}

pub(super) struct Tunnel {
    pub(super) transport: Transport,
    cord: RefCell<Option<Cord>>,
    key: Key,
    /// The keeper's end of the stream, and what to send ahead on it, until they are first needed.
    undialled: RefCell<Option<(DuplexStream, Vec<u8>)>>,
    connection: OnceCell<Connection>,
}

impl Link {
    /// Returns it with the stdin and stdout for the runtime.
    pub(super) fn new(plan: &Plan, transport: Transport) -> io::Result<(Self, [Stdio; 2])> {
        if transport == Transport::Handover {
            let (ours, theirs) = StdStream::pair()?;
            ours.set_nonblocking(true)?;
            return Ok((
                Self::Handover(Mutex::new(UnixStream::from_std(ours)?)),
                [stdio(theirs), Stdio::null()],
            ));
        }
        let (cord, stream) = Cord::new();
        let undialled = RefCell::new(Some((stream, parcel::wrap(&serde_json::to_vec(&plan.boot)?)?)));
        let tunnel = Tunnel {
            transport,
            key: plan.boot.key,
            cord: RefCell::new(Some(cord)),
            undialled,
            connection: OnceCell::new(),
        };
        tunnel.streams().map(|streams| (Self::Tunnel(tunnel), streams))
    }

    /// For an agent that somebody else greets and carries `stream` to.
    pub(super) fn over(stream: DuplexStream, key: Key) -> Self {
        let undialled = RefCell::new(Some((stream, Vec::new())));
        Self::Tunnel(Tunnel {
            transport: Transport::Vsock,
            key,
            cord: RefCell::default(),
            undialled,
            connection: OnceCell::new(),
        })
    }

    /// Sends the agent its settings. If that fails it never starts, and the runtime's own report says more.
    pub(super) async fn greet(&self, plan: &Plan, oom_counter: Option<&File>) {
        match (self, serde_json::to_vec(&plan.boot)) {
            (Self::Handover(socket), Ok(boot)) => {
                parcel::send(
                    &mut *socket.lock().await,
                    &boot,
                    oom_counter.map(AsFd::as_fd).as_slice(),
                )
                .await
                .ok();
            }
            _ => drop(self.ask(&Request::Check, Duration::MAX).await),
        }
    }

    pub(super) fn tunnel(&self) -> io::Result<&Tunnel> {
        if let Self::Tunnel(tunnel) = self {
            Ok(tunnel)
        } else {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    pub(super) async fn serve(&self, client: UnixStream) -> io::Result<()> {
        sandkit_linux::widen(&client);
        if let Self::Handover(socket) = self {
            return parcel::send(&mut *socket.lock().await, &[], &[client.as_fd()]).await;
        }
        let connection = self.tunnel()?.connection().await?;
        let (sender, mut receiver) = connection.open(&Request::Tunnel).map_err(io::Error::other)?;
        splice(&sender, &mut receiver, client).await;
        Ok(())
    }

    /// Makes a request of the keeper's own through the tunnel, and says whether it was done.
    pub(super) async fn ask(&self, request: &Request, limit: Duration) -> bool {
        let answer = async {
            self.tunnel()
                .ok()?
                .connection()
                .await
                .ok()?
                .open(request)
                .ok()?
                .1
                .next()
                .await
                .ok()
        };
        matches!(
            tokio::time::timeout(limit, answer).await,
            Ok(Some(Item::Message(Message::Done)))
        )
    }
}

impl Tunnel {
    /// The stdin and stdout for a runtime that takes over from one that has ended.
    pub(super) fn streams(&self) -> io::Result<[Stdio; 2]> {
        let live = stdio(
            self.cord
                .borrow_mut()
                .as_mut()
                .ok_or(io::ErrorKind::NotConnected)?
                .plug()?,
        );
        let hung_up = stdio(StdStream::pair()?.0);
        Ok(if self.transport == Transport::TunnelOnStdin {
            [live, hung_up]
        } else {
            [hung_up, live]
        })
    }

    pub(super) fn keep_still(&self, is_still: bool) {
        self.cord.borrow().iter().for_each(|cord| cord.keep_still(is_still));
    }

    /// Cuts the clients of an agent that is no more.
    pub(super) fn hang_up(&self) {
        self.cord.take();
    }

    async fn connection(&self) -> io::Result<&Connection> {
        let dial = async {
            let (mut stream, greeting) = self.undialled.take().ok_or(io::ErrorKind::NotConnected)?;
            stream.write_all(&greeting).await?;
            let (reader, writer) = tokio::io::split(stream);
            // Each client judges for itself whether the agent is alive.
            let (connection, traffic) = Connection::dial(reader, writer, self.key, || async { true })
                .await
                .map_err(io::Error::other)?;
            tokio::task::spawn_local(traffic);
            Ok(connection)
        };
        self.connection.get_or_try_init(|| dial).await
    }
}

fn stdio(socket: StdStream) -> Stdio {
    OwnedFd::from(socket).into()
}
