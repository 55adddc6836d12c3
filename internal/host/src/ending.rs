//! Words why a sandbox is gone, the same way on every backend.

use sandkit_core::{EndCause, Error, ErrorKind, SandboxId};
use sandkit_protocol::plan::Ending;

/// The error for a sandbox that ended so, or for an unknown reason.
pub fn gone(ending: Option<&Ending>) -> Error {
    let error = |message: &str| Error::new(ErrorKind::Gone, message);
    match ending {
        Some(Ending::TornDown) => error("the sandbox was torn down").with_end_cause(EndCause::TornDown),
        Some(Ending::OwnerGone) => error("the sandbox ended with its owner")
            .with_fix("spawn it as `detached`")
            .with_end_cause(EndCause::OwnerGone),
        Some(Ending::Expired) => error("the sandbox's lifetime ran out")
            .with_fix("set a longer `lifetime`, or extend it")
            .with_end_cause(EndCause::Expired),
        Some(Ending::OutOfMemory) => error("the sandbox died at its memory limit")
            .with_fix("raise `memory`")
            .with_end_cause(EndCause::OutOfMemory),
        Some(Ending::Refused(failure)) => crate::client::failure(failure.clone()),
        Some(Ending::Failed { report }) => error(&report.replace(char::is_control, " ")),
        None => error("the sandbox has ended, and the cause is not on record")
            .with_fix("`sandkit gc` removes anything that it left"),
    }
}

/// The error for connecting to a sandbox that is not running.
pub fn no_such_sandbox(id: &SandboxId) -> Error {
    Error::new(
        ErrorKind::Gone,
        format!("there is no sandbox {id}: it has ended, or never existed"),
    )
    .with_fix("`sandkit ls` lists the running ones")
}
