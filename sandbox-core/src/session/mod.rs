//! Sessions: shell commands that share their folder, variables and options.
//!
//! The scripts beside this file load and save that state, in a folder inside the sandbox. `state` manages the folder,
//! and `call` puts the scripts around one line.

pub(crate) mod call;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use call::{STATE_LOST_EXIT_CODE, SessionCall};
use futures_util::{StreamExt, TryStreamExt};
use state::StateFolder;
use tokio::sync::Mutex;

use crate::driver::{ExecMode, ExecRequest};
use crate::{Command, Error, ErrorKind, Event, Events, Outcome, Output, Process, Result, Sandbox, Shell};

impl Sandbox {
    /// Opens a new [`Session`], which keeps the shell's folder and variables between commands. Only this handle and its
    /// clones can use it.
    ///
    /// # Errors
    ///
    /// Those of [`Files::write`](crate::Files::write), since the state is kept under `/tmp`.
    pub async fn session(&self) -> Result<Session> {
        self.session_with(self.initial_info().shell.clone()).await
    }

    /// Like [`session`](Self::session), in `shell` in place of the sandbox's shell.
    pub async fn session_with(&self, shell: Shell) -> Result<Session> {
        let folder = self.call("session", StateFolder::create_unnamed(self, shell)).await?;
        Ok(Session::new(self.clone(), folder))
    }

    /// Opens the [`Session`] called `name`, with its state and its shell, from any process. A missing session is
    /// created, in the sandbox's shell. Clients that create it at the same moment get the same session.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend, sandbox: Sandbox) -> Result<()> {
    /// sandbox.named_session("build").await?.run("cd /tmp").await?;
    ///
    /// let reopened = backend.connect(sandbox.id()).await?.named_session("build").await?;
    /// assert_eq!(reopened.run("pwd").await?.stdout_text(), "/tmp\n");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless the name is up to 63 letters and digits, with `-`, `_` or `.`
    /// between them. [`InvalidData`](ErrorKind::InvalidData) if the stored session is damaged, or from a newer sandkit.
    pub async fn named_session(&self, name: &str) -> Result<Session> {
        let opened = StateFolder::open_named(self, name, self.initial_info().shell.clone());
        Ok(Session::new(self.clone(), self.call("session", opened).await?))
    }

    /// Like [`named_session`](Self::named_session), in `shell` in place of the sandbox's shell.
    ///
    /// # Errors
    ///
    /// Also [`AlreadyExists`](ErrorKind::AlreadyExists) if the session exists and has another shell.
    pub async fn named_session_with(&self, name: &str, shell: Shell) -> Result<Session> {
        self.call("session", async {
            let folder = StateFolder::open_named(self, name, shell.clone()).await?;
            if folder.shell != shell {
                let message = format!("the session `{name}` exists, with the shell {:?}", folder.shell.argv());
                return Err(Error::new(ErrorKind::AlreadyExists, message)
                    .with_fix("open it with `named_session`, close it first, or choose another name"));
            }
            Ok(Session::new(self.clone(), folder))
        })
        .await
    }

    /// Lists the names of the sessions that any client has opened by name and not closed, sorted.
    ///
    /// # Errors
    ///
    /// [`Gone`](ErrorKind::Gone) or [`Paused`](ErrorKind::Paused) if the sandbox is not running.
    pub async fn sessions(&self) -> Result<Vec<String>> {
        self.call("sessions", StateFolder::names(self)).await
    }
}

/// A shell that keeps its folder, variables, options and umask between calls, and in bash its
/// functions and aliases too.
///
/// Each call is a fresh shell that loads the state the last one saved. So `exit`, `set -e` and
/// unfinished syntax end only that call, and a timeout kills only that call's tree and leaves
/// the state as it was before. Traps, open descriptors and job numbers do not carry over, and
/// a line saves nothing if it ends in `exec`, or in `exit` after setting its own `EXIT` trap.
///
/// Clones share the state, and their calls run one at a time. A [stream](Self::stream), or another handle on a
/// [named session](Sandbox::named_session), may run beside them. Each call then starts from the last saved state, and
/// the last call that changed its state replaces the saved state whole.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let session = sandbox.session().await?;
/// session.run("cd /tmp; greeting=hello").await?;
/// assert_eq!(session.run("echo $greeting $PWD").await?.stdout_text(), "hello /tmp\n");
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Session {
    sandbox: Sandbox,
    folder: StateFolder,
    /// Makes the calls of all clones run one at a time.
    call_lock: Arc<Mutex<()>>,
    /// Whether a call may be running that `call_lock` does not cover: a stream, or another client's.
    may_overlap: Arc<AtomicBool>,
}

impl Session {
    fn new(sandbox: Sandbox, folder: StateFolder) -> Self {
        Self {
            sandbox,
            may_overlap: Arc::new(AtomicBool::new(folder.name.is_some())),
            folder,
            call_lock: Arc::default(),
        }
    }

