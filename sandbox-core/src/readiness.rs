//! Waiting for a server to come up.

use std::collections::VecDeque;
use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::{Error, ErrorKind, Event, Process, Result, Sandbox};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_TAIL: usize = 4096;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// What [`Process::wait_ready`] waits for.
#[derive(Debug, Clone)]
pub struct Ready {
    sign: Sign,
    timeout: Duration,
}

#[derive(Debug, Clone)]
enum Sign {
    Port(u16),
    Http { port: u16, path: String, status: u16 },
    Line(String),
}

impl Ready {
    /// Something accepts connections on `port`.
    pub fn port(port: u16) -> Self {
        Self::on(Sign::Port(port))
    }

    /// A `GET` of `path` on `port` is answered with `status`.
    pub fn http(port: u16, path: impl Into<String>, status: u16) -> Self {
        Self::on(Sign::Http {
            port,
            path: path.into(),
            status,
        })
    }

    /// The process has printed `text`, on either stream.
    pub fn output(text: impl Into<String>) -> Self {
        Self::on(Sign::Line(text.into()))
    }

    fn on(sign: Sign) -> Self {
        Self {
            sign,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Gives up after this long, and not after a minute.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }
}

impl Sign {
    fn validate(&self) -> Result<()> {
        match self {
            Self::Line(text) if text.is_empty() => Err(Error::invalid("the line to wait for is empty")),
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

    /// Returns once the server shows it. `last` is the latest status that was not the one.
    async fn probe(&self, sandbox: &Sandbox, last: &mut Option<u16>) -> Result<()> {
        let (Self::Port(port) | Self::Http { port, .. }) = self else {
            return std::future::pending().await;
        };
        let mut pause = FIRST_PAUSE;
        loop {
            match (sandbox.dial(*port).await, self) {
                (Ok(server), Self::Http { path, status, .. }) => {
                    *last = status_of(server, *port, path).await.or(*last);
                    if *last == Some(*status) {
                        return Ok(());
                    }
                }
                (Err(error), _) if error.kind() == ErrorKind::PortClosed => {}
                (dialled, _) => return dialled.map(drop),
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port {port}"),
            Self::Http { port, path, status } => write!(f, "the status {status} from {path} on port {port}"),
            Self::Line(text) => write!(f, "the line {text:?}"),
        }
    }
}

async fn status_of(mut server: crate::PortStream, port: u16, path: &str) -> Option<u16> {
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nAccept: */*\r\nConnection: close\r\n\r\n");
    server.write_all(request.as_bytes()).await.ok()?;
    let mut start = [0; "HTTP/1.1 200".len()];
    server.read_exact(&mut start).await.ok()?;
    str::from_utf8(&start)
        .ok()?
        .strip_prefix("HTTP/")?
        .split_once(' ')?
        .1
        .parse()
        .ok()
}

impl Process {
    /// Waits until the process shows that it is ready.
    ///
    /// If it ends first, this fails at once as [`NotReady`](ErrorKind::NotReady), with the end of its
    /// output; so does running out of time, which leaves it running. This reads its output and then
    /// releases it, so it needs no other reader.
    pub async fn wait_ready(&self, Ready { sign, timeout: limit }: Ready) -> Result<()> {
        let waited = async {
            sign.validate()?;
            let (mut log, mut last_status) = (VecDeque::new(), None);
            let settled = timeout(limit, async {
                let probed = async { sign.probe(self.sandbox(), &mut last_status).await.map(|()| None) };
                select(pin!(self.read_for(&sign, &mut log)), pin!(probed))
                    .await
                    .factor_first()
                    .0
            });
            let trouble = match settled.await {
                Ok(Ok(None)) => return Ok(()),
                Ok(Ok(Some(outcome))) => format!("its end came first ({outcome})"),
                Ok(Err(error)) => return Err(error),
                Err(_) => format!("{} passed", humantime::format_duration(limit)),
            };
            let status = last_status
                .map(|status| format!("; the last status was {status}"))
                .unwrap_or_default();
            let printed = String::from_utf8_lossy(log.make_contiguous());
            let lines: String = printed
                .lines()
                .map(|line| format!("\n  | {}", crate::internal::escaped(line)))
                .collect();
            Err(Error::new(
                ErrorKind::NotReady,
                format!("the process never gave {sign}: {trouble}{status}{lines}"),
            ))
        };
        self.sandbox().call("wait_ready", waited).await
    }

    /// Keeps the end of the output in `log`, until the line comes or else the process ends.
    async fn read_for(&self, sign: &Sign, log: &mut VecDeque<u8>) -> Result<Option<crate::Outcome>> {
        let (mut events, mut recent) = (self.output(), [Vec::new(), Vec::new()]);
        loop {
            let (data, recent) = match events
                .next()
                .await
                .unwrap_or_else(|| Err(crate::events::ended_early()))?
            {
                Event::Stdout(data) => (data, &mut recent[0]),
                Event::Stderr(data) => (data, &mut recent[1]),
                Event::Skipped(_) => continue,
                Event::Exit(exit) => return Ok(Some(exit.outcome)),
            };
            log.extend(&data[data.len().saturating_sub(LOG_TAIL)..]);
            log.drain(..log.len().saturating_sub(LOG_TAIL));
            if let Sign::Line(text) = sign {
                recent.extend_from_slice(&data);
                if recent.windows(text.len()).any(|window| window == text.as_bytes()) {
                    return Ok(None);
                }
                recent.drain(..recent.len().saturating_sub(text.len()));
            }
        }
    }
}
