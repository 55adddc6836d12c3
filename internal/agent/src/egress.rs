//! Accepts the workload's outbound connections, and hands each to a client on the host.
//!
//! A client subscribes to a listener with `Request::Listen`. The agent queues each new connection for one
//! subscriber and tells that client, which then takes the connection with `Request::Accept`.
//!
//! Each client's commands get a loopback address of their own for the proxy. So a connection goes to the client
//! that started its command, which has that command's secrets and stays as long as the command runs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use sandkit_protocol::wire::{EgressListener, Failure, FailureKind, Message, ProxySettings, Receiver, Sender};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_local};

use crate::ca_bundle::CaBundle;
use crate::ports;

const PROXY_PORT: u16 = 13128;
/// Clients get their addresses in turn from 127.64.0.0/10.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 64, 0, 1);
const ADDRESS_COUNT: u32 = 1 << 22;
const LISTEN_BACKLOG: u32 = 1024;
/// How many connections may wait for one client. Any more are closed at once.
const MAX_WAITING: usize = 256;
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Identifies one client's connection to the agent, by the proxy address that its commands get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ClientId {
    proxy_address: Ipv4Addr,
}

#[derive(Default)]
pub(crate) struct Egress {
    next_client_number: Cell<u32>,
    /// Oldest first.
    subscriptions: RefCell<Vec<Rc<Subscription>>>,
    proxy: RefCell<Option<OpenProxy>>,
    /// How many checkpoints need the agent to have no TCP socket.
    suspensions: watch::Sender<usize>,
    /// Whatever holds a TCP socket holds a clone of this, so the reference count shows when all are closed.
    socket_token: Rc<()>,
}

struct OpenProxy {
    variables: BTreeMap<String, String>,
    ca_bundle: Option<CaBundle>,
    accept_task: JoinHandle<()>,
}

/// One client's offer to forward the connections to one listener.
struct Subscription {
    client: ClientId,
    listener: EgressListener,
    /// See [`ProxySettings::priority`].
    priority: Cell<usize>,
    waiting: RefCell<VecDeque<TcpStream>>,
    /// Has a permit for each waiting connection of which the client has not been told.
    unannounced: Semaphore,
}

struct BoundSocket {
    socket: TcpListener,
    _socket_token: Rc<()>,
}

