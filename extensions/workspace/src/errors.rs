//! Constructors for the errors that several modules return.

use std::fmt::Display;

use sandkit_core::{Error, ErrorKind, SandboxId, SnapshotId};

/// An error of the kind `InvalidInput`.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The error for a workspace whose stored data is damaged.
pub(crate) fn corrupt(reason: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, format!("the workspace is corrupt: {reason}"))
        .with_fix("roll it back to a version that is whole, or restore its folder from a backup")
}

/// Tells the user that a failed save left the stored versions unharmed.
pub(crate) fn save_failed(cause: &Error) -> Error {
    let message = format!("the workspace is as it was last saved, since this save failed: {cause}");
    Error::new(ErrorKind::Other, message)
}

/// The error for a detached sandbox whose workspace has a state that cannot be read.
pub(crate) fn holder_cannot_save(holder: &SandboxId, workspace: &str, cause: &Error) -> Error {
    let message = format!(
        "the changes in {holder} cannot be saved to its workspace `{workspace}`: {}",
        cause.message()
    );
    Error::new(ErrorKind::InvalidData, message).with_fix(format!(
        "restore the workspace's folder from a backup, or copy the files out with `sandkit cp {holder}: FOLDER` and \
         then run `sandkit workspaces rm {workspace}`"
    ))
}

/// Tells the user how to get at the files in a recovery snapshot.
pub fn recovery_fix(snapshot: &SnapshotId) -> String {
    format!(
        "the snapshot {snapshot} has the sandbox's files: open it with `sandkit create --from {snapshot} --workdir /`, \
         and `--user 0` to read them all"
    )
}
