//! One connection to a context's server, which answers in lines of JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, PortStream, Process, Result, Sandbox};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::descriptor::Descriptor;
use crate::{CellError, json_size};

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// A result has at most 64 formats, each of which is one string.
const MAX_MESSAGE_VALUES: usize = 100;
const GREETING: &[u8] = b"sandkit interpreter 1\n";

/// What the server says of a cell.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Message {
    StateLost,
    Started {
        count: Option<u64>,
    },
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result {
        is_main: bool,
        formats: BTreeMap<String, String>,
        left_out: Vec<String>,
    },
    Dropped {
        bytes: u64,
        results: u64,
    },
    Error(CellError),
    Ended {
        outcome: Ending,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ending {
    Finished,
    Raised,
    TimedOut,
    StillRunning,
    Busy,
}

/// Dropping the connection interrupts its cell.
pub(crate) struct Connection {
    stream: BufReader<PortStream>,
    /// The server's command, whose outcome is the kernel's.
    pub(crate) process: Process,
}

/// What came of an attempt to reach a server.
pub(crate) enum Attempt {
    Connected(Connection),
    /// Nothing was sent.
    PortClosed,
    /// The request was sent, and no server greeted it: the server was ending, or another program has its port now.
    NoGreeting,
}

impl Connection {
    /// Connects to the server that `descriptor` names, and sends it `request`.
    pub(crate) async fn open(sandbox: &Sandbox, descriptor: &Descriptor, request: &str) -> Result<Attempt> {
        let mut stream = match sandbox.dial(descriptor.port).await {
            Err(error) if error.kind() == ErrorKind::PortClosed => return Ok(Attempt::PortClosed),
            dialled => BufReader::new(dialled?),
        };
        let greeted = async {
            // The request goes with the token, which saves a round trip.
            let lines = format!("{}\n{request}", descriptor.token);
            stream.write_all(lines.as_bytes()).await.ok()?;
            read_line(&mut stream, GREETING.len() as u64).await.ok()?
        };
        Ok(match tokio::time::timeout(GREETING_TIMEOUT, greeted).await {
            Ok(Some(line)) if line == GREETING => Attempt::Connected(Self {
                stream,
                process: sandbox.process(descriptor.process.clone()),
            }),
            _ => Attempt::NoGreeting,
        })
    }

    /// The next message, or `None` if the connection has ended.
    pub(crate) async fn receive(&mut self, max_bytes: u64) -> Result<Option<Message>> {
        let Some(line) = read_line(&mut self.stream, max_bytes).await? else {
            return Ok(None);
        };
        if !json_size::has_at_most(&line, MAX_MESSAGE_VALUES) {
            return Err(protocol_error("a message with too many parts"));
        }
        // The cause is left out, since serde's would quote the guest's text.
        let message = serde_json::from_slice(&line).map_err(|_| protocol_error("a malformed message"))?;
        Ok(Some(message))
    }
}

/// `None` if the connection ends or fails before the end of a line.
async fn read_line(stream: &mut BufReader<PortStream>, max_bytes: u64) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    match stream.take(max_bytes).read_until(b'\n', &mut line).await {
        Ok(_) if line.ends_with(b"\n") => Ok(Some(line)),
        Ok(length) if length as u64 == max_bytes => Err(protocol_error("a message that is too long")),
        _ => Ok(None),
    }
}

pub(crate) fn protocol_error(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the interpreter's server sent {what}"))
}
