//! Turns the frames from a command's supervisor into events, and resumes the stream where it was cut.
//!
//! The supervisor keeps a log of recent output, in which an *offset* counts the bytes of stdout and stderr together.
//! The reader counts the bytes that it has passed on, and after a cut asks for the log from that offset.
//!
//! A stream is one `PID` frame, then any number of `STDOUT`, `STDERR`, `SKIPPED` and `KEEPALIVE` frames, and last
//! `EXIT` or `WINDOW_END`. [`kind`] says what each means.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::Execution;
use sandkit_core::{Error, ErrorKind, Event, Exit, Outcome, ProcessId, Result, Signal};
use sandkit_support::{Backoff, CleanupGuard};
use tokio::time::Instant;

use super::SupervisedDriver;
use super::control::{OutputRange, SupervisorRequest};
use super::frames::{Frame, FrameReader, kind, malformed, parse_exit};
use crate::http::summary_for_log;

/// How many times in a row the stream is reopened without any progress.
pub(super) const MAX_RESUME_ATTEMPTS: u32 = 3;
/// A stream that stays open for longer than this counts as progress, even if the command is silent.
const MIN_HEALTHY_DURATION: Duration = Duration::from_secs(1);
/// How often the reader checks whether a paused sandbox runs again.
const PAUSE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Which of a command's output a reader wants.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadMode {
    /// Every byte, for the client that started the command. A gap is an error.
    Lossless,
    /// What the log still has from this offset on. A gap is an `Event::Skipped`.
    FromOffset(u64),
    /// No output.
    ExitOnly,
}

/// Reads one command's events, over as many streams as it takes.
pub(super) struct OutputReader {
    driver: SupervisedDriver,
    id: ProcessId,
    mode: ReadMode,
    /// The offset of the next byte to pass on.
    offset: u64,
    /// The current stream.
    frames: Option<FrameReader>,
    /// When the supervisor answered on the current stream.
    connected_at: Option<Instant>,
    /// How many times the stream has been reopened since the last progress.
    resume_attempts: u32,
    created_at: Instant,
    pid: Option<u32>,
    /// Runs if the reader is dropped before the exit: it kills the command, or lets the command run unread.
    pub(super) cleanup: Option<CleanupGuard>,
}

/// Whether `error` is a failure of the connection, after which the command may well still run.
fn is_disconnect(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::OutcomeUnknown)
}

impl OutputReader {
    pub(super) fn new(driver: SupervisedDriver, id: ProcessId, mode: ReadMode) -> Self {
        let offset = match mode {
            ReadMode::FromOffset(offset) => offset,
            ReadMode::Lossless | ReadMode::ExitOnly => 0,
        };
        Self {
            driver,
            id,
            mode,
            offset,
            frames: None,
            connected_at: None,
            resume_attempts: 0,
            created_at: Instant::now(),
            pid: None,
            cleanup: None,
        }
    }

    /// Reads a new command, given the outcome of the request that starts its supervisor.
    pub(super) async fn read_after_start(mut self, start_result: Result<FrameReader>) -> Result<Execution> {
        let connected = match start_result {
            Ok(frames) => self.use_stream(frames).await,
            // The command may have started, so this is handled like a cut.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Err(error),
            Err(error) => {
                self.disarm_cleanup();
                return Err(error);
            }
        };
        match connected {
            Err(disconnect) if is_disconnect(&disconnect) => self.resume(disconnect).await?,
            connected => connected?,
        }
        Ok(self.into_execution())
    }

    /// Reads a command that was started earlier.
    pub(super) async fn attach(mut self) -> Result<Execution> {
        self.open_stream().await?;
        Ok(self.into_execution())
    }

    fn into_execution(self) -> Execution {
        let id = self.id.clone();
        let pid = self.pid;
        let events = stream::try_unfold(Some(self), async |reader| {
            let Some(mut reader) = reader else { return Ok(None) };
            let event = reader.next_event().await?;
            let reader = if matches!(event, Event::Exit(_)) {
                None
            } else {
                Some(reader)
            };
            Ok(Some((event, reader)))
        });
        let mut execution = Execution::new(id, events.fuse().boxed());
        execution.pid = pid;
        execution
    }

    /// Asks the supervisor for a new stream from the current offset.
    async fn open_stream(&mut self) -> Result<()> {
        let range = OutputRange {
            offset: self.offset,
            is_lossless: self.mode == ReadMode::Lossless,
            window: self.driver.transport.limits().output_window,
        };
        let request = match self.mode {
            ReadMode::ExitOnly => SupervisorRequest::Wait(range),
            ReadMode::Lossless | ReadMode::FromOffset(_) => SupervisorRequest::Attach(range),
        };
        let frames = self.driver.send_to_supervisor(&self.id, request).await?;
        self.use_stream(frames).await
    }

    /// Reads a stream's first frame, and makes the stream the current one.
    async fn use_stream(&mut self, mut frames: FrameReader) -> Result<()> {
        match frames.next().await? {
            Some(Frame { kind: kind::PID, data }) => self.pid = String::from_utf8_lossy(&data).parse().ok(),
            Some(_) => return Err(malformed()),
            // The script was killed, which `next_event` deals with.
            None => {}
        }
        self.frames = Some(frames);
        self.connected_at = Some(Instant::now());
        Ok(())
    }

