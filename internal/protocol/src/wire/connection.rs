//! Multiplexes streams over one channel: the handshake, then reading, writing and pinging.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use bytes::Bytes;
use sandkit_support::lock;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::frame::MAX_REQUEST;
use super::frame_io::{FrameReader, FrameSink, FrameWriter};
use super::stream::Route;
use super::{Decoder, Frame, FrameKind, Item, Key, MAX_DATA, Receiver, Request, Sender, TransportError, VERSIONS};

const PING_INTERVAL: Duration = Duration::from_secs(5);
const MAX_MISSED_PINGS: u32 = 6;
pub(super) const UNRESPONSIVE_AFTER: Duration = PING_INTERVAL.saturating_mul(MAX_MISSED_PINGS);
/// With this many bytes queued for the agent, the client stops reading frames, and so gets no more credit. Otherwise an
/// agent that grants credit and never reads could make the client buffer all of a proxied response.
const MAX_BACKLOG: usize = 32 << 20;
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_FRAMES_PER_WRITE: usize = 256;

/// The client's end of a channel. The channel closes when all clones and streams are dropped.
#[derive(Debug, Clone)]
pub struct Connection(Arc<Shared>);

/// A stream that a client opened, as the agent receives it.
#[derive(Debug)]
pub struct Incoming {
    /// The request, or why this agent does not understand it.
    pub request: Result<Request, serde_json::Error>,
    /// Sends the reply.
    pub sender: Sender,
    /// Receives what follows the request.
    pub receiver: Receiver,
}

/// What a connection's handles, streams and I/O task share.
#[derive(Debug)]
pub(super) struct Shared {
    outgoing: mpsc::UnboundedSender<Frame>,
    state: Mutex<State>,
    /// How many pings have been sent since the last frame arrived.
    unanswered_pings: AtomicU32,
    /// How many bytes are queued in `outgoing` and not yet written.
    backlog: Arc<AtomicUsize>,
}

#[derive(Debug, Default)]
struct State {
    routes: HashMap<u32, Route>,
    /// The streams opened by [`Connection::subscribe`].
    subscriptions: HashSet<u32>,
    last_id: u32,
    transport_error: Option<TransportError>,
}

impl State {
    /// Whether no caller is waiting for a reply.
    fn is_idle(&self) -> bool {
        self.routes.keys().all(|id| self.subscriptions.contains(id))
    }
}

impl Connection {
    /// Does the handshake with an agent. Returns the connection, and its I/O task for the caller to spawn.
    ///
    /// When a ping goes unanswered, `is_silence_expected` is asked whether there is a reason, such as a checkpoint.
    ///
    /// # Errors
    /// [`TransportError::Disconnected`] if the channel ends, and [`TransportError::ProtocolViolation`] if the peer is not a compatible
    /// agent with this key.
    pub async fn connect<R, W, F>(
        reader: R,
        writer: W,
        key: Key,
        is_silence_expected: impl Fn() -> F,
    ) -> Result<(Self, impl Future<Output = ()>), TransportError>
    where
        R: AsyncRead + Unpin,
        W: AsyncWrite + Unpin,
        F: Future<Output = bool>,
    {
        let mut frames = FrameReader::new(reader, Decoder::for_client(key));
        let mut writer = FrameWriter(writer);
        writer.write_frames(key, &[hello()]).await?;
        check_hello(&frames.next().await?)?;
        let (shared, outgoing) = Shared::new();
        let task = IoTask(Arc::downgrade(&shared));
        let backlog = Arc::clone(&shared.backlog);
        let run_task = async move {
            let transport_error = tokio::select! {
                Err(transport_error) = task.read_frames(frames, None::<fn(Incoming)>) => transport_error,
                transport_error = write_queued(writer, key, outgoing, &backlog) => transport_error,
                Err(transport_error) = task.ping_agent(is_silence_expected) => transport_error,
            };
            tracing::debug!(cause = ?transport_error, "the connection to the agent ended");
            task.fail_all_streams(transport_error);
        };
        Ok((Self(shared), run_task))
    }

    /// Serves one client as the agent until the channel ends, passing each stream to `accept` in the order
    /// opened. Sends nothing to a peer that has not shown the key.
    pub async fn serve<R, W>(reader: R, writer: W, key: Key, accept: impl Fn(Incoming)) -> Result<(), TransportError>
    where
        R: AsyncRead + Unpin,
        W: AsyncWrite + Unpin,
    {
        Self::serve_into(reader, FrameWriter(writer), key, accept).await
    }

