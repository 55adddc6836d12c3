//! Runs one channel: the handshake, then reading, writing and checking for life.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::frame::MAX_REQUEST;
use super::framing::{FrameReader, Outlet, Written};
use super::stream::Route;
use super::{Decoder, Fault, Frame, Item, Key, Kind, MAX_DATA, Receiver, Request, Sender, VERSIONS};

const PING_EVERY: Duration = Duration::from_secs(5);
const MISSED_PINGS: u32 = 6;
/// Past this many unwritten bytes the host stops reading. An agent that gave credit and read nothing
/// could otherwise have it queue a whole download.
const MAX_BACKLOG: usize = 32 << 20;
const LOOK_AT_BACKLOG_EVERY: Duration = Duration::from_millis(5);
pub(super) const SILENCE_LIMIT: Duration = PING_EVERY.saturating_mul(MISSED_PINGS);

/// The host's end of a channel. It closes when its clones and streams are all dropped.
#[derive(Debug, Clone)]
pub struct Connection(Arc<Shared>);

/// A stream that the host opened.
#[derive(Debug)]
pub struct Incoming {
    /// The request, or why this agent does not understand it.
    pub request: Result<Request, serde_json::Error>,
    /// For the reply.
    pub sender: Sender,
    /// What follows the request.
    pub receiver: Receiver,
}

#[derive(Debug)]
pub(super) struct Shared {
    outgoing: mpsc::UnboundedSender<Frame>,
    state: Mutex<State>,
    quiet_ticks: AtomicU32,
    backlog: Arc<AtomicUsize>,
}

#[derive(Debug, Default)]
struct State {
    routes: HashMap<u32, Route>,
    /// Streams on which nobody awaits an answer.
    standing: HashSet<u32>,
    last_id: u32,
    fault: Option<Fault>,
}

impl State {
    fn is_idle(&self) -> bool {
        self.routes.keys().all(|id| self.standing.contains(id))
    }
}

impl Connection {
    /// Greets an agent. Returns the connection, and a future to spawn that carries its traffic.
    ///
    /// `is_excused` is asked before a silence counts as a fault.
    pub async fn dial<R, W, F>(
        reader: R,
        writer: W,
        key: Key,
        is_excused: impl Fn() -> F,
    ) -> Result<(Self, impl Future<Output = ()>), Fault>
    where
        R: AsyncRead + Unpin,
        W: AsyncWrite + Unpin,
        F: Future<Output = bool>,
    {
        let (mut frames, mut writer) = (FrameReader::new(reader, Decoder::for_host(key)), Written(writer));
        writer.put(key, &[hello()]).await?;
        check_hello(&frames.next().await?)?;
        let (shared, outgoing) = Shared::new();
        let (link, backlog) = (Link(Arc::downgrade(&shared)), Arc::clone(&shared.backlog));
        let traffic = async move {
            let fault = tokio::select! {
                Err(fault) = link.read(frames, None::<fn(Incoming)>) => fault,
                fault = write_queued(writer, key, outgoing, &backlog) => fault,
                Err(fault) = link.check_for_life(is_excused) => fault,
            };
            link.fail(fault);
        };
        Ok((Self(shared), traffic))
    }

    /// Serves a host as the agent until the channel ends, handing over each stream in the order
    /// opened. Sends nothing to a peer that has not shown the key.
    pub async fn serve<R, W>(reader: R, writer: W, key: Key, accept: impl Fn(Incoming)) -> Result<(), Fault>
    where
        R: AsyncRead + Unpin,
        W: AsyncWrite + Unpin,
    {
        Self::serve_into(reader, Written(writer), key, accept).await
    }

