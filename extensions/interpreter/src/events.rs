//! A cell's output as it happens.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::LogFailure;

use crate::connection::{Connection, Ending, Message, protocol_error};
use crate::{Cell, CellError, CellOutcome, CellResult};

/// How long after a cell's timeout the server may take to say what became of the cell.
const TIMEOUT_GRACE: Duration = Duration::from_secs(30);
/// How long a server that has closed the connection may take to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);
/// Room beside the output cap, for an error and for the names of formats.
const OVERHEAD_BYTES: u64 = 1 << 20;
/// What JSON's longest escape makes of one byte.
const MAX_ESCAPE_BYTES: u64 = 6;
/// The least that a result counts against the cap, so that empty ones cannot fill the host's memory.
const MIN_RESULT_BYTES: u64 = 256;

/// One step in a cell's output.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum CellEvent {
    /// The context's earlier kernel has ended, so this cell runs on a new one, without the earlier cells' variables.
    StateLost,
    /// The kernel has started the cell, and given it this number.
    Started(u64),
    /// Text on standard output.
    Stdout(String),
    /// Text on standard error.
    Stderr(String),
    /// Something that the cell displayed, or the value of its last expression.
    Result(CellResult),
    /// Output was over the cap. Any text that follows is the end of what the cell printed.
    #[non_exhaustive]
    Dropped {
        /// Bytes of printed text.
        bytes: u64,
        /// Displays after the first 1,000.
        results: u64,
    },
    /// The error that the cell raised.
    Error(CellError),
    /// How the cell ended. Always the last event.
    Ended(CellOutcome),
}

/// A stream of [`CellEvent`]s that ends with [`CellEvent::Ended`] or with an error. Dropping it earlier interrupts the
/// cell.
pub struct CellEvents {
    events: BoxStream<'static, Result<CellEvent>>,
    pub(crate) started: Instant,
}

impl CellEvents {
    pub(crate) fn new(connection: Connection, cell: &Cell) -> Self {
        let started = Instant::now();
        let cap = cell.output_cap.as_u64();
        let reader = Reader {
            connection,
            patience: cell
                .timeout
                .map_or(Duration::MAX, |limit| limit.saturating_add(TIMEOUT_GRACE)),
            max_message_bytes: cap * MAX_ESCAPE_BYTES + OVERHEAD_BYTES,
            room: 2 * cap + OVERHEAD_BYTES,
        };
        let events = stream::unfold(Some(reader), async |reader| {
            let mut reader = reader?;
            let event = reader.next_in_time().await;
            let is_last = matches!(event, Ok(CellEvent::Ended(_)) | Err(_));
            Some((event, (!is_last).then_some(reader)))
        });
        Self {
            events: events.fuse().boxed(),
            started,
        }
    }

    /// Waits for the next event. Returns `None` after the last.
    pub async fn next(&mut self) -> Option<Result<CellEvent>> {
        self.events.next().await
    }
}

impl Stream for CellEvents {
    type Item = Result<CellEvent>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        self.events.poll_next_unpin(cx)
    }
}

impl fmt::Debug for CellEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CellEvents").finish_non_exhaustive()
    }
}

/// The server enforces the timeout and the cap. The reader checks both again, since a cell can take the server over.
struct Reader {
    connection: Connection,
    /// How much longer the reader waits for the server in all. The time that the caller takes does not count.
    patience: Duration,
    max_message_bytes: u64,
    /// How many more bytes of text and results the server may send.
    room: u64,
}

impl Reader {
    async fn next_in_time(&mut self) -> Result<CellEvent> {
        let started = Instant::now();
        let event = tokio::time::timeout(self.patience, self.next()).await;
        self.patience = self.patience.saturating_sub(started.elapsed());
        event.unwrap_or_else(|_| {
            let message = "the interpreter did not end the cell at its timeout";
            Err(Error::new(ErrorKind::OutcomeUnknown, message).with_fix("restart the context"))
        })
    }

    async fn next(&mut self) -> Result<CellEvent> {
        loop {
            let Some(message) = self.connection.receive(self.max_message_bytes).await? else {
                return self.explain_end().await.map(CellEvent::Ended);
            };
            self.charge(&message)?;
            return Ok(match message {
                Message::StateLost => CellEvent::StateLost,
                Message::Started { count: Some(count) } => CellEvent::Started(count),
                Message::Started { count: None } => continue,
                Message::Stdout { text } => CellEvent::Stdout(text),
                Message::Stderr { text } => CellEvent::Stderr(text),
                Message::Result {
                    is_main,
                    formats,
                    left_out,
                } => CellEvent::Result(CellResult::decode(is_main, formats, left_out)),
                Message::Dropped { bytes, results } => CellEvent::Dropped { bytes, results },
                Message::Error(error) => CellEvent::Error(error),
                Message::Ended { outcome } => CellEvent::Ended(match outcome {
                    Ending::Finished => CellOutcome::Finished,
                    Ending::Raised => CellOutcome::Raised,
                    Ending::TimedOut => CellOutcome::TimedOut,
                    Ending::StillRunning => CellOutcome::StillRunning,
                    Ending::Busy => CellOutcome::Busy,
                }),
            });
        }
    }

    fn charge(&mut self, message: &Message) -> Result<()> {
        let size = match message {
            Message::Stdout { text } | Message::Stderr { text } => text.len().max(1) as u64,
            Message::Result { formats, left_out, .. } => {
                let texts = formats
                    .iter()
                    .flat_map(|(name, content)| [name, content])
                    .chain(left_out);
                MIN_RESULT_BYTES + texts.map(|text| text.len().max(1) as u64).sum::<u64>()
            }
            Message::Error(error) => (1 + error.name.len() + error.value.len() + error.traceback.len()) as u64,
            _ => 1,
        };
        let room = self.room.checked_sub(size);
        self.room = room.ok_or_else(|| protocol_error("more than the cell's output cap"))?;
        Ok(())
    }

    /// The connection has ended before the cell. Either the kernel has died, and the server with it, or the
    /// connection was cut.
    async fn explain_end(&self) -> Result<CellOutcome> {
        let process = &self.connection.process;
        let Ok(exit) = tokio::time::timeout(EXIT_TIMEOUT, process.wait()).await else {
            let message = "the connection to the interpreter was cut, which interrupts the cell";
            return Err(Error::new(ErrorKind::OutcomeUnknown, message));
        };
        let outcome = exit?.outcome;
        // A kernel outlives a server that was killed.
        match process.kill().await {
            Err(error) if error.kind() == ErrorKind::Gone => return Err(error),
            killed => killed.log_failure("end what a dead kernel left running"),
        }
        Ok(CellOutcome::KernelDied(outcome))
    }
}
