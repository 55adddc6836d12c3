//! Writes each command's exit once, whoever sees it first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::Activity;
use super::entry::millis;
use super::writer::{Writer, missing};
use crate::{Event, Exit, ProcessId, Result, Signal, lock};

/// The commands whose exit has yet to be written.
pub(super) struct Running {
    writer: Arc<Writer>,
    since: Mutex<HashMap<ProcessId, Instant>>,
}

impl Running {
    pub(super) fn new(writer: Arc<Writer>) -> Arc<Self> {
        Arc::new(Self {
            writer,
            since: Mutex::default(),
        })
    }

    pub(super) fn add(self: &Arc<Self>, process: ProcessId, is_tied: bool) -> Reader {
        lock(&self.since).insert(process.clone(), Instant::now());
        Reader {
            running: Arc::clone(self),
            process,
            is_tied,
        }
    }

    pub(super) fn cancel_all(&self) {
        let running: Vec<_> = lock(&self.since).keys().cloned().collect();
        running.iter().for_each(|process| self.lost(process, "cancelled"));
    }

    /// For a client that leaves a sandbox that goes on.
    pub(super) fn leave(&self) {
        for (process, _) in lock(&self.since).drain() {
            self.writer.write(missing(
                "commands",
                format!("the exit of [{process}], whose client left first"),
            ));
        }
    }

    pub(super) fn exited(&self, process: &ProcessId, exit: &Exit) {
        let (outcome, signal) = (exit.outcome.name(), exit.outcome.signal().map(Signal::number));
        if lock(&self.since).remove(process).is_some() {
            let (process, code, duration_ms) = (process.clone(), exit.outcome.code(), millis(exit.duration));
            self.writer.write(Activity::Exit {
                process,
                outcome: outcome.into(),
                code,
                signal,
                duration_ms,
            });
        }
    }

    fn lost(&self, process: &ProcessId, outcome: &str) {
        if let Some(since) = lock(&self.since).remove(process) {
            let (process, duration_ms) = (process.clone(), millis(since.elapsed()));
            self.writer.write(Activity::Exit {
                process,
                outcome: outcome.into(),
                code: None,
                signal: None,
                duration_ms,
            });
        }
    }
}

/// Lives as long as a command's output is read.
pub(super) struct Reader {
    running: Arc<Running>,
    process: ProcessId,
    /// Whether the command dies with it.
    is_tied: bool,
}

impl Reader {
    pub(super) fn see(&self, event: &Result<Event>) {
        match event {
            Ok(Event::Exit(exit)) => self.running.exited(&self.process, exit),
            Err(_) if self.is_tied => self.running.lost(&self.process, "unknown"),
            _ => {}
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.is_tied {
            self.running.lost(&self.process, "cancelled");
        }
    }
}
