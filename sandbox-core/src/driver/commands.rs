//! Requests and replies about commands.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::SessionCall;
use super::watchdog::Watchdog;
use crate::command::join_words;
use crate::redact::Redacted;
use crate::{Event, GuestPath, ProcessId, Signal, Streamed, TerminalSize};

extensible! {
    /// Asks for a command to be run, once.
    ExecRequest(
        /// The program and its arguments. A shell line comes with its shell in front.
        argv: Vec<Vec<u8>>,
        /// The absolute folder to run in.
        cwd: GuestPath,
    ) {
        /// The bare line, for a backend that is itself the shell.
        shell_line: Option<Vec<u8>>,
        /// Environment variables, which override the sandbox's and the image's.
        env: BTreeMap<String, String>,
        /// The user who runs the command, if not the sandbox's user.
        user: Option<String>,
        /// The command's standard input.
        stdin: Stdin,
        /// How long the command may run before the driver kills its process tree and reports a timeout.
        timeout: Option<Duration>,
        /// The terminal to run on.
        terminal: Option<TerminalSize>,
        /// Which call asked for the command.
        mode: ExecMode,
        /// Set if the command is the entry point. Its id must then be [`ProcessId::entrypoint`], and the sandbox must
        /// never forget its log or its exit.
        entrypoint: Option<EntrypointOptions>,
        /// Set if a session runs the command. `argv` and `shell_line` then hold a script, which loads the session's
        /// state, runs the caller's line and saves the state.
        session: Option<SessionCall>,
        /// Whether sandkit runs the command for its own purposes, as when a pool warms a sandbox up.
        is_internal: bool,
    } [
        /// Fails an `exec` whose exit is long overdue.
        watchdog: Watchdog,
    ];

    /// How to run an entry point.
    EntrypointOptions(
        /// When the command starts again.
        restart: crate::Restart,
    );

    /// A command that has been sent. If it could not start, its only event is the exit, and the handle adds the reason
    /// as stderr.
    Execution(
        /// Names the command in later requests.
        id: ProcessId,
        /// The command's output, ending with its exit.
        events: Streamed<Event>,
    ) {
        /// The main process's pid inside the sandbox, for [`ExecMode::Start`].
        pid: Option<u32>,
    };

    /// Asks for a command's output again.
    AttachRequest(
        /// The command.
        id: ProcessId,
        /// How many bytes to skip, of stdout and stderr together.
        offset: u64,
    );

    /// Asks to wait for a command's exit.
    WaitRequest(
        /// The command.
        id: ProcessId,
    );

    /// Asks for something to be done to a command.
    ControlRequest(
        /// The command.
        id: ProcessId,
        /// What to do.
        action: Control,
    );

    /// Asks for the commands that run or ran.
    ProcessesRequest();
}

impl ExecRequest {
    /// The command as its caller wrote it: a session's line, a shell line, or else the program and its arguments,
    /// quoted where a shell would need it. Bytes that are not UTF-8 become U+FFFD.
    pub fn line(&self) -> Cow<'_, str> {
        match (&self.session, &self.shell_line) {
            (Some(call), _) => String::from_utf8_lossy(call.line()),
            (None, Some(line)) => String::from_utf8_lossy(line),
            (None, None) => String::from_utf8_lossy(&join_words(&self.argv)).into_owned().into(),
        }
    }
}

/// Which call asked for a command.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecMode {
    /// [`Sandbox::exec`](crate::Sandbox::exec). Dropping the events kills the tree.
    #[default]
    Collect,
    /// [`Sandbox::stream`](crate::Sandbox::stream). Dropping the events kills the tree.
    Stream,
    /// [`Sandbox::start`](crate::Sandbox::start). The command outlives its events.
    Start,
}

/// A command's standard input.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum Stdin {
    /// At end of file.
    #[default]
    Closed,
    /// These bytes, then end of file.
    Data(Bytes),
    /// Open for [`Control::Write`].
    Open,
}

impl fmt::Debug for Stdin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("Closed"),
            Self::Data(data) => f.debug_tuple("Data").field(&Redacted::new(data)).finish(),
            Self::Open => f.write_str("Open"),
        }
    }
}

/// Something to do to a command.
#[derive(Clone)]
#[non_exhaustive]
pub enum Control {
    /// Write to the command's standard input.
    Write(Bytes),
    /// Close the command's standard input.
    CloseStdin,
    /// Resize the command's terminal.
    Resize(TerminalSize),
    /// Signal the command's process group.
    Signal(Signal),
    /// Kill the command's whole process tree.
    Kill,
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(data) => f.debug_tuple("Write").field(&Redacted::new(data)).finish(),
            Self::CloseStdin => f.write_str("CloseStdin"),
            Self::Resize(size) => f.debug_tuple("Resize").field(size).finish(),
            Self::Signal(signal) => f.debug_tuple("Signal").field(signal).finish(),
            Self::Kill => f.write_str("Kill"),
        }
    }
}
