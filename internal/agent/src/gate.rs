//! Accepts the workload's outward connections, and hands each to a client on the host.
//!
//! Each client's commands are given a loopback address of their own for the proxy. So a connection
//! goes to the client that started its command, which has that command's secrets and stays as long
//! as it runs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_local};

use super::authorities::Authorities;
use super::ports;
use sandkit_protocol::wire::{Door, Failure, FailureKind, Message, Proxy, Receiver, Sender};

const PROXY_PORT: u16 = 13128;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 64, 0, 1);
const ADDRESSES: u32 = 1 << 22;
/// More are closed at once.
const MAX_WAITING: usize = 256;
const HALF_CLOSED_FOR: Duration = Duration::from_secs(60);

/// One connection from the host, known by its address for the proxy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Client(Ipv4Addr);

pub(super) struct Gate {
    clients: Cell<u32>,
    /// Oldest first.
    carriers: RefCell<Vec<Rc<Carrier>>>,
    proxy: RefCell<Option<OpenProxy>>,
    /// How many checkpoints need the agent to have no TCP socket.
    suspensions: watch::Sender<usize>,
    /// Cloned by whatever holds one.
    sockets: Rc<()>,
}

struct OpenProxy {
    variables: BTreeMap<String, String>,
    authorities: Option<Authorities>,
    accepting: JoinHandle<()>,
}

struct Carrier {
    client: Client,
    door: Door,
    rank: Cell<usize>,
    waiting: RefCell<VecDeque<TcpStream>>,
    unannounced: Semaphore,
}

