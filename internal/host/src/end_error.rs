//! The errors that say why a sandbox is gone, in the same words on every backend.

use std::fmt;

use sandkit_core::{EndCause, Error, ErrorKind, SandboxId};
use sandkit_protocol::plan::EndReason;

/// The error for a sandbox that ended for `reason`, or for an unknown reason.
pub fn gone_error(reason: Option<&EndReason>) -> Error {
    let gone = |message: &str| Error::new(ErrorKind::Gone, message);
    match reason {
        Some(EndReason::TornDown) => gone("the sandbox was torn down").with_end_cause(EndCause::TornDown),
        Some(EndReason::OwnerGone) => gone("the sandbox ended with its owner")
            .with_fix("spawn it as `detached`")
            .with_end_cause(EndCause::OwnerGone),
        Some(EndReason::Expired) => gone("the sandbox's lifetime ran out")
            .with_fix("set a longer `lifetime`, or extend it")
            .with_end_cause(EndCause::Expired),
        Some(EndReason::OutOfMemory) => gone("the sandbox died at its memory limit")
            .with_fix("raise `memory`")
            .with_end_cause(EndCause::OutOfMemory),
        Some(EndReason::LayerRejected(failure)) => crate::client::failure_to_error(failure.clone()),
        Some(EndReason::Failed { report }) => {
            gone(&report.replace(char::is_control, " ")).with_end_cause(EndCause::Crashed)
        }
        Some(EndReason::Stopped) => stopped_error(),
        None => gone("the sandbox has ended, and the cause is not on record")
            .with_fix("`sandkit gc` removes anything that it left"),
    }
}

/// The error for connecting to a sandbox that is not running.
pub fn no_such_sandbox(id: &SandboxId) -> Error {
    let message = format!("there is no sandbox {id}: it has ended, or never existed");
    Error::new(ErrorKind::Gone, message).with_fix("`sandkit ls` lists the running ones")
}

/// The error for a call on a persistent sandbox that has no processes.
pub fn stopped_error() -> Error {
    Error::new(ErrorKind::Stopped, "the sandbox is stopped").with_fix("start it")
}

/// The error for connecting to a sandbox that is not on this host, and that ended for `reason` if it ever was.
pub fn ended_or_unknown(id: &SandboxId, reason: Option<&EndReason>) -> Error {
    match reason {
        // A sandbox whose layer was refused never had an id that a user saw.
        None | Some(EndReason::LayerRejected(_) | EndReason::Stopped) => {
            let message = format!(
                "there is no sandbox {id} here: it is another host's or SANDKIT_HOME's, ended long ago, or never existed"
            );
            Error::new(ErrorKind::Gone, message)
                .with_fix("`sandkit ls` lists those that are")
                .with_end_cause(EndCause::UnknownHere)
        }
        reason => gone_error(reason),
    }
}

/// [`gone_error`] for an unexpected end, with a quote of the end of the keeper's log if there is one.
pub(crate) fn gone_error_with_log(reason: Option<&EndReason>, log_tail: &str) -> Error {
    let error = gone_error(reason);
    if log_tail.is_empty() {
        return error;
    }
    let log_tail = log_tail.replace(char::is_control, " ");
    let cause = match reason {
        Some(_) => error.message(),
        // A keeper that ends in order announces a reason, and removes its log.
        None => "the sandbox has ended, because its keeper was killed or crashed",
    };
    let message = format!("{cause}; the keeper's log ends: {log_tail}");
    let quoting = Error::new(error.kind(), message).with_source(UnquotedMessage(cause.to_owned()));
    let quoting = quoting.with_end_cause(error.end_cause().unwrap_or(EndCause::Crashed));
    match error.fix() {
        Some(fix) => quoting.with_fix(fix),
        None => quoting,
    }
}

/// The message of `error`, without any quote of the keeper's log.
///
/// A backend looks for its runtime's phrases in this text, so that no other line of the log can sway a diagnosis.
pub fn without_keeper_log(error: &Error) -> &str {
    match std::error::Error::source(error).and_then(|source| source.downcast_ref()) {
        Some(UnquotedMessage(message)) => message,
        None => error.message(),
    }
}

/// The source of an error that quotes the keeper's log: the same message without the quote.
#[derive(Debug)]
struct UnquotedMessage(String);

impl fmt::Display for UnquotedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UnquotedMessage {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_quoted_after_the_report_and_can_be_left_out_again() {
        let report = "bwrap: no\nway".to_owned();
        let failed = EndReason::Failed { report };
        let error = gone_error_with_log(Some(&failed), "one | \x1btwo");
        assert_eq!(error.message(), "bwrap: no way; the keeper's log ends: one |  two");
        assert_eq!(without_keeper_log(&error), "bwrap: no way");
        assert_eq!((error.kind(), error.fix()), (ErrorKind::Gone, None));

        assert_eq!(gone_error_with_log(Some(&failed), "").message(), "bwrap: no way");
        let unannounced = gone_error_with_log(None, "one");
        assert!(unannounced.message().contains("its keeper was killed"));
        assert_eq!(unannounced.fix(), gone_error(None).fix());
    }
}
