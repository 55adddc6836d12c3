//! Assertions that fail a check with a reason and the caller's line, instead of panicking.

use std::fmt::Debug;

use sandkit_core::{Error, ErrorKind, Output};

use crate::context::{Checked, fail};

/// Fails with `reason` unless `condition` is true.
#[track_caller]
pub(crate) fn ensure(condition: bool, reason: impl AsRef<str>) -> Checked {
    if condition { Ok(()) } else { Err(fail(reason)) }
}

/// Fails unless `actual` equals `expected`.
#[track_caller]
pub(crate) fn ensure_eq<A: PartialEq<B> + Debug, B: Debug>(actual: A, expected: B) -> Checked {
    if actual == expected {
        Ok(())
    } else {
        Err(fail(format!("expected {expected:?}, and got {actual:?}")))
    }
}

/// Fails unless `result` is an error of `kind`, and returns that error.
#[track_caller]
pub(crate) fn expect_error<T>(result: sandkit_core::Result<T>, kind: ErrorKind) -> Checked<Error> {
    match result {
        Err(error) if error.kind() == kind => Ok(error),
        Err(error) => Err(fail(format!("expected the error {kind:?}, and got {error:?}"))),
        Ok(_) => Err(fail(format!("expected the error {kind:?}, and the call succeeded"))),
    }
}

/// Fails unless the command exited with 0, and returns its stdout.
#[track_caller]
pub(crate) fn expect_success(output: Output) -> Checked<String> {
    if output.success() {
        Ok(output.stdout_text().into_owned())
    } else {
        Err(fail(format!("a command failed: {output:?}")))
    }
}