    async fn next_event(&mut self) -> Result<Event> {
        loop {
            let frames = self.frames.as_mut().ok_or_else(malformed)?;
            let next = if frames.was_killed {
                Ok(None)
            } else {
                frames.next().await
            };
            match next {
                Ok(Some(Frame {
                    kind: kind::KEEPALIVE, ..
                })) => {}
                Ok(Some(Frame {
                    kind: kind::WINDOW_END, ..
                })) => {
                    frames.finish();
                    self.open_next_window().await?;
                }
                Ok(Some(frame)) => return self.parse_event(frame),
                Ok(None) => {
                    if let Some(exit) = self.reopen_after_kill().await? {
                        return Ok(Event::Exit(exit));
                    }
                }
                Err(disconnect) if is_disconnect(&disconnect) || disconnect.kind() == ErrorKind::Paused => {
                    self.resume(disconnect).await?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Converts a frame, and moves the offset past the output that the frame stands for.
    fn parse_event(&mut self, Frame { kind, data }: Frame) -> Result<Event> {
        let (length, event) = match kind {
            kind::STDOUT => (data.len() as u64, Event::Stdout(data)),
            kind::STDERR => (data.len() as u64, Event::Stderr(data)),
            kind::SKIPPED => {
                let lost = String::from_utf8_lossy(&data).parse().map_err(|_| malformed())?;
                if self.mode == ReadMode::Lossless {
                    let message = format!("{lost} bytes of output were lost while nobody read them");
                    return Err(Error::new(ErrorKind::OutputLost, message).with_fix("send large output to a file"));
                }
                (lost, Event::Skipped(lost))
            }
            kind::EXIT => {
                self.disarm_cleanup();
                if let Some(frames) = &mut self.frames {
                    frames.finish();
                }
                (0, Event::Exit(parse_exit(&String::from_utf8_lossy(&data))?))
            }
            _ => return Err(malformed()),
        };
        self.offset = self.offset.saturating_add(length);
        self.resume_attempts = 0;
        Ok(event)
    }

    async fn open_next_window(&mut self) -> Result<()> {
        match self.open_stream().await {
            Err(disconnect) if is_disconnect(&disconnect) || disconnect.kind() == ErrorKind::RateLimited => {
                self.resume(disconnect).await
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let message = "the rest of the output was forgotten before it was read";
                Err(Error::new(ErrorKind::OutputLost, message))
            }
            opened => opened,
        }
    }

    /// Reopens the stream after the error `disconnect`. While the sandbox is paused, this waits without limit.
    async fn resume(&mut self, disconnect: Error) -> Result<()> {
        let connected_at = self.connected_at.take();
        if connected_at.is_some_and(|time| time.elapsed() > MIN_HEALTHY_DURATION) {
            self.resume_attempts = 0;
        }
        let mut cause = summary_for_log(&disconnect);
        let mut last_error = Error::new(ErrorKind::Unreachable, "its stream is cut every time");
        loop {
            self.resume_attempts += 1;
            if self.resume_attempts > MAX_RESUME_ATTEMPTS {
                let message = format!(
                    "{}, and the command could not be found again: {}",
                    disconnect.message(),
                    last_error.message()
                );
                return Err(Error::new(ErrorKind::OutcomeUnknown, message));
            }
            let delay = Backoff::REMOTE_CALL.delay_after(self.resume_attempts) / 2;
            self.log_resume(&cause, delay);
            tokio::time::sleep(delay).await;
            let Err(error) = self.open_stream().await else {
                return Ok(());
            };
            cause = summary_for_log(&error);
            match error.kind() {
                ErrorKind::Paused => {
                    self.resume_attempts = 0;
                    tokio::time::sleep(PAUSE_POLL_INTERVAL).await;
                }
                ErrorKind::Gone => return Err(error),
                // This includes `NotFound`, since the command may be about to start.
                _ => last_error = error,
            }
        }
    }

    /// Reopens a stream that ended without an exit, because the workload killed the supervisor or `control.pl`.
    ///
    /// Returns an exit if nothing is left of the command.
    async fn reopen_after_kill(&mut self) -> Result<Option<Exit>> {
        self.log_resume("the script was killed", Duration::ZERO);
        match self.open_stream().await {
            Ok(()) if self.resume_attempts < MAX_RESUME_ATTEMPTS => {
                self.resume_attempts += 1;
                Ok(None)
            }
            Ok(()) => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "the command's supervisor was killed",
            )),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let outcome = Outcome::Signalled(Signal::KILL);
                Ok(Some(Exit::new(outcome, self.created_at.elapsed())))
            }
            Err(error) => Err(error),
        }
    }

    fn log_resume(&self, cause: &str, delay: Duration) {
        tracing::debug!(
            sandbox = %self.driver.defaults.id,
            process = %self.id,
            offset = self.offset,
            cause,
            ?delay,
            "resuming a command's output"
        );
    }

    fn disarm_cleanup(&mut self) {
        if let Some(cleanup) = self.cleanup.take() {
            cleanup.disarm();
        }
    }
}
