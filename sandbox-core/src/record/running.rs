//! Tracks the running commands, so that each exit is recorded once, by whoever sees it first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::StreamExt;
use sandkit_support::lock;

use super::Activity;
use super::entry::millis;
use super::writer::RecordWriter;
use crate::driver::ExecMode;
use crate::{Event, Exit, ProcessId, Result, Signal, Streamed};

/// The commands whose exit has yet to be recorded.
pub(super) struct RunningCommands {
    writer: Arc<RecordWriter>,
    start_times: Mutex<HashMap<ProcessId, Instant>>,
}

impl RunningCommands {
    pub(super) fn new(writer: Arc<RecordWriter>) -> Arc<Self> {
        Arc::new(Self {
            writer,
            start_times: Mutex::default(),
        })
    }

    /// Adds a command. Returns its `events`, which yield the exit only after the exit has been written.
    pub(super) fn track(
        self: &Arc<Self>,
        process: ProcessId,
        mode: ExecMode,
        events: Streamed<Event>,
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
            async move {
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
        let processes: Vec<_> = lock(&self.start_times).keys().cloned().collect();
        for process in &processes {
            self.record_unseen_exit(process, "cancelled");
        }
    }

    /// Records that this client will see no more exits, although the sandbox lives on.
    pub(super) fn record_client_left(&self) {
        for (process, _) in lock(&self.start_times).drain() {
            let reason = format!("the exit of [{process}], whose client left first");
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
            self.running.record_unseen_exit(&self.process, "cancelled");
        }
    }
}
