//! Carries one byte stream over a series of connections that may break without warning.
//!
//! Each side keeps what it has sent until the peer acknowledges it, so no byte is lost or delivered twice.
//! A packet is a type byte and an 8-byte number. In a data packet, that many bytes follow.

use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::time::{Instant, MissedTickBehavior};

use super::MAX_DATA;

const DATA: u8 = 1;
/// Gives the total number of bytes delivered to the application. An acknowledgement is also the heartbeat.
const ACK: u8 = 2;
const END: u8 = 3;
const HEADER_SIZE: usize = 9;

/// How many bytes may be unacknowledged before a side stops sending.
const WINDOW: usize = 2 << 20;
const ACK_EVERY_BYTES: u64 = 128 << 10;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const MIN_READ_SIZE: usize = 4096;

/// One side of a resumable stream: the state that outlives each connection.
///
/// The *application* is the code that reads and writes the [`DuplexStream`] from [`new`](Self::new).
pub struct ResumableStream {
    from_application: ReadHalf<DuplexStream>,
    to_application: WriteHalf<DuplexStream>,
    application_has_closed: bool,
    /// The application's output from the offset `acknowledged` on, whether sent yet or not.
    unacknowledged: BytesMut,
    acknowledged: u64,
    /// Received bytes that the application has not taken. Reading from the peer never waits for the
    /// application, which may itself be waiting for an acknowledgement that arrives on the same connection.
    undelivered: BytesMut,
    received: u64,
}

/// Hides the buffered data.
impl std::fmt::Debug for ResumableStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResumableStream")
            .field("acknowledged", &self.acknowledged)
            .field("received", &self.received)
            .finish_non_exhaustive()
    }
}

/// Why a connection no longer carries a [`ResumableStream`].
#[derive(Debug, PartialEq, Eq)]
pub enum Disconnect {
    /// The connection broke or fell silent. The stream can resume on another.
    Interrupted,
    /// The stream is over: one side closed it, or violated the protocol.
    Ended,
}

impl Disconnect {
    fn logged(self, cause: &'static str) -> Self {
        tracing::debug!(outcome = ?self, cause, "a resumable stream left its connection");
        self
    }
}

/// The state that lasts only as long as one connection.
#[derive(Default)]
struct ConnectionState {
    read_buffer: BytesMut,
    /// How many bytes of the current data packet have yet to arrive.
    data_remaining: u64,
    write_buffer: BytesMut,
    needs_flush: bool,
    /// The stream offset up to which data has been queued on this connection.
    sent: u64,
    /// The total in the last acknowledgement sent, or `None` when one is due.
    last_ack: Option<u64>,
    has_queued_end: bool,
}

impl ResumableStream {
    /// Returns a new stream and the application's end of it, which closes when the stream is dropped.
    pub fn new() -> (Self, DuplexStream) {
        let (inner_end, application_end) = tokio::io::duplex(MAX_DATA);
        let (from_application, to_application) = tokio::io::split(inner_end);
        let stream = Self {
            from_application,
            to_application,
            application_has_closed: false,
            unacknowledged: BytesMut::new(),
            acknowledged: 0,
            undelivered: BytesMut::new(),
            received: 0,
        };
        (stream, application_end)
    }

