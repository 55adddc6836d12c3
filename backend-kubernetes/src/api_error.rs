//! Translates the errors of the API server and of `kube` into sandkit's.

use std::error::Error as StdError;

use sandkit_core::{Error, ErrorKind};

use crate::phrases::{self, Rejection};

const MAX_MESSAGE_CHARS: usize = 1000;

pub(crate) fn translate(error: kube::Error) -> Error {
    if let kube::Error::Api(status) = &error {
        return from_status(status.code, &sanitize(&status.message));
    }
    as_credential_error(&error).unwrap_or_else(|| {
        Error::new(
            ErrorKind::Unreachable,
            format!("cannot reach the API server: {}", root_cause(&error)),
        )
    })
}

fn from_status(status: u16, message: &str) -> Error {
    let error = |kind| Error::new(kind, format!("the cluster answered {status}: {message}"));
    match phrases::rejection(status, message) {
        Some(Rejection::QuotaExceeded) => error(ErrorKind::QuotaExceeded)
            .with_retry_safe(true)
            .with_fix("end some sandboxes, or raise the quota"),
        Some(Rejection::QuotaNeedsLimits) => {
            error(ErrorKind::QuotaExceeded).with_fix("set `memory` and `cpus`, or resources in `pod_template`")
        }
        Some(Rejection::MissingPermission) => {
            error(ErrorKind::Unauthorized).with_fix("bind the role `sandkit` to this account in the namespace")
        }
        Some(Rejection::RootForbidden) => {
            let message = format!("the namespace forbids root, as which sandkit's agent runs: {message}");
            Error::new(ErrorKind::Unsupported, message).with_fix(
                "use a namespace at the Pod Security level `privileged`, or at `baseline` with `network=policy`; on \
                 OpenShift, also give the pod's service account a security context constraint that allows root",
            )
        }
        Some(Rejection::NetAdminForbidden) => {
            let message =
                format!("the network `none` cannot be enforced, since the cluster forbids NET_ADMIN: {message}");
            Error::new(ErrorKind::Unsupported, message).with_fix(
                "allow it in this namespace; or set `network=policy` if a NetworkPolicy is in force, or `network=cluster`",
            )
        }
        None => match status {
            401 => error(ErrorKind::Unauthorized).with_fix("log in to the cluster again"),
            403 => error(ErrorKind::Unsupported),
            400 | 422 => error(ErrorKind::InvalidInput),
            404 => error(ErrorKind::NotFound),
            409 => error(ErrorKind::AlreadyExists),
            413 => error(ErrorKind::LimitExceeded),
            429 => error(ErrorKind::RateLimited).with_retry_safe(true),
            500.. => error(ErrorKind::Unreachable),
            _ => error(ErrorKind::Other),
        },
    }
}

/// Recognises a failure to get credentials. The cause is left out, since it may quote a credential plugin's output.
pub(crate) fn as_credential_error(error: &(dyn StdError + 'static)) -> Option<Error> {
    if !causes(error).any(|cause| cause.is::<kube::client::AuthError>()) {
        return None;
    }
    let error = Error::new(ErrorKind::Unauthorized, "the kubeconfig's user gave no credentials");
    Some(error.with_fix("`kubectl get pods` shows why; you may have to log in again"))
}

pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |cause| (*cause).source())
}

/// Makes the cluster's text fit for an error message. Some of that text may come from a workload.
pub(crate) fn sanitize(text: &str) -> String {
    text.trim()
        .replace(char::is_control, " ")
        .chars()
        .take(MAX_MESSAGE_CHARS)
        .collect()
}
