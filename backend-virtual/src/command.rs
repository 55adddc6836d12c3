//! The state that a command's thread shares with its caller: the output, the outcome, and the request to stop.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::Stream;
use sandkit_core::{Event, Exit, Outcome, ProcessId, Result};
use sandkit_support::lock;
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::timer::TimerTask;

/// How many chunks of output, each of at most 4 KiB, a command may be ahead of its reader.
const MAX_UNREAD_CHUNKS: usize = 256;
/// How long a command that has timed out gets to flush its output, before the timeout is reported without it.
const FLUSH_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Why a command was stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StopReason {
    TimedOut,
    OutOfMemory,
    /// One simple command had more arguments than the memory limit allows.
    TooManyArguments,
    /// The command tried something that the interpreter cannot do safely. Holds the message for stderr.
    Refused(&'static str),
    /// The caller dropped the command's events, or the sandbox ended.
    Abandoned,
}

/// One command, from its start until it and its background jobs have ended.
pub(crate) struct CommandState {
    pub(crate) id: ProcessId,
    started: Instant,
    /// The channel to the caller. It is `None` once the outcome has been sent.
    events: Mutex<Option<mpsc::UnboundedSender<Result<Event>>>>,
    /// Has one permit for each further chunk that the command may emit before it waits for the reader.
    output_permits: Arc<Semaphore>,
    stop_reason: OnceLock<StopReason>,
    stopped: Notify,
    /// Stops the interpreter even where it never yields to the runtime.
    interrupt: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    /// The cancellation flags of the nested interpreters.
    nested_flags: Mutex<Vec<Weak<AtomicBool>>>,
    timeout_timer: Mutex<Option<TimerTask>>,
}

impl CommandState {
    pub(crate) fn new() -> (Arc<Self>, EventStream) {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let (sender, events) = mpsc::unbounded_channel();
        let output_permits = Arc::new(Semaphore::new(MAX_UNREAD_CHUNKS));
        let command = Arc::new(Self {
            id: ProcessId::new((LAST_ID.fetch_add(1, Ordering::Relaxed) + 1).to_string()),
            started: Instant::now(),
            events: Mutex::new(Some(sender)),
            output_permits: Arc::clone(&output_permits),
            stop_reason: OnceLock::new(),
            stopped: Notify::new(),
            interrupt: Mutex::default(),
            nested_flags: Mutex::default(),
            timeout_timer: Mutex::default(),
        });
        let reader = EventStream {
            events,
            output_permits,
            command: Arc::downgrade(&command),
        };
        (command, reader)
    }

    /// Stops the command once `timeout` has passed since its start. A timeout too long to represent never fires.
    pub(crate) fn set_timeout(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        let command = Arc::downgrade(self);
        let Some(deadline) = self.started.checked_add(timeout) else {
            return Ok(());
        };
        let timer = TimerTask::spawn(async move {
            tokio::time::sleep_until(deadline.into()).await;
            let Some(command) = command.upgrade() else { return };
            command.stop_unless_finished(StopReason::TimedOut);
            tokio::time::sleep(FLUSH_GRACE_PERIOD).await;
            command.finish(Ok(Outcome::TimedOut));
        })?;
        *lock(&self.timeout_timer) = Some(timer);
        Ok(())
    }

    /// Registers `interrupt` to be called when the command is stopped, or at once if it has been stopped already.
    pub(crate) fn on_stop(&self, interrupt: impl FnOnce() + Send + 'static) {
        *lock(&self.interrupt) = Some(Box::new(interrupt));
        if let Some(reason) = self.stop_reason() {
            self.stop(reason);
        }
    }

    /// Has `flag` set when the command is stopped, for as long as something else holds the flag.
    pub(crate) fn set_on_stop(&self, flag: &Arc<AtomicBool>) {
        let mut flags = lock(&self.nested_flags);
        flags.retain(|flag| flag.strong_count() > 0);
        flags.push(Arc::downgrade(flag));
        flag.store(self.stop_reason().is_some(), Ordering::Relaxed);
    }

    /// Stops the command and its background jobs. Only the first reason counts.
    pub(crate) fn stop(&self, reason: StopReason) {
        self.stop_reason.get_or_init(|| reason);
        if let Some(interrupt) = lock(&self.interrupt).take() {
            interrupt();
        }
        for flag in lock(&self.nested_flags).iter().filter_map(Weak::upgrade) {
            flag.store(true, Ordering::Relaxed);
        }
        self.stopped.notify_one();
    }

    /// Stops the command only if it has not finished, since a finished command's background jobs must keep running.
    fn stop_unless_finished(&self, reason: StopReason) {
        if lock(&self.events).is_some() {
            self.stop(reason);
        }
    }

    pub(crate) fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason.get().copied()
    }

    pub(crate) async fn until_stopped(&self) {
        self.stopped.notified().await;
    }

    /// Sends output to the caller without waiting. Output after the command has finished is discarded.
    pub(crate) fn emit(&self, event: Event) {
        if let Some(events) = &*lock(&self.events) {
            events.send(Ok(event)).ok();
        }
    }

    /// Applies backpressure after an [`emit`](Self::emit): waits while the reader is too far behind.
    pub(crate) async fn wait_for_reader(&self) {
        if let Ok(permit) = self.output_permits.acquire().await {
            permit.forget();
        }
    }

    pub(crate) fn stop_waiting_for_reader(&self) {
        self.output_permits.close();
    }

    /// Sends the caller the outcome, and cancels the timeout. Only the first call has an effect.
    pub(crate) fn finish(&self, result: Result<Outcome>) {
        if let Some(events) = lock(&self.events).take() {
            let exit = result.map(|outcome| Event::Exit(Exit::new(outcome, self.started.elapsed())));
            // The caller may have dropped its stream.
            events.send(exit).ok();
        }
        self.stop_waiting_for_reader();
        lock(&self.timeout_timer).take();
    }
}

/// The caller's stream of a command's events. Dropping the stream before the outcome stops the command.
pub(crate) struct EventStream {
    events: mpsc::UnboundedReceiver<Result<Event>>,
    output_permits: Arc<Semaphore>,
    command: Weak<CommandState>,
}

impl Stream for EventStream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = ready!(self.events.poll_recv(cx));
        self.output_permits.add_permits(1);
        Poll::Ready(event)
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        if let Some(command) = self.command.upgrade() {
            command.stop_unless_finished(StopReason::Abandoned);
        }
    }
}
