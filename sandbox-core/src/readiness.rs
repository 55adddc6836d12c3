//! Waits for a process to become ready: to open a port, answer a request or print a text.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select;
use sandkit_support::Backoff;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::events::missing_exit_error;
use crate::internal::{append_to_tail, quote_output};
use crate::{Error, ErrorKind, Event, Outcome, Process, Result, Sandbox};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const PROBE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));

/// What [`Process::wait_ready`] waits for.
#[derive(Debug, Clone)]
pub struct Ready {
    condition: Condition,
    timeout: Duration,
}

#[derive(Clone)]
enum Condition {
    Port(u16),
    Http { port: u16, path: String, status: u16 },
    Output(String),
}

impl Ready {
    /// Waits until something accepts connections on `port`.
    pub fn port(port: u16) -> Self {
        Self::with_condition(Condition::Port(port))
    }

    /// Waits until a `GET` of `path` on `port` is answered with `status`.
    pub fn http(port: u16, path: impl Into<String>, status: u16) -> Self {
        Self::with_condition(Condition::Http {
            port,
            path: path.into(),
            status,
        })
    }

    /// Waits until the process has printed `text`, on stdout or stderr.
    pub fn output(text: impl Into<String>) -> Self {
        Self::with_condition(Condition::Output(text.into()))
    }

    fn with_condition(condition: Condition) -> Self {
        Self {
            condition,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Sets how long to wait. The default is a minute.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }
}

impl Condition {
    fn validate(&self) -> Result<()> {
        match self {
            Self::Output(text) if text.is_empty() => Err(Error::invalid("the line to wait for is empty")),
            Self::Http { path, .. } if !path.starts_with('/') || !path.chars().all(|c| c.is_ascii_graphic()) => {
                Err(Error::invalid(format!("{path:?} is not a URL's path"))
                    .with_fix("start it with `/`, and escape it"))
            }
            Self::Http { status, .. } if !(100..=599).contains(status) => {
                Err(Error::invalid(format!("{status} is not an HTTP status")))
            }
            _ => Ok(()),
        }
    }

    /// Polls the server until the condition holds, and keeps the latest HTTP status in `last_status`. Never returns for
    /// a condition on the output.
    async fn probe(&self, sandbox: &Sandbox, last_status: &mut Option<u16>) -> Result<()> {
        let (Self::Port(port) | Self::Http { port, .. }) = self else {
            return std::future::pending().await;
        };
        let mut backoff = PROBE_BACKOFF;
        loop {
            match (sandbox.dial(*port).await, self) {
                (Ok(server), Self::Http { path, status, .. }) => {
                    *last_status = fetch_status(server, *port, path).await.or(*last_status);
                    if *last_status == Some(*status) {
                        return Ok(());
                    }
                }
                (Err(error), _) if error.kind() == ErrorKind::PortClosed => {}
                (dialled, _) => return dialled.map(drop),
            }
            backoff.wait().await;
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port {port}"),
            Self::Http { port, path, status } => write!(f, "the status {status} from {path} on port {port}"),
            Self::Output(text) => write!(f, "the line {text:?}"),
        }
    }
}

/// Hides a URL's query, which may hold a token.
impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => f.debug_tuple("Port").field(port).finish(),
            Self::Http { port, path, status } => {
                let path = path.split('?').next().unwrap_or_default();
                f.debug_struct("Http")
                    .field("port", port)
                    .field("path", &path)
                    .field("status", status)
                    .finish()
            }
            Self::Output(text) => f.debug_tuple("Output").field(text).finish(),
        }
    }
}

async fn fetch_status(mut server: crate::PortStream, port: u16, path: &str) -> Option<u16> {
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nAccept: */*\r\nConnection: close\r\n\r\n");
    server.write_all(request.as_bytes()).await.ok()?;
    let mut status_line = [0; "HTTP/1.1 200".len()];
    server.read_exact(&mut status_line).await.ok()?;
    let version_and_status = str::from_utf8(&status_line).ok()?.strip_prefix("HTTP/")?;
    let (_, status) = version_and_status.split_once(' ')?;
    status.parse().ok()
}

/// How a wait ended before its timeout.
enum WaitResult {
    Ready,
    Ended(Outcome),
}

impl Process {
    /// Waits until the process is ready.
    ///
    /// This call reads the process's output and then releases it, so the process needs no other reader.
    ///
    /// # Errors
    ///
    /// [`NotReady`](ErrorKind::NotReady), with the end of the output, as soon as the process ends or the timeout
    /// passes. After a timeout the process keeps running.
    pub async fn wait_ready(&self, ready: Ready) -> Result<()> {
        self.sandbox().call("wait_ready", self.wait_for_condition(ready)).await
    }

    async fn wait_for_condition(&self, ready: Ready) -> Result<()> {
        let condition = &ready.condition;
        condition.validate()?;
        let mut output_tail = Vec::new();
        let mut last_status = None;
        let waiting = async {
            let reading = pin!(self.watch_output(condition, &mut output_tail));
            let probing = pin!(async {
                condition.probe(self.sandbox(), &mut last_status).await?;
                Ok(WaitResult::Ready)
            });
            let (result, _) = select(reading, probing).await.factor_first();
            result
        };
        let cause = match timeout(ready.timeout, waiting).await {
            Ok(Ok(WaitResult::Ready)) => return Ok(()),
            Ok(Ok(WaitResult::Ended(outcome))) => format!("its end came first ({outcome})"),
            Ok(Err(error)) => return Err(error),
            Err(_) => format!("{} passed", humantime::format_duration(ready.timeout)),
        };
        let mut message = format!("the process never gave {condition}: {cause}");
        if let Some(status) = last_status {
            message += &format!("; the last status was {status}");
        }
        message += &quote_output(&output_tail);
        Err(Error::new(ErrorKind::NotReady, message))
    }

    /// Reads the output until the awaited text appears or the process ends, and keeps the latest output in `tail`.
    async fn watch_output(&self, condition: &Condition, tail: &mut Vec<u8>) -> Result<WaitResult> {
        let mut events = self.output();
        // The text may be split across chunks, so each stream's last bytes are searched again with its next chunk.
        let mut recent_stdout = Vec::new();
        let mut recent_stderr = Vec::new();
        loop {
            let event = events.next().await.ok_or_else(missing_exit_error)??;
            let (data, recent) = match event {
                Event::Stdout(data) => (data, &mut recent_stdout),
                Event::Stderr(data) => (data, &mut recent_stderr),
                Event::Skipped(_) => continue,
                Event::Exit(exit) => return Ok(WaitResult::Ended(exit.outcome)),
            };
            append_to_tail(tail, &data);
            if let Condition::Output(text) = condition {
                recent.extend_from_slice(&data);
                if recent.windows(text.len()).any(|window| window == text.as_bytes()) {
                    return Ok(WaitResult::Ready);
                }
                recent.drain(..recent.len().saturating_sub(text.len()));
            }
        }
    }
}
