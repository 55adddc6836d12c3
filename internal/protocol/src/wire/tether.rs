//! One byte stream over a series of connections that may be cut without warning.
//!
//! Each side keeps what it has sent until the other confirms it, so nothing is lost or comes twice.
//! A message is a kind and a number of eight bytes, and for data that many bytes follow.

use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::time::{Instant, MissedTickBehavior};

use super::MAX_DATA;

const DATA: u8 = 1;
/// How much has been passed on in all. It is also the sign of life.
const CONFIRM: u8 = 2;
const END: u8 = 3;
const HEADER: usize = 9;

/// How much may be unconfirmed before a side stops sending.
const WINDOW: usize = 2 << 20;
const CONFIRM_EVERY: u64 = 128 << 10;
const BEAT: Duration = Duration::from_secs(3);

/// One side's part.
#[derive(Debug)]
pub struct Tether {
    from_user: ReadHalf<DuplexStream>,
    to_user: WriteHalf<DuplexStream>,
    user_has_left: bool,
    unconfirmed: BytesMut,
    confirmed: u64,
    /// Reading never waits for the user, since the confirmations that it waits for come the same way.
    undelivered: BytesMut,
    received: u64,
}

/// Why a connection carries no more.
#[derive(Debug, PartialEq, Eq)]
pub enum Parting {
    /// Another one may go on from here.
    Cut,
    /// One side has left, or has broken the rules.
    Ended,
}

/// What lasts only as long as one connection.
#[derive(Default)]
struct Leg {
    arriving: BytesMut,
    /// The rest of the data that is arriving.
    awaited: u64,
    leaving: BytesMut,
    needs_flush: bool,
    sent: u64,
    /// `None` when a confirmation is due.
    told: Option<u64>,
    has_said_end: bool,
}

impl Tether {
    /// With the stream for its user, which ends when this is dropped.
    pub fn new() -> (Self, DuplexStream) {
        let (ours, theirs) = tokio::io::duplex(MAX_DATA);
        let (from_user, to_user) = tokio::io::split(ours);
        let (user_has_left, unconfirmed, confirmed, undelivered, received) = Default::default();
        (
            Self {
                from_user,
                to_user,
                user_has_left,
                unconfirmed,
                confirmed,
                undelivered,
                received,
            },
            theirs,
        )
    }

    /// What the other side needs to know to go on.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Carries it on one connection, from what the other side has `received`. A `silence` is a cut. Safe to cancel.
    pub async fn carry(
        &mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        received: u64,
        silence: Duration,
    ) -> Parting {
        if !(self.confirmed..=self.confirmed + self.unconfirmed.len() as u64).contains(&received) {
            return Parting::Ended;
        }
        let (mut leg, mut quiet) = (
            Leg {
                sent: received,
                ..Leg::default()
            },
            Duration::ZERO,
        );
        // Beats are counted, and not time, so that a suspended process does not blame the connection.
        let mut beats = tokio::time::interval_at(Instant::now() + BEAT, BEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if leg.leaving.is_empty() {
                self.compose(&mut leg);
            }
            let has_output = leg.needs_flush || !leg.leaving.is_empty();
            if leg.has_said_end && !has_output {
                return Parting::Ended;
            }
            let has_room = !self.user_has_left && self.unconfirmed.len() < WINDOW;
            tokio::select! {
                read = reader.read_buf(&mut leg.arriving) => {
                    if !matches!(read, Ok(1..)) {
                        return Parting::Cut;
                    }
                    quiet = Duration::ZERO;
                    if self.take_in(&mut leg).is_none() {
                        tokio::time::timeout(BEAT, self.to_user.write_all_buf(&mut self.undelivered)).await.ok();
                        return Parting::Ended;
                    }
                }
                pushed = push(&mut writer, &mut leg.leaving), if has_output => match pushed {
                    Some(needs_flush) => leg.needs_flush = needs_flush,
                    None => return Parting::Cut,
                },
                read = self.from_user.read_buf(&mut self.unconfirmed), if has_room => {
                    self.user_has_left = !matches!(read, Ok(1..));
                }
                written = self.to_user.write_buf(&mut self.undelivered), if !self.undelivered.is_empty() => {
                    if written.is_err() {
                        self.undelivered.clear();
                    }
                }
                _ = beats.tick() => {
                    (quiet, leg.told) = (quiet.saturating_add(BEAT), None);
                    if quiet > silence {
                        return Parting::Cut;
                    }
                }
            }
        }
    }

    fn compose(&mut self, leg: &mut Leg) {
        let mut put = |kind, number| {
            leg.leaving.put_u8(kind);
            leg.leaving.put_u64(number);
        };
        let delivered = self.received - self.undelivered.len() as u64;
        if leg.told.is_none_or(|told| delivered - told >= CONFIRM_EVERY) {
            put(CONFIRM, *leg.told.insert(delivered));
        }
        let unsent = &self.unconfirmed[length(leg.sent - self.confirmed)..];
        let chunk = &unsent[..unsent.len().min(MAX_DATA)];
        if !chunk.is_empty() {
            put(DATA, chunk.len() as u64);
            leg.leaving.put_slice(chunk);
            leg.sent += chunk.len() as u64;
        } else if self.user_has_left && !std::mem::replace(&mut leg.has_said_end, true) {
            put(END, 0);
        }
        self.unconfirmed.reserve(4096);
    }

    /// `None` at the end, and after a breach.
    fn take_in(&mut self, leg: &mut Leg) -> Option<()> {
        loop {
            let data = leg.arriving.split_to(leg.arriving.len().min(length(leg.awaited)));
            (leg.awaited, self.received) = (leg.awaited - data.len() as u64, self.received + data.len() as u64);
            self.undelivered.put_slice(&data);
            drop(data);
            if leg.arriving.len() < HEADER {
                leg.arriving.reserve(length(leg.awaited).clamp(4096, MAX_DATA));
                return (self.undelivered.len() <= 2 * WINDOW).then_some(());
            }
            match (leg.arriving.get_u8(), leg.arriving.get_u64()) {
                (DATA, size) => leg.awaited = size,
                (CONFIRM, total) if (self.confirmed..=leg.sent).contains(&total) => {
                    self.unconfirmed.advance(length(total - self.confirmed));
                    self.confirmed = total;
                }
                _ => return None,
            }
        }
    }
}

fn length(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

/// Writes some, or with nothing left, flushes. Returns whether a flush is still needed.
async fn push(writer: &mut (impl AsyncWrite + Unpin), leaving: &mut BytesMut) -> Option<bool> {
    if leaving.is_empty() {
        return writer.flush().await.ok().map(|()| false);
    }
    matches!(writer.write_buf(leaving).await, Ok(1..)).then_some(true)
}