    /// The name given to [`Sandbox::named_session`].
    pub fn name(&self) -> Option<&str> {
        self.folder.name.as_deref()
    }

    /// The shell that runs the session's lines.
    pub fn shell(&self) -> &Shell {
        &self.folder.shell
    }

    /// Runs `line`, with the default timeout.
    ///
    /// # Errors
    ///
    /// Those of [`exec`](Self::exec).
    pub async fn run(&self, line: impl AsRef<[u8]>) -> Result<Output> {
        self.exec(Command::shell(line)).await
    }

    /// Runs a [`Command::shell`] with its stdin, timeout, terminal and output cap.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a command that is no shell line, or that sets the shell, folder,
    /// variables or user, which the session decides. [`NotFound`](ErrorKind::NotFound) once the session has been closed
    /// or its state deleted. Also those of [`Sandbox::exec`].
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.sandbox
            .call("session", async {
                let cap = command.effective_output_cap();
                let _guard = self.call_lock.lock().await;
                let request = self.request(command, ExecMode::Collect)?;
                let output = self.sandbox.collect_output(request, cap).await?;
                if self.found_no_state(&output).await? {
                    return Err(self.folder.state_lost_error());
                }
                Ok(output)
            })
            .await
    }

    /// Like [`exec`](Self::exec), but returns the output as it comes, as [`Sandbox::stream`] does. The state is saved
    /// before the exit arrives. The session's later calls do not wait for the stream, so the line may be a server.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(session: Session) -> Result<()> {
    /// let (_process, mut events) = session.stream(Command::shell("cd app && make")).await?;
    /// while let Some(event) = events.next().await {
    ///     if let Event::Stdout(data) = event? {
    ///         print!("{}", String::from_utf8_lossy(&data));
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`exec`](Self::exec). The [`NotFound`](ErrorKind::NotFound) of a closed session comes through the
    /// [`Events`], in place of the exit.
    pub async fn stream(&self, command: Command) -> Result<(Process, Events)> {
        let started = self.sandbox.call("session", async {
            let _guard = self.call_lock.lock().await;
            self.may_overlap.store(true, Ordering::Relaxed);
            let request = self.request(command, ExecMode::Stream)?;
            self.sandbox.open_process(request).await
        });
        let process = started.await?;
        let session = self.clone();
        let events = process
            .output()
            .and_then(move |event| session.clone().fail_if_state_is_lost(event));
        Ok((process, Events::new(self.sandbox.clone(), events.boxed(), 0)))
    }

    /// Removes the saved state, for every client. Background processes keep running. Safe to call again.
    ///
    /// # Errors
    ///
    /// [`Gone`](ErrorKind::Gone) or [`Paused`](ErrorKind::Paused) if the sandbox is not running.
    pub async fn close(&self) -> Result<()> {
        let _guard = self.call_lock.lock().await;
        self.folder.remove(&self.sandbox).await
    }

    /// The caller holds `call_lock`, so that no stream starts between the reading of `may_overlap` and the call.
    fn request(&self, command: Command, mode: ExecMode) -> Result<ExecRequest> {
        let sets_context = command.cwd.is_some() || command.user.is_some() || command.shell.is_some();
        if command.get_shell_line().is_none() || sets_context || !command.env.is_empty() {
            return Err(
                Error::invalid("a session takes a shell line with no `cwd`, `env`, `user` or `with_shell`")
                    .with_fix("use `cd` and `export` in the line, or `Sandbox::exec`"),
            );
        }
        let call = SessionCall::new(self.folder.clone(), self.may_overlap.load(Ordering::Relaxed));
        call.into_request(command, &self.sandbox, mode)
    }

    /// Whether the call found no saved state. Such a call prints the state folder's path as a marker.
    async fn found_no_state(&self, output: &Output) -> Result<bool> {
        if output.outcome != Outcome::Exited(STATE_LOST_EXIT_CODE) {
            return Ok(false);
        }
        if output.stdout_dropped > 0 || output.stderr_dropped > 0 {
            // A small `output_cap` may have cut the marker.
            return Ok(!self.folder.has_state(&self.sandbox).await?);
        }
        // On a terminal, stderr arrives in stdout.
        let mut streams = [&output.stderr, &output.stdout].into_iter();
        Ok(streams.any(|stream| stream.trim_ascii_end().ends_with(self.folder.path.as_bytes())))
    }

    async fn fail_if_state_is_lost(self, event: Event) -> Result<Event> {
        if let Event::Exit(exit) = &event
            && exit.outcome == Outcome::Exited(STATE_LOST_EXIT_CODE)
            && !self.folder.has_state(&self.sandbox).await?
        {
            return Err(self.folder.state_lost_error());
        }
        Ok(event)
    }
}