    /// How many bytes this side has received. The peer must resume from there.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Runs the stream over one connection, resuming at the offset `peer_received`. Safe to cancel.
    ///
    /// A peer that sends nothing for `idle_timeout` counts as [`Disconnect::Interrupted`].
    pub async fn run_over(
        &mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        peer_received: u64,
        idle_timeout: Duration,
    ) -> Disconnect {
        let resumable_offsets = self.acknowledged..=self.acknowledged + self.unacknowledged.len() as u64;
        if !resumable_offsets.contains(&peer_received) {
            return Disconnect::Ended.logged("the peer asked for an offset that is not kept");
        }
        let mut connection = ConnectionState {
            sent: peer_received,
            ..ConnectionState::default()
        };
        // Idle time is counted in heartbeats, not by the clock, so a suspended process does not blame the connection.
        let mut idle_time = Duration::ZERO;
        let mut heartbeats = tokio::time::interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if connection.write_buffer.is_empty() {
                self.queue_packets(&mut connection);
            }
            let has_output = connection.needs_flush || !connection.write_buffer.is_empty();
            if connection.has_queued_end && !has_output {
                return Disconnect::Ended.logged("this side closed the stream");
            }
            let has_room = !self.application_has_closed && self.unacknowledged.len() < WINDOW;
            tokio::select! {
                read = reader.read_buf(&mut connection.read_buffer) => {
                    if !matches!(read, Ok(1..)) {
                        return Disconnect::Interrupted.logged("the connection closed");
                    }
                    idle_time = Duration::ZERO;
                    if let Err(cause) = self.parse_packets(&mut connection) {
                        let deliver_rest = self.to_application.write_all_buf(&mut self.undelivered);
                        tokio::time::timeout(HEARTBEAT_INTERVAL, deliver_rest).await.ok();
                        return Disconnect::Ended.logged(cause);
                    }
                }
                written = write_or_flush(&mut writer, &mut connection.write_buffer), if has_output => match written {
                    Some(needs_flush) => connection.needs_flush = needs_flush,
                    None => return Disconnect::Interrupted.logged("a write failed"),
                },
                read = self.from_application.read_buf(&mut self.unacknowledged), if has_room => {
                    self.application_has_closed = !matches!(read, Ok(1..));
                }
                written = self.to_application.write_buf(&mut self.undelivered), if !self.undelivered.is_empty() => {
                    if written.is_err() {
                        self.undelivered.clear();
                    }
                }
                _ = heartbeats.tick() => {
                    connection.last_ack = None;
                    idle_time = idle_time.saturating_add(HEARTBEAT_INTERVAL);
                    if idle_time > idle_timeout {
                        return Disconnect::Interrupted.logged("the peer missed its heartbeats");
                    }
                }
            }
        }
    }

    /// Fills the write buffer with an acknowledgement if one is due, and then the next data or the end.
    fn queue_packets(&mut self, connection: &mut ConnectionState) {
        let output = &mut connection.write_buffer;
        let delivered = self.received - self.undelivered.len() as u64;
        if connection
            .last_ack
            .is_none_or(|last| delivered - last >= ACK_EVERY_BYTES)
        {
            connection.last_ack = Some(delivered);
            put_header(output, ACK, delivered);
        }
        let unsent = &self.unacknowledged[saturating_usize(connection.sent - self.acknowledged)..];
        let chunk = &unsent[..unsent.len().min(MAX_DATA)];
        if !chunk.is_empty() {
            put_header(output, DATA, chunk.len() as u64);
            output.put_slice(chunk);
            connection.sent += chunk.len() as u64;
        } else if self.application_has_closed && !connection.has_queued_end {
            connection.has_queued_end = true;
            put_header(output, END, 0);
        }
        self.unacknowledged.reserve(MIN_READ_SIZE);
    }

    /// Consumes the read buffer. An error says why the stream is over.
    fn parse_packets(&mut self, connection: &mut ConnectionState) -> Result<(), &'static str> {
        let input = &mut connection.read_buffer;
        loop {
            let data_length = input.len().min(saturating_usize(connection.data_remaining));
            self.undelivered.put_slice(&input[..data_length]);
            input.advance(data_length);
            connection.data_remaining -= data_length as u64;
            self.received += data_length as u64;
            if input.len() < HEADER_SIZE {
                break;
            }
            let packet_type = input.get_u8();
            let number = input.get_u64();
            match packet_type {
                DATA => connection.data_remaining = number,
                ACK if (self.acknowledged..=connection.sent).contains(&number) => {
                    self.unacknowledged
                        .advance(saturating_usize(number - self.acknowledged));
                    self.acknowledged = number;
                }
                END => return Err("the peer closed the stream"),
                _ => return Err("the peer sent an invalid packet"),
            }
        }
        input.reserve(saturating_usize(connection.data_remaining).clamp(MIN_READ_SIZE, MAX_DATA));
        if self.undelivered.len() > 2 * WINDOW {
            return Err("the peer sent more than the window allows");
        }
        Ok(())
    }
}

fn put_header(output: &mut BytesMut, packet_type: u8, number: u64) {
    output.put_u8(packet_type);
    output.put_u64(number);
}

fn saturating_usize(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

/// Writes part of `buffer`, or flushes if it is empty. Returns whether a flush is still needed, or `None` on failure.
async fn write_or_flush(writer: &mut (impl AsyncWrite + Unpin), buffer: &mut BytesMut) -> Option<bool> {
    if buffer.is_empty() {
        writer.flush().await.ok()?;
        return Some(false);
    }
    match writer.write_buf(buffer).await {
        Ok(1..) => Some(true),
        _ => None,
    }
}
