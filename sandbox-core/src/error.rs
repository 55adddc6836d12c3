//! The one error type.

use std::borrow::Cow;
use std::{fmt, io, str::FromStr};

use serde::de::value::StrDeserializer;
use serde::{Deserialize, Serialize};

use crate::{GuestPath, Output};

/// The result of any sandkit call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to match on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or option is malformed, whatever the backend.
    InvalidInput,
    /// This backend, on this host, cannot honour the call or one of its options.
    Unsupported,
    /// The backend's runtime is missing, stopped, or not allowed to run here.
    Unavailable,
    /// The image does not exist.
    ImageNotFound,
    /// The image exists but cannot be used: it is truncated, corrupt or in an unknown format.
    InvalidImage,
    /// The saved files were made on another image.
    ImageMismatch,
    /// An archive, snapshot, workspace, record or report is cut short, corrupt, or from a newer sandkit.
    InvalidData,
    /// The `after_restore` hook failed. A new sandbox was torn down.
    HookFailed,
    /// A registry or a service refused the credentials.
    Unauthorized,
    /// The sandbox has ended, or never existed. [`Error::end_cause`] may say why.
    Gone,
    /// The sandbox is paused, and the call had no effect.
    Paused,
    /// The sandbox, or a service that the call needs, does not answer. [`Error::is_retry_safe`] says whether the
    /// call is known to have had no effect.
    Unreachable,
    /// The sandbox is alive, but the call was interrupted and may or may not have taken effect.
    OutcomeUnknown,
    /// The other side broke the protocol.
    Protocol,
    /// No such file, folder, process or snapshot.
    NotFound,
    /// The path exists already.
    AlreadyExists,
    /// The user may not do this.
    PermissionDenied,
    /// A folder was needed, and the path is something else.
    NotAFolder,
    /// A file was needed, and the path is a folder.
    IsAFolder,
    /// The folder still has entries.
    FolderNotEmpty,
    /// The file system is mounted read-only.
    ReadOnly,
    /// The disk is full.
    StorageFull,
    /// The process no longer reads its input.
    StdinClosed,
    /// Nothing in the sandbox listens on the port.
    PortClosed,
    /// A process ended, or time ran out, before it was ready. The message has the end of its output.
    NotReady,
    /// A tenant's [`Quota`](crate::Quota), or a cluster's, has no room for the sandbox.
    QuotaExceeded,
    /// No machine of a cluster took the sandbox.
    Unschedulable,
    /// A service's rate limit refused the call, and refused its retries too.
    RateLimited,
    /// Some of a command's output was lost in transit. The command may still be running.
    OutputLost,
    /// Another writer has the workspace, or a sandbox has the volume.
    InUse,
    /// The host's files have changed where a workspace's have, and nothing was written.
    Conflict,
    /// A documented limit on a size or a count was exceeded.
    LimitExceeded,
    /// Anything else. A later release may give the same fault a kind of its own.
    Other,
    /// The sandbox is persistent and stopped. [`Backend::start`](crate::Backend::start) brings it back.
    Stopped,
    /// A command in a Dockerfile failed. The message has the line, and the end of the command's output.
    BuildFailed,
    /// [`Output::check`] found that a command failed. [`Error::output`] has the command's output.
    CommandFailed,
}

impl ErrorKind {
    /// The kind's stable name, such as `not_found`. serde, `Display` and `FromStr` use it too.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidInput => "invalid_input",
            Self::Unsupported => "unsupported",
            Self::Unavailable => "unavailable",
            Self::ImageNotFound => "image_not_found",
            Self::InvalidImage => "invalid_image",
            Self::ImageMismatch => "image_mismatch",
            Self::InvalidData => "invalid_data",
            Self::HookFailed => "hook_failed",
            Self::Unauthorized => "unauthorized",
            Self::Gone => "gone",
            Self::Paused => "paused",
            Self::Unreachable => "unreachable",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::Protocol => "protocol",
            Self::NotFound => "not_found",
            Self::AlreadyExists => "already_exists",
            Self::PermissionDenied => "permission_denied",
            Self::NotAFolder => "not_a_folder",
            Self::IsAFolder => "is_a_folder",
            Self::FolderNotEmpty => "folder_not_empty",
            Self::ReadOnly => "read_only",
            Self::StorageFull => "storage_full",
            Self::StdinClosed => "stdin_closed",
            Self::PortClosed => "port_closed",
            Self::NotReady => "not_ready",
            Self::QuotaExceeded => "quota_exceeded",
            Self::Unschedulable => "unschedulable",
            Self::RateLimited => "rate_limited",
            Self::OutputLost => "output_lost",
            Self::InUse => "in_use",
            Self::Conflict => "conflict",
            Self::LimitExceeded => "limit_exceeded",
            Self::Other => "other",
            Self::Stopped => "stopped",
            Self::BuildFailed => "build_failed",
            Self::CommandFailed => "command_failed",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ErrorKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(name.trim()))
            .map_err(|_| Error::invalid(format!("`{name}` is not a kind of error")))
    }
}

