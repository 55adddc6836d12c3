//! Starts a context's server in the sandbox.

use std::time::{Duration, Instant};

use sandkit_core::internal::{append_to_tail, as_predicate, escaped, quote_output, run_to_completion};
use sandkit_core::{Command, Error, ErrorKind, Event, NotStarted, Outcome, Process, ProcessInfo, Result};
use sandkit_support::LogFailure;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::descriptor::{ContextFolder, Descriptor};

const LAUNCH_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: usize = 4 << 20;

/// Runs the first line of stdin. The comment tells a person who lists the processes what this one is.
const LOADER: &str = "import json, sys; request = json.loads(sys.stdin.buffer.readline()); \
                      exec(request['bootstrap'])  # sandkit interpreter";

macro_rules! guest_modules {
    ($($name:literal),+) => {
        &[$(($name, include_str!(concat!("guest/", $name, ".py")))),+]
    };
}

/// Each module comes after those that it imports, and the last has `main`.
const SERVER_MODULES: &[(&str, &str)] = guest_modules![
    "sandkit_kernel",
    "sandkit_zmtp",
    "sandkit_kernelspec",
    "sandkit_jupyter",
    "sandkit_bash",
    "sandkit_plain",
    "sandkit_client",
    "sandkit_output",
    "sandkit_cell",
    "sandkit_server",
    "sandkit_launch"
];
const IPYTHON_MODULES: &[(&str, &str)] = guest_modules!["sandkit_formats", "sandkit_ipython"];
const PLAIN_KERNEL_MODULES: &[(&str, &str)] = guest_modules!["sandkit_formats", "sandkit_plain_kernel"];

/// Whether the listed command is a context's server.
pub fn is_server(process: &ProcessInfo) -> bool {
    process.command.ends_with(LOADER)
}

/// Which server to start.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) folder: ContextFolder,
    pub(crate) id: String,
    /// The options with which to make the context if it does not exist.
    pub(crate) options: Option<Value>,
    /// Whether the caller has asked for the earlier state to go, so that no cell need be told.
    pub(crate) is_restart: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Reply {
    Ready {
        descriptor: Descriptor,
    },
    Refused {
        kind: String,
        message: String,
        fix: String,
        output: String,
    },
}

impl Launch {
    /// The launch of a context that must exist already.
    pub(crate) fn of_existing(folder: ContextFolder, id: String) -> Self {
        Self {
            folder,
            id,
            options: None,
            is_restart: false,
        }
    }

    /// Starts the server, or finds that it runs. A cancelled call goes on, so that no half-started server is left.
    pub(crate) async fn run(self) -> Result<Descriptor> {
        run_to_completion(async move {
            let started = Instant::now();
            // In the root folder, none of the user's files can shadow a module that the server imports.
            let command = Command::new("python3").args(["-c", LOADER]).cwd("/");
            let command = command.user(&self.folder.user).open_stdin();
            let process = self.folder.sandbox.start(command).await?;
            let launched = tokio::time::timeout(LAUNCH_TIMEOUT, self.converse(&process)).await;
            let launched = launched.unwrap_or_else(|_| {
                let message = format!("the kernel did not start within {} s", LAUNCH_TIMEOUT.as_secs());
                Err(Error::new(ErrorKind::NotReady, message))
            });
            match &launched {
                Ok(_) => tracing::debug!(context = %self.id, elapsed = ?started.elapsed(), "started a kernel"),
                Err(error) if error.kind() == ErrorKind::Gone => {}
                Err(_) => process.kill().await.log_failure("end a kernel that did not start"),
            }
            launched
        })
        .await
    }

    async fn converse(&self, process: &Process) -> Result<Descriptor> {
        let request = json!({
            "loader": LOADER,
            "bootstrap": include_str!("guest/bootstrap.py"),
            "modules": SERVER_MODULES,
            "ipython_modules": IPYTHON_MODULES,
            "plain_modules": PLAIN_KERNEL_MODULES,
            "folder": self.folder.path,
            "id": self.id,
            "process": process.id(),
            "options": self.options,
            "is_restart": self.is_restart,
        });
        let mut events = process.output();
        match process.write(format!("{request}\n")).await {
            // The program has ended, and its output says why.
            Err(error) if error.kind() == ErrorKind::StdinClosed => {}
            written => written?,
        }
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while stdout.len() < MAX_REPLY_BYTES
            && let Some(event) = events.next().await
        {
            match event? {
                Event::Stdout(data) => stdout.extend_from_slice(&data),
                Event::Stderr(data) => append_to_tail(&mut stderr, &data),
                Event::Exit(exit) => return Err(early_exit_error(exit.outcome, &stderr)),
                _ => {}
            }
            // An image's `sitecustomize` may print lines of its own first.
            let last_line = stdout
                .strip_suffix(b"\n")
                .and_then(|text| text.rsplit(|byte| *byte == b'\n').next());
            match last_line.and_then(|line| serde_json::from_slice(line).ok()) {
                Some(Reply::Ready { descriptor }) => return Ok(descriptor),
                Some(Reply::Refused {
                    kind,
                    message,
                    fix,
                    output,
                }) => {
                    append_to_tail(&mut stderr, output.as_bytes());
                    return Err(refusal(&kind, &message, &fix, &stderr));
                }
                None => {}
            }
        }
        Err(Error::new(
            ErrorKind::Protocol,
            "the interpreter's server gave no answer that sandkit can read",
        ))
    }
}

fn early_exit_error(outcome: Outcome, stderr: &[u8]) -> Error {
    match outcome {
        Outcome::NotStarted(NotStarted::NoSuchProgram) => Error::new(
            ErrorKind::Unsupported,
            "the interpreter needs `python3`, which the image lacks",
        )
        .with_fix("use an image that has Python 3.8 or newer"),
        _ => {
            let message = format!(
                "the interpreter {} as it started{}",
                as_predicate(outcome),
                quote_output(stderr)
            );
            Error::new(ErrorKind::NotReady, message)
                .with_fix("it needs Python 3.8 or newer, a writable /tmp, and room within the sandbox's limits")
        }
    }
}

/// The guest chooses among a few kinds only, so that it cannot claim that the sandbox is gone.
fn refusal(kind: &str, message: &str, fix: &str, stderr: &[u8]) -> Error {
    let kind = match kind {
        "invalid_input" => ErrorKind::InvalidInput,
        "unsupported" => ErrorKind::Unsupported,
        "not_found" => ErrorKind::NotFound,
        "permission_denied" => ErrorKind::PermissionDenied,
        "in_use" => ErrorKind::InUse,
        _ => ErrorKind::NotReady,
    };
    let error = Error::new(kind, format!("{}{}", escaped(message), quote_output(stderr)));
    if fix.is_empty() {
        error
    } else {
        error.with_fix(escaped(fix))
    }
}
