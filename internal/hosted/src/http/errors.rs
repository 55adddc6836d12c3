//! Turns failed requests and error responses into sandkit's errors.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use reqwest::StatusCode;
use sandkit_core::{Error, ErrorKind};

use super::retry::RetryPolicy;

/// A response whose status is not a success. It is the source of the error that is made from it.
#[derive(Debug, Clone, Default)]
pub struct ErrorResponse {
    /// The HTTP status.
    pub status: StatusCode,
    /// The delay in the `Retry-After` header.
    pub retry_after: Option<Duration>,
    /// Whether the response has the header `should-retry: false`.
    pub forbids_retry: bool,
    /// The service's explanation, [sanitized](super::HttpClient::sanitize).
    pub message: String,
    /// The service's own error code. Empty if the body has none.
    pub code: String,
}

impl ErrorResponse {
    /// The response from which `error` was made, if any.
    pub fn source_of(error: &Error) -> Option<&Self> {
        error.source()?.downcast_ref()
    }

    /// Whether `error` was made from a response with this `status`.
    pub fn has_status(error: &Error, status: StatusCode) -> bool {
        Self::source_of(error).is_some_and(|response| response.status == status)
    }

    /// An error of the given kind that quotes this response, and has it as its source.
    pub fn to_error(&self, kind: ErrorKind) -> Error {
        let message = format!("the service answered {}: {}", self.status, self.message);
        Error::new(kind, message).with_source(self.clone())
    }

    /// The error that this status means on any service, for a request that was sent with `retry`.
    pub fn into_error(self, retry: RetryPolicy) -> Error {
        match self.status.as_u16() {
            400 | 422 => self.to_error(ErrorKind::InvalidInput),
            401 | 403 => self.to_error(ErrorKind::Unauthorized),
            404 => self.to_error(ErrorKind::NotFound),
            409 => self.to_error(ErrorKind::AlreadyExists),
            413 => self.to_error(ErrorKind::LimitExceeded),
            429 => {
                let fix = match self.retry_after {
                    Some(delay) => format!("try again in {delay:?}"),
                    None => "try again later, or end some sandboxes".into(),
                };
                self.to_error(ErrorKind::RateLimited)
                    .with_retry_safe(true)
                    .with_fix(fix)
            }
            501 => self.to_error(ErrorKind::Unsupported),
            503 => self
                .to_error(ErrorKind::Unreachable)
                .with_retry_safe(retry != RetryPolicy::NonIdempotent),
            // A proxy answered, and the service behind it may or may not have acted.
            502 | 504 => self.to_error(retry.kind_without_response()),
            507 => self.to_error(ErrorKind::StorageFull),
            _ => self.to_error(ErrorKind::Other),
        }
    }
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP status {}", self.status)
    }
}

impl std::error::Error for ErrorResponse {}

/// The error for a request that got no response.
pub(super) fn request_error(cause: &reqwest::Error, retry: RetryPolicy) -> Error {
    let kind = if cause.is_builder() {
        ErrorKind::InvalidInput
    } else if cause.is_connect() {
        ErrorKind::Unreachable
    } else {
        retry.kind_without_response()
    };
    Error::new(kind, describe_failure(cause))
}

/// The origin and the innermost cause. reqwest's message has the whole URL, which may hold a path or a label.
pub(super) fn describe_failure(failure: &reqwest::Error) -> String {
    let innermost = std::iter::successors(failure.source(), |cause| (*cause).source()).last();
    let cause = innermost.map_or_else(|| "the request failed".into(), ToString::to_string);
    match failure.url() {
        Some(url) => format!("{}: {cause}", url.origin().ascii_serialization()),
        None => cause,
    }
}

/// Turns `Unreachable` into `OutcomeUnknown`, for a failure that comes after a request has taken effect.
pub fn as_outcome_unknown(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unreachable => Error::new(ErrorKind::OutcomeUnknown, error.message()),
        _ => error,
    }
}

/// Turns `OutcomeUnknown` into `Unreachable`, for a step that the caller can safely repeat.
pub fn as_unreachable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => Error::new(ErrorKind::Unreachable, error.message()),
        _ => error,
    }
}

/// The kind of `error` and its HTTP status, without its message.
///
/// Log this for a request that carries a command, variables or a token, since the service's message may quote them.
pub fn summary_for_log(error: &Error) -> String {
    match ErrorResponse::source_of(error) {
        Some(response) => format!("{:?} ({response})", error.kind()),
        None => format!("{:?}", error.kind()),
    }
}
