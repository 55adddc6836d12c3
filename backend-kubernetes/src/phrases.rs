//! The wording of the kubelet and the API server that sandkit depends on, because they report these cases only as text.

/// Why a container waits, where waiting longer will not help.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StartFailure {
    PullRateLimited,
    PullUnauthorized,
    ImageNotFound,
    RegistryUnreachable,
    InvalidConfig,
    UnknownUser,
}

/// A waiting container matches if it has one of the `reasons`, and its message holds one of the `phrases`.
struct StartFailureRule {
    failure: StartFailure,
    reasons: &'static [&'static str],
    /// In lower case.
    phrases: &'static [&'static str],
}

const PULL_REASONS: &[&str] = &["ErrImagePull", "ImagePullBackOff", "RegistryUnavailable"];
/// Every message holds the empty phrase.
const ANY_MESSAGE: &[&str] = &[""];

/// The first rule that matches wins.
const START_FAILURES: [StartFailureRule; 7] = [
    StartFailureRule {
        failure: StartFailure::PullRateLimited,
        reasons: PULL_REASONS,
        phrases: &["too many requests", "toomanyrequests"],
    },
    StartFailureRule {
        failure: StartFailure::PullUnauthorized,
        reasons: PULL_REASONS,
        phrases: &["unauthorized", "forbidden", "denied", "authorization failed"],
    },
    StartFailureRule {
        failure: StartFailure::ImageNotFound,
        reasons: PULL_REASONS,
        phrases: &["not found", "manifest unknown"],
    },
    StartFailureRule {
        failure: StartFailure::ImageNotFound,
        reasons: &["ErrImageNeverPull", "InvalidImageName"],
        phrases: ANY_MESSAGE,
    },
    StartFailureRule {
        failure: StartFailure::RegistryUnreachable,
        reasons: PULL_REASONS,
        phrases: &["no such host", "connection refused", "network is unreachable", "x509"],
    },
    StartFailureRule {
        failure: StartFailure::InvalidConfig,
        reasons: &["CreateContainerConfigError"],
        phrases: ANY_MESSAGE,
    },
    StartFailureRule {
        failure: StartFailure::UnknownUser,
        reasons: &["CreateContainerError"],
        phrases: &["no users found", "unable to find user"],
    },
];

/// Classifies a waiting container's state. `None` means that the kubelet's next attempt may succeed.
pub(crate) fn start_failure(reason: &str, message: &str) -> Option<StartFailure> {
    let message = message.to_lowercase();
    let rule = START_FAILURES
        .iter()
        .find(|rule| rule.reasons.contains(&reason) && rule.phrases.iter().any(|phrase| message.contains(phrase)))?;
    Some(rule.failure)
}

/// Whether the scheduler passed over some nodes because of the pod's `nodeSelector`.
pub(crate) fn reports_selector_mismatch(scheduler_message: &str) -> bool {
    scheduler_message.contains("node affinity/selector")
}

/// Why the API server refused a request, where the HTTP status does not tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rejection {
    QuotaExceeded,
    /// A quota covers a resource for which the pod sets no limit.
    QuotaNeedsLimits,
    MissingPermission,
    /// The Pod Security level `restricted`, or OpenShift's default.
    RootForbidden,
    NetAdminForbidden,
}

/// An answer matches if it has one of the `statuses`, and its message holds all of the `phrases`.
struct RejectionRule {
    rejection: Rejection,
    statuses: &'static [u16],
    phrases: &'static [&'static str],
}

/// The first rule that matches wins.
const REJECTIONS: [RejectionRule; 6] = [
    RejectionRule {
        rejection: Rejection::QuotaExceeded,
        statuses: &[403],
        phrases: &["exceeded quota"],
    },
    RejectionRule {
        rejection: Rejection::QuotaNeedsLimits,
        statuses: &[403],
        phrases: &["failed quota"],
    },
    RejectionRule {
        rejection: Rejection::MissingPermission,
        statuses: &[403],
        phrases: &[" cannot ", " resource "],
    },
    RejectionRule {
        rejection: Rejection::RootForbidden,
        statuses: &[403],
        phrases: &["violates PodSecurity \"restricted"],
    },
    RejectionRule {
        rejection: Rejection::RootForbidden,
        statuses: &[403],
        phrases: &["security context constraint", "runAsUser"],
    },
    RejectionRule {
        rejection: Rejection::NetAdminForbidden,
        statuses: &[400, 403, 422],
        phrases: &["NET_ADMIN"],
    },
];

pub(crate) fn rejection(status: u16, message: &str) -> Option<Rejection> {
    let rule = REJECTIONS
        .iter()
        .find(|rule| rule.statuses.contains(&status) && rule.phrases.iter().all(|phrase| message.contains(phrase)))?;
    Some(rule.rejection)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_container_is_classified_by_its_reason_and_message() {
        use StartFailure::*;
        for (reason, message, expected) in [
            ("ErrImagePull", "429 Too Many Requests: denied", Some(PullRateLimited)),
            (
                "ImagePullBackOff",
                "pull access denied, not found",
                Some(PullUnauthorized),
            ),
            ("ErrImagePull", "a:1: not found", Some(ImageNotFound)),
            ("InvalidImageName", "", Some(ImageNotFound)),
            ("ErrImagePull", "x509: unknown authority", Some(RegistryUnreachable)),
            ("CreateContainerConfigError", "secret not found", Some(InvalidConfig)),
            ("CreateContainerError", "no users found", Some(UnknownUser)),
            ("CreateContainerError", "permission denied", None),
            ("ErrImagePull", "unexpected EOF", None),
            ("PodInitializing", "", None),
        ] {
            assert_eq!(start_failure(reason, message), expected, "{reason}: {message}");
        }
    }

    #[test]
    fn a_rejection_needs_its_status_and_all_of_its_phrases() {
        use Rejection::*;
        for (status, message, expected) in [
            (403, "forbidden: exceeded quota: pods", Some(QuotaExceeded)),
            (403, "failed quota: must specify limits.cpu", Some(QuotaNeedsLimits)),
            (403, "User a cannot create resource pods", Some(MissingPermission)),
            (422, "must not include NET_ADMIN", Some(NetAdminForbidden)),
            (403, "a pod cannot be added", None),
            (500, "exceeded quota", None),
        ] {
            assert_eq!(rejection(status, message), expected, "{status}: {message}");
        }
    }
}
