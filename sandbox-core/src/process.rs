//! A handle on a running command.

use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use sandkit_support::lock;
use serde::{Deserialize, Serialize};

use crate::driver::{AttachRequest, Control, ControlRequest, WaitRequest};
use crate::redact::Redacted;
use crate::{Capability, Event, Events, Exit, ProcessId, Result, Sandbox, Streamed, TerminalSize};

/// A command started with [`Sandbox::start`]. Dropping the handle leaves it running.
///
/// No output is lost: the command blocks once a megabyte or two is unread. So read its
/// [`output`](Self::output), [`wait`](Self::wait), or call [`release_output`](Self::release_output).
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let server = sandbox.start(Command::shell("python3 -m http.server 8000")).await?;
/// server.wait_ready(Ready::port(8000)).await?;
/// server.signal(Signal::TERM).await?;
/// println!("it {}", server.wait().await?.outcome);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Process {
    sandbox: Sandbox,
    id: ProcessId,
    pid: Option<u32>,
    /// The stream opened with the command, until someone takes it.
    first_output: Arc<Mutex<Option<Streamed<Event>>>>,
    /// The exit, once any reader has seen it, so that `wait` still answers after the sandbox has forgotten the command.
    exit: Arc<OnceLock<Exit>>,
}

impl Process {
    pub(crate) fn new(sandbox: Sandbox, id: ProcessId, pid: Option<u32>, output: Option<Streamed<Event>>) -> Self {
        let exit = Arc::new(OnceLock::new());
        let observed_exit = Arc::clone(&exit);
        let output = output.map(|events| {
            let observed = events.inspect_ok(move |event| {
                if let Event::Exit(exit) = event {
                    observed_exit.get_or_init(|| exit.clone());
                }
            });
            observed.boxed()
        });
        Self {
            sandbox,
            id,
            pid,
            first_output: Arc::new(Mutex::new(output)),
            exit,
        }
    }

    /// The command's id, with which any client can get a handle from [`Sandbox::process`].
    pub fn id(&self) -> &ProcessId {
        &self.id
    }

    /// The main process's pid inside the sandbox. Only the handle from [`Sandbox::start`] knows the pid, and only if
    /// the command started. For any other handle, see [`Sandbox::processes`].
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// Streams the command's output from the start. The first call on the handle that started the command misses
    /// nothing. Any other call is the same as [`output_from(0)`](Self::output_from).
    pub fn output(&self) -> Events {
        match self.take_first_output() {
            Some(events) => Events::new(self.sandbox.clone(), events, 0),
            None => self.output_from(0),
        }
    }

    /// Streams the output from `offset` in the command's log, which holds at least the last 512 KiB.
    ///
    /// The oldest reader applies back-pressure. Any other reader that falls behind the log gets [`Event::Skipped`].
    pub fn output_from(&self, offset: u64) -> Events {
        let sandbox = self.sandbox.clone();
        let request = AttachRequest::new(self.id.clone(), offset);
        let attached = async move {
            sandbox
                .capabilities()
                .require(Capability::Attach, "reading output again")?;
            Ok(sandbox.driver().attach(request).await?.events)
        };
        Events::new(self.sandbox.clone(), attached.try_flatten_stream().boxed(), offset)
    }

    /// Lets the command run with nobody reading its output, as a server should. The command's log keeps the recent
    /// output.
    pub fn release_output(&self) {
        drop(self.take_first_output());
    }

    pub(crate) fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    fn take_first_output(&self) -> Option<Streamed<Event>> {
        lock(&self.first_output).take()
    }

    /// Waits for the main process to end. Output that nobody has taken is released.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if the sandbox does not know the command.
    pub async fn wait(&self) -> Result<Exit> {
        self.release_output();
        if let Some(exit) = self.exit.get() {
            return Ok(exit.clone());
        }
        let exit = self.sandbox.call("wait", async {
            self.sandbox.capabilities().require(Capability::Processes, "`wait`")?;
            self.sandbox.driver().wait(WaitRequest::new(self.id.clone())).await
        });
        let exit = exit.await?;
        Ok(self.exit.get_or_init(|| exit).clone())
    }

