//! What a scripted command does, and how it ends.

use std::collections::VecDeque;
use std::time::Duration;

use sandkit_core::{Bytes, EndCause, GuestPath, NotStarted, Outcome, Signal};

use crate::file_change::FileChange;

/// The answer to a command. A constructor says how the command ends, and each method adds a step before that end. The
/// steps run in order.
///
/// ```
/// use std::time::Duration;
/// use sandkit_fake::Reply;
///
/// let failing_build = Reply::exit(2)
///     .stdout("compiling\n")
///     .delay(Duration::from_secs(30))
///     .write_file("build.log", "1 error")
///     .stderr("main.c:3: error\n");
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Reply {
    steps: Vec<Step>,
    last_step: Step,
}

#[derive(Debug, Clone)]
pub(crate) enum Step {
    Stdout(Bytes),
    Stderr(Bytes),
    Delay(Duration),
    ChangeFile(FileChange),
    ReadStdin,
    Listen { port: u16, response: Bytes },
    End(Outcome),
    EndSandbox(EndCause),
    Hang,
}

/// How the command ends.
impl Reply {
    /// Exits with code 0.
    pub fn success() -> Self {
        Self::exit(0)
    }

    /// Exits with `code`.
    pub fn exit(code: i32) -> Self {
        Self::ending_with(Step::End(Outcome::Exited(code)))
    }

    /// Is ended by `signal`.
    pub fn signal(signal: Signal) -> Self {
        Self::ending_with(Step::End(Outcome::Signalled(signal)))
    }

    /// Reports a timeout, without waiting for the command's own. [`hang`](Self::hang) waits for it.
    pub fn timed_out() -> Self {
        Self::ending_with(Step::End(Outcome::TimedOut))
    }

    /// Is ended by the OOM killer.
    pub fn out_of_memory() -> Self {
        Self::ending_with(Step::End(Outcome::OutOfMemory))
    }

    /// Never starts, for this `reason`.
    pub fn not_started(reason: NotStarted) -> Self {
        Self::ending_with(Step::End(Outcome::NotStarted(reason)))
    }

    /// Runs until the command's timeout, a signal or a kill, as a server does.
    pub fn hang() -> Self {
        Self::ending_with(Step::Hang)
    }

    /// Ends the whole sandbox. This call and every later one fail as [`Gone`](sandkit_core::ErrorKind::Gone), with
    /// `cause`.
    pub fn sandbox_dies(cause: EndCause) -> Self {
        Self::ending_with(Step::EndSandbox(cause))
    }

    fn ending_with(last_step: Step) -> Self {
        Self {
            steps: Vec::new(),
            last_step,
        }
    }
}

/// What the command does first. A relative path starts at the command's folder.
impl Reply {
    /// Prints `data` on standard output.
    pub fn stdout(self, data: impl AsRef<[u8]>) -> Self {
        self.then(Step::Stdout(Bytes::copy_from_slice(data.as_ref())))
    }

    /// Prints `data` on standard error.
    pub fn stderr(self, data: impl AsRef<[u8]>) -> Self {
        self.then(Step::Stderr(Bytes::copy_from_slice(data.as_ref())))
    }

    /// Takes this long on Tokio's clock, so a test with paused time does not wait. If the command's timeout passes
    /// first, the later steps never run.
    pub fn delay(self, duration: Duration) -> Self {
        self.then(Step::Delay(duration))
    }

    /// Writes a file, and creates its parents.
    pub fn write_file(self, path: impl Into<GuestPath>, content: impl AsRef<[u8]>) -> Self {
        self.then(Step::ChangeFile(FileChange::write(path.into(), content.as_ref(), None)))
    }

    /// Creates a folder and its parents.
    pub fn mkdir(self, path: impl Into<GuestPath>) -> Self {
        self.then(Step::ChangeFile(FileChange::mkdir(path.into())))
    }

    /// Removes a path and everything under it, if it exists.
    pub fn remove(self, path: impl Into<GuestPath>) -> Self {
        self.then(Step::ChangeFile(FileChange::remove(path.into())))
    }

    /// Waits until standard input is closed. Without this step, a command with
    /// [`open_stdin`](sandkit_core::Command::open_stdin) may end before anything is written to it.
    pub fn read_stdin(self) -> Self {
        self.then(Step::ReadStdin)
    }

    /// Accepts connections on `port` until the command ends. Each connection gets `response`, and is then closed.
    ///
    /// ```
    /// # use sandkit_fake::Reply;
    /// let server = Reply::hang().listen(8000, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    /// ```
    pub fn listen(self, port: u16, response: impl AsRef<[u8]>) -> Self {
        let response = Bytes::copy_from_slice(response.as_ref());
        self.then(Step::Listen { port, response })
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    pub(crate) fn into_steps(self) -> VecDeque<Step> {
        self.steps.into_iter().chain([self.last_step]).collect()
    }
}
