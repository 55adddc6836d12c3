//! The tools `start`, `stop` and `logs`, for background processes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{Capability, Command, Error, ErrorKind, Event, Events, Process, Result, Sandbox, Signal};
use sandkit_support::{CleanupGuard, lock};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::commands::{check_range, describe_outcome, shell_command};
use crate::definition::{Effect, Requirement, Tool};
use crate::{Tools, text};

const MAX_RUNNING_PROCESSES: usize = 32;
const MAX_REMEMBERED_PROCESSES: usize = 64;
const MAX_LOG_BYTES: usize = 1 << 20;
const MAX_WAIT_SECONDS: u64 = 300;
/// Long enough for most mistakes in a command to show.
const STARTUP_WAIT: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// How much of a command line is kept to remind the model which process is which.
const MAX_COMMAND_CHARS: usize = 60;
/// How much output is shown when the model did not ask for output.
const SHORT_REPORT_BYTES: usize = 2000;

/// The background processes, by the small numbers that a model knows them by.
#[derive(Default)]
pub(crate) struct BackgroundProcesses(Mutex<BTreeMap<u64, Arc<BackgroundProcess>>>);

/// A process that `start` started. Its log is kept on the host, so that `logs` works the same on backends that keep
/// none.
struct BackgroundProcess {
    command: String,
    process: Process,
    log: watch::Receiver<Log>,
    reader: AbortHandle,
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

#[derive(Default)]
struct Log {
    /// The last `MAX_LOG_BYTES` of stdout and stderr, interleaved as they arrived.
    tail: VecDeque<u8>,
    total_bytes: u64,
    /// How the process ended, as the rest of a sentence such as "Process 1 failed with exit code 2".
    outcome: Option<String>,
}

async fn collect_output(mut events: Events, log: watch::Sender<Log>) {
    let outcome = loop {
        let data = match events.next().await {
            Some(Ok(Event::Stdout(data) | Event::Stderr(data))) => data,
            Some(Ok(Event::Skipped(bytes))) => text::omission_marker(bytes).into(),
            Some(Ok(Event::Exit(exit))) => break describe_outcome(exit.outcome),
            Some(Ok(_)) => continue,
            Some(Err(error)) => break format!("can no longer be followed ({})", error.message()),
            None => return,
        };
        log.send_modify(|log| {
            log.tail.extend(&data);
            log.tail.drain(..log.tail.len().saturating_sub(MAX_LOG_BYTES));
            log.total_bytes += data.len() as u64;
        });
    };
    log.send_modify(|log| log.outcome = Some(outcome));
}

impl BackgroundProcess {
    fn is_running(&self) -> bool {
        self.log.borrow().outcome.is_none()
    }

    /// Waits until the process ends, `is_enough` holds for its log, or `limit` has passed.
    async fn wait(&self, limit: Duration, is_enough: impl Fn(&Log) -> bool) {
        let mut log = self.log.clone();
        timeout(limit, log.wait_for(|log| log.outcome.is_some() || is_enough(log)))
            .await
            .ok();
    }

    /// Describes the process's state, with up to `max_bytes` of output from `offset`, or else the end of the output.
    fn report(&self, id: u64, offset: Option<u64>, max_bytes: usize) -> String {
        let Log {
            tail,
            total_bytes,
            outcome,
        } = &*self.log.borrow();
        let oldest = total_bytes - tail.len() as u64;
        let from = offset
            .unwrap_or(total_bytes.saturating_sub(max_bytes as u64))
            .clamp(oldest, *total_bytes);
        let start_in_tail = usize::try_from(from - oldest).unwrap_or(0);
        let bytes: Vec<_> = tail.range(start_in_tail..).take(max_bytes).copied().collect();
        let to = from + bytes.len() as u64;
        let state = format!("Process {id} {}.", outcome.as_deref().unwrap_or("is running"));
        if *total_bytes == 0 {
            return format!("{state} It has printed nothing.");
        }
        if bytes.is_empty() {
            return format!("{state} It has printed nothing since offset {total_bytes}.");
        }
        let skipped = from.saturating_sub(offset.unwrap_or(0));
        let gap = if skipped > 0 {
            text::omission_marker(skipped)
        } else {
            "\n".into()
        };
        let next = if to < *total_bytes || outcome.is_none() {
            format!("\n[For what follows, call `logs` with offset {to}.]")
        } else {
            String::new()
        };
        format!(
            "{state}\n--- output ---{gap}{}{next}",
            text::strip_escapes(&bytes).trim_end_matches('\n')
        )
    }
}

impl BackgroundProcesses {
    fn get(&self, id: u64) -> Result<Arc<BackgroundProcess>> {
        let entry = lock(&self.0).get(&id).cloned();
        entry.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no process {id}")).with_fix(self.describe_running())
        })
    }

    fn count_running(&self) -> usize {
        lock(&self.0).values().filter(|entry| entry.is_running()).count()
    }

    fn describe_running(&self) -> String {
        let describe = |(id, entry): (&u64, &Arc<BackgroundProcess>)| format!("{id} ({})", entry.command);
        let running: Vec<_> = lock(&self.0)
            .iter()
            .filter(|(_, entry)| entry.is_running())
            .map(describe)
            .collect();
        if running.is_empty() {
            "`start` one, since none is running".into()
        } else {
            format!("these are running: {}", running.join(", "))
        }
    }

    fn add(&self, command: &str, process: Process) -> (u64, Arc<BackgroundProcess>) {
        let (sender, log) = watch::channel(Log::default());
        let reader = tokio::spawn(collect_output(process.output(), sender)).abort_handle();
        let entry = Arc::new(BackgroundProcess {
            command: command.chars().take(MAX_COMMAND_CHARS).collect(),
            process,
            log,
            reader,
        });
        let mut processes = lock(&self.0);
        let id = processes.last_key_value().map_or(1, |(last, _)| last + 1);
        processes.insert(id, Arc::clone(&entry));
        if processes.len() > MAX_REMEMBERED_PROCESSES {
            // Forget the oldest process that has ended.
            processes.extract_if(..id, |_, entry| !entry.is_running()).next();
        }
        (id, entry)
    }

    /// The report of the newest process, if none is running. It tells a model why its server is not listening.
    pub(crate) fn report_if_all_ended(&self) -> Option<String> {
        let processes = lock(&self.0);
        let (id, newest) = processes.last_key_value()?;
        if processes.values().any(|entry| entry.is_running()) {
            return None;
        }
        Some(newest.report(*id, None, SHORT_REPORT_BYTES))
    }
}