    /// Writes to the standard input that [`Command::open_stdin`](crate::Command::open_stdin) kept open.
    ///
    /// # Errors
    ///
    /// [`StdinClosed`](crate::ErrorKind::StdinClosed) if the process no longer reads its input.
    pub async fn write(&self, data: impl Into<Bytes>) -> Result<()> {
        self.control("write", Capability::Stdin, Control::Write(data.into()))
            .await
    }

    /// Closes the command's standard input.
    pub async fn close_stdin(&self) -> Result<()> {
        self.control("close_stdin", Capability::Stdin, Control::CloseStdin)
            .await
    }

    /// Resizes the command's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.control("resize", Capability::Terminal, Control::Resize(size))
            .await
    }

    /// Signals the main process and the rest of its process group, as a terminal would. Does
    /// nothing once the main process has ended.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Processes`].
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.control("signal", Capability::Processes, Control::Signal(signal))
            .await
    }

    /// Kills the command's whole process tree, with any children that outlived the main process.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Processes`].
    pub async fn kill(&self) -> Result<()> {
        self.control("kill", Capability::Processes, Control::Kill).await
    }

    async fn control(&self, operation: &'static str, capability: Capability, action: Control) -> Result<()> {
        let done = self.sandbox.call(operation, async {
            self.sandbox
                .capabilities()
                .require(capability, &format!("`{operation}`"))?;
            self.sandbox
                .driver()
                .control(ControlRequest::new(self.id.clone(), action))
                .await
        });
        done.await.map(drop)
    }
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Process")
            .field("sandbox", self.sandbox.id())
            .field("id", &self.id)
            .finish()
    }
}

/// A command as [`Sandbox::processes`] lists it.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// The command's id.
    pub id: ProcessId,
    /// The command's arguments, joined by spaces and cut to 1 KiB, for display. `Debug` hides them.
    pub command: String,
    /// The main process's pid inside the sandbox, unless the command has not started.
    pub pid: Option<u32>,
    /// The command's exit, or `None` while it runs.
    pub exit: Option<Exit>,
}

impl ProcessInfo {
    /// A command that has ended with `exit`, or still runs.
    pub fn new(id: ProcessId, command: impl Into<String>, exit: Option<Exit>) -> Self {
        Self {
            id,
            command: command.into(),
            pid: None,
            exit,
        }
    }
}

impl std::fmt::Debug for ProcessInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProcessInfo")
            .field("id", &self.id)
            .field("command", &Redacted::new(&self.command))
            .field("pid", &self.pid)
            .field("exit", &self.exit)
            .finish()
    }
}

/// A Linux signal, whatever system the client runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Signal(i32);

impl Signal {
    /// `SIGHUP`.
    pub const HUP: Self = Self(1);
    /// `SIGINT`.
    pub const INT: Self = Self(2);
    /// `SIGQUIT`.
    pub const QUIT: Self = Self(3);
    /// `SIGKILL`.
    pub const KILL: Self = Self(9);
    /// `SIGUSR1`.
    pub const USR1: Self = Self(10);
    /// `SIGUSR2`.
    pub const USR2: Self = Self(12);
    /// `SIGTERM`.
    pub const TERM: Self = Self(15);
    /// `SIGCONT`.
    pub const CONT: Self = Self(18);
    /// `SIGSTOP`.
    pub const STOP: Self = Self(19);

    /// The signal that has this number on Linux.
    pub const fn from_number(number: i32) -> Self {
        Self(number)
    }

    /// The signal that `text` names, such as `SIGTERM`, `quit` or `9`. Real-time signals have no name here.
    pub fn from_name(text: &str) -> Option<Self> {
        const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                             TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
        let text = text.trim().to_ascii_uppercase();
        let text = text.strip_prefix("SIG").unwrap_or(&text);
        let mut signals = NAMES.split(' ').zip(1..);
        let (_, number) = signals.find(|(name, number)| *name == text || text.parse() == Ok(*number))?;
        Some(Self(number))
    }

    /// The signal's number on Linux.
    pub const fn number(self) -> i32 {
        self.0
    }
}
