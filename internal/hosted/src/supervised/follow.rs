//! Reads a command's output, and takes it up again where a stream was cut.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::Execution;
use sandkit_core::{Error, ErrorKind, Event, Exit, Outcome, ProcessId, Result, Signal};

use super::Supervised;
use super::frames::{Frames, malformed, parse_exit};
use crate::CleanupGuard;
use sandkit_support::Backoff;

/// How many times in a row a stream may be cut without any progress.
const MAX_CUTS: u32 = 3;
const LASTING: Duration = Duration::from_secs(1);
const LOOK_FOR_RESUME_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// As the one who started it: nothing may be missed.
    Everything,
    /// From this offset, as far as the log has it.
    From(u64),
    OnlyTheExit,
}

pub(super) struct Follower {
    sandbox: Supervised,
    id: ProcessId,
    reading: Reading,
    offset: u64,
    frames: Option<Frames>,
    greeted_at: Option<Instant>,
    cuts: u32,
    began: Instant,
    pid: Option<u32>,
    /// Kills the tree, or lets it run unread, unless the command has ended.
    pub(super) tie: Option<CleanupGuard>,
}

fn is_cut(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::OutcomeUnknown)
}

impl Follower {
    pub(super) fn new(sandbox: Supervised, id: ProcessId, reading: Reading) -> Self {
        let (offset, began) = (
            if let Reading::From(offset) = reading { offset } else { 0 },
            Instant::now(),
        );
        Self {
            sandbox,
            id,
            reading,
            offset,
            frames: None,
            greeted_at: None,
            cuts: 0,
            began,
            pid: None,
            tie: None,
        }
    }

    /// Goes on from the request that starts the command.
    pub(super) async fn begin(mut self, launched: Result<Frames>) -> Result<Execution> {
        let greeted = match launched {
            Ok(frames) => self.greet(frames).await,
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Err(error),
            Err(error) => {
                self.tie.take().into_iter().for_each(CleanupGuard::disarm);
                return Err(error);
            }
        };
        match greeted {
            Err(cut) if is_cut(&cut) => self.resume(cut).await?,
            greeted => greeted?,
        }
        Ok(self.into_execution())
    }

    pub(super) async fn attach(mut self) -> Result<Execution> {
        self.open().await?;
        Ok(self.into_execution())
    }

    fn into_execution(self) -> Execution {
        let (id, pid) = (self.id.clone(), self.pid);
        let events = stream::try_unfold(Some(self), async |follower| {
            let Some(mut follower) = follower else { return Ok(None) };
            let event = follower.next().await?;
            let rest = (!matches!(event, Event::Exit(_))).then_some(follower);
            Ok(Some((event, rest)))
        });
        let mut execution = Execution::new(id, events.fuse().boxed());
        execution.pid = pid;
        execution
    }

    async fn open(&mut self) -> Result<()> {
        let verb = if self.reading == Reading::OnlyTheExit {
            "wait"
        } else {
            "attach"
        };
        let holds = if self.reading == Reading::Everything { "1" } else { "0" };
        let [offset, window] = [self.offset, self.sandbox.service.manner().window].map(|number| number.to_string());
        let frames = self
            .sandbox
            .request(&self.id, [verb.into(), offset, holds.into(), window])
            .await?;
        self.greet(frames).await
    }

    async fn greet(&mut self, mut frames: Frames) -> Result<()> {
        match frames.next().await? {
            Some((b'p', pid)) => self.pid = String::from_utf8_lossy(&pid).parse().ok(),
            Some(_) => return Err(malformed()),
            None => {}
        }
        (self.frames, self.greeted_at) = (Some(frames), Some(Instant::now()));
        Ok(())
    }

    /// While the sandbox is paused, this waits.
    async fn resume(&mut self, cut: Error) -> Result<()> {
        let unknown = |why: &Error| {
            let message = format!(
                "{}, and the command could not be found again: {}",
                cut.message(),
                why.message()
            );
            Error::new(ErrorKind::OutcomeUnknown, message)
        };
        // A stream that was answered and has lasted is progress, even if the command is silent.
        if self.greeted_at.take().is_some_and(|time| time.elapsed() > LASTING) {
            self.cuts = 0;
        }
        let mut last = Error::new(ErrorKind::Unreachable, "its stream is cut every time");
        loop {
            self.cuts += 1;
            if self.cuts > MAX_CUTS {
                return Err(unknown(&last));
            }
            tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(self.cuts) / 2).await;
            match self.open().await {
                Err(error) if error.kind() == ErrorKind::Paused => {
                    self.cuts = 0;
                    tokio::time::sleep(LOOK_FOR_RESUME_EVERY).await;
                }
                Err(error) if error.kind() == ErrorKind::Gone => return Err(error),
                // One that is not found may be about to start.
                Err(error) => last = error,
                Ok(()) => return Ok(()),
            }
        }
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            let Some(frames) = &mut self.frames else {
                return Err(malformed());
            };
            let next = if frames.was_killed {
                Ok(None)
            } else {
                frames.next().await
            };
            match next {
                Ok(Some((b'k', _))) => {}
                Ok(Some((b'w', _))) => {
                    frames.finish();
                    self.next_window().await?;
                }
                Ok(Some((kind, data))) => return self.event(kind, data),
                // The workload killed the supervisor, or its relay.
                Ok(None) => {
                    let cut = Error::new(ErrorKind::OutcomeUnknown, "the command's supervisor was killed");
                    return match self.open().await {
                        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Event::Exit(Exit::new(
                            Outcome::Signalled(Signal::KILL),
                            self.began.elapsed(),
                        ))),
                        Ok(()) if self.cuts < MAX_CUTS => {
                            self.cuts += 1;
                            continue;
                        }
                        other => Err(other.err().unwrap_or(cut)),
                    };
                }
                Err(cut) if is_cut(&cut) || cut.kind() == ErrorKind::Paused => self.resume(cut).await?,
                Err(error) => return Err(error),
            }
        }
    }

    async fn next_window(&mut self) -> Result<()> {
        match self.open().await {
            Err(cut) if is_cut(&cut) || cut.kind() == ErrorKind::RateLimited => self.resume(cut).await,
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::new(
                ErrorKind::OutputLost,
                "the rest of the output was forgotten before it was read",
            )),
            opened => opened,
        }
    }

    fn event(&mut self, kind: u8, data: Bytes) -> Result<Event> {
        let (length, event) = match kind {
            b'o' => (data.len() as u64, Event::Stdout(data)),
            b'e' => (data.len() as u64, Event::Stderr(data)),
            b's' => {
                let lost = String::from_utf8_lossy(&data).parse().map_err(|_| malformed())?;
                if self.reading == Reading::Everything {
                    let message = format!("{lost} bytes of output were lost while nobody read them");
                    return Err(Error::new(ErrorKind::OutputLost, message).with_fix("send large output to a file"));
                }
                (lost, Event::Skipped(lost))
            }
            b'x' => {
                self.tie.take().into_iter().for_each(CleanupGuard::disarm);
                self.frames.iter_mut().for_each(Frames::finish);
                (0, Event::Exit(parse_exit(&String::from_utf8_lossy(&data))?))
            }
            _ => return Err(malformed()),
        };
        (self.offset, self.cuts) = (self.offset.saturating_add(length), 0);
        Ok(event)
    }
}
