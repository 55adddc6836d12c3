//! The texts in E2B's error messages by which sandkit tells apart failures that have the same HTTP status.

use sandkit_core::Error;
use sandkit_remote::http::ErrorResponse;

/// Status 400 from the control plane: a sandbox still uses the snapshot that was to be deleted.
pub(crate) const SNAPSHOT_IN_USE: &[&str] = &["using it"];
/// Status 400 or 404 from the control plane: its API has no such path, or no such method on that path.
pub(crate) const NO_SUCH_ROUTE: &[&str] = &["no matching operation", "method not allowed"];
/// Status 502 from E2B's proxy: it did not find the sandbox, and so did not pass the request on.
///
/// The proxy's other 502 says that the port is not open, and can also follow a request that did arrive.
pub(crate) const SANDBOX_NOT_ROUTED: &[&str] = &["was not found"];
/// Status 500 from envd: the process's stdin is closed.
pub(crate) const STDIN_CLOSED: &[&str] = &["closed", "broken pipe"];

/// Whether E2B's message in `response` contains one of `phrases`.
pub(crate) fn response_has(response: &ErrorResponse, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| response.message.contains(phrase))
}

/// Whether `error` was made from a response in which E2B's message contains one of `phrases`.
pub(crate) fn error_has(error: &Error, phrases: &[&str]) -> bool {
    ErrorResponse::source_of(error).is_some_and(|response| response_has(response, phrases))
}
