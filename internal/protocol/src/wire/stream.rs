//! One stream's two ends, and its flow control.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};

use super::connection::Shared;
use super::{Fault, Frame, Kind, MAX_DATA, Message};

/// How much may be sent on a stream, each way, before the reader takes any.
const WINDOW: u32 = 1 << 20;
/// Charged for each frame, so that a flood of empty ones is bounded too.
const FRAME_COST: u32 = 64;

fn cost(payload: &Bytes) -> u32 {
    u32::try_from(payload.len())
        .unwrap_or(u32::MAX)
        .saturating_add(FRAME_COST)
}

/// What a stream carries.
#[derive(Debug)]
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

#[derive(Debug)]
struct Flow {
    /// What we may still send. Closed when the stream is.
    credit: Semaphore,
    /// What the other side has sent and not been given back.
    received: AtomicU32,
    /// Has no permits: acquiring it waits for the stream to close.
    open: Semaphore,
}

/// The connection's side of a stream. Dropping it closes the stream.
#[derive(Debug)]
pub(super) struct Route {
    frames: mpsc::UnboundedSender<Frame>,
    flow: Arc<Flow>,
}

impl Route {
    pub(super) fn new(id: u32, shared: &Arc<Shared>) -> (Self, Sender, Receiver) {
        let flow = Arc::new(Flow {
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
        (
            Self { frames, flow },
            sender.clone(),
            Receiver {
                sender,
                queue,
                taken: 0,
            },
        )
    }

    pub(super) fn deliver(&self, frame: Frame) -> Result<(), Fault> {
        let cost = cost(&frame.payload);
        if self.flow.received.fetch_add(cost, Ordering::Relaxed) + cost > WINDOW {
            return Err(Fault::Breach("it sent more than flow control allows".into()));
        }
        self.frames.send(frame).ok();
        Ok(())
    }

    pub(super) fn grant(&self, payload: &[u8]) -> Result<(), Fault> {
        let amount = payload.try_into().map(u32::from_be_bytes).unwrap_or(u32::MAX) as usize;
        if amount > WINDOW as usize - self.flow.credit.available_permits().min(WINDOW as usize) {
            return Err(Fault::Breach("it gave back more credit than it had".into()));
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
    flow: Arc<Flow>,
}

impl Sender {
    /// Sends a message.
    pub async fn message(&self, message: &Message) -> Result<(), Fault> {
        let payload = serde_json::to_vec(message)
            .ok()
            .filter(|payload| payload.len() <= MAX_DATA);
        self.send(Kind::Message, payload.ok_or(Fault::TooLarge)?.into()).await
    }

    /// Sends any amount of data.
    pub async fn data(&self, mut data: Bytes) -> Result<(), Fault> {
        while !data.is_empty() {
            self.send(Kind::Data, data.split_to(data.len().min(MAX_DATA))).await?;
        }
        Ok(())
    }

    /// Sends up to [`MAX_DATA`] bytes of stderr.
    pub async fn stderr(&self, data: Bytes) -> Result<(), Fault> {
        self.send(Kind::Stderr, data).await
    }

    /// Says that everything has been sent.
    pub async fn end(&self) -> Result<(), Fault> {
        self.send(Kind::End, Bytes::new()).await
    }

    /// Waits until either side has left the stream.
    pub async fn closed(&self) {
        self.flow.open.acquire().await.ok();
    }

    async fn send(&self, kind: Kind, payload: Bytes) -> Result<(), Fault> {
        self.flow
            .credit
            .acquire_many(cost(&payload))
            .await
            .map_err(|_| self.fault())?
            .forget();
        self.shared.queue(Frame::new(self.id, kind, payload));
        Ok(())
    }

    fn fault(&self) -> Fault {
        self.shared.fault().unwrap_or(Fault::StreamClosed)
    }
}

/// Receives from a stream. Dropping it closes the stream for both sides.
#[derive(Debug)]
pub struct Receiver {
    sender: Sender,
    queue: mpsc::UnboundedReceiver<Frame>,
    taken: u32,
}

impl Receiver {
    /// The next item. What arrived before the stream closed is still delivered.
    pub async fn next(&mut self) -> Result<Item, Fault> {
        let frame = self.queue.recv().await.ok_or_else(|| self.sender.fault())?;
        self.taken += cost(&frame.payload);
        if self.taken >= WINDOW / 4 {
            let taken = std::mem::take(&mut self.taken);
            self.sender.flow.received.fetch_sub(taken, Ordering::Relaxed);
            self.sender
                .shared
                .queue(Frame::new(self.sender.id, Kind::Credit, taken.to_be_bytes().to_vec()));
        }
        Ok(match frame.kind {
            Kind::Data => Item::Data(frame.payload),
            Kind::Stderr => Item::Stderr(frame.payload),
            Kind::End => Item::End,
            _ => {
                Item::Message(serde_json::from_slice(&frame.payload).map_err(|cause| {
                    Fault::Breach(format!("it sent a malformed message (at byte {})", cause.column()))
                })?)
            }
        })
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.sender.shared.close_stream(self.sender.id);
    }
}
