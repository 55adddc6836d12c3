//! `log --entrypoint`: prints the output and the exit of a sandbox's entry point.

use std::io::{stderr, stdout};
use std::time::{Duration, Instant};

use sandkit::{Error, ErrorKind, Event, Outcome, ProcessId, Result, Sandbox};
use serde_json::json;

use crate::args::Format;
use crate::{exec, print, streams};

/// A running process's log has no end, so it counts as read after this long with no more output.
const SILENCE: Duration = Duration::from_millis(300);
/// A process that never falls silent is read for this long.
const MAX_READING_TIME: Duration = Duration::from_secs(2);

pub(crate) async fn print_log(sandbox: &Sandbox, follows: bool, format: &Format) -> Result<u8> {
    let processes = sandbox.processes().await?;
    let Some(entrypoint) = processes.iter().find(|process| process.id == ProcessId::entrypoint()) else {
        let error = Error::new(ErrorKind::NotFound, format!("{} has no entry point", sandbox.id()));
        return Err(error.with_fix("create the sandbox with --run-entrypoint"));
    };
    let reads_to_exit = follows || entrypoint.exit.is_some();
    let mut events = sandbox.entrypoint().output();
    let mut collected = [Vec::new(), Vec::new()];
    let mut outcome = None;
    let started = Instant::now();
    while reads_to_exit || started.elapsed() < MAX_READING_TIME {
        let next = if reads_to_exit {
            events.next().await
        } else {
            tokio::time::timeout(SILENCE, events.next()).await.unwrap_or(None)
        };
        let mut written = Ok(());
        match next.transpose()? {
            Some(Event::Stdout(data)) if format.json => collected[0].extend(data),
            Some(Event::Stderr(data)) if format.json => collected[1].extend(data),
            Some(Event::Stdout(data)) => written = streams::write(stdout(), data).await,
            Some(Event::Stderr(data)) => written = streams::write(stderr(), data).await,
            Some(Event::Skipped(bytes)) => print::note(format_args!("{bytes} earlier bytes are no longer in the log")),
            Some(Event::Exit(exit)) => outcome = Some(exit.outcome),
            Some(_) => {}
            None => break,
        }
        if written.is_err() {
            return print::code_after(written);
        }
    }
    if format.json {
        print::line(json!({
            "running": outcome.is_none(),
            "outcome": outcome.map(Outcome::name),
            "code": outcome.and_then(Outcome::code),
            "stdout": String::from_utf8_lossy(&collected[0]),
            "stderr": String::from_utf8_lossy(&collected[1]),
        }))?;
    } else if let Some(outcome) = outcome {
        print::note(format_args!("the entry point {outcome}"));
    }
    Ok(outcome.filter(|_| follows).map_or(0, exec::exit_code))
}