/// Runs when dropped.
pub(super) struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Gate {
    pub(super) fn new() -> Rc<Self> {
        let (clients, carriers, proxy, suspensions, sockets) = Default::default();
        Rc::new(Self {
            clients,
            carriers,
            proxy,
            suspensions,
            sockets,
        })
    }

    pub(super) fn admit(&self) -> Client {
        let number = self.clients.replace((self.clients.get() + 1) % ADDRESSES);
        Client(Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number))
    }

    /// What points a new command of `client` at the proxy, if that is open.
    pub(super) fn variables(&self, Client(address): Client) -> BTreeMap<String, String> {
        let Some(proxy) = &*self.proxy.borrow() else {
            return BTreeMap::new();
        };
        proxy.authorities.iter().for_each(Authorities::refresh);
        let mut variables = proxy.variables.clone();
        for value in variables.values_mut().filter(|value| *value == Proxy::URL) {
            *value = format!("http://{address}:{PROXY_PORT}");
        }
        variables
    }

    pub(super) fn open_proxy(self: &Rc<Self>, client: Client, settings: Proxy) -> Result<(), Failure> {
        let Proxy {
            variables,
            authority,
            rank,
        } = settings;
        self.carrier(client, Door::Proxy)
            .inspect(|carrier| carrier.rank.set(rank));
        let accepting = match self.proxy.take() {
            Some(open) => open.accepting,
            None => spawn_local(Rc::clone(self).accept(Door::Proxy, self.bind(Door::Proxy)?)),
        };
        let authorities = authority.map(Authorities::new);
        self.proxy.replace(Some(OpenProxy {
            variables,
            authorities,
            accepting,
        }));
        Ok(())
    }

    /// For a clone, whose network is its own.
    pub(super) async fn close_proxy(&self) {
        if let Some(open) = self.proxy.take() {
            open.accepting.abort();
            open.accepting.await.ok();
        }
    }

    /// Tells `client` of each connection to `door`, until it leaves.
    pub(super) async fn listen(self: &Rc<Self>, client: Client, door: Door, sender: &Sender) -> Result<(), Failure> {
        let listener = if door == Door::Proxy {
            None
        } else {
            Some(self.bind(door)?)
        };
        let (rank, waiting) = Default::default();
        let carrier = Rc::new(Carrier {
            client,
            door,
            rank,
            waiting,
            unannounced: Semaphore::new(0),
        });
        self.carriers.borrow_mut().push(Rc::clone(&carrier));
        let _leave = Undo(|| self.carriers.borrow_mut().retain(|other| !Rc::ptr_eq(other, &carrier)));
        sender.message(&Message::Ready).await?;
        let announce = async {
            while let Ok(knock) = carrier.unannounced.acquire().await {
                knock.forget();
                sender.message(&Message::Knocked).await?;
            }
            Ok(())
        };
        let Some(listener) = listener else {
            return announce.await;
        };
        tokio::select! {
            ended = announce => ended,
            () = Rc::clone(self).accept(door, listener) => Ok(()),
        }
    }

    pub(super) async fn take(
        &self,
        client: Client,
        door: Door,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Result<(), Failure> {
        let socket = self
            .carrier(client, door)
            .and_then(|carrier| carrier.waiting.borrow_mut().pop_front());
        let socket = socket.ok_or_else(|| Failure::new(FailureKind::NotFound, "no connection is waiting"))?;
        let _socket = Rc::clone(&self.sockets);
        tokio::select! {
            carried = ports::carry(socket, sender, receiver, Some(HALF_CLOSED_FOR)) => carried,
            () = self.until(|suspensions| suspensions > 0) => Err(Failure::new(FailureKind::Other, "a snapshot cut it")),
        }
    }

    /// Closes its sockets until the result is dropped, for a runtime that cannot save them.
    pub(super) async fn suspend(&self) -> Undo<impl FnMut()> {
        self.suspensions.send_modify(|count| *count += 1);
        let resume = Undo(|| self.suspensions.send_modify(|count| *count -= 1));
        while Rc::strong_count(&self.sockets) > 1 {
            tokio::task::yield_now().await;
        }
        self.carriers
            .borrow()
            .iter()
            .for_each(|carrier| carrier.waiting.borrow_mut().clear());
        resume
    }

    async fn until(&self, holds: fn(usize) -> bool) {
        self.suspensions.subscribe().wait_for(|count| holds(*count)).await.ok();
    }

    fn carrier(&self, client: Client, door: Door) -> Option<Rc<Carrier>> {
        self.carriers
            .borrow()
            .iter()
            .find(|carrier| carrier.client == client && carrier.door == door)
            .cloned()
    }

    /// `None` while it is suspended.
    fn bind(&self, door: Door) -> Result<Option<(TcpListener, Rc<()>)>, Failure> {
        if *self.suspensions.borrow() > 0 {
            return Ok(None);
        }
        // Each client has an address of its own, and `accept` turns away whoever is not on the loopback.
        let (address, port) = match door {
            Door::Proxy => (Ipv4Addr::UNSPECIFIED, PROXY_PORT),
            Door::Port(port) => (Ipv4Addr::LOCALHOST, port),
        };
        let listen = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((address, port).into())?;
            socket.listen(1024)
        };
        listen()
            .map(|listener| Some((listener, Rc::clone(&self.sockets))))
            .map_err(|cause: io::Error| {
                let message = format!("cannot listen on port {port} in the sandbox: {}", cause.kind());
                let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
                Failure::new(
                    if is_taken {
                        FailureKind::AlreadyExists
                    } else {
                        Failure::from(cause).kind
                    },
                    message,
                )
            })
    }

    async fn accept(self: Rc<Self>, door: Door, mut bound: Option<(TcpListener, Rc<()>)>) {
        const AGAIN_AFTER: Duration = Duration::from_millis(100);
        loop {
            let Some((listener, _)) = &bound else {
                self.until(|suspensions| suspensions == 0).await;
                match self.bind(door) {
                    Ok(again) => bound = again,
                    Err(_) => tokio::time::sleep(AGAIN_AFTER).await,
                }
                continue;
            };
            tokio::select! {
                biased;
                () = self.until(|suspensions| suspensions > 0) => bound = None,
                accepted = listener.accept() => match accepted {
                    Ok((socket, peer)) if peer.ip().is_loopback() => self.hand_over(door, socket),
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(AGAIN_AFTER).await,
                },
            }
        }
    }

    /// With no client to carry it, the connection is closed.
    fn hand_over(&self, door: Door, socket: TcpStream) {
        let (carriers, asked) = (self.carriers.borrow(), socket.local_addr().map(|local| local.ip()).ok());
        let merit = |carrier: &&Rc<Carrier>| (asked == Some(IpAddr::V4(carrier.client.0)), carrier.rank.get());
        let best = carriers
            .iter()
            .rev()
            .filter(|carrier| carrier.door == door)
            .max_by_key(merit);
        if let Some(carrier) = best.filter(|carrier| carrier.waiting.borrow().len() < MAX_WAITING) {
            carrier.waiting.borrow_mut().push_back(socket);
            carrier.unannounced.add_permits(1);
        }
    }
}
