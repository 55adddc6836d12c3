//! The error with which the agent answers a request.

use std::io;

use serde::{Deserialize, Serialize};

use super::{ByteString, TransportError};

/// Why a request failed. The client turns this into sandkit's public error.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    /// The category, on which a caller can branch.
    pub kind: FailureKind,
    /// What went wrong, for a person.
    pub message: String,
    /// The path at which the request failed, if there is one.
    pub path: Option<ByteString>,
}

/// The category of a [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// An argument of the request is not valid.
    InvalidInput,
    /// This agent or runtime cannot do what was asked.
    Unsupported,
    /// The path, command or connection does not exist.
    NotFound,
    /// The path exists already, or the port is in use.
    AlreadyExists,
    /// The user lacks permission.
    PermissionDenied,
    /// A folder was needed, and the path is something else.
    NotAFolder,
    /// A file was needed, and the path is a folder.
    IsAFolder,
    /// The folder has content.
    FolderNotEmpty,
    /// The file system is read-only.
    ReadOnly,
    /// The disk is full, or a quota is used up.
    StorageFull,
    /// The command's stdin takes no more data.
    StdinClosed,
    /// Nothing accepts connections on the port.
    PortClosed,
    /// The sandbox is paused.
    Paused,
    /// The layer is damaged or unsafe.
    InvalidLayer,
    /// The layer has files of several users, and the sandbox has only one.
    MixedOwners,
    /// Any other failure.
    Other,
}

impl Failure {
    /// A failure that names no path.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            path: None,
        }
    }

    /// Sets the path at which the request failed.
    #[must_use]
    pub fn with_path(mut self, path: impl AsRef<std::ffi::OsStr>) -> Self {
        self.path = Some(ByteString::from_os_str(path));
        self
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match cause.kind() {
            Io::InvalidInput | Io::InvalidFilename => FailureKind::InvalidInput,
            Io::NotFound => FailureKind::NotFound,
            Io::AlreadyExists => FailureKind::AlreadyExists,
            Io::PermissionDenied => FailureKind::PermissionDenied,
            Io::NotADirectory => FailureKind::NotAFolder,
            Io::IsADirectory => FailureKind::IsAFolder,
            Io::DirectoryNotEmpty => FailureKind::FolderNotEmpty,
            Io::ReadOnlyFilesystem => FailureKind::ReadOnly,
            Io::StorageFull | Io::QuotaExceeded => FailureKind::StorageFull,
            _ => FailureKind::Other,
        };
        let message = cause.to_string();
        let without_errno = message.split(" (os error").next().unwrap_or_default();
        Self::new(kind, without_errno)
    }
}

impl From<TransportError> for Failure {
    fn from(transport_error: TransportError) -> Self {
        Self::new(FailureKind::Other, transport_error.to_string())
    }
}
