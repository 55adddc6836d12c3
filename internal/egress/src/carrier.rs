//! Takes the connections that the agent announces, each as a new stream of the channel.

use std::time::Duration;

use sandkit_protocol::wire::{Connection, EgressListener, Item, Message, Receiver, Request};
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::byte_stream::ByteStream;
use crate::guest_connection::GuestConnection;
use crate::proxy::Proxy;
use crate::target::Target;
use crate::{http, link, tunnel};

/// More than an honest agent announces while the proxy is full.
const MAX_PENDING_CONNECTIONS: usize = 1024;
/// How long a server has to take what the workload sent before it closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a connection waits in the agent.
#[derive(Clone)]
enum Source {
    ProxyPort,
    ForwardedPort(u16, Target),
    Link,
}

impl Proxy {
    /// Carries what `agent` announces on a subscription to the proxy's listener.
    ///
    /// When the announcements end, or the future is dropped, the open connections are cut.
    pub async fn carry(&self, agent: &Connection, announcements: Receiver) {
        self.carry_from(Source::ProxyPort, agent, announcements).await;
    }

    /// Like [`carry`](Self::carry), for the sandbox's `port` that is forwarded to `target`.
    pub async fn carry_forwarded(&self, agent: &Connection, announcements: Receiver, port: u16, target: Target) {
        self.carry_from(Source::ForwardedPort(port, target), agent, announcements)
            .await;
    }

    /// Serves HTTP's proxy protocol on a stream that no agent has announced.
    pub async fn serve_http(&self, guest: impl crate::Io) {
        let connection = GuestConnection::new(self.clone(), None);
        connection.run(http::serve_proxy(&connection, guest)).await;
    }

    async fn carry_from(&self, port: Source, agent: &Connection, mut announcements: Receiver) {
        let mut connections = JoinSet::new();
        loop {
            let has_room = connections.len() < MAX_PENDING_CONNECTIONS;
            let announcement = tokio::select! {
                announcement = announcements.next(), if has_room => announcement,
                Some(_) = connections.join_next() => continue,
            };
            let source = match announcement {
                Ok(Item::Message(Message::Ready)) => continue,
                Ok(Item::Message(Message::ConnectionWaiting)) => port.clone(),
                Ok(Item::Message(Message::LinkWaiting)) => Source::Link,
                _ => return,
            };
            connections.spawn(take_connection(self.clone(), agent.clone(), source).in_current_span());
        }
    }
}

async fn take_connection(proxy: Proxy, agent: Connection, source: Source) {
    // The link's request may be a lookup, which needs no slot.
    let (listener, _slot) = match source {
        Source::ProxyPort => (EgressListener::Proxy, proxy.reserve_slot().await),
        Source::ForwardedPort(port, _) => (EgressListener::Port(port), proxy.reserve_slot().await),
        Source::Link => (EgressListener::Link, None),
    };
    let Ok((sender, receiver)) = agent.open(&Request::Accept(listener)) else {
        return;
    };
    let connection = GuestConnection::new(proxy.clone(), Some(agent));
    let guest_sender = sender.clone();
    let work = async {
        match source {
            Source::ProxyPort => http::serve_proxy(&connection, ByteStream::new(guest_sender, receiver)).await,
            Source::ForwardedPort(_, target) => {
                tunnel::forward(&connection, ByteStream::new(guest_sender, receiver), target).await;
            }
            Source::Link => link::serve(&connection, guest_sender, receiver).await,
        }
    };
    // The proxy may be waiting on a silent server, and would not notice that the workload has closed its end.
    let abandoned = async {
        sender.closed().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        () = connection.run(work) => {}
        () = abandoned => {}
    }
}
