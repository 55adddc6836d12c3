//! Decides whether a failed request is sent again, and after what delay.

use std::time::{Duration, SystemTime};

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use sandkit_core::ErrorKind;
use sandkit_support::Backoff;

/// After which failures a request may be sent again.
///
/// | Failure | `NonIdempotent` | `IfUnavailable` | `Idempotent` |
/// |---|---|---|---|
/// | Cannot connect, or status 429 | retried | retried | retried |
/// | Status 503 | | retried | retried |
/// | Status 502 or 504, or a broken connection | | | retried |
///
/// A timeout is never retried, nor is a response with the header `should-retry: false`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// The request must not take effect twice.
    NonIdempotent,
    /// The request must not take effect twice, and a 503 is trusted to mean that it had no effect.
    IfUnavailable,
    /// Sending the request twice does no harm.
    Idempotent,
}

impl RetryPolicy {
    /// The delay before the next attempt, or `None` if `outcome` is final.
    pub(super) fn delay_after(self, outcome: &reqwest::Result<Response>, attempts: u32) -> Option<Duration> {
        let backoff = Backoff::REMOTE_CALL.delay_after(attempts);
        match outcome {
            Ok(response) if self.retries_response(response) => Some(retry_after(response).unwrap_or(backoff)),
            Err(cause) if cause.is_connect() || self == Self::Idempotent => Some(backoff),
            _ => None,
        }
    }

    fn retries_response(self, response: &Response) -> bool {
        if forbids_retry(response) {
            return false;
        }
        match response.status() {
            StatusCode::TOO_MANY_REQUESTS => true,
            StatusCode::SERVICE_UNAVAILABLE => self != Self::NonIdempotent,
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => self == Self::Idempotent,
            _ => false,
        }
    }

    /// The error kind for a request that may or may not have reached the service.
    pub(super) fn kind_without_response(self) -> ErrorKind {
        match self {
            Self::Idempotent => ErrorKind::Unreachable,
            Self::NonIdempotent | Self::IfUnavailable => ErrorKind::OutcomeUnknown,
        }
    }
}

pub(super) fn forbids_retry(response: &Response) -> bool {
    let should_retry = response.headers().get("should-retry");
    should_retry.is_some_and(|value| value == "false")
}

/// The delay in a response's `Retry-After` header, which holds either seconds or a date.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(text).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}
