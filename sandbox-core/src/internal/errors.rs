//! Errors that several backends raise or handle in the same way.

use crate::{Error, ErrorKind, Result};

/// Turns the error `NotFound` into `Ok(None)`.
pub fn none_if_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The error of a single-user backend for a restored file that belongs to another user. `reason` names that user.
pub fn mixed_owners(reason: &str) -> Error {
    let message = format!("{reason}; keeping owners needs the capability `several_users`");
    Error::new(ErrorKind::Unsupported, message).with_fix("set `flatten_owners` to give every file to that user")
}
