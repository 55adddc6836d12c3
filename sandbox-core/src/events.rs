//! A command's output as it happens.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use crate::driver::ExecRequest;
use crate::{Error, ErrorKind, Exit, GuestPath, NotStarted, Outcome, ProcessId, Result, Sandbox, SandboxId, Streamed};

/// One step in a command's output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Bytes on standard output, or on the terminal.
    Stdout(Bytes),
    /// Bytes on standard error.
    Stderr(Bytes),
    /// This many bytes were dropped from the process's log before this reader reached them.
    Skipped(u64),
    /// The main process ended. Always the last event.
    Exit(Exit),
}

/// A stream of [`Event`]s that ends with [`Event::Exit`] or with an error.
pub struct Events {
    /// `None` once finished.
    source: Option<Streamed<Event>>,
    offset: u64,
    /// Also keeps the sandbox from being dropped while its output is read.
    sandbox: Sandbox,
}

impl Events {
    pub(crate) fn new(sandbox: Sandbox, source: Streamed<Event>, offset: u64) -> Self {
        Self {
            source: Some(source),
            offset,
            sandbox,
        }
    }

    /// Waits for the next event. Returns `None` after the last.
    ///
    /// # Errors
    ///
    /// [`Gone`](ErrorKind::Gone) if the sandbox ends, and [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if the output
    /// ends with no exit. An error is the last item.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        StreamExt::next(self).await
    }

    /// Reads to the exit, keeping at most `cap` of each stream, as [`Sandbox::exec`] does.
    ///
    /// # Errors
    ///
    /// Those of [`next`](Self::next), and [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if some of the output was
    /// skipped.
    pub async fn into_output(self, cap: crate::ByteSize) -> Result<crate::Output> {
        crate::capture::collect(self, cap).await
    }

    /// The number of bytes, of stdout and stderr together, before the next event. Give it to
    /// [`Process::output_from`](crate::Process::output_from) to resume there.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(source) = &mut self.source else {
            return Poll::Ready(None);
        };
        let event = ready!(source.poll_next_unpin(cx)).unwrap_or_else(|| Err(missing_exit_error()));
        match &event {
            Ok(Event::Stdout(data) | Event::Stderr(data)) => {
                self.offset = self.offset.saturating_add(data.len() as u64)
            }
            Ok(Event::Skipped(bytes)) => self.offset = self.offset.saturating_add(*bytes),
            Ok(Event::Exit(_)) | Err(_) => self.source = None,
        }
        Poll::Ready(Some(
            event.map_err(|error| error.during(self.sandbox.id().backend(), "exec")),
        ))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events")
            .field("offset", &self.offset)
            .finish_non_exhaustive()
    }
}

pub(crate) fn missing_exit_error() -> Error {
    Error::new(
        ErrorKind::OutcomeUnknown,
        "the command's output ended before it reported an exit",
    )
}

/// Logs how the command behind `events` ends.
pub(crate) fn log_outcome(
    events: Streamed<Event>,
    sandbox: SandboxId,
    process: ProcessId,
    started: Instant,
) -> Streamed<Event> {
    Box::pin(events.inspect(move |event| match event {
        Ok(Event::Exit(exit)) => {
            let outcome = exit.outcome;
            tracing::debug!(%sandbox, ?process, ?outcome, elapsed = ?started.elapsed(), "the command ended");
        }
        Err(error) => {
            tracing::debug!(%sandbox, ?process, kind = ?error.kind(), "lost the command's output");
        }
        Ok(_) => {}
    }))
}

/// Writes the reason that a command did not start, so that the wording is the same on every backend.
pub(crate) struct StartFailureExplainer {
    program: GuestPath,
    is_shell: bool,
    cwd: GuestPath,
    user: String,
}

impl StartFailureExplainer {
    pub(crate) fn new(request: &ExecRequest) -> Self {
        Self {
            program: request.argv.first().map_or(&[][..], Vec::as_slice).into(),
            is_shell: request.shell_line.is_some(),
            cwd: request.cwd.clone(),
            user: request.user.clone().unwrap_or_default(),
        }
    }

    pub(crate) fn program(&self) -> &GuestPath {
        &self.program
    }

    /// Inserts the reason as stderr, ahead of an exit whose outcome is [`Outcome::NotStarted`].
    pub(crate) fn wrap(self, events: Streamed<Event>) -> Streamed<Event> {
        Box::pin(events.flat_map(move |event| {
            let explanation = match &event {
                Ok(Event::Exit(Exit {
                    outcome: Outcome::NotStarted(reason),
                    ..
                })) => Some(Ok(Event::Stderr(
                    format!("sandkit: {}\n", self.explain(*reason)).into(),
                ))),
                _ => None,
            };
            stream::iter(explanation.into_iter().chain([event]))
        }))
    }

    fn explain(&self, reason: NotStarted) -> String {
        match reason {
            NotStarted::NoSuchProgram if self.is_shell => {
                format!(
                    "{}: the image has no shell there; run a program directly, or set the shell",
                    self.program
                )
            }
            NotStarted::NoSuchCwd => format!("{}: {reason}", self.cwd),
            NotStarted::NoSuchUser => format!("{}: {reason}", self.user),
            _ => format!("{}: {reason}", self.program),
        }
    }
}
