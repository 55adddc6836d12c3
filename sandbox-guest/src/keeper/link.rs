//! How the keeper gets its clients to the agent.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::process::Stdio;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Mutex, OnceCell};

use crate::os::parcel;
use crate::plan::{Plan, Transport};
use crate::wire::{Connection, Item, Key, Message, Request, splice};

pub(super) struct Link {
    pub(super) transport: Transport,
    key: Key,
    socket: Mutex<Option<UnixStream>>,
    /// The agent's end. A runtime that is restored takes it over, with all that is still in it.
    theirs: Option<StdStream>,
    tunnel: OnceCell<Connection>,
}

impl Link {
    /// Returns it with the stdin and stdout for the runtime.
    pub(super) fn new(plan: &Plan, transport: Transport) -> io::Result<(Self, [Stdio; 2])> {
        let (ours, theirs) = StdStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = Mutex::new(Some(UnixStream::from_std(ours)?));
        let mut link = Self { transport, key: plan.boot.key, socket, theirs: Some(theirs), tunnel: OnceCell::new() };
        let streams = link.streams()?;
        link.theirs.take_if(|_| transport == Transport::Handover);
        Ok((link, streams))
    }

    pub(super) fn streams(&self) -> io::Result<[Stdio; 2]> {
        let live = OwnedFd::from(self.theirs.as_ref().ok_or(io::ErrorKind::NotConnected)?.try_clone()?).into();
        let hung_up = || StdStream::pair().map(|(end, _)| Stdio::from(OwnedFd::from(end)));
        Ok(match self.transport {
            Transport::Handover => [live, Stdio::null()],
            Transport::TunnelOnStdin => [live, hung_up()?],
            Transport::TunnelOnStdout => [hung_up()?, live],
        })
    }

    /// Cuts the clients of an agent that is no more.
    pub(super) fn hang_up(&self) {
        self.theirs.as_ref().map(|theirs| theirs.shutdown(std::net::Shutdown::Both));
    }

    /// Sends the agent its settings. If that fails it never starts, and the runtime's own report says more.
    pub(super) async fn greet(&self, plan: &Plan, oom_counter: Option<&File>) {
        let counter = oom_counter.filter(|_| self.transport == Transport::Handover).map(AsFd::as_fd);
        if let (Some(socket), Ok(boot)) = (&mut *self.socket.lock().await, serde_json::to_vec(&plan.boot)) {
            parcel::send(socket, &boot, counter.as_slice()).await.ok();
        }
    }

    async fn tunnel(&self) -> io::Result<&Connection> {
        let dial = async {
            let (reader, writer) = self.socket.lock().await.take().ok_or(io::ErrorKind::NotConnected)?.into_split();
            // Each client judges for itself whether the agent is alive.
            let (connection, traffic) =
                Connection::dial(reader, writer, self.key, || async { true }).await.map_err(io::Error::other)?;
            tokio::task::spawn_local(traffic);
            Ok(connection)
        };
        self.tunnel.get_or_try_init(|| dial).await
    }

    pub(super) async fn serve(&self, client: UnixStream) -> io::Result<()> {
        if self.transport == Transport::Handover {
            let mut socket = self.socket.lock().await;
            return parcel::send(socket.as_mut().ok_or(io::ErrorKind::NotConnected)?, &[], &[client.as_fd()]).await;
        }
        let (sender, mut receiver) = self.tunnel().await?.open(&Request::Tunnel).map_err(io::Error::other)?;
        splice(&sender, &mut receiver, client).await;
        Ok(())
    }

    /// Makes a request of the keeper's own through the tunnel, and says whether it was done.
    pub(super) async fn ask(&self, request: &Request, limit: Duration) -> bool {
        let answer = async { self.tunnel().await.ok()?.open(request).ok()?.1.next().await.ok() };
        matches!(tokio::time::timeout(limit, answer).await, Ok(Some(Item::Message(Message::Done))))
    }
}
