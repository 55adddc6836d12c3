//! One stream's two ends, and its flow control.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};

use super::connection::Shared;
use super::{Frame, FrameKind, MAX_DATA, Message, TransportError};

/// How many bytes may be sent on a stream, each way, before the reader takes any.
const WINDOW: u32 = 1 << 20;
/// Charged for each frame, so that a flood of empty ones is bounded too.
const FRAME_COST: u32 = 64;

/// How much credit a frame with this payload uses.
fn cost(payload: &Bytes) -> u32 {
    u32::try_from(payload.len())
        .unwrap_or(u32::MAX)
        .saturating_add(FRAME_COST)
}

/// What a stream carries.
pub enum Item {
    /// A message.
    Message(Message),
    /// Bytes of a file, of stdin or of stdout.
    Data(Bytes),
    /// Bytes of stderr.
    Stderr(Bytes),
    /// The other side has sent everything.
    End,
}

/// Hides the data.
impl std::fmt::Debug for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Message(message) => write!(f, "Message({message:?})"),
            Self::Data(data) => write!(f, "Data({} bytes)", data.len()),
            Self::Stderr(data) => write!(f, "Stderr({} bytes)", data.len()),
            Self::End => write!(f, "End"),
        }
    }
}

#[derive(Debug)]
struct FlowControl {
    /// How many bytes this side may still send. The semaphore closes with the stream.
    credit: Semaphore,
    /// How many bytes the peer has sent for which no credit has been returned.
    received: AtomicU32,
    /// A semaphore without permits, so acquiring it waits for the stream to close.
    open: Semaphore,
}

/// The connection's side of a stream. Dropping it closes the stream.
#[derive(Debug)]
pub(super) struct Route {
    frames: mpsc::UnboundedSender<Frame>,
    flow: Arc<FlowControl>,
}

impl Route {
    pub(super) fn new(id: u32, shared: &Arc<Shared>) -> (Self, Sender, Receiver) {
        let flow = Arc::new(FlowControl {
            credit: Semaphore::new(WINDOW as usize),
            received: AtomicU32::new(0),
            open: Semaphore::new(0),
        });
        let (frames, queue) = mpsc::unbounded_channel();
        let sender = Sender {
            id,
            shared: Arc::clone(shared),
            flow: Arc::clone(&flow),
        };
        let receiver = Receiver {
            sender: sender.clone(),
            queue,
            consumed: 0,
        };
        (Self { frames, flow }, sender, receiver)
    }

    /// Queues a frame for the stream's receiver.
    pub(super) fn deliver(&self, frame: Frame) -> Result<(), TransportError> {
        let cost = cost(&frame.payload);
        if self.flow.received.fetch_add(cost, Ordering::Relaxed) + cost > WINDOW {
            return Err(TransportError::ProtocolViolation(
                "it sent more than flow control allows".into(),
            ));
        }
        self.frames.send(frame).ok();
        Ok(())
    }

    /// Adds the credit that the peer returned in a `Credit` frame.
    pub(super) fn add_credit(&self, payload: &[u8]) -> Result<(), TransportError> {
        let amount = payload.try_into().map(u32::from_be_bytes).unwrap_or(u32::MAX) as usize;
        let outstanding = (WINDOW as usize).saturating_sub(self.flow.credit.available_permits());
        if amount > outstanding {
            return Err(TransportError::ProtocolViolation(
                "it gave back more credit than it had".into(),
            ));
        }
        self.flow.credit.add_permits(amount);
        Ok(())
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.flow.credit.close();
        self.flow.open.close();
    }
}

/// Sends on a stream, waiting while the reader is behind.
#[derive(Debug, Clone)]
pub struct Sender {
    pub(super) id: u32,
    shared: Arc<Shared>,
    flow: Arc<FlowControl>,
}

impl Sender {
    /// Sends a message.
    pub async fn message(&self, message: &Message) -> Result<(), TransportError> {
        let payload = serde_json::to_vec(message)
            .ok()
            .filter(|payload| payload.len() <= MAX_DATA);
        self.send(FrameKind::Message, payload.ok_or(TransportError::TooLarge)?.into())
            .await
    }

    /// Sends any amount of data.
    pub async fn data(&self, mut data: Bytes) -> Result<(), TransportError> {
        while !data.is_empty() {
            self.send(FrameKind::Data, data.split_to(data.len().min(MAX_DATA)))
                .await?;
        }
        Ok(())
    }

    /// Sends up to [`MAX_DATA`] bytes of stderr.
    pub async fn stderr(&self, data: Bytes) -> Result<(), TransportError> {
        self.send(FrameKind::Stderr, data).await
    }

    /// Says that everything has been sent.
    pub async fn end(&self) -> Result<(), TransportError> {
        self.send(FrameKind::End, Bytes::new()).await
    }

    /// Waits until either side has left the stream.
    pub async fn closed(&self) {
        self.flow.open.acquire().await.ok();
    }

    async fn send(&self, kind: FrameKind, payload: Bytes) -> Result<(), TransportError> {
        self.flow
            .credit
            .acquire_many(cost(&payload))
            .await
            .map_err(|_| self.transport_error())?
            .forget();
        self.shared.queue(Frame::new(self.id, kind, payload));
        Ok(())
    }

    fn transport_error(&self) -> TransportError {
        self.shared.transport_error().unwrap_or(TransportError::StreamClosed)
    }
}

/// Receives from a stream. Dropping it closes the stream for both sides.
#[derive(Debug)]
pub struct Receiver {
    sender: Sender,
    queue: mpsc::UnboundedReceiver<Frame>,
    /// The cost of the frames read since credit was last returned.
    consumed: u32,
}

impl Receiver {
    /// The next item. What arrived before the stream closed is still delivered.
    pub async fn next(&mut self) -> Result<Item, TransportError> {
        let frame = self.queue.recv().await.ok_or_else(|| self.sender.transport_error())?;
        self.consumed += cost(&frame.payload);
        if self.consumed >= WINDOW / 4 {
            self.return_credit();
        }
        Ok(match frame.kind {
            FrameKind::Data => Item::Data(frame.payload),
            FrameKind::Stderr => Item::Stderr(frame.payload),
            FrameKind::End => Item::End,
            _ => Item::Message(parse_message(&frame.payload)?),
        })
    }

    fn return_credit(&mut self) {
        let amount = std::mem::take(&mut self.consumed);
        self.sender.flow.received.fetch_sub(amount, Ordering::Relaxed);
        let frame = Frame::new(self.sender.id, FrameKind::Credit, amount.to_be_bytes().to_vec());
        self.sender.shared.queue(frame);
    }
}

/// The error gives only a position, since serde's own message could quote the payload.
fn parse_message(payload: &[u8]) -> Result<Message, TransportError> {
    serde_json::from_slice(payload).map_err(|cause| {
        TransportError::ProtocolViolation(format!("it sent a malformed message (at byte {})", cause.column()))
    })
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.sender.shared.close_stream(self.sender.id);
    }
}