    /// Like [`serve`](Self::serve), for a channel that is tunnelled through one stream of another connection.
    pub async fn serve_tunnelled(
        sender: &Sender,
        receiver: &mut Receiver,
        key: Key,
        accept: impl Fn(Incoming),
    ) -> Result<(), TransportError> {
        let (mut pipe_writer, pipe_reader) = tokio::io::duplex(MAX_DATA);
        let feed_pipe = async move {
            while let Ok(Item::Data(data)) = receiver.next().await {
                if pipe_writer.write_all(&data).await.is_err() {
                    break;
                }
            }
            // The server must still read what is in the pipe, and then ends at its end of file.
            drop(pipe_writer);
            std::future::pending().await
        };
        tokio::select! {
            served = Self::serve_into(pipe_reader, sender, key, accept) => served,
            never = feed_pipe => never,
        }
    }

    async fn serve_into(
        reader: impl AsyncRead + Unpin,
        mut writer: impl FrameSink,
        key: Key,
        accept: impl Fn(Incoming),
    ) -> Result<(), TransportError> {
        let mut frames = FrameReader::new(reader, Decoder::for_agent(key));
        let client_hello = frames.next().await?;
        writer.write_frames(key, &[hello()]).await?;
        check_hello(&client_hello)?;
        let (shared, outgoing) = Shared::new();
        let task = IoTask(Arc::downgrade(&shared));
        let backlog = Arc::clone(&shared.backlog);
        tokio::select! {
            read = task.read_frames(frames, Some(accept)) => read,
            transport_error = write_queued(writer, key, outgoing, &backlog) => Err(transport_error),
        }
    }

    /// Opens a stream with `request`.
    ///
    /// # Errors
    /// [`TransportError::TooLarge`] if the request does not fit in a frame, or the error that ended the connection.
    pub fn open(&self, request: &Request) -> Result<(Sender, Receiver), TransportError> {
        let payload = serde_json::to_vec(request)
            .ok()
            .filter(|payload| payload.len() <= MAX_REQUEST);
        let payload = payload.ok_or(TransportError::TooLarge)?;
        let mut state = self.0.state();
        if let Some(transport_error) = &state.transport_error {
            return Err(transport_error.clone());
        }
        // The client's ids are odd. Even ids are reserved: no agent opens a stream.
        let id = loop {
            state.last_id = state.last_id.wrapping_add(1) | 1;
            if !state.routes.contains_key(&state.last_id) {
                break state.last_id;
            }
        };
        let (route, sender, receiver) = Route::new(id, &self.0);
        state.routes.insert(id, route);
        self.0.queue(Frame::new(id, FrameKind::Open, payload));
        Ok((sender, receiver))
    }

    /// Opens a stream that only waits for events. The agent is not pinged while only such streams are open.
    pub fn subscribe(&self, request: &Request) -> Result<Receiver, TransportError> {
        let (sender, receiver) = self.open(request)?;
        self.0.state().subscriptions.insert(sender.id);
        Ok(receiver)
    }

    /// Why the connection has ended, if it has.
    pub fn transport_error(&self) -> Option<TransportError> {
        self.0.transport_error()
    }
}

impl Shared {
    fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Frame>) {
        // The queue is bounded in effect, because data waits for credit before it is queued.
        let (outgoing, queue) = mpsc::unbounded_channel();
        let shared = Self {
            outgoing,
            state: Mutex::default(),
            unanswered_pings: AtomicU32::new(0),
            backlog: Arc::default(),
        };
        (Arc::new(shared), queue)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn queue(&self, frame: Frame) {
        self.backlog.fetch_add(queued_size(&frame), Ordering::Relaxed);
        self.outgoing.send(frame).ok();
    }

    pub(super) fn transport_error(&self) -> Option<TransportError> {
        self.state().transport_error.clone()
    }

    pub(super) fn close_stream(&self, id: u32) {
        let mut state = self.state();
        state.subscriptions.remove(&id);
        if state.routes.remove(&id).is_some() {
            self.queue(Frame::new(id, FrameKind::Close, Bytes::new()));
        }
    }
}

/// The I/O task's weak reference to the connection. However the task stops, every stream then fails.
struct IoTask(Weak<Shared>);

impl IoTask {
    fn shared(&self) -> Result<Arc<Shared>, TransportError> {
        self.0.upgrade().ok_or(TransportError::Disconnected)
    }

