//! Tracks the running commands, so that each exit is recorded once, by whoever sees it first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::StreamExt;
use sandkit_support::lock;
use tokio::sync::watch;

use super::Activity;
use super::changes::ChangeTracker;
use super::entry::millis;
use super::output::{CommandOutput, OutputPolicy};
use super::writer::RecordWriter;
use crate::driver::ExecMode;
use crate::{Event, Exit, ProcessId, Result, Signal, Streamed};

/// The commands whose exit or output has yet to be recorded.
pub(super) struct RunningCommands {
    writer: Arc<RecordWriter>,
    start_times: Mutex<HashMap<ProcessId, Instant>>,
    output_policy: Option<OutputPolicy>,
    /// Apart from `start_times`, because `wait` can see an exit before the last output has been read.
    outputs: Mutex<HashMap<ProcessId, PendingOutput>>,
}

struct PendingOutput {
    output: CommandOutput,
    /// For a background command: is dropped when the output has been queued.
    until_queued: Option<watch::Sender<()>>,
}

impl RunningCommands {
    pub(super) fn new(writer: Arc<RecordWriter>, output_policy: Option<OutputPolicy>) -> Arc<Self> {
        Arc::new(Self {
            writer,
            start_times: Mutex::default(),
            output_policy,
            outputs: Mutex::default(),
        })
    }

    /// Starts to keep a command's output, if the record has output. Returns whether it does.
    pub(super) fn keep_output(&self, process: &ProcessId, mode: ExecMode) -> bool {
        let Some(policy) = &self.output_policy else {
            return false;
        };
        let pending = PendingOutput {
            output: CommandOutput::new(policy),
            until_queued: (mode == ExecMode::Start).then(|| watch::Sender::new(())),
        };
        lock(&self.outputs).insert(process.clone(), pending);
        true
    }

    pub(super) fn add_output(&self, process: &ProcessId, event: &Event) {
        if let Some(pending) = lock(&self.outputs).get_mut(process) {
            pending.output.observe(event);
        }
    }

    pub(super) fn record_output(&self, process: &ProcessId) {
        let pending = lock(&self.outputs).remove(process);
        if let Some(pending) = pending {
            pending.output.record(process, &self.writer);
        }
    }

    /// Waits until the output of a background command that has exited is queued.
    pub(super) async fn wait_for_output(&self, process: &ProcessId) {
        let subscribe = |pending: &PendingOutput| pending.until_queued.as_ref().map(watch::Sender::subscribe);
        let queued = lock(&self.outputs).get(process).and_then(subscribe);
        if let Some(mut queued) = queued {
            // Nothing is ever sent, so this returns when the sender is dropped.
            queued.changed().await.ok();
        }
    }

    fn record_all_outputs(&self) {
        for (process, pending) in lock(&self.outputs).drain() {
            pending.output.record(&process, &self.writer);
        }
    }

    /// Adds a command. Returns its `events`, which yield the exit only after the exit has been written, and after
    /// `changes` has recorded what the command changed.
    pub(super) fn track(
        self: &Arc<Self>,
        process: ProcessId,
        mode: ExecMode,
        events: Streamed<Event>,
        changes: Option<Arc<ChangeTracker>>,
    ) -> Streamed<Event> {
        lock(&self.start_times).insert(process.clone(), Instant::now());
        let watcher = ExitWatcher {
            running: Arc::clone(self),
            process,
            dies_with_stream: mode != ExecMode::Start,
        };
        let watched = events.then(move |event| {
            watcher.observe(&event);
            let writer = Arc::clone(&watcher.running.writer);
            let diff = match (&event, &changes) {
                (Ok(Event::Exit(_)), Some(changes)) => Some((Arc::clone(changes), watcher.process.clone())),
                _ => None,
            };
            async move {
                if let Some((changes, process)) = diff {
                    changes.record_after(&process).await;
                }
                if matches!(event, Ok(Event::Exit(_)) | Err(_)) {
                    writer.flush().await;
                }
                event
            }
        });
        watched.boxed()
    }

    /// Records every running command as cancelled, because its sandbox has ended.
    pub(super) fn record_all_cancelled(&self) {
        self.record_all_outputs();
        let processes: Vec<_> = lock(&self.start_times).keys().cloned().collect();
        for process in &processes {
            self.record_unseen_exit(process, "cancelled");
        }
    }

    /// Records that this client will see no more exits, although the sandbox lives on.
    pub(super) fn record_client_left(&self) {
        self.record_all_outputs();
        for (process, _) in lock(&self.start_times).drain() {
            let reason = format!(
                "the exit of [{process}], which was still running when its client left, as a background command is"
            );
            self.writer.queue(Activity::missing("commands", reason));
        }
    }

    pub(super) fn record_exit(&self, process: &ProcessId, exit: &Exit) {
        // The lock is held until the entry is queued, so that whoever finds the command gone can flush its exit.
        let mut start_times = lock(&self.start_times);
        if start_times.remove(process).is_some() {
            self.writer.queue(Activity::Exit {
                process: process.clone(),
                outcome: exit.outcome.name().into(),
                code: exit.outcome.code(),
                signal: exit.outcome.signal().map(Signal::number),
                duration_ms: millis(exit.duration),
            });
        }
    }

    /// Records the end of a command for which the sandbox reported no exit.
    fn record_unseen_exit(&self, process: &ProcessId, outcome: &str) {
        if let Some(started) = lock(&self.start_times).remove(process) {
            self.writer.queue(Activity::Exit {
                process: process.clone(),
                outcome: outcome.into(),
                code: None,
                signal: None,
                duration_ms: millis(started.elapsed()),
            });
        }
    }
}

/// Watches one command's events, and lives as long as their stream.
struct ExitWatcher {
    running: Arc<RunningCommands>,
    process: ProcessId,
    /// Whether dropping the stream kills the command.
    dies_with_stream: bool,
}

impl ExitWatcher {
    fn observe(&self, event: &Result<Event>) {
        // A background command's output is read apart, because its caller may never read these events.
        if self.dies_with_stream {
            match event {
                Ok(Event::Exit(_)) | Err(_) => self.running.record_output(&self.process),
                Ok(event) => self.running.add_output(&self.process, event),
            }
        }
        match event {
            Ok(Event::Exit(exit)) => self.running.record_exit(&self.process, exit),
            Err(_) if self.dies_with_stream => self.running.record_unseen_exit(&self.process, "unknown"),
            _ => {}
        }
    }
}

impl Drop for ExitWatcher {
    fn drop(&mut self) {
        if self.dies_with_stream {
            self.running.record_output(&self.process);
            self.running.record_unseen_exit(&self.process, "cancelled");
        }
    }
}
