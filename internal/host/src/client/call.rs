//! The stream of one request to the agent: sends the request's body, and reads the reply.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Attributes, Done, Listing, TreeItem};
use sandkit_core::{ByteSize, Error, ErrorKind, PortStream, ProcessUsage, Result, Streamed, Usage};
use sandkit_protocol::wire::{Failure, Item, Message, Receiver, Sender, TransportError};

use super::{AgentDriver, convert};

/// Bounds a reply that is collected in memory: a file's extended attributes, or the list of processes.
const MAX_REPLY_BYTES: usize = 16 << 20;

/// A request in progress. The call keeps its sandbox alive.
pub(super) struct Call {
    driver: AgentDriver,
    sender: Sender,
    receiver: Receiver,
}

impl Call {
    pub(super) fn new(driver: AgentDriver, sender: Sender, receiver: Receiver) -> Self {
        Self {
            driver,
            sender,
            receiver,
        }
    }

    async fn next(&mut self) -> Result<Item> {
        match self.receiver.next().await {
            Ok(Item::Message(Message::Failed(failure))) => Err(convert::failure_to_error(failure)),
            Ok(item) => Ok(item),
            Err(transport_error) => Err(self.driver.explain_transport_error(transport_error).await),
        }
    }

    /// The next message, if `extract` accepts it.
    pub(super) async fn expect<T>(&mut self, extract: impl FnOnce(Message) -> Option<T>) -> Result<T> {
        let extracted = match self.next().await? {
            Item::Message(message) => extract(message),
            _ => None,
        };
        match extracted {
            Some(value) => Ok(value),
            None => Err(self.unexpected_reply().await),
        }
    }

    async fn unexpected_reply(&self) -> Error {
        self.driver
            .explain_transport_error(TransportError::ProtocolViolation(
                "its reply does not fit the call".into(),
            ))
            .await
    }

    /// Expects the final answer `Done`.
    pub(super) async fn done(mut self) -> Result<Done> {
        self.expect(|message| matches!(message, Message::Done).then(Done::new))
            .await
    }

    /// Expects `Ready`, with which the agent accepts a request before it streams the reply.
    pub(super) async fn ready(mut self) -> Result<Self> {
        self.expect(|message| matches!(message, Message::Ready).then_some(()))
            .await?;
        Ok(self)
    }

    /// The rest of the reply, up to `Done`. `extract` must accept each item.
    ///
    /// A command's output ends with `Exit` instead, and its reader must stop there.
    pub(super) fn into_reply_stream<T: Send + 'static>(self, extract: fn(Item) -> Option<T>) -> Listing<T> {
        let items = stream::try_unfold(self, move |mut call| async move {
            let item = call.next().await?;
            if matches!(item, Item::Message(Message::Done)) {
                return Ok(None);
            }
            match extract(item) {
                Some(value) => Ok(Some((value, call))),
                None => Err(call.unexpected_reply().await),
            }
        });
        Listing::new(items.fuse())
    }

    /// The rest of the reply, which is names that are each followed by a value.
    pub(super) async fn attributes(mut self) -> Result<Attributes> {
        let mut values = Vec::<(String, Vec<u8>)>::new();
        let mut size = 0;
        while size < MAX_REPLY_BYTES {
            match (self.next().await?, values.last_mut()) {
                (Item::Message(Message::Done), _) => return Ok(Attributes::new(BTreeMap::from_iter(values))),
                (Item::Message(Message::Attribute(name)), _) => {
                    size += name.len() + size_of::<(String, Vec<u8>)>();
                    values.push((name, Vec::new()));
                }
                (Item::Data(data), Some((_, value))) => {
                    size += data.len();
                    value.extend_from_slice(&data);
                }
                _ => break,
            }
        }
        Err(self.unexpected_reply().await)
    }

    /// The rest of the reply, which is one message for each process and then the total CPU time.
    pub(super) async fn usage(mut self) -> Result<Usage> {
        let mut processes = Vec::new();
        let mut size = 0;
        while size < MAX_REPLY_BYTES {
            match self.next().await? {
                Item::Message(Message::TotalCpu(cpu)) => return Ok(Usage::new(cpu, processes)),
                Item::Message(Message::ProcessUsage {
                    pid,
                    command,
                    cpu,
                    memory,
                }) => {
                    size += command.len() + size_of::<ProcessUsage>();
                    processes.push(ProcessUsage::new(pid, command, cpu, ByteSize::bytes(memory)));
                }
                _ => break,
            }
        }
        Err(self.unexpected_reply().await)
    }

    /// The rest of the call as a TCP connection. In both directions, an empty chunk stands for a half-close.
    pub(super) fn into_port_stream(self) -> PortStream {
        let sender = self.sender.clone();
        let incoming = self.into_reply_stream(|item| {
            if let Item::End = item {
                Some(Bytes::new())
            } else {
                convert::data(item)
            }
        });
        PortStream::new(incoming.items, move |data: Bytes| {
            let sender = sender.clone();
            async move {
                let sent = if data.is_empty() {
                    sender.end().await
                } else {
                    sender.data(data).await
                };
                sent.map_err(|transport_error| Error::new(ErrorKind::PortClosed, transport_error.to_string()))
            }
        })
    }

    /// Sends `messages` and the end mark. If that fails, the reply says why.
    pub(super) fn send_all(&self, messages: Vec<Message>) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move {
            for message in messages {
                if sender.message(&message).await.is_err() {
                    let abort = Message::Failed(Failure::from(TransportError::TooLarge));
                    sender.message(&abort).await.ok();
                    return;
                }
            }
            sender.end().await.ok();
        }
    }

    /// Sends `message` after each `interval`, until the stream closes.
    pub(super) fn send_repeatedly(&self, message: Message, interval: Duration) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move {
            loop {
                tokio::time::sleep(interval).await;
                if sender.message(&message).await.is_err() {
                    return;
                }
            }
        }
    }

    pub(super) async fn submit_bytes(self, data: Bytes) -> Result<Done> {
        self.submit(stream::iter([Ok(TreeItem::Data(data))]).boxed()).await
    }

    /// Sends `items` and awaits the answer, which comes early if the agent refuses. When `items`
    /// fails the stream closes with no end mark, and the agent discards the file in progress.
    pub(super) async fn submit(self, mut items: Streamed<TreeItem>) -> Result<Done> {
        let sender = self.sender.clone();
        let sending = async move {
            while let Some(item) = items.try_next().await? {
                let sent = match item {
                    TreeItem::Data(data) => sender.data(data).await,
                    TreeItem::Entry(entry) => sender.message(&Message::Entry(convert::entry_to_wire(entry))).await,
                    _ => return Err(convert::unsupported("a tree item")),
                };
                match sent {
                    Ok(()) => {}
                    Err(TransportError::TooLarge) => return Err(convert::unsupported("a name this long")),
                    // The stream has closed. The agent's answer, or the broken connection, says why.
                    Err(_) => return Ok(()),
                }
            }
            sender.end().await.ok();
            Ok(())
        };
        let ((), done) = tokio::try_join!(sending, self.done())?;
        Ok(done)
    }
}
