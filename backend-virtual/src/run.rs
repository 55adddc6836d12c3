//! What a command's thread shares with its caller: the output, the end, and the order to stop.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::Stream;
use sandkit_core::{Event, Exit, Outcome, ProcessId, Result};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::clock::Alarm;
use crate::lock;

/// Chunks of at most 4 KiB that a command may be ahead of its reader.
const UNREAD_CHUNKS: usize = 256;
/// How long a command that has timed out gets to hand over its last output.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// Why a command was stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    TimedOut,
    OutOfMemory,
    TooManyWords,
    /// It tried something that the interpreter cannot do safely, for this reason.
    Refused(&'static str),
    /// Its caller or its sandbox is gone.
    Abandoned,
}

pub(crate) struct Run {
    pub(crate) id: ProcessId,
    started: Instant,
    /// Taken when the end is reported.
    events: Mutex<Option<mpsc::UnboundedSender<Result<Event>>>>,
    room: Arc<Semaphore>,
    stop: OnceLock<Stop>,
    stopped: Notify,
    /// Reaches the interpreter where it never yields.
    interrupt: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    timeout: Mutex<Option<Alarm>>,
}

impl Run {
    pub(crate) fn new() -> (Arc<Self>, Reader) {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let ((sender, events), room) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(UNREAD_CHUNKS)));
        let run = Arc::new(Self {
            id: ProcessId::new((LAST_ID.fetch_add(1, Ordering::Relaxed) + 1).to_string()),
            started: Instant::now(),
            events: Mutex::new(Some(sender)),
            room: Arc::clone(&room),
            stop: OnceLock::new(),
            stopped: Notify::new(),
            interrupt: Mutex::default(),
            timeout: Mutex::default(),
        });
        let reader = Reader {
            events,
            room,
            run: Arc::downgrade(&run),
        };
        (run, reader)
    }

    pub(crate) fn set_timeout(self: &Arc<Self>, limit: Duration) -> Result<()> {
        let (run, Some(deadline)) = (Arc::downgrade(self), self.started.checked_add(limit)) else {
            return Ok(());
        };
        let alarm = Alarm::set(async move {
            tokio::time::sleep_until(deadline.into()).await;
            let Some(run) = run.upgrade() else { return };
            run.stop_unless_finished(Stop::TimedOut);
            tokio::time::sleep(LAST_WORDS).await;
            run.finish(Ok(Outcome::TimedOut));
        })?;
        *lock(&self.timeout) = Some(alarm);
        Ok(())
    }

    /// Has a stop call `interrupt`, even one that has come already.
    pub(crate) fn on_stop(&self, interrupt: impl FnOnce() + Send + 'static) {
        *lock(&self.interrupt) = Some(Box::new(interrupt));
        self.stop_reason().inspect(|reason| self.stop(*reason));
    }

    /// Stops the command and its background jobs. Only the first reason counts.
    pub(crate) fn stop(&self, reason: Stop) {
        self.stop.get_or_init(|| reason);
        if let Some(interrupt) = lock(&self.interrupt).take() {
            interrupt();
        }
        self.stopped.notify_one();
    }

    /// A command that has finished leaves its background jobs running.
    fn stop_unless_finished(&self, reason: Stop) {
        if lock(&self.events).is_some() {
            self.stop(reason);
        }
    }

    pub(crate) fn stop_reason(&self) -> Option<Stop> {
        self.stop.get().copied()
    }

    pub(crate) async fn until_stopped(&self) {
        self.stopped.notified().await;
    }

    /// Passes output on at once. After the end it goes nowhere.
    pub(crate) fn emit(&self, event: Event) {
        if let Some(events) = &*lock(&self.events) {
            events.send(Ok(event)).ok();
        }
    }

    /// Holds the command back after an [`emit`](Self::emit), while its reader is too far behind.
    pub(crate) async fn wait_for_reader(&self) {
        if let Ok(permit) = self.room.acquire().await {
            permit.forget();
        }
    }

    pub(crate) fn stop_waiting_for_reader(&self) {
        self.room.close();
    }

    /// Reports the end. Only the first report counts.
    pub(crate) fn finish(&self, ending: Result<Outcome>) {
        if let Some(events) = lock(&self.events).take() {
            events
                .send(ending.map(|outcome| Event::Exit(Exit::new(outcome, self.started.elapsed()))))
                .ok();
        }
        self.stop_waiting_for_reader();
        lock(&self.timeout).take();
    }
}

/// A command's events. Dropping it before the end stops the command.
pub(crate) struct Reader {
    events: mpsc::UnboundedReceiver<Result<Event>>,
    room: Arc<Semaphore>,
    run: Weak<Run>,
}

impl Stream for Reader {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = ready!(self.events.poll_recv(cx));
        self.room.add_permits(1);
        Poll::Ready(event)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.run
            .upgrade()
            .inspect(|run| run.stop_unless_finished(Stop::Abandoned));
    }
}
