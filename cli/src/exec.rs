//! Runs one command in a sandbox, connected to this program's stdin, stdout, stderr and terminal.

use std::ffi::OsString;
use std::io;
use std::pin::pin;

use base64::Engine;
use futures_util::{TryStreamExt, future};
use sandkit::{
    ByteSize, Capability, Command, Error, ErrorKind, Event, Events, Network, NotStarted, Outcome, Output, Process,
    Result, Sandbox, Signal,
};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::args::CommandArgs;
use crate::config::set_if_some;
use crate::terminal::{self, RawMode};
use crate::values::Timeout;
use crate::{OWN_FAILURE, print, streams};

/// How much of stdout, and of stderr, `--json` keeps.
const MAX_JSON_OUTPUT: ByteSize = ByteSize::mib(8);
/// How much stdin is held in memory for a backend that needs all input before the command starts.
const MAX_BUFFERED_STDIN: ByteSize = ByteSize::mib(256);

// Exit codes, as a shell and `timeout` number them.
const TIMED_OUT: i32 = 124;
const NOT_EXECUTABLE: i32 = 126;
const NO_SUCH_PROGRAM: i32 = 127;
const SIGNAL_BASE: i32 = 128;

pub(crate) fn build_command(argv: &[OsString], args: &CommandArgs) -> Command {
    let mut argv = argv.iter().map(|arg| arg.as_encoded_bytes());
    let program = argv.next().unwrap_or_default();
    let mut command = Command::new(program).args(argv);
    command = set_if_some(command, args.cwd.as_ref(), Command::cwd);
    if args.interactive {
        command = command.open_stdin();
    }
    if args.tty {
        command = command.terminal(terminal::size());
    }
    match args.timeout {
        Some(Timeout::After(timeout)) => command.timeout(timeout),
        Some(Timeout::Never) => command.no_timeout(),
        None if args.interactive && args.tty => command.no_timeout(),
        None => command,
    }
}

