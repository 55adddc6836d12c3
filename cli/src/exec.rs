//! Runs one command, joined to this program's streams.

use std::io;

use base64::Engine;
use futures_util::{TryStreamExt, future};
use sandkit::{
    ByteSize, Capability, Command, Error, ErrorKind, Event, Events, NotStarted, Outcome, Output, Process, Result,
    Sandbox,
};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::CommandArgs;
use crate::values::Timeout;
use crate::{print, streams, terminal};

pub(crate) fn command(args: &CommandArgs) -> Command {
    let mut argv = args.argv.iter().map(|arg| arg.as_encoded_bytes());
    let mut command = Command::new(argv.next().unwrap_or_default()).args(argv);
    command = args.cwd.iter().fold(command, Command::cwd);
    if args.interactive {
        command = command.open_stdin();
    }
    if args.tty {
        command = command.terminal(terminal::size());
    }
    match args.timeout {
        Some(Timeout::After(limit)) => command.timeout(limit),
        Some(Timeout::Never) => command.no_timeout(),
        None if args.interactive && args.tty => command.no_timeout(),
        None => command,
    }
}

/// Returns this program's exit code.
pub(crate) async fn execute(sandbox: &Sandbox, command: Command, args: &CommandArgs) -> Result<u8> {
    let _forwards =
        future::try_join_all(args.forward.iter().map(|(port, target)| sandbox.forward(*port, target))).await?;
    // Without handles on processes, input cannot follow the start.
    let takes_input_whole = args.interactive && !sandbox.capabilities().supports(Capability::Processes);
    let command = if takes_input_whole {
        command.stdin(whole_stdin().await?)
    } else {
        command
    };
    let (process, events) = sandbox.stream(command).await?;
    let raw_mode = (args.interactive && args.tty && !args.json).then(terminal::RawMode::enter);
    let output = async {
        if !args.json {
            return relay(events).await;
        }
        let output = events.into_output(ByteSize::mib(8)).await?;
        let written = streams::write(io::stdout(), format!("{}\n", describe(&output)).into()).await;
        Ok((print::code_after(written)? == 0).then_some(output.outcome))
    };
    let outcome = tokio::select! {
        outcome = output => outcome?,
        Err(error) = pass_stdin(&process), if args.interactive && !takes_input_whole => return Err(error),
        () = follow_size(&process), if args.tty => None,
    };
    drop(raw_mode);
    let Some(outcome) = outcome else {
        return Ok(print::BROKEN_PIPE);
    };
    if !args.json && matches!(outcome, Outcome::TimedOut | Outcome::OutOfMemory) {
        print::note(format_args!("the command {outcome}"));
    }
    Ok(exit_code(outcome))
}

/// Copies output until the exit, or until nobody reads it.
async fn relay(mut events: Events) -> Result<Option<Outcome>> {
    while let Some(event) = events.try_next().await? {
        let written = match event {
            Event::Stdout(data) => streams::write(io::stdout(), data).await,
            Event::Stderr(data) => streams::write(io::stderr(), data).await,
            Event::Exit(exit) => return Ok(Some(exit.outcome)),
            other => {
                return Err(Error::new(
                    ErrorKind::OutcomeUnknown,
                    format!("the output has a gap: {other:?}"),
                ));
            }
        };
        if print::code_after(written)? != 0 {
            break;
        }
    }
    Ok(None)
}

async fn whole_stdin() -> Result<Vec<u8>> {
    const MOST: ByteSize = ByteSize::mib(256);
    let (mut chunks, mut input) = (std::pin::pin!(streams::stdin_chunks()), Vec::new());
    while let Some(chunk) = chunks
        .try_next()
        .await
        .map_err(|cause| Error::io("cannot read stdin", cause))?
    {
        input.extend_from_slice(&chunk);
        if input.len() as u64 > MOST.as_u64() {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("this backend takes at most {MOST} on stdin"),
            ));
        }
    }
    Ok(input)
}

async fn pass_stdin(process: &Process) -> Result<()> {
    let mut chunks = std::pin::pin!(streams::stdin_chunks());
    while let Some(chunk) = chunks
        .try_next()
        .await
        .map_err(|cause| Error::io("cannot read stdin", cause))?
    {
        match process.write(chunk).await {
            Err(error) if error.kind() == ErrorKind::StdinClosed => return Ok(()),
            written => written?,
        }
    }
    process.close_stdin().await
}

/// Never ends.
async fn follow_size(process: &Process) {
    if let Ok(mut resized) = signal(SignalKind::window_change()) {
        while resized.recv().await.is_some() {
            process.resize(terminal::size()).await.ok();
        }
    }
    future::pending().await
}

fn exit_code(outcome: Outcome) -> u8 {
    let code = match outcome {
        Outcome::Exited(code) => code,
        Outcome::Signalled(signal) => signal.number().saturating_add(128),
        Outcome::OutOfMemory => 137,
        Outcome::TimedOut => 124,
        Outcome::NotStarted(NotStarted::NoSuchProgram) => 127,
        Outcome::NotStarted(NotStarted::NotExecutable) => 126,
        _ => return crate::OWN_FAILURE,
    };
    code.try_into().unwrap_or(crate::OWN_FAILURE)
}

fn describe(output: &Output) -> Value {
    let mut described = json!({
        "outcome": output.outcome.name(),
        "code": output.outcome.code(),
        "signal": output.outcome.signal().map(sandkit::Signal::number),
        "stdout": output.stdout_text(),
        "stderr": output.stderr_text(),
        "dropped_bytes": output.dropped_bytes(),
        "duration_ms": u64::try_from(output.duration.as_millis()).unwrap_or(u64::MAX),
    });
    for (key, bytes) in [("stdout_base64", &output.stdout), ("stderr_base64", &output.stderr)] {
        if std::str::from_utf8(bytes).is_err() {
            described[key] = base64::prelude::BASE64_STANDARD.encode(bytes).into();
        }
    }
    described
}
