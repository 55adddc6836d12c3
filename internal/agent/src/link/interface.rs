//! The open link: reads its packets, and asks the host about each lookup and each connection.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::rc::Rc;
use std::time::Duration;

use rustix::net::sockopt;
use sandkit_linux::link::{LinkDevice, MTU, OWN_ADDRESS};
use sandkit_protocol::config::DEFAULT_HOSTNAME;
use sandkit_protocol::wire::{FailureKind, Item, Message, Receiver, Sender};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::device::Device;
use super::dns::{Answer, Query};
use super::flows::{Alias, FlowTable, Verdict};
use super::names::NameTable;
use super::packet::{self, Packet};
use super::time_wait::TimeWait;
use crate::egress::{Egress, HALF_CLOSED_TIMEOUT, LISTEN_BACKLOG, RETRY_DELAY};
use crate::ports;

/// How long the handshake of an admitted connection may take. Both of its ends are in the sandbox's kernel.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// One connection's buffers may fill only this part of the link's queue, since a dropped packet stalls a transfer.
const QUEUE_SHARE: usize = 8;
/// A socket's buffer must hold a few of the largest packets.
const MIN_BUFFER_BYTES: usize = 128 * 1024;

pub(super) struct Interface {
    device: Device,
    /// See [`LinkDevice::header`].
    header: Vec<u8>,
    listener: TcpListener,
    flows: RefCell<FlowTable>,
    /// The admitted flows that the listener has yet to accept.
    handshakes: RefCell<HashMap<Alias, oneshot::Sender<TcpStream>>>,
    names: Rc<RefCell<NameTable>>,
    time_wait: Rc<TimeWait>,
    egress: Rc<Egress>,
    /// Each task holds the interface, so only [`close`](Self::close) frees it.
    tasks: RefCell<JoinSet<()>>,
}

impl Interface {
    pub(super) fn open(
        egress: Rc<Egress>,
        names: Rc<RefCell<NameTable>>,
        time_wait: Rc<TimeWait>,
    ) -> io::Result<Rc<Self>> {
        let device = LinkDevice::open()?;
        let listener = listen((device.queue_bytes / QUEUE_SHARE).max(MIN_BUFFER_BYTES))?;
        let listener_address = SocketAddrV4::new(OWN_ADDRESS, listener.local_addr()?.port());
        let interface = Rc::new(Self {
            device: if device.is_tun {
                Device::from_tun(device.fd)?
            } else {
                Device::from_packet_socket(device.fd)?
            },
            header: device.header,
            listener,
            flows: RefCell::new(FlowTable::new(listener_address)),
            handshakes: RefCell::default(),
            names,
            time_wait,
            egress,
            tasks: RefCell::default(),
        });
        interface.spawn(Rc::clone(&interface).read_packets());
        interface.spawn(Rc::clone(&interface).accept_flows());
        Ok(interface)
    }