    /// Routes incoming frames to their streams. `accept` is `Some` in the agent, and `None` in a client.
    async fn read_frames(
        &self,
        mut frames: FrameReader<impl AsyncRead + Unpin>,
        accept: Option<impl Fn(Incoming)>,
    ) -> Result<(), TransportError> {
        loop {
            while accept.is_none() && self.shared()?.backlog.load(Ordering::Relaxed) > MAX_BACKLOG {
                tokio::time::sleep(BACKLOG_POLL_INTERVAL).await;
            }
            let frame = frames.next().await?;
            let shared = self.shared()?;
            shared.unanswered_pings.store(0, Ordering::Relaxed);
            let mut state = shared.state();
            match (frame.kind, state.routes.get(&frame.stream), &accept) {
                (FrameKind::Open, None, Some(accept)) => {
                    let (route, sender, receiver) = Route::new(frame.stream, &shared);
                    state.routes.insert(frame.stream, route);
                    drop(state);
                    accept(Incoming {
                        request: serde_json::from_slice(&frame.payload),
                        sender,
                        receiver,
                    });
                }
                (FrameKind::Hello | FrameKind::Open, ..) => {
                    return Err(TransportError::ProtocolViolation(format!(
                        "it sent an unexpected {:?}",
                        frame.kind
                    )));
                }
                (FrameKind::Ping, _, Some(_)) => shared.queue(frame),
                // The agent's echo has done its job by arriving.
                (FrameKind::Ping, _, None) => {}
                // The frame was already on its way when this side closed the stream.
                (_, None, _) => {}
                (FrameKind::Close, ..) => drop(state.routes.remove(&frame.stream)),
                (FrameKind::Credit, Some(route), _) => route.add_credit(&frame.payload)?,
                (_, Some(route), _) => route.deliver(frame)?,
            }
        }
    }

    /// Pings the agent while a caller waits, and fails if the agent stays silent.
    ///
    /// Missed pings are counted rather than time, so that a suspended client does not blame the sandbox.
    async fn ping_agent<F: Future<Output = bool>>(
        &self,
        is_silence_expected: impl Fn() -> F,
    ) -> Result<(), TransportError> {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            let shared = self.shared()?;
            // An unanswered ping keeps the count going after its caller has given up.
            if shared.state().is_idle() && shared.unanswered_pings.load(Ordering::Relaxed) == 0 {
                continue;
            }
            match shared.unanswered_pings.fetch_add(1, Ordering::Relaxed) {
                0 => {}
                _ if is_silence_expected().await => shared.unanswered_pings.store(1, Ordering::Relaxed),
                MAX_MISSED_PINGS.. => return Err(TransportError::Unresponsive),
                _ => {}
            }
            shared.queue(Frame::new(0, FrameKind::Ping, Bytes::new()));
        }
    }

    fn fail_all_streams(&self, transport_error: TransportError) {
        if let Ok(shared) = self.shared() {
            let mut state = shared.state();
            state.transport_error.get_or_insert(transport_error);
            state.routes.clear();
        }
    }
}

impl Drop for IoTask {
    fn drop(&mut self) {
        self.fail_all_streams(TransportError::Disconnected);
    }
}

/// How many bytes a frame adds to the backlog.
fn queued_size(frame: &Frame) -> usize {
    size_of::<Frame>() + frame.payload.len()
}

fn hello() -> Frame {
    Frame::new(0, FrameKind::Hello, vec![*VERSIONS.start(), *VERSIONS.end()])
}

fn check_hello(frame: &Frame) -> Result<(), TransportError> {
    match (frame.kind, &frame.payload[..]) {
        (FrameKind::Hello, [lowest, highest, ..]) if lowest <= VERSIONS.end() && highest >= VERSIONS.start() => Ok(()),
        (FrameKind::Hello, [lowest, highest, ..]) => Err(TransportError::ProtocolViolation(format!(
            "it speaks protocol versions {lowest} to {highest}, and this side {} to {}",
            VERSIONS.start(),
            VERSIONS.end()
        ))),
        _ => Err(TransportError::ProtocolViolation(
            "it did not begin with a greeting".into(),
        )),
    }
}

/// Writes queued frames in batches, until the queue closes or a write fails.
async fn write_queued(
    mut sink: impl FrameSink,
    key: Key,
    mut queue: mpsc::UnboundedReceiver<Frame>,
    backlog: &AtomicUsize,
) -> TransportError {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_FRAMES_PER_WRITE).await > 0 {
        if sink.write_frames(key, &batch).await.is_err() {
            // Give the reader time to deliver the peer's last frames. It then ends the connection itself.
            tokio::time::sleep(PING_INTERVAL).await;
            break;
        }
        let written_size = batch.drain(..).map(|frame| queued_size(&frame)).sum();
        backlog.fetch_sub(written_size, Ordering::Relaxed);
    }
    TransportError::Disconnected
}