    /// The same, for a channel that is one stream of another connection.
    pub async fn serve_inside(
        sender: &Sender,
        receiver: &mut Receiver,
        key: Key,
        accept: impl Fn(Incoming),
    ) -> Result<(), Fault> {
        let (mut arrivals, reader) = tokio::io::duplex(MAX_DATA);
        // Its end is the reader's too, once that has had all that came.
        let inward = async move {
            while let Ok(Item::Data(data)) = receiver.next().await
                && arrivals.write_all(&data).await.is_ok()
            {}
            drop(arrivals);
            std::future::pending().await
        };
        tokio::select! {
            served = Self::serve_into(reader, sender, key, accept) => served,
            never = inward => never,
        }
    }

    async fn serve_into(
        reader: impl AsyncRead + Unpin,
        mut writer: impl Outlet,
        key: Key,
        accept: impl Fn(Incoming),
    ) -> Result<(), Fault> {
        let mut frames = FrameReader::new(reader, Decoder::for_agent(key));
        let greeting = frames.next().await?;
        writer.put(key, &[hello()]).await?;
        check_hello(&greeting)?;
        let (shared, outgoing) = Shared::new();
        let (link, backlog) = (Link(Arc::downgrade(&shared)), Arc::clone(&shared.backlog));
        tokio::select! {
            read = link.read(frames, Some(accept)) => read,
            fault = write_queued(writer, key, outgoing, &backlog) => Err(fault),
        }
    }

    /// Opens a stream.
    pub fn open(&self, request: &Request) -> Result<(Sender, Receiver), Fault> {
        let payload = serde_json::to_vec(request)
            .ok()
            .filter(|payload| payload.len() <= MAX_REQUEST);
        let payload = payload.ok_or(Fault::TooLarge)?;
        let mut state = self.0.state();
        if let Some(fault) = &state.fault {
            return Err(fault.clone());
        }
        // The host's ids are odd, which leaves the even ones for streams that an agent opens.
        let id = loop {
            state.last_id = state.last_id.wrapping_add(1) | 1;
            if !state.routes.contains_key(&state.last_id) {
                break state.last_id;
            }
        };
        let (route, sender, receiver) = Route::new(id, &self.0);
        state.routes.insert(id, route);
        self.0.queue(Frame::new(id, Kind::Open, payload));
        Ok((sender, receiver))
    }

    /// Opens a stream that only waits for news, so that a silent agent is no fault on its account.
    pub fn open_standing(&self, request: &Request) -> Result<Receiver, Fault> {
        let (sender, receiver) = self.open(request)?;
        self.0.state().standing.insert(sender.id);
        Ok(receiver)
    }

    /// Why the connection has ended, if it has.
    pub fn fault(&self) -> Option<Fault> {
        self.0.fault()
    }
}

impl Shared {
    fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Frame>) {
        // Bounded all the same: data waits for credit before it is queued.
        let (outgoing, queue) = mpsc::unbounded_channel();
        (
            Arc::new(Self {
                outgoing,
                state: Mutex::default(),
                quiet_ticks: AtomicU32::new(0),
                backlog: Arc::default(),
            }),
            queue,
        )
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn queue(&self, frame: Frame) {
        self.backlog.fetch_add(weight(&frame), Ordering::Relaxed);
        self.outgoing.send(frame).ok();
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        self.state().fault.clone()
    }

    pub(super) fn close_stream(&self, id: u32) {
        let mut state = self.state();
        state.standing.remove(&id);
        if state.routes.remove(&id).is_some() {
            self.queue(Frame::new(id, Kind::Close, Bytes::new()));
        }
    }
}

/// The traffic's hold on the connection. However the traffic stops, every stream then fails.
struct Link(Weak<Shared>);

impl Link {
    fn shared(&self) -> Result<Arc<Shared>, Fault> {
        self.0.upgrade().ok_or(Fault::Disconnected)
    }

