//! A shell that remembers.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::command::{Program, with_parameters};
use crate::shell::quote;
use crate::{Command, Error, ErrorKind, Outcome, Output, Result, Sandbox, Shell};

const PROLOGUE: &str = include_str!("session.sh");
const STATE_LOST: &str = "sandkit: session state lost";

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
    folder: String,
    turn: Arc<Mutex<()>>,
}

impl Session {
    pub(crate) async fn open(sandbox: Sandbox, shell: Shell) -> Result<Self> {
        shell.validate()?;
        let folder = format!("/tmp/.sandkit-session-{}", crate::id::random_name()?);
        for (name, content) in [("prologue", PROLOGUE), ("options", ""), ("state", "")] {
            sandbox
                .files()
                .write_with_mode(format!("{folder}/{name}"), content, 0o600)
                .await?;
        }
        Ok(Self {
            sandbox,
            shell,
            folder,
            turn: Arc::default(),
        })
    }

    /// Runs `line`, with the default timeout.
    pub async fn run(&self, line: impl AsRef<[u8]>) -> Result<Output> {
        self.exec(Command::shell(line)).await
    }

    /// Runs a [`Command::shell`] with its stdin, timeout, terminal and output cap. The session
    /// decides the shell, folder, variables and user, so it refuses a command that sets them.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.sandbox
            .call("session", async {
                let command = self.wrap(command)?;
                let _turn = self.turn.lock().await;
                let output = self.sandbox.exec(command).await?;
                if output.outcome == Outcome::Exited(125)
                    && output.stderr.trim_ascii_end().ends_with(STATE_LOST.as_bytes())
                {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        "the session has ended: it was closed, or its state was deleted",
                    )
                    .with_path(&self.folder)
                    .with_fix("open a new session"));
                }
                Ok(output)
            })
            .await
    }

    fn wrap(&self, mut command: Command) -> Result<Command> {
        let sets_context = command.cwd.is_some() || command.user.is_some() || command.shell.is_some();
        let line = match &command.program {
            Program::Line(line) if !sets_context && command.env.is_empty() => line.clone(),
            _ => {
                return Err(Error::invalid(
                    "a session takes a shell line with no `cwd`, `env`, `user` or `with_shell`",
                )
                .with_fix("use `cd` and `export` in the line, or `Sandbox::exec`"));
            }
        };
        let line = with_parameters(line, &std::mem::take(&mut command.args));
        // Options load last, with stderr hidden, so that `set -x` traces only the caller's line.
        let before = format!(
            "__sandkit={}; [ -f $__sandkit/state ] || {{ echo {STATE_LOST} >&2; exit 125; }}; \
             . $__sandkit/prologue; {{ . \"$__sandkit/options\"; }} 2>/dev/null; eval ",
            self.folder
        );
        // The line may have replaced the trap that saves the state.
        let after = "; { __sandkit_save; } 2>/dev/null";
        command.program = Program::Line([before.as_bytes(), &quote(&line), after.as_bytes()].concat());
        Ok(command.with_shell(self.shell.clone()))
    }

    /// Removes the saved state. Background processes live on. Safe to call again.
    pub async fn close(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.sandbox.files().remove_all(&self.folder).await
    }
}
