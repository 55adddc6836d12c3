//! A template's start command, and the ready command that says when a sandbox can be handed out.

use std::convert::Infallible;
use std::time::Duration;

use sandkit_core::internal::{as_predicate, quote_output};
use sandkit_core::{ByteSize, Command, Error, ErrorKind, Process, Result, Sandbox};
use sandkit_support::{Backoff, LogFailure};
use serde::{Deserialize, Serialize};

/// E2B's limit.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
const MISSING_PROGRAM_TIMEOUT: Duration = Duration::from_secs(30);
const READY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_millis(500));
/// How long a sandbox that is not ready yet outlives a gateway that has crashed.
const STARTING_LIFETIME: Duration = Duration::from_secs(60);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
const QUOTED_OUTPUT: ByteSize = ByteSize::kib(4);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartCommand {
    pub(super) start: Option<String>,
    pub(super) ready: Option<String>,
    /// The user and the folder of the template that set the commands. A template built on that one keeps both.
    pub(super) user: String,
    /// `None` for the user's home.
    pub(super) cwd: Option<String>,
}

/// The arguments that run `line` in bash. A login shell would replace the image's `PATH`.
pub(super) fn bash_argv(line: &str, is_in_home: bool) -> [String; 3] {
    let prefix = if is_in_home { "cd; " } else { "" };
    ["/bin/bash".into(), "-c".into(), format!("{prefix}{line}")]
}

impl StartCommand {
    /// Starts the command in the background, and waits until the ready command succeeds.
    pub(crate) async fn run(&self, sandbox: &Sandbox) -> Result<()> {
        kept_alive(sandbox, self.start_and_wait(sandbox)).await
    }

    async fn start_and_wait(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(start) = &self.start else {
            return self.wait_until_ready(sandbox).await;
        };
        let process = sandbox.start(self.command(start)).await?;
        process.release_output();
        tokio::select! {
            biased;
            error = failure_of(&process) => Err(error),
            ready = self.wait_until_ready(sandbox) => ready,
        }
    }

    fn command(&self, line: &str) -> Command {
        let [program, args @ ..] = bash_argv(line, self.cwd.is_none());
        let command = Command::new(program).args(args).user(&self.user);
        self.cwd.iter().fold(command, Command::cwd)
    }

    async fn wait_until_ready(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(ready) = &self.ready else { return Ok(()) };
        let deadline = tokio::time::Instant::now() + READY_TIMEOUT;
        let mut backoff = READY_BACKOFF;
        loop {
            let remaining = deadline.saturating_duration_since(tokio::time::Instant::now());
            let command = self.command(ready).timeout(remaining.max(Duration::from_secs(1)));
            let output = sandbox.exec(command.output_cap(QUOTED_OUTPUT)).await?;
            if output.success() {
                return Ok(());
            }
            // The start command may yet install a missing program, but seldom does.
            let lacks_program = output.stderr_text().contains("command not found");
            let waited = READY_TIMEOUT - remaining;
            if tokio::time::Instant::now() >= deadline || (lacks_program && waited > MISSING_PROGRAM_TIMEOUT) {
                let message = format!(
                    "the ready command did not succeed within {} s, and last {}{}",
                    waited.as_secs(),
                    as_predicate(output.outcome),
                    quote_output(&output.stderr)
                );
                return Err(Error::new(ErrorKind::NotReady, message));
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }
}

/// Awaits a step of a sandbox's start, during which the sandbox does not expire.
pub(crate) async fn kept_alive<T>(sandbox: &Sandbox, step: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = step => outcome,
        never = keep_alive(sandbox) => match never {},
    }
}

/// A lifetime cannot be shortened again, so it is extended in small steps and not for the longest wait at once.
async fn keep_alive(sandbox: &Sandbox) -> Infallible {
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        let extended = sandbox.extend_lifetime(STARTING_LIFETIME).await;
        extended
            .map(drop)
            .log_failure("extend the lifetime of a sandbox that is starting");
    }
}

/// Completes only if the start command fails. One that succeeds may have left a daemon running.
async fn failure_of(process: &Process) -> Error {
    let ended = async {
        if process.wait().await?.outcome.success() {
            return std::future::pending().await;
        }
        process.output_from(0).into_output(QUOTED_OUTPUT).await
    };
    match ended.await {
        Ok(output) => {
            let printed = quote_output(&[output.stdout, output.stderr].concat());
            let message = format!("the start command {}{printed}", as_predicate(output.outcome));
            Error::new(ErrorKind::NotReady, message)
        }
        Err(error) => error,
    }
}