/// Calls its function when dropped.
pub(crate) struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Egress {
    pub(crate) fn new_client_id(&self) -> ClientId {
        let number = self.next_client_number.get();
        self.next_client_number.set((number + 1) % ADDRESS_COUNT);
        ClientId {
            proxy_address: Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number),
        }
    }

    /// The variables that point a new command of `client` at the proxy. Also brings the CA bundle up to date.
    pub(crate) fn proxy_variables(&self, client: ClientId) -> BTreeMap<String, String> {
        let Some(proxy) = &*self.proxy.borrow() else {
            return BTreeMap::new();
        };
        if let Some(ca_bundle) = &proxy.ca_bundle {
            ca_bundle.refresh();
        }
        let mut variables = proxy.variables.clone();
        for value in variables.values_mut() {
            if value == ProxySettings::URL_PLACEHOLDER {
                *value = format!("http://{}:{PROXY_PORT}", client.proxy_address);
            }
        }
        variables
    }

    /// Starts listening on the proxy's port if need be, and replaces the proxy's settings.
    pub(crate) fn open_proxy(self: &Rc<Self>, client: ClientId, settings: ProxySettings) -> Result<(), Failure> {
        if let Some(subscription) = self.find_subscription(client, EgressListener::Proxy) {
            subscription.priority.set(settings.priority);
        }
        let accept_task = match self.proxy.take() {
            Some(proxy) => proxy.accept_task,
            None => {
                let bound = self.bind(EgressListener::Proxy)?;
                spawn_local(Rc::clone(self).accept_loop(EgressListener::Proxy, bound))
            }
        };
        self.proxy.replace(Some(OpenProxy {
            variables: settings.variables,
            ca_bundle: settings.ca_certificate.map(CaBundle::new),
            accept_task,
        }));
        Ok(())
    }

    /// Closes the proxy's port. A clone has its own network policy, so it must not inherit its source's proxy.
    pub(crate) async fn close_proxy(&self) {
        if let Some(proxy) = self.proxy.take() {
            proxy.accept_task.abort();
            proxy.accept_task.await.ok();
        }
    }

    /// Tells `client` of each connection to `listener`, until the client closes the stream.
    pub(crate) async fn listen(
        self: &Rc<Self>,
        client: ClientId,
        listener: EgressListener,
        sender: &Sender,
    ) -> Result<(), Failure> {
        // The proxy's port is shared, and `open_proxy` accepts on it. Any other port belongs to this call.
        let owns_port = listener != EgressListener::Proxy;
        let bound = if owns_port { self.bind(listener)? } else { None };
        let subscription = Rc::new(Subscription {
            client,
            listener,
            priority: Cell::new(0),
            waiting: RefCell::default(),
            unannounced: Semaphore::new(0),
        });
        self.subscriptions.borrow_mut().push(Rc::clone(&subscription));
        let _unsubscribe = OnDrop(|| {
            self.subscriptions
                .borrow_mut()
                .retain(|other| !Rc::ptr_eq(other, &subscription));
        });
        sender.message(&Message::Ready).await?;
        let announce = async {
            while let Ok(permit) = subscription.unannounced.acquire().await {
                permit.forget();
                sender.message(&Message::ConnectionWaiting).await?;
            }
            Ok(())
        };
        if !owns_port {
            return announce.await;
        }
        tokio::select! {
            ended = announce => ended,
            () = Rc::clone(self).accept_loop(listener, bound) => Ok(()),
        }
    }

    /// Forwards the oldest connection that waits for `client`, over this stream.
    pub(crate) async fn forward_next(
        &self,
        client: ClientId,
        listener: EgressListener,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Result<(), Failure> {
        let socket = self
            .find_subscription(client, listener)
            .and_then(|subscription| subscription.waiting.borrow_mut().pop_front())
            .ok_or_else(|| Failure::new(FailureKind::NotFound, "no connection is waiting"))?;
        let _socket_token = Rc::clone(&self.socket_token);
        tokio::select! {
            forwarded = ports::forward(socket, sender, receiver, Some(HALF_CLOSED_TIMEOUT)) => forwarded,
            () = self.wait_until_suspended() => Err(Failure::new(FailureKind::Other, "a snapshot cut it")),
        }
    }

    /// Keeps every egress socket closed until the result is dropped, for a runtime that cannot save TCP sockets.
    pub(crate) async fn suspend(&self) -> OnDrop<impl FnMut()> {
        self.suspensions.send_modify(|count| *count += 1);
        let resume = OnDrop(|| self.suspensions.send_modify(|count| *count -= 1));
        while Rc::strong_count(&self.socket_token) > 1 {
            tokio::task::yield_now().await;
        }
        for subscription in self.subscriptions.borrow().iter() {
            subscription.waiting.borrow_mut().clear();
        }
        resume
    }

    async fn wait_until_suspended(&self) {
        self.suspensions.subscribe().wait_for(|count| *count > 0).await.ok();
    }

    async fn wait_until_resumed(&self) {
        self.suspensions.subscribe().wait_for(|count| *count == 0).await.ok();
    }

    fn find_subscription(&self, client: ClientId, listener: EgressListener) -> Option<Rc<Subscription>> {
        self.subscriptions
            .borrow()
            .iter()
            .find(|subscription| subscription.client == client && subscription.listener == listener)
            .cloned()
    }

    /// Binds the listener's port, or returns `None` while egress is suspended.
    fn bind(&self, listener: EgressListener) -> Result<Option<BoundSocket>, Failure> {
        if *self.suspensions.borrow() > 0 {
            return Ok(None);
        }
        let (address, port) = match listener {
            // The proxy must answer on every client's address. `accept_loop` refuses peers outside the loopback.
            EgressListener::Proxy => (Ipv4Addr::UNSPECIFIED, PROXY_PORT),
            EgressListener::Port(port) => (Ipv4Addr::LOCALHOST, port),
        };
        Ok(Some(BoundSocket {
            socket: listen_on(address, port).map_err(|cause| cannot_listen(port, cause))?,
            _socket_token: Rc::clone(&self.socket_token),
        }))
    }

    /// Accepts connections for ever. The port is closed during a suspension, and bound again afterwards.
    async fn accept_loop(self: Rc<Self>, listener: EgressListener, mut bound: Option<BoundSocket>) {
        loop {
            let Some(BoundSocket { socket, .. }) = &bound else {
                self.wait_until_resumed().await;
                match self.bind(listener) {
                    Ok(rebound) => bound = rebound,
                    Err(_) => tokio::time::sleep(RETRY_DELAY).await,
                }
                continue;
            };
            tokio::select! {
                biased;
                () = self.wait_until_suspended() => bound = None,
                accepted = socket.accept() => match accepted {
                    Ok((connection, peer)) if peer.ip().is_loopback() => self.queue_for_client(listener, connection),
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(RETRY_DELAY).await,
                },
            }
        }
    }

    /// Queues `connection` for the client whose address it dialled, or else for the oldest client with the highest
    /// priority. If there is no client, the connection is closed.
    fn queue_for_client(&self, listener: EgressListener, connection: TcpStream) {
        let subscriptions = self.subscriptions.borrow();
        let dialled = connection.local_addr().map(|local| local.ip()).ok();
        let best = subscriptions
            .iter()
            .rev()
            .filter(|subscription| subscription.listener == listener)
            .max_by_key(|subscription| {
                let was_dialled = dialled == Some(IpAddr::V4(subscription.client.proxy_address));
                (was_dialled, subscription.priority.get())
            });
        if let Some(subscription) = best
            && subscription.waiting.borrow().len() < MAX_WAITING
        {
            subscription.waiting.borrow_mut().push_back(connection);
            subscription.unannounced.add_permits(1);
        }
    }
}

fn listen_on(address: Ipv4Addr, port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((address, port).into())?;
    socket.listen(LISTEN_BACKLOG)
}

fn cannot_listen(port: u16, cause: io::Error) -> Failure {
    let message = format!("cannot listen on port {port} in the sandbox: {}", cause.kind());
    let kind = match cause.kind() {
        io::ErrorKind::AddrInUse => FailureKind::AlreadyExists,
        _ => Failure::from(cause).kind,
    };
    Failure::new(kind, message)
}
