//! Sessions: shell commands that share their folder, variables and options.
//!
//! The scripts beside this file load and save that state, in a folder inside the sandbox.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::command::{Program, with_positional_parameters};
use crate::shell::quote;
use crate::{Capability, Command, Error, ErrorKind, Outcome, Output, Result, Sandbox, Shell};

// Each kind of shell has its own prologue, so that it parses only what it runs.
const POSIX_PROLOGUE: &str = concat!(include_str!("posix.sh"), include_str!("common.sh"));
const BASH_PROLOGUE: &str = concat!(include_str!("bash.sh"), include_str!("common.sh"));
const EMULATED_PROLOGUE: &str = concat!(include_str!("emulated.sh"), include_str!("common.sh"));
/// The exit code of a call that finds no saved state. The caller's own line may exit with this code too.
const STATE_LOST_EXIT_CODE: i32 = 125;

/// A shell that keeps its folder, variables, options and umask between calls, and in bash its
/// functions and aliases too.
///
/// Each call is a fresh shell that loads the state the last one saved. So `exit`, `set -e` and
/// unfinished syntax end only that call, and a timeout kills only that call's tree and leaves
/// the state as it was before. Traps, open descriptors and job numbers do not carry over, and
/// a line saves nothing if it ends in `exec`, or in `exit` after setting its own `EXIT` trap.
///
/// Clones share the state, and their calls run one at a time.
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
    shell: Shell,
    state_folder: String,
    /// Makes the calls of all clones run one at a time.
    call_lock: Arc<Mutex<()>>,
}

impl Session {
    pub(crate) async fn open(sandbox: Sandbox, shell: Shell) -> Result<Self> {
        shell.validate()?;
        let folder = format!("/tmp/.sandkit-session-{}", crate::id::random_name()?);
        let bash_prologue = if sandbox.capabilities().supports(Capability::NativePrograms) {
            BASH_PROLOGUE
        } else {
            EMULATED_PROLOGUE
        };
        for (name, content) in [
            ("posix", POSIX_PROLOGUE),
            ("bash", bash_prologue),
            ("exported", ""),
            ("state", ""),
        ] {
            sandbox
                .files()
                .write_with_mode(format!("{folder}/{name}"), content, 0o600)
                .await?;
        }
        Ok(Self {
            sandbox,
            shell,
            state_folder: folder,
            call_lock: Arc::default(),
        })
    }

    /// Runs `line`, with the default timeout.
    pub async fn run(&self, line: impl AsRef<[u8]>) -> Result<Output> {
        self.exec(Command::shell(line)).await
    }

    /// Runs a [`Command::shell`] with its stdin, timeout, terminal and output cap.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a command that is no shell line, or that sets the shell, folder,
    /// variables or user, which the session decides. [`NotFound`](ErrorKind::NotFound) once the session has been closed
    /// or its state deleted.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.sandbox
            .call("session", async {
                let command = self.with_state_handling(command)?;
                let _guard = self.call_lock.lock().await;
                let output = self.sandbox.exec(command).await?;
                if self.found_no_state(&output).await? {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        "the session has ended: it was closed, or its state was deleted",
                    )
                    .with_path(&self.state_folder)
                    .with_fix("open a new session"));
                }
                Ok(output)
            })
            .await
    }

    /// Whether the call found no saved state. Such a call prints the state folder's random name as a marker.
    async fn found_no_state(&self, output: &Output) -> Result<bool> {
        if output.outcome != Outcome::Exited(STATE_LOST_EXIT_CODE) {
            return Ok(false);
        }
        if output.stdout_dropped > 0 || output.stderr_dropped > 0 {
            // A small `output_cap` may have cut the marker.
            return Ok(!self
                .sandbox
                .files()
                .exists(format!("{}/state", self.state_folder))
                .await?);
        }
        // On a terminal, stderr arrives in stdout.
        let mut streams = [&output.stderr, &output.stdout].into_iter();
        Ok(streams.any(|stream| stream.trim_ascii_end().ends_with(self.state_folder.as_bytes())))
    }

    /// Rewrites `command`, so that it loads the session's state, runs the caller's line, and saves the state.
    fn with_state_handling(&self, mut command: Command) -> Result<Command> {
        let sets_context = command.cwd.is_some() || command.user.is_some() || command.shell.is_some();
        let line = match &command.program {
            Program::ShellLine(line) if !sets_context && command.env.is_empty() => line.clone(),
            _ => {
                return Err(Error::invalid(
                    "a session takes a shell line with no `cwd`, `env`, `user` or `with_shell`",
                )
                .with_fix("use `cd` and `export` in the line, or `Sandbox::exec`"));
            }
        };
        let line = with_positional_parameters(line, &std::mem::take(&mut command.args));
        // Options load last, with stderr hidden, so that `set -x` traces only the caller's line.
        let before = format!(
            "__sandkit={}; \
             [ -f $__sandkit/state ] || {{ echo sandkit: session state lost: $__sandkit >&2; exit {STATE_LOST_EXIT_CODE}; }}; \
             case ${{BASH_VERSION-}} in '') . $__sandkit/posix ;; *) . $__sandkit/bash ;; esac; \
             {{ eval \"$__sandkit_options\"; }} 2>/dev/null; eval ",
            self.state_folder
        );
        // The line may have replaced the trap that saves the state.
        let after = "; { __sandkit_save; } 2>/dev/null";
        command.program = Program::ShellLine([before.as_bytes(), &quote(&line), after.as_bytes()].concat());
        Ok(command.with_shell(self.shell.clone()))
    }

    /// Removes the saved state. Background processes keep running. Safe to call again.
    pub async fn close(&self) -> Result<()> {
        let _guard = self.call_lock.lock().await;
        self.sandbox.files().remove_all(&self.state_folder).await
    }
}
