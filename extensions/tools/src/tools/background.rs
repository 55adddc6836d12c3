//! `start`, `stop` and `logs`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{Capability, Error, ErrorKind, Event, Events, Process, Result, Signal};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::commands::{ending, shell, within};
use super::definition::{Effect, Need, Tool};
use super::{Tools, text};
use crate::lock;

const MAX_RUNNING: usize = 32;
const MAX_REMEMBERED: usize = 64;
const LOG_BYTES: usize = 1 << 20;
const MAX_WAIT: u64 = 300;
/// Long enough for most mistakes in a command to show.
const FIRST_MOMENTS: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_secs(3);

/// The background processes, by the small numbers that a model knows them by.
#[derive(Default)]
pub(super) struct Jobs(Mutex<BTreeMap<u64, Arc<Job>>>);

/// Its log is kept here, so that it reads the same on backends that keep none.
struct Job {
    command: String,
    process: Process,
    log: watch::Receiver<Log>,
    reader: AbortHandle,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

#[derive(Default)]
struct Log {
    /// The end of both streams, as they came.
    kept: VecDeque<u8>,
    length: u64,
    /// Follows "It", once it has ended.
    end: Option<String>,
}

async fn follow(mut events: Events, log: watch::Sender<Log>) {
    let end = loop {
        let data = match events.next().await {
            Some(Ok(Event::Stdout(data) | Event::Stderr(data))) => data,
            Some(Ok(Event::Skipped(bytes))) => text::marker(bytes).into(),
            Some(Ok(Event::Exit(exit))) => break ending(exit.outcome),
            Some(Ok(_)) => continue,
            Some(Err(error)) => break format!("can no longer be followed ({})", error.message()),
            None => return,
        };
        log.send_modify(|log| {
            log.kept.extend(&data);
            log.kept.drain(..log.kept.len().saturating_sub(LOG_BYTES));
            log.length += data.len() as u64;
        });
    };
    log.send_modify(|log| log.end = Some(end));
}

impl Job {
    fn is_running(&self) -> bool {
        self.log.borrow().end.is_none()
    }

    async fn wait(&self, limit: Duration, is_enough: impl Fn(&Log) -> bool) {
        let mut log = self.log.clone();
        timeout(limit, log.wait_for(|log| log.end.is_some() || is_enough(log)))
            .await
            .ok();
    }

    /// Its state, and up to `room` bytes from `offset`, or else from its end.
    fn report(&self, id: u64, offset: Option<u64>, room: usize) -> String {
        let Log { kept, length, end } = &*self.log.borrow();
        let oldest = length - kept.len() as u64;
        let from = offset
            .unwrap_or(length.saturating_sub(room as u64))
            .clamp(oldest, *length);
        let bytes: Vec<_> = kept
            .range(usize::try_from(from - oldest).unwrap_or(0)..)
            .take(room)
            .copied()
            .collect();
        let (state, to) = (
            format!("Process {id} {}.", end.as_deref().unwrap_or("is running")),
            from + bytes.len() as u64,
        );
        if bytes.is_empty() {
            return format!(
                "{state} It has printed nothing{}.",
                if *length > 0 {
                    format!(" since offset {length}")
                } else {
                    String::new()
                }
            );
        }
        let skipped = from.saturating_sub(offset.unwrap_or(0));
        let gap = if skipped > 0 {
            text::marker(skipped)
        } else {
            "\n".into()
        };
        let next = if to < *length || end.is_none() {
            format!("\n[For what follows, call `logs` with offset {to}.]")
        } else {
            String::new()
        };
        format!(
            "{state}\n--- output ---{gap}{}{next}",
            text::readable(&bytes).trim_end_matches('\n')
        )
    }
}

impl Jobs {
    fn get(&self, id: u64) -> Result<Arc<Job>> {
        let job = lock(&self.0).get(&id).cloned();
        job.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no process {id}")).with_fix(self.running_ones())
        })
    }

    fn running_ones(&self) -> String {
        let describe = |(id, job): (&u64, &Arc<Job>)| format!("{id} ({})", job.command);
        let running: Vec<_> = lock(&self.0)
            .iter()
            .filter(|(_, job)| job.is_running())
            .map(describe)
            .collect();
        if running.is_empty() {
            "`start` one, since none is running".into()
        } else {
            format!("these are running: {}", running.join(", "))
        }
    }

    fn add(&self, command: &str, process: Process) -> (u64, Arc<Job>) {
        let (sender, log) = watch::channel(Log::default());
        let reader = tokio::spawn(follow(process.output(), sender)).abort_handle();
        let job = Arc::new(Job {
            command: command.chars().take(60).collect(),
            process,
            log,
            reader,
        });
        let mut jobs = lock(&self.0);
        let id = jobs.last_key_value().map_or(1, |(last, _)| last + 1);
        jobs.insert(id, Arc::clone(&job));
        if jobs.len() > MAX_REMEMBERED {
            jobs.extract_if(..id, |_, job| !job.is_running()).next();
        }
        (id, job)
    }

    /// What those that have ended said last, for one who looks for their server.
    pub(super) fn last_words(&self) -> Option<String> {
        let jobs = lock(&self.0);
        let (id, job) = jobs.last_key_value()?;
        jobs.values()
            .all(|job| !job.is_running())
            .then(|| job.report(*id, None, 2000))
    }
}