/// Starts `command`, and returns the process with a guard that kills it.
///
/// The start runs in a task, so that a call which is cancelled meanwhile still ends up dropping the guard.
async fn start_guarded(sandbox: Sandbox, command: Command) -> Result<(Process, CleanupGuard)> {
    let task = tokio::spawn(async move {
        let process = sandbox.start(command).await?;
        let guarded = process.clone();
        let kill = async move {
            match guarded.kill().await {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Gone) => Ok(()),
                killed => killed,
            }
        };
        Ok((process, CleanupGuard::new("kill the process of a cancelled call", kill)))
    });
    task.await
        .map_err(|cause| Error::io("the start was interrupted", cause.into()))?
}

/// A backend forgets a process some time after its end, and such a process needs no signal.
fn ignore_not_found(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Start a shell command in the background, such as a server or a long job, and give its number for `logs` and `stop`.
/// Do not end the command with `&`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Start {
    /// The command line.
    command: String,
    /// The folder to run in. Default: the work folder.
    cwd: Option<String>,
}

impl Tool for Start {
    const NAME: &str = "start";
    const EFFECT: Effect = Effect::Runs;
    const REQUIREMENT: Requirement = Requirement::Capabilities(&[Capability::Processes]);
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let processes = &tools.shared.processes;
        if processes.count_running() >= MAX_RUNNING_PROCESSES {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("{MAX_RUNNING_PROCESSES} processes are running, which is the most"),
            )
            .with_fix(format!("`stop` one; {}", processes.describe_running())));
        }
        let command = shell_command(tools, self.command.clone(), self.cwd)?;
        // The model could never stop a process whose number it did not receive, so a cancelled call kills it.
        let mut kill_guard = None;
        let starting = async {
            let (process, guard) = start_guarded(tools.sandbox().clone(), command).await?;
            kill_guard = Some(guard);
            let (id, entry) = processes.add(&self.command, process);
            entry.wait(STARTUP_WAIT, |_| false).await;
            Ok(entry.report(id, None, tools.max_body_bytes()))
        };
        let report = tools.with_saves(format!("start: {}", self.command), starting).await?;
        if let Some(guard) = kill_guard {
            guard.disarm();
        }
        Ok(report)
    }
}

/// Stop a background process and all its children, and give the end of its output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Stop {
    /// The number that `start` gave.
    id: u64,
}

impl Tool for Stop {
    const NAME: &str = "stop";
    const EFFECT: Effect = Effect::Replaces;
    const REQUIREMENT: Requirement = Requirement::Capabilities(&[Capability::Processes]);
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let entry = tools.shared.processes.get(self.id)?;
        let stopping = async {
            ignore_not_found(entry.process.signal(Signal::TERM).await)?;
            entry.wait(STOP_TIMEOUT, |_| false).await;
            ignore_not_found(entry.process.kill().await)?;
            entry.wait(STOP_TIMEOUT, |_| false).await;
            Ok(format!("Stopped. {}", entry.report(self.id, None, SHORT_REPORT_BYTES)))
        };
        tools.with_saves(format!("stop: {}", entry.command), stopping).await
    }
}

/// Say whether a background process still runs, and give its stdout and stderr together. The last 1 MiB is kept.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Logs {
    /// The number that `start` gave.
    id: u64,
    /// The byte to start at, as the last call gave it. Default: show the end.
    offset: Option<u64>,
    /// Wait up to this long for the process to end, or with `offset`, for output past it. Default: 0.
    #[schemars(range(max = MAX_WAIT_SECONDS))]
    wait_seconds: Option<u64>,
}

impl Tool for Logs {
    const NAME: &str = "logs";
    const EFFECT: Effect = Effect::Reads;
    const REQUIREMENT: Requirement = Requirement::Capabilities(&[Capability::Processes]);
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let wait =
            Duration::from_secs(check_range("wait_seconds", self.wait_seconds, 0..=MAX_WAIT_SECONDS)?.unwrap_or(0));
        let entry = tools.shared.processes.get(self.id)?;
        entry
            .wait(wait, |log| self.offset.is_some_and(|offset| log.total_bytes > offset))
            .await;
        Ok(entry.report(self.id, self.offset, tools.max_body_bytes()))
    }
}