/// Why a sandbox is [`Gone`](ErrorKind::Gone).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndCause {
    /// A client or an operator ended the sandbox.
    TornDown,
    /// The sandbox's owner exited, or stopped renewing its lease.
    OwnerGone,
    /// The sandbox's lifetime ran out.
    Expired,
    /// The whole sandbox was killed at its memory limit.
    OutOfMemory,
    /// The cluster evicted the sandbox, or took its node away.
    Evicted,
    /// The sandbox's runtime failed or was killed, or its host restarted.
    Crashed,
    /// This host has no trace of the id. The sandbox may be alive on another host, or under another `SANDKIT_HOME`.
    UnknownHere,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::NotFound => Self::NotFound,
            Io::AlreadyExists => Self::AlreadyExists,
            Io::PermissionDenied => Self::PermissionDenied,
            Io::NotADirectory => Self::NotAFolder,
            Io::IsADirectory => Self::IsAFolder,
            Io::DirectoryNotEmpty => Self::FolderNotEmpty,
            Io::ReadOnlyFilesystem => Self::ReadOnly,
            Io::StorageFull | Io::QuotaExceeded => Self::StorageFull,
            Io::InvalidInput | Io::InvalidFilename => Self::InvalidInput,
            _ => Self::Other,
        }
    }
}

/// A failure of sandkit or of the sandbox. A command that fails is an [`Outcome`](crate::Outcome).
///
/// `Display` gives the backend, the operation, the cause and the fix. serde writes every part but the `source`.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// match sandbox.files().read("report.json").await {
///     Ok(report) => println!("{} bytes", report.len()),
///     Err(error) if error.kind() == ErrorKind::NotFound => println!("there is no report yet"),
///     Err(error) => return Err(error),
/// }
/// # Ok(()) }
/// ```
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    backend: Option<String>,
    operation: Option<Cow<'static, str>>,
    path: Option<GuestPath>,
    fix: Option<String>,
    retry_safe: bool,
    end_cause: Option<EndCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<Output>,
    #[serde(skip)]
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// Makes an error whose `message` names the cause. Only `Unreachable` is safe to retry by default.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            backend: None,
            operation: None,
            path: None,
            fix: None,
            retry_safe: kind == ErrorKind::Unreachable,
            end_cause: None,
            output: None,
            source: None,
        }))
    }

    /// An I/O failure on the host. `action` reads like "cannot read /some/file".
    pub fn io(action: impl fmt::Display, cause: io::Error) -> Self {
        Self::new(cause.kind().into(), format!("{action}: {cause}")).with_source(cause)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Sets the fix: what the user can do about the error.
    #[must_use]
    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.0.fix = Some(fix.into());
        self
    }

    /// Puts `context`, such as a file's name and a line, in front of the message.
    #[must_use]
    pub fn with_context(mut self, context: impl fmt::Display) -> Self {
        let path = self.0.path.take().map(|path| format!("{path}: ")).unwrap_or_default();
        self.0.message = format!("{context}: {path}{}", self.0.message);
        // The context says more than the inner call's name would.
        self.0.operation = None;
        self
    }

    /// Names the guest path concerned.
    #[must_use]
    pub fn with_path(mut self, path: impl Into<GuestPath>) -> Self {
        self.0.path = Some(path.into());
        self
    }

    /// Keeps the underlying error.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }

    /// States whether repeating the call is safe and might succeed.
    #[must_use]
    pub fn with_retry_safe(mut self, safe: bool) -> Self {
        self.0.retry_safe = safe;
        self
    }

    /// States why the sandbox has ended.
    #[must_use]
    pub fn with_end_cause(mut self, cause: EndCause) -> Self {
        self.0.end_cause = Some(cause);
        self
    }

    /// Names the backend and the operation. The innermost caller knows the backend, so the first name stays. The
    /// outermost call is the one that the user made, so the last operation stays.
    #[must_use]
    pub fn during(mut self, backend: &str, operation: &'static str) -> Self {
        self.0.backend.get_or_insert_with(|| backend.to_owned());
        self.0.operation = Some(operation.into());
        self
    }

    pub(crate) fn with_output(mut self, output: Output) -> Self {
        self.0.output = Some(output);
        self
    }

    /// The message for a log. The kinds whose messages quote a command's output get a fixed text, because output may
    /// hold a secret.
    pub(crate) fn log_text(&self) -> &str {
        match self.kind() {
            ErrorKind::HookFailed => "the `after_restore` hook failed",
            ErrorKind::NotReady => "a readiness check failed",
            ErrorKind::BuildFailed => "a step of a build failed",
            ErrorKind::CommandFailed => "a command failed",
            _ => self.message(),
        }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause, in words.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The backend that failed.
    pub fn backend(&self) -> Option<&str> {
        self.0.backend.as_deref()
    }

    /// The call that failed, such as `spawn` or `read`.
    pub fn operation(&self) -> Option<&str> {
        self.0.operation.as_deref()
    }

    /// The guest path concerned.
    pub fn path(&self) -> Option<&GuestPath> {
        self.0.path.as_ref()
    }

    /// What the user can do about the error.
    pub fn fix(&self) -> Option<&str> {
        self.0.fix.as_deref()
    }

    /// Whether repeating the call is safe and might succeed.
    pub fn is_retry_safe(&self) -> bool {
        self.0.retry_safe
    }

    /// Why the sandbox is [`Gone`](ErrorKind::Gone), where that is known.
    pub fn end_cause(&self) -> Option<EndCause> {
        self.0.end_cause
    }

    /// The output of the command that failed, if this error came from [`Output::check`].
    pub fn output(&self) -> Option<&Output> {
        self.0.output.as_ref()
    }

    /// Like [`output`](Self::output), and takes the output out of the error.
    pub fn into_output(self) -> Option<Output> {
        self.0.output
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let (Some(backend), Some(operation)) = (self.backend(), self.operation()) {
            write!(f, "{operation} on {backend}: ")?;
        }
        if let Some(path) = self.path() {
            write!(f, "{path}: ")?;
        }
        f.write_str(self.message())?;
        if let Some(fix) = self.fix() {
            write!(f, "\n  fix: {fix}")?;
        }
        Ok(())
    }
}

/// Shows the kind and the `Display` form, because `main` prints `Debug` when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