    async fn read(
        &self,
        mut frames: FrameReader<impl AsyncRead + Unpin>,
        accept: Option<impl Fn(Incoming)>,
    ) -> Result<(), Fault> {
        loop {
            while accept.is_none() && self.shared()?.backlog.load(Ordering::Relaxed) > MAX_BACKLOG {
                tokio::time::sleep(LOOK_AT_BACKLOG_EVERY).await;
            }
            let frame = frames.next().await?;
            let shared = self.shared()?;
            shared.quiet_ticks.store(0, Ordering::Relaxed);
            let mut state = shared.state();
            // A frame for an unknown stream was on its way when we closed that stream.
            match (frame.kind, state.routes.get(&frame.stream), &accept) {
                (Kind::Open, None, Some(accept)) => {
                    let (route, sender, receiver) = Route::new(frame.stream, &shared);
                    state.routes.insert(frame.stream, route);
                    drop(state);
                    accept(Incoming {
                        request: serde_json::from_slice(&frame.payload),
                        sender,
                        receiver,
                    });
                }
                (Kind::Hello | Kind::Open, ..) => {
                    return Err(Fault::Breach(format!("it sent an unexpected {:?}", frame.kind)));
                }
                (Kind::Ping, _, Some(_)) => shared.queue(frame),
                (Kind::Ping, ..) | (_, None, _) => {}
                (Kind::Close, ..) => drop(state.routes.remove(&frame.stream)),
                (Kind::Credit, Some(route), _) => route.grant(&frame.payload)?,
                (_, Some(route), _) => route.deliver(frame)?,
            }
        }
    }

    /// Counts ticks rather than time, so that a suspended client does not blame the sandbox.
    async fn check_for_life<F: Future<Output = bool>>(&self, is_excused: impl Fn() -> F) -> Result<(), Fault> {
        loop {
            tokio::time::sleep(PING_EVERY).await;
            let shared = self.shared()?;
            // An unanswered ping keeps the count going after its caller has given up.
            if shared.state().is_idle() && shared.quiet_ticks.load(Ordering::Relaxed) == 0 {
                continue;
            }
            match shared.quiet_ticks.fetch_add(1, Ordering::Relaxed) {
                0 => {}
                _ if is_excused().await => shared.quiet_ticks.store(1, Ordering::Relaxed),
                MISSED_PINGS.. => return Err(Fault::Silent),
                _ => {}
            }
            shared.queue(Frame::new(0, Kind::Ping, Bytes::new()));
        }
    }

    fn fail(&self, fault: Fault) {
        if let Ok(shared) = self.shared() {
            let mut state = shared.state();
            state.fault.get_or_insert(fault);
            state.routes.clear();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.fail(Fault::Disconnected);
    }
}

fn weight(frame: &Frame) -> usize {
    size_of::<Frame>() + frame.payload.len()
}

fn hello() -> Frame {
    Frame::new(0, Kind::Hello, vec![*VERSIONS.start(), *VERSIONS.end()])
}

fn check_hello(frame: &Frame) -> Result<(), Fault> {
    match (frame.kind, &frame.payload[..]) {
        (Kind::Hello, [lowest, highest, ..]) if lowest <= VERSIONS.end() && highest >= VERSIONS.start() => Ok(()),
        (Kind::Hello, [lowest, highest, ..]) => Err(Fault::Breach(format!(
            "it speaks protocol versions {lowest} to {highest}, and this side {} to {}",
            VERSIONS.start(),
            VERSIONS.end()
        ))),
        _ => Err(Fault::Breach("it did not begin with a greeting".into())),
    }
}

async fn write_queued(
    mut outlet: impl Outlet,
    key: Key,
    mut queue: mpsc::UnboundedReceiver<Frame>,
    backlog: &AtomicUsize,
) -> Fault {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 256).await > 0 {
        if outlet.put(key, &batch).await.is_err() {
            // The reader will end too, after delivering what the other side sent last.
            tokio::time::sleep(PING_EVERY).await;
            break;
        }
        backlog.fetch_sub(batch.drain(..).map(|frame| weight(&frame)).sum(), Ordering::Relaxed);
    }
    Fault::Disconnected
}