    /// Stops every task, and resets every connection. The device closes when the caller drops the interface.
    pub(super) async fn close(&self) {
        self.tasks.take().shutdown().await;
        for reset in self.flows.borrow().resets() {
            self.send(&reset);
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_local(task);
    }

    /// Sends a new IP packet to the sandbox's kernel.
    fn send(&self, packet: &[u8]) {
        self.send_frame(&[&self.header, packet].concat());
    }

    /// A packet that cannot be written is lost, as on any network.
    fn send_frame(&self, frame: &[u8]) {
        rustix::io::write(&self.device, frame).ok();
    }

    async fn read_packets(self: Rc<Self>) {
        let mut buffer = vec![0; self.header.len() + usize::from(MTU)];
        loop {
            match self.device.read(&mut buffer).await {
                Ok(length) => self.handle_frame(&mut buffer[..length]),
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    fn handle_frame(self: &Rc<Self>, frame: &mut [u8]) {
        let Some(ip_packet) = frame.get_mut(self.header.len()..) else {
            return;
        };
        let verdict = match packet::parse(ip_packet) {
            Some(Packet::Tcp(segment)) => {
                if segment.is_closing {
                    self.time_wait.start();
                }
                self.flows.borrow_mut().translate(&segment, ip_packet)
            }
            Some(Packet::Dns {
                source,
                destination,
                message,
            }) => {
                if let Some(query) = Query::parse(message) {
                    self.spawn(Rc::clone(self).answer_query(query, source, destination));
                }
                return;
            }
            Some(Packet::Unsupported { answer }) => Verdict::Answer(answer),
            None => return,
        };
        match verdict {
            Verdict::Forward => self.send_frame(frame),
            Verdict::ForwardReset(alias) => {
                self.send_frame(frame);
                // The workload may have given up while the host was connecting.
                self.handshakes.borrow_mut().remove(&alias);
            }
            Verdict::Ask(alias, destination) => {
                // The frame's own header may say that the SYN's checksum is unfinished.
                let header = frame[..self.header.len()].to_vec();
                self.spawn(Rc::clone(self).serve_flow(alias, destination, header));
            }
            Verdict::Answer(answer) => self.send(&answer),
            Verdict::Drop => {}
        }
    }

    async fn accept_flows(self: Rc<Self>) {
        loop {
            match self.listener.accept().await {
                Ok((socket, SocketAddr::V4(alias))) => {
                    if let Some(handshake) = self.handshakes.borrow_mut().remove(&alias) {
                        handshake.send(socket).ok();
                    }
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    async fn answer_query(self: Rc<Self>, query: Query, client: SocketAddrV4, server: SocketAddrV4) {
        let answer = match query.wanted_name() {
            Ok(name) => self.look_up(name).await,
            Err(answer) => answer,
        };
        if let Some(reply) = query.reply(answer)
            && let Some(datagram) = packet::datagram(server, client, &reply)
        {
            self.send(&datagram);
        }
    }

    async fn look_up(&self, name: String) -> Answer {
        if name.rsplit('.').next() == Some("localhost") {
            return Answer::Address(Ipv4Addr::LOCALHOST);
        }
        if name == DEFAULT_HOSTNAME || name.as_bytes() == rustix::system::uname().nodename().to_bytes() {
            // A connection to the sandbox's own address sends no packet over the link.
            self.time_wait.start();
            return Answer::Address(OWN_ADDRESS);
        }
        match self.ask_host(Message::Lookup(name.clone())).await {
            Ok(_) => Answer::Address(self.names.borrow_mut().address_of(&name)),
            Err(FailureKind::NotFound) => Answer::NoSuchName,
            Err(_) => Answer::Failure,
        }
    }

    async fn serve_flow(self: Rc<Self>, alias: Alias, destination: SocketAddrV4, syn_header: Vec<u8>) {
        let Some((sender, mut receiver)) = self.connect_through_host(destination).await else {
            if let Some(reset) = self.flows.borrow_mut().refuse(alias) {
                self.send(&reset);
            }
            return;
        };
        let (handshake, accepted) = oneshot::channel();
        self.handshakes.borrow_mut().insert(alias, handshake);
        if let Some(syn) = self.flows.borrow_mut().admit(alias) {
            self.send_frame(&[syn_header, syn].concat());
        }
        if let Ok(Ok(socket)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, accepted).await {
            ports::forward_or_reset(socket, &sender, &mut receiver, Some(HALF_CLOSED_TIMEOUT))
                .await
                .ok();
        }
        self.handshakes.borrow_mut().remove(&alias);
        self.flows.borrow_mut().finish(alias);
    }

    async fn connect_through_host(&self, destination: SocketAddrV4) -> Option<(Sender, Receiver)> {
        let host = self.names.borrow().host_at(*destination.ip())?;
        let port = destination.port();
        self.ask_host(Message::Connect { host, port }).await.ok()
    }

    /// Returns the stream on which the host has said yes.
    async fn ask_host(&self, question: Message) -> Result<(Sender, Receiver), FailureKind> {
        let (sender, mut receiver) = self.egress.stream_to_host().await.ok_or(FailureKind::Other)?;
        sender.message(&question).await.map_err(|_| FailureKind::Other)?;
        match receiver.next().await {
            Ok(Item::Message(Message::Ready)) => Ok((sender, receiver)),
            Ok(Item::Message(Message::Failed(failure))) => Err(failure.kind),
            _ => Err(FailureKind::Other),
        }
    }
}

/// Listens on a free port. Each accepted socket inherits the buffers' size.
fn listen(buffer_bytes: usize) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    sockopt::set_socket_send_buffer_size(&socket, buffer_bytes)?;
    sockopt::set_socket_recv_buffer_size(&socket, buffer_bytes)?;
    socket.bind((OWN_ADDRESS, 0).into())?;
    socket.listen(LISTEN_BACKLOG)
}
