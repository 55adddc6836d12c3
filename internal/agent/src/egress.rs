//! Accepts the workload's outbound connections, and hands each to a client on the host.
//!
//! A client subscribes to a listener with `Request::Listen`. The agent queues each new connection for one
//! subscriber and tells that client, which then takes the connection with `Request::Accept`.
//!
//! Each client's commands get a loopback address of their own for the proxy. So a connection goes to the client
//! that started its command, which has that command's secrets and stays as long as the command runs.
//! A request from the link has no such address, and goes to the oldest client with the highest priority.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use sandkit_protocol::wire::{EgressListener, Exec, Failure, FailureKind, Message, ProxySettings, Receiver, Sender};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_local};

use crate::ca_bundle::CaBundles;
use crate::environment::Environment;
use crate::ports;

const PROXY_PORT: u16 = 13128;
/// Clients get their addresses in turn from 127.64.0.0/10.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 64, 0, 1);
const ADDRESS_COUNT: u32 = 1 << 22;
pub(crate) const LISTEN_BACKLOG: u32 = 1024;
/// How many connections may wait for one client. Any more are closed at once.
const MAX_WAITING: usize = 256;
pub(crate) const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(100);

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
    /// Set if the sandbox has secrets.
    ca_bundles: RefCell<Option<CaBundles>>,
    /// How many checkpoints need the agent to have no TCP socket.
    suspensions: watch::Sender<usize>,
    /// Whatever holds a TCP socket holds a clone of this, so the reference count shows when all are closed.
    socket_token: Rc<()>,
}

struct OpenProxy {
    variables: BTreeMap<String, String>,
    accept_task: JoinHandle<()>,
}

/// One client's offer to forward the connections to one listener.
struct Subscription {
    client: ClientId,
    listener: EgressListener,
    /// See [`ProxySettings::priority`].
    priority: Cell<usize>,
    waiting: RefCell<VecDeque<TcpStream>>,
    /// The link's requests, each of which waits for a stream.
    waiting_on_link: RefCell<VecDeque<oneshot::Sender<(Sender, Receiver)>>>,
    /// Has a message for everything that waits, until the client has been told.
    announcements: mpsc::UnboundedSender<Message>,
}

struct BoundSocket {
    socket: TcpListener,
    _socket_token: Rc<()>,
}

/// Calls its function when dropped.
pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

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

    /// Points a new command of `client` at the proxy, and at CA bundles that have the sandbox's own CA certificate.
    pub(crate) fn add_variables(&self, client: ClientId, exec: &mut Exec, environment: &Environment) {
        if let Some(ca_bundles) = &mut *self.ca_bundles.borrow_mut() {
            ca_bundles.prepare_for(exec, environment);
        }
        // The command's variables override the proxy's. So do the spec's, because the client sends no proxy variable
        // that the spec sets.
        for (name, value) in self.proxy_variables(client) {
            exec.env.entry(name).or_insert(value);
        }
    }

    fn proxy_variables(&self, client: ClientId) -> BTreeMap<String, String> {
        let Some(proxy) = &*self.proxy.borrow() else {
            return BTreeMap::new();
        };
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
            accept_task,
        }));
        if let Some(certificate) = settings.ca_certificate {
            self.ca_bundles
                .borrow_mut()
                .get_or_insert_with(|| CaBundles::new(certificate));
        }
        Ok(())
    }

    /// Closes the proxy's port. A clone has its own network policy, so it must not inherit its source's proxy.
    pub(crate) async fn close_proxy(&self) {
        self.ca_bundles.take();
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
        let (announcements, mut unannounced) = mpsc::unbounded_channel();
        let subscription = Rc::new(Subscription {
            client,
            listener,
            priority: Cell::new(0),
            waiting: RefCell::default(),
            waiting_on_link: RefCell::default(),
            announcements,
        });
        self.subscriptions.borrow_mut().push(Rc::clone(&subscription));
        let _unsubscribe = OnDrop(|| {
            self.subscriptions
                .borrow_mut()
                .retain(|other| !Rc::ptr_eq(other, &subscription));
        });
        sender.message(&Message::Ready).await?;
        let announce = async {
            while let Some(announcement) = unannounced.recv().await {
                sender.message(&announcement).await?;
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
        let mut socket = self
            .find_subscription(client, listener)
            .and_then(|subscription| subscription.waiting.borrow_mut().pop_front())
            .ok_or_else(|| Failure::new(FailureKind::NotFound, "no connection is waiting"))?;
        let _socket_token = Rc::clone(&self.socket_token);
        tokio::select! {
            forwarded = ports::forward(&mut socket, sender, receiver, Some(HALF_CLOSED_TIMEOUT)) => forwarded,
            () = self.wait_until_suspended() => Err(Failure::new(FailureKind::Other, "a snapshot cut it")),
        }
    }

    /// Has a client open a stream for one of the link's requests. Returns `None` if no client can take the request.
    pub(crate) async fn stream_to_host(&self) -> Option<(Sender, Receiver)> {
        let (request, stream) = oneshot::channel();
        {
            let subscription = self.choose_subscription(EgressListener::Proxy, None)?;
            let mut waiting = subscription.waiting_on_link.borrow_mut();
            if waiting.len() >= MAX_WAITING {
                return None;
            }
            waiting.push_back(request);
            subscription.announcements.send(Message::LinkWaiting).ok();
        }
        self.refresh_ca_bundles();
        stream.await.ok()
    }

    /// Gives a stream that `client` has opened to the oldest of the link's requests.
    pub(crate) fn give_stream_to_link(&self, client: ClientId, sender: Sender, receiver: Receiver) {
        if let Some(subscription) = self.find_subscription(client, EgressListener::Proxy)
            && let Some(request) = subscription.waiting_on_link.borrow_mut().pop_front()
        {
            request.send((sender, receiver)).ok();
        }
    }

    /// A running command may have installed a CA certificate for the connection that it now makes.
    fn refresh_ca_bundles(&self) {
        if let Some(ca_bundles) = &mut *self.ca_bundles.borrow_mut() {
            ca_bundles.refresh();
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
            EgressListener::Link => return Err(Failure::new(FailureKind::InvalidInput, "the link has no port")),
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

    /// Queues `connection` for a client. If there is no client, the connection is closed.
    fn queue_for_client(&self, listener: EgressListener, connection: TcpStream) {
        let dialled = connection.local_addr().map(|local| local.ip()).ok();
        if let Some(subscription) = self.choose_subscription(listener, dialled)
            && subscription.waiting.borrow().len() < MAX_WAITING
        {
            self.refresh_ca_bundles();
            subscription.waiting.borrow_mut().push_back(connection);
            subscription.announcements.send(Message::ConnectionWaiting).ok();
        }
    }

    /// The client whose address was `dialled`, or else the oldest client with the highest priority.
    fn choose_subscription(&self, listener: EgressListener, dialled: Option<IpAddr>) -> Option<Rc<Subscription>> {
        self.subscriptions
            .borrow()
            .iter()
            .rev()
            .filter(|subscription| subscription.listener == listener)
            .max_by_key(|subscription| {
                let was_dialled = dialled == Some(IpAddr::V4(subscription.client.proxy_address));
                (was_dialled, subscription.priority.get())
            })
            .cloned()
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