/// Kills a process whose number never reached the model.
struct Unannounced(Process, bool);

impl Drop for Unannounced {
    fn drop(&mut self) {
        if let (Self(process, false), Ok(runtime)) = (&*self, tokio::runtime::Handle::try_current()) {
            let process = process.clone();
            runtime.spawn(async move { process.kill().await });
        }
    }
}

/// Start a shell command in the background, such as a server or a long job, and give its number for `logs` and `stop`.
/// Do not end the command with `&`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    /// The command line.
    command: String,
    /// The folder to run in. Default: the work folder.
    cwd: Option<String>,
}

impl Tool for Start {
    const NAME: &str = "start";
    const EFFECT: Effect = Effect::Runs;
    const NEED: Need = Need::Capability(Capability::Processes);

    async fn run(self, tools: &Tools) -> Result<String> {
        let jobs = &tools.shared.jobs;
        if lock(&jobs.0).values().filter(|job| job.is_running()).count() >= MAX_RUNNING {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("{MAX_RUNNING} processes are running, which is the most"),
            )
            .with_fix(format!("`stop` one; {}", jobs.running_ones())));
        }
        let (sandbox, command) = (tools.sandbox().clone(), shell(self.command.clone(), self.cwd)?);
        let mut started = None;
        let said = tools.changing(async {
            // In a task, so that a call cancelled on its way to the sandbox still learns what to kill.
            let starting =
                tokio::spawn(async move { sandbox.start(command).await.map(|process| Unannounced(process, false)) });
            let process = started.insert(
                starting
                    .await
                    .map_err(|cause| Error::io("the start was interrupted", cause.into()))??,
            );
            let (id, job) = jobs.add(&self.command, process.0.clone());
            job.wait(FIRST_MOMENTS, |_| false).await;
            Ok(job.report(id, None, tools.room()))
        });
        said.await
            .inspect(|_| started.iter_mut().for_each(|process| process.1 = true))
    }
}

/// Stop a background process and all its children, and give the end of its output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Stop {
    /// The number that `start` gave.
    id: u64,
}

impl Tool for Stop {
    const NAME: &str = "stop";
    const EFFECT: Effect = Effect::Replaces;
    const NEED: Need = Need::Capability(Capability::Processes);

    async fn run(self, tools: &Tools) -> Result<String> {
        let job = tools.shared.jobs.get(self.id)?;
        let unless_forgotten = |done: Result<()>| {
            done.or_else(|error| {
                if error.kind() == ErrorKind::NotFound {
                    Ok(())
                } else {
                    Err(error)
                }
            })
        };
        let stopping = async {
            unless_forgotten(job.process.signal(Signal::TERM).await)?;
            job.wait(GRACE, |_| false).await;
            unless_forgotten(job.process.kill().await)?;
            job.wait(GRACE, |_| false).await;
            Ok(format!("Stopped. {}", job.report(self.id, None, 2000)))
        };
        tools.changing(stopping).await
    }
}

/// Say whether a background process still runs, and give its stdout and stderr together. The last 1 MiB is kept.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Logs {
    /// The number that `start` gave.
    id: u64,
    /// The byte to start at, as the last call gave it. Default: show the end.
    offset: Option<u64>,
    /// Wait up to this long for the process to end, or with `offset`, for output past it. Default: 0.
    #[schemars(range(max = MAX_WAIT))]
    wait_seconds: Option<u64>,
}

impl Tool for Logs {
    const NAME: &str = "logs";
    const EFFECT: Effect = Effect::Reads;
    const NEED: Need = Need::Capability(Capability::Processes);

    async fn run(self, tools: &Tools) -> Result<String> {
        let wait = Duration::from_secs(within("wait_seconds", self.wait_seconds, 0..=MAX_WAIT)?.unwrap_or(0));
        let job = tools.shared.jobs.get(self.id)?;
        job.wait(wait, |log| self.offset.is_some_and(|offset| log.length > offset))
            .await;
        Ok(job.report(self.id, self.offset, tools.room()))
    }
}
