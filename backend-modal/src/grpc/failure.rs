//! What a failed attempt means: whether to try again, whether the server may have acted, and which error to report.

use std::error::Error as _;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind};
use sandkit_modal_protocol::status::{RequestProgress, RpcRetryPolicy, TaskErrorDetail, find_detail};
use tonic::{Code, Status};

use super::Target;

/// Keeps a delay of zero from making a busy loop.
const MIN_THROTTLE_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Failure(pub(super) Status);

impl Failure {
    /// How long the server asks the client to wait, if it throttled the request.
    pub(super) fn throttle_delay(&self) -> Option<Duration> {
        let policy: RpcRetryPolicy = find_detail(self.0.details())?;
        let delay = Duration::try_from_secs_f32(policy.retry_after_secs.max(0.0)).unwrap_or(Duration::MAX);
        Some(delay.max(MIN_THROTTLE_DELAY))
    }

    /// Whether the connection failed, in which case the status is tonic's and not the server's.
    pub(super) fn is_of_connection(&self) -> bool {
        self.0.source().is_some()
    }

    /// Whether Modal's own clients would send the request again.
    pub(super) fn is_transient(&self) -> bool {
        use Code::{Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
        let has_transient_code = matches!(
            self.0.code(),
            Cancelled | DeadlineExceeded | Internal | Unavailable | Unknown
        );
        (has_transient_code || self.is_of_connection()) && !self.is_malformed_reply()
    }

    pub(super) fn may_have_taken_effect(&self) -> bool {
        let detail = find_detail::<TaskErrorDetail>(self.0.details());
        let was_not_started = detail.is_some_and(|detail| detail.request_progress() == RequestProgress::NotStarted);
        let could_not_connect = self.causes().any(|cause| {
            let http_error = cause.downcast_ref::<hyper_util::client::legacy::Error>();
            http_error.is_some_and(|error| error.is_connect())
        });
        self.is_transient() && !was_not_started && !could_not_connect && self.throttle_delay().is_none()
    }

    /// tonic reports a body that is not gRPC only through the text of an `Internal` status.
    fn is_malformed_reply(&self) -> bool {
        self.0.code() == Code::Internal && self.0.message().starts_with("protocol error: received")
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
        std::iter::successors(self.0.source(), |cause| (*cause).source())
    }

    /// The error for a call of `method`. It has no source, since a status holds the reply's headers.
    pub(super) fn to_error(&self, method: &str, target: &Target) -> Error {
        if let Some(cause) = self.causes().last() {
            let message = format!("{}: {}", target.server, target.sanitize(&cause.to_string()));
            return Error::new(ErrorKind::Unreachable, message);
        }
        let text = target.sanitize(self.0.message());
        if self.is_malformed_reply() {
            return super::malformed(&text);
        }
        let error = |kind| Error::new(kind, format!("Modal answered {:?} to {method}: {text}", self.0.code()));
        let rate_limited = || error(ErrorKind::RateLimited).with_retry_safe(true);
        if let Some(delay) = self.throttle_delay() {
            return rate_limited().with_fix(format!("try again in {delay:.1?}"));
        }
        match self.0.code() {
            _ if self.is_transient() => error(ErrorKind::Unreachable),
            Code::InvalidArgument | Code::OutOfRange => error(ErrorKind::InvalidInput),
            Code::Unauthenticated | Code::PermissionDenied => error(ErrorKind::Unauthorized).with_fix(
                "check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or if those are unset, the profile in ~/.modal.toml",
            ),
            Code::NotFound => error(ErrorKind::NotFound),
            Code::AlreadyExists => error(ErrorKind::AlreadyExists),
            Code::FailedPrecondition | Code::Aborted => error(ErrorKind::Conflict),
            Code::ResourceExhausted => rate_limited().with_fix("try again later, or end some sandboxes"),
            Code::Unimplemented => {
                error(ErrorKind::Unsupported).with_fix("upgrade sandkit, since Modal may have changed its API")
            }
            _ => error(ErrorKind::Other),
        }
    }
}
