//! The call that middleware is given, and the reply that it returns.

use std::fmt;
use std::sync::Mutex;

use futures_util::future::BoxFuture;

use super::command::PendingCommand;
use super::{Denial, FileCall};
use crate::driver::ExecMode;
use crate::internal::escaped;
use crate::{Command, Error, ErrorKind, GuestPath, Outcome, Output, Result, Sandbox};

/// A command or a file call that has not been sent yet. Nothing happens unless the middleware calls
/// [`run`](Self::run).
///
/// `Display` gives the line, or the operation and its paths, with control characters escaped. `Debug` hides the line.
pub struct Call {
    sandbox: Sandbox,
    action: Action,
}

pub(super) enum Action {
    Command(Box<PendingCommand>),
    /// The future makes the call. The mutex only makes the future `Sync`, so that middleware can hold a `&Call` across
    /// an `await`.
    File(FileCall, Mutex<BoxFuture<'static, Result<()>>>),
}

impl Call {
    pub(super) fn new(sandbox: Sandbox, action: Action) -> Self {
        Self { sandbox, action }
    }

    /// The sandbox that the call is for. Calls on this handle, and on its forks, skip this middleware and every
    /// layer that was added after it.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// The command as [one line](Command::line), or `None` for a file call. In a session, this is the caller's line.
    pub fn line(&self) -> Option<&str> {
        Some(self.pending_command()?.line())
    }

    /// The command with its options, or `None` for a file call. A session's command has no shell, and a folder only
    /// if other middleware has set one.
    pub fn command(&self) -> Option<&Command> {
        Some(self.pending_command()?.command())
    }

    /// Whether the command is collected, streamed or started in the background. `None` for a file call.
    pub fn mode(&self) -> Option<ExecMode> {
        Some(self.pending_command()?.request().mode)
    }

    /// Whether the call is a line in a [`Session`](crate::Session).
    pub fn is_in_session(&self) -> bool {
        self.pending_command()
            .is_some_and(|pending| pending.request().session.is_some())
    }

    /// The name of the session that runs the line, if the session has one.
    pub fn session_name(&self) -> Option<&str> {
        self.pending_command()?.request().session.as_ref()?.name()
    }

    /// The file call, or `None` for a command.
    pub fn file(&self) -> Option<&FileCall> {
        match &self.action {
            Action::File(file, _) => Some(file),
            Action::Command(_) => None,
        }
    }

    /// Whether this is a file call that changes a path which is not `folder` or under it. A relative `folder` starts at
    /// the work folder, here and in the next two methods.
    pub fn writes_outside(&self, folder: impl Into<GuestPath>) -> bool {
        let folder = self.sandbox.workdir().join(folder);
        self.file().is_some_and(|file| file.writes_outside(&folder))
    }

    /// Whether this is a file call that may change `path` or something under it. An upload, a rename or a recursive
    /// removal of a folder above `path` counts.
    pub fn may_write(&self, path: impl Into<GuestPath>) -> bool {
        let path = self.sandbox.workdir().join(path);
        self.file()
            .is_some_and(|file| file.operation().is_write() && file.reaches(&path))
    }

    /// Whether this is a file call that may read `path` or something under it. A download or a watch of a folder above
    /// `path` counts. So does a rename, after which the content could be read under another name.
    pub fn may_read(&self, path: impl Into<GuestPath>) -> bool {
        let path = self.sandbox.workdir().join(path);
        self.file().is_some_and(|file| file.may_read(&path))
    }

    /// Replaces the command's program and arguments with a shell line, and keeps its options. A file call is unchanged.
    #[must_use]
    pub fn with_line(self, line: impl AsRef<[u8]>) -> Self {
        self.map_command(|command| command.with_line(line.as_ref().to_vec()))
    }

    /// Replaces the command with what `rewrite` makes of it. A file call is unchanged.
    ///
    /// In a session, variables and a folder become an `export` and a `cd` ahead of the line, so the session keeps them.
    #[must_use]
    pub fn map_command(mut self, rewrite: impl FnOnce(Command) -> Command) -> Self {
        if let Action::Command(pending) = &mut self.action {
            pending.replace_command(rewrite(pending.command().clone()));
        }
        self
    }

    /// The error that denies this call: [`PermissionDenied`](ErrorKind::PermissionDenied), with a
    /// [`denial`](Error::denial). A model that uses sandkit's tools is shown the reason.
    #[must_use = "return the error to deny the call"]
    pub fn deny(&self, reason: impl Into<String>) -> Error {
        let denial = Denial { reason: reason.into() };
        Error::new(ErrorKind::PermissionDenied, denial.to_string()).with_source(denial)
    }

    /// Makes the call. For a command, this returns at the exit, while the caller gets the output as it comes. For
    /// [`Sandbox::start`], and for a file call that gives a stream, this returns once the call has begun.
    ///
    /// Dropping the future kills the command.
    ///
    /// # Errors
    ///
    /// The call's own error. A rewritten command is checked as any other, and is also
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it sets `output_cap`, or in a session `user` or `with_shell`.
    pub async fn run(self) -> Result<Reply> {
        let output = match self.action {
            Action::Command(pending) => pending.run(&self.sandbox).await?,
            Action::File(_, work) => {
                let work = work.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
                work.await?;
                None
            }
        };
        Ok(Reply { output })
    }

    fn pending_command(&self) -> Option<&PendingCommand> {
        match &self.action {
            Action::Command(pending) => Some(pending),
            Action::File(..) => None,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Action::Command(pending) => f.write_str(&escaped(pending.line())),
            Action::File(file, _) => fmt::Display::fmt(file, f),
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("sandbox", self.sandbox.id())
            .field("command", &self.command())
            .field("file", &self.file())
            .finish()
    }
}

/// The result of [`Call::run`]. Middleware returns it to let the caller have the result.
#[derive(Debug)]
pub struct Reply {
    output: Option<Output>,
}

impl Reply {
    /// How the command ended. `None` for a file call, and for a command that was started in the background.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(self.output()?.outcome)
    }

    /// A copy of the command's output, with the first and the last 32 KiB of each stream. `None` as for
    /// [`outcome`](Self::outcome).
    pub fn output(&self) -> Option<&Output> {
        self.output.as_ref()
    }
}
