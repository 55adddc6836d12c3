//! How a command ended, and what it printed.

use std::{borrow::Cow, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::capture::split_at_gap;
use crate::internal::{append_to_tail, as_predicate, quote_output};
use crate::{Error, ErrorKind, Result, Signal};

/// How a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The command exited with this code.
    Exited(i32),
    /// This signal ended the command.
    Signalled(Signal),
    /// The command's timeout passed, and its whole process tree was killed.
    TimedOut,
    /// The OOM killer ended the command at the memory limit. sandkit reports this only when the kernel confirms it.
    OutOfMemory,
    /// The command never ran. Its stderr has the reason in words.
    NotStarted(NotStarted),
}

/// Why a command never ran.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NotStarted {
    /// The program, or the interpreter that it names, does not exist.
    NoSuchProgram,
    /// The program cannot be executed.
    NotExecutable,
    /// The folder to run in does not exist or cannot be entered.
    NoSuchCwd,
    /// The image has no such user or group.
    NoSuchUser,
    /// The sandbox is at its limit of processes, memory or open files.
    NoResources,
}

impl Outcome {
    /// The outcome's name in JSON: `exited`, `signalled`, `timed_out`, `out_of_memory` or `not_started`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signalled(_) => "signalled",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::NotStarted(_) => "not_started",
        }
    }

    /// The signal that ended the command, if one did.
    pub fn signal(self) -> Option<Signal> {
        if let Self::Signalled(signal) = self {
            Some(signal)
        } else {
            None
        }
    }

    /// Whether the command exited with code 0.
    pub fn success(self) -> bool {
        self == Self::Exited(0)
    }

    /// The exit code, if the command exited.
    pub fn code(self) -> Option<i32> {
        match self {
            Self::Exited(code) => Some(code),
            _ => None,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with code {code}"),
            Self::Signalled(signal) => write!(f, "ended by signal {}", signal.number()),
            Self::TimedOut => f.write_str("timed out"),
            Self::OutOfMemory => f.write_str("ran out of memory"),
            Self::NotStarted(reason) => write!(f, "not started: {reason}"),
        }
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSuchProgram => "no such program",
            Self::NotExecutable => "not executable",
            Self::NoSuchCwd => "no such folder to run in",
            Self::NoSuchUser => "no such user",
            Self::NoResources => "the sandbox is at a limit of processes, memory or open files, or the command with all its variables is over 2MiB",
        })
    }
}

/// The end of a command.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exit {
    /// How the command ended.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The time from the request to the end of the main process.
    #[serde(rename = "duration_ms", with = "crate::serialized::milliseconds")]
    pub duration: Duration,
}

impl Exit {
    /// A command that ended with `outcome` after `duration`.
    pub fn new(outcome: Outcome, duration: Duration) -> Self {
        Self { outcome, duration }
    }
}

/// A finished command with its collected output.
///
/// A stream that exceeded [`Command::output_cap`](crate::Command::output_cap) holds its start directly followed by its
/// end, half the cap each.
///
/// With serde, each stream is text. A stream that is not UTF-8 is also written as `stdout_base64` or `stderr_base64`,
/// so it loads back byte for byte.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How the command ended.
    pub outcome: Outcome,
    /// The time from the request to the end of the main process.
    pub duration: Duration,
    /// Standard output, byte for byte.
    pub stdout: Vec<u8>,
    /// Standard error, byte for byte.
    pub stderr: Vec<u8>,
    /// Bytes cut from the middle of `stdout`.
    pub stdout_dropped: u64,
    /// Bytes cut from the middle of `stderr`.
    pub stderr_dropped: u64,
}

impl Output {
    /// A command that ended with `outcome` at once, and printed nothing. This is for tests and fakes.
    pub fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            duration: Duration::ZERO,
            stdout: Vec::new(),
            stderr: Vec::new(),
            stdout_dropped: 0,
            stderr_dropped: 0,
        }
    }

    /// Replaces standard output.
    #[must_use]
    pub fn with_stdout(mut self, stdout: impl AsRef<[u8]>) -> Self {
        self.stdout = stdout.as_ref().into();
        self.stdout_dropped = 0;
        self
    }

    /// Replaces standard error.
    #[must_use]
    pub fn with_stderr(mut self, stderr: impl AsRef<[u8]>) -> Self {
        self.stderr = stderr.as_ref().into();
        self.stderr_dropped = 0;
        self
    }

    /// Replaces the duration.
    #[must_use]
    pub fn with_duration(mut self, duration: Duration) -> Self {
        self.duration = duration;
        self
    }

    /// Returns the output if the command exited with code 0, and otherwise an error.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let output = sandbox.exec(Command::shell("git rev-parse HEAD")).await?.check()?;
    /// println!("at {}", output.stdout_text());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`CommandFailed`](ErrorKind::CommandFailed), whose message says how the command ended. The message quotes the
    /// last 4 KiB of stderr, or of stdout if stderr is blank, with control characters escaped. [`Error::output`] has
    /// the whole output.
    pub fn check(self) -> Result<Self> {
        if self.success() {
            return Ok(self);
        }
        let (name, bytes, dropped) = if self.stderr.trim_ascii().is_empty() {
            ("stdout", &self.stdout, self.stdout_dropped)
        } else {
            ("stderr", &self.stderr, self.stderr_dropped)
        };
        let mut tail = Vec::new();
        append_to_tail(&mut tail, split_at_gap(bytes, dropped).1.trim_ascii_end());
        let mut message = format!("the command {}", as_predicate(self.outcome));
        if !tail.is_empty() {
            message += &format!(". Its {name} ends:{}", quote_output(&tail));
        }
        Err(Error::new(ErrorKind::CommandFailed, message).with_output(self))
    }

    /// Whether the command exited with code 0.
    pub fn success(&self) -> bool {
        self.outcome.success()
    }

    /// Standard output as text, with U+FFFD for bytes that are not UTF-8.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Standard error as text, with U+FFFD for bytes that are not UTF-8.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }

    /// Bytes cut from both streams.
    pub fn dropped_bytes(&self) -> u64 {
        self.stdout_dropped.saturating_add(self.stderr_dropped)
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output")
            .field("outcome", &self.outcome)
            .field("duration", &self.duration)
            .field("stdout", &self.stdout_text())
            .field("stderr", &self.stderr_text())
            .field("dropped_bytes", &self.dropped_bytes())
            .finish()
    }
}
