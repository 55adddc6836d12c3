//! Requests and replies about commands.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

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
        /// Variables that beat the sandbox's and the image's.
        env: BTreeMap<String, String>,
        /// Who runs it, if not the sandbox's user.
        user: Option<String>,
        /// Its standard input.
        stdin: Stdin,
        /// When to kill its whole tree and report a timeout.
        timeout: Option<Duration>,
        /// The terminal to run on.
        terminal: Option<TerminalSize>,
        /// How the caller will use it.
        mode: ExecMode,
    };

    /// A command's output. One that did not start has just an exit; the handle words the reason.
    Execution(
        /// Names the command in later requests.
        id: ProcessId,
        /// Its output, ending with its exit.
        events: Streamed<Event>,
    ) {
        /// Its main process's pid inside the sandbox, for [`ExecMode::Start`].
        pid: Option<u32>,
    };

    /// Asks for a command's output again.
    AttachRequest(
        /// The command.
        id: ProcessId,
        /// How many bytes of both streams to pass over.
        offset: u64,
    );

    /// Asks for a command's end.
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
#[derive(Debug, Clone, Default)]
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

/// Something to do to a command.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Control {
    /// Write to its standard input.
    Write(Bytes),
    /// End its standard input.
    CloseStdin,
    /// Resize its terminal.
    Resize(TerminalSize),
    /// Signal its process group.
    Signal(Signal),
    /// Kill its whole tree.
    Kill,
}