/// Runs `command` to its end, and returns this program's exit code.
pub(crate) async fn execute(sandbox: &Sandbox, mut command: Command, args: &CommandArgs) -> Result<u8> {
    let forwards = args
        .forward
        .iter()
        .map(|forward| sandbox.forward(forward.guest_port, &forward.target));
    let _open_forwards = future::try_join_all(forwards).await?;

    // Without the capability `Processes`, a command cannot be given input after it has started.
    let streams_stdin = args.interactive && sandbox.capabilities().supports(Capability::Processes);
    if args.interactive && !streams_stdin {
        command = command.stdin(read_all_stdin().await?);
    }

    let (process, events) = sandbox.stream(command).await?;
    let raw_mode = if args.interactive && args.tty && !args.json {
        RawMode::enter()
    } else {
        None
    };
    let print_output = async {
        if args.json {
            print_as_json(events).await
        } else {
            relay_output(events).await
        }
    };
    let outcome = tokio::select! {
        outcome = print_output => outcome?,
        Err(error) = relay_stdin(&process), if streams_stdin => return Err(error),
        () = relay_resizes(&process), if args.tty => None,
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

/// Starts `command` in the background, and prints its pid. A command that cannot start is reported as by [`execute`].
pub(crate) async fn start_detached(sandbox: &Sandbox, command: Command, args: &CommandArgs) -> Result<u8> {
    let capabilities = sandbox.capabilities();
    let needs_client =
        capabilities.supports(Capability::ProxiedEgress) && !capabilities.supports(Capability::DetachedEgress);
    if needs_client && !matches!(sandbox.info().await?.network, Network::None | Network::Direct) {
        print::note(
            "the command will have no network: on this backend, connections go through a client that stays connected",
        );
    }
    let process = sandbox.start(command).await?;
    let Some(pid) = process.pid() else {
        let outcome = if args.json {
            print_as_json(process.output()).await?
        } else {
            relay_output(process.output()).await?
        };
        return Ok(outcome.map_or(print::BROKEN_PIPE, exit_code));
    };
    process.release_output();
    if args.json {
        print::line(json!({ "id": process.id(), "pid": pid }))
    } else {
        print::line(pid)
    }
}

/// Copies the command's output to stdout and stderr. Returns `None` if the reader of either closed its pipe.
async fn relay_output(mut events: Events) -> Result<Option<Outcome>> {
    while let Some(event) = events.try_next().await? {
        let written = match event {
            Event::Stdout(data) => streams::write(io::stdout(), data).await,
            Event::Stderr(data) => streams::write(io::stderr(), data).await,
            Event::Exit(exit) => return Ok(Some(exit.outcome)),
            other => {
                let message = format!("the output has a gap: {other:?}");
                return Err(Error::new(ErrorKind::OutcomeUnknown, message));
            }
        };
        if print::code_after(written)? == print::BROKEN_PIPE {
            break;
        }
    }
    Ok(None)
}

/// Waits for the command, and prints one JSON object. Returns `None` if the reader of stdout closed its pipe.
async fn print_as_json(events: Events) -> Result<Option<Outcome>> {
    let output = events.into_output(MAX_JSON_OUTPUT).await?;
    let line = format!("{}\n", output_json(&output));
    let written = streams::write(io::stdout(), line.into()).await;
    if print::code_after(written)? == print::BROKEN_PIPE {
        return Ok(None);
    }
    Ok(Some(output.outcome))
}

async fn read_all_stdin() -> Result<Vec<u8>> {
    let mut chunks = pin!(streams::stdin_chunks());
    let mut input = Vec::new();
    while let Some(chunk) = chunks.try_next().await.map_err(stdin_error)? {
        input.extend_from_slice(&chunk);
        if input.len() as u64 > MAX_BUFFERED_STDIN.as_u64() {
            let message = format!("this backend takes at most {MAX_BUFFERED_STDIN} on stdin");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    }
    Ok(input)
}

/// Copies this program's stdin to the process, until either side closes it.
async fn relay_stdin(process: &Process) -> Result<()> {
    let mut chunks = pin!(streams::stdin_chunks());
    while let Some(chunk) = chunks.try_next().await.map_err(stdin_error)? {
        match process.write(chunk).await {
            Err(error) if error.kind() == ErrorKind::StdinClosed => return Ok(()),
            written => written?,
        }
    }
    process.close_stdin().await
}

fn stdin_error(cause: io::Error) -> Error {
    Error::io("cannot read stdin", cause)
}

/// Resizes the process's terminal at each SIGWINCH. Never returns.
async fn relay_resizes(process: &Process) {
    if let Ok(mut window_changes) = signal(SignalKind::window_change()) {
        while window_changes.recv().await.is_some() {
            // The process may have just ended.
            process.resize(terminal::size()).await.ok();
        }
    }
    future::pending().await
}

pub(crate) fn exit_code(outcome: Outcome) -> u8 {
    let code = match outcome {
        Outcome::Exited(code) => code,
        Outcome::Signalled(signal) => signal.number().saturating_add(SIGNAL_BASE),
        Outcome::OutOfMemory => SIGNAL_BASE + libc::SIGKILL,
        Outcome::TimedOut => TIMED_OUT,
        Outcome::NotStarted(NotStarted::NoSuchProgram) => NO_SUCH_PROGRAM,
        Outcome::NotStarted(NotStarted::NotExecutable) => NOT_EXECUTABLE,
        _ => return OWN_FAILURE,
    };
    code.try_into().unwrap_or(OWN_FAILURE)
}

fn output_json(output: &Output) -> Value {
    let mut object = json!({
        "outcome": output.outcome.name(),
        "code": output.outcome.code(),
        "signal": output.outcome.signal().map(Signal::number),
        "stdout": output.stdout_text(),
        "stderr": output.stderr_text(),
        "dropped_bytes": output.dropped_bytes(),
        "duration_ms": print::milliseconds(output.duration),
    });
    // The text above has lost any bytes that are not UTF-8.
    for (key, bytes) in [("stdout_base64", &output.stdout), ("stderr_base64", &output.stderr)] {
        if std::str::from_utf8(bytes).is_err() {
            object[key] = base64::prelude::BASE64_STANDARD.encode(bytes).into();
        }
    }
    object
}
