//! Classifies a pod's status: why its sandbox has ended, or why it will not start.

use sandkit_core::{EndCause, Error, ErrorKind};
use sandkit_host::gone_error;
use sandkit_protocol::config::{EXIT_EXPIRED, EXIT_OWNER_GONE};
use sandkit_protocol::plan::EndReason;

use crate::api_error::sanitize;
use crate::names::{INSTALL_CONTAINER, SANDBOX_CONTAINER};
use crate::phrases::{self, StartFailure};
use crate::pod_view::{ContainerStatus, PodView};

/// The install container's exit code when it received only part of the static program.
pub(crate) const EXIT_UPLOAD_INCOMPLETE: i32 = 71;
/// The install container's exit code when it could not take the network interfaces down.
pub(crate) const EXIT_NETWORK_STILL_UP: i32 = 72;

/// How a sandbox's pod ended.
#[derive(Clone)]
pub(crate) enum PodEnd {
    /// The pod ended for a reason that is not specific to Kubernetes.
    Ended(EndReason),
    Evicted {
        message: String,
    },
    /// The pod no longer exists, so the reason is lost.
    Deleted,
}

impl PodEnd {
    /// Returns `None` while the pod runs, or may yet start.
    pub(crate) fn of(pod: &PodView) -> Option<Self> {
        let status = &pod.status;
        let is_being_deleted = pod.metadata.deletion_timestamp.is_some();
        let is_finished = matches!(status.phase.as_str(), "Failed" | "Succeeded");
        let agent_exit_code = pod.termination(SANDBOX_CONTAINER).map(|state| state.exit_code);
        if !is_being_deleted && !is_finished && agent_exit_code.is_none() {
            return None;
        }
        if let Some(message) = eviction_message(pod) {
            return Some(Self::Evicted {
                message: sanitize(message),
            });
        }
        Some(Self::Ended(match agent_exit_code {
            Some(EXIT_EXPIRED) => EndReason::Expired,
            _ if is_being_deleted => EndReason::TornDown,
            _ if status.reason == "DeadlineExceeded" => EndReason::Expired,
            Some(EXIT_OWNER_GONE) => EndReason::OwnerGone,
            _ => failure_reason(pod),
        }))
    }

    /// The error for a call on the sandbox.
    pub(crate) fn to_error(&self) -> Error {
        match self {
            Self::Ended(reason) => gone_error(Some(reason)),
            Self::Evicted { message } => {
                Error::new(ErrorKind::Gone, format!("the sandbox's pod was evicted: {message}"))
                    .with_end_cause(EndCause::Evicted)
            }
            Self::Deleted => Error::new(ErrorKind::Gone, "the sandbox has ended, and its pod has been deleted"),
        }
    }
}

fn eviction_message(pod: &PodView) -> Option<&str> {
    if pod.status.reason == "Evicted" {
        return Some(&pod.status.message);
    }
    Some(&pod.condition("DisruptionTarget", "True")?.message)
}

fn failure_reason(pod: &PodView) -> EndReason {
    let report = match pod.first_failed_container() {
        Some((_, state)) if state.reason == "OOMKilled" => return EndReason::OutOfMemory,
        Some((name, state)) => {
            format!(
                "the container {name} ended with code {}: {}",
                state.exit_code,
                sanitize(&state.message)
            )
        }
        None => format!(
            "the pod has ended: {} {}",
            pod.status.reason,
            sanitize(&pod.status.message)
        ),
    };
    EndReason::Failed { report }
}

/// The reason why a starting pod will never become a sandbox, or `None` if it still may.
pub(crate) fn start_error(pod: &PodView) -> Option<Error> {
    let status = &pod.status;
    let is_rejected_by_node = status.reason.starts_with("OutOf")
        || matches!(status.reason.as_str(), "NodeAffinity" | "UnexpectedAdmissionError");
    if is_rejected_by_node {
        return Some(unschedulable_error(&status.message));
    }
    match PodEnd::of(pod) {
        Some(end) => Some(install_error(pod, &end).unwrap_or_else(|| end.to_error())),
        None => pod.container_statuses().find_map(waiting_error),
    }
}

/// Recognises the failures for which the install container has its own exit codes.
fn install_error(pod: &PodView, end: &PodEnd) -> Option<Error> {
    let PodEnd::Ended(EndReason::Failed { report }) = end else {
        return None;
    };
    let (container, state) = pod.first_failed_container()?;
    match (container, state.exit_code) {
        (INSTALL_CONTAINER, EXIT_UPLOAD_INCOMPLETE) => Some(Error::new(ErrorKind::Unreachable, report.clone())),
        (INSTALL_CONTAINER, EXIT_NETWORK_STILL_UP) => Some(
            Error::new(
                ErrorKind::Unsupported,
                format!("the network `none` cannot be enforced: {report}"),
            )
            .with_fix("set `network=policy` if a NetworkPolicy is in force, or `network=cluster`"),
        ),
        _ => None,
    }
}

pub(crate) fn unschedulable_error(message: &str) -> Error {
    Error::new(
        ErrorKind::Unschedulable,
        format!("no node took the pod: {}", sanitize(message)),
    )
    .with_retry_safe(true)
    .with_fix("ask for less, check `node_selector` and `tolerations`, or raise `schedule_timeout`")
}

/// The error for a container that waits for a permanent reason.
fn waiting_error(container: &ContainerStatus) -> Option<Error> {
    let waiting = container.state.waiting.as_ref()?;
    let failure = phrases::start_failure(&waiting.reason, &waiting.message)?;
    let message = format!(
        "the node cannot run the image `{}` ({}): {}",
        container.image,
        waiting.reason,
        sanitize(&waiting.message)
    );
    let error = |kind| Error::new(kind, message);
    Some(match failure {
        StartFailure::PullRateLimited => error(ErrorKind::RateLimited).with_retry_safe(true),
        StartFailure::PullUnauthorized => {
            error(ErrorKind::Unauthorized).with_fix("check the image's name, and set `pull_secrets`")
        }
        StartFailure::ImageNotFound => error(ErrorKind::ImageNotFound).with_fix("check the image's name and tag"),
        StartFailure::RegistryUnreachable => error(ErrorKind::Unreachable)
            .with_fix("name an image, and an `init_image`, in a registry that the nodes reach and trust"),
        StartFailure::InvalidConfig => error(ErrorKind::InvalidInput).with_fix("check `pod_template`"),
        StartFailure::UnknownUser => error(ErrorKind::InvalidImage).with_fix("set `user`"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod_with(status: Value) -> PodView {
        serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap()
    }

    fn failed_pod(container: &str, exit_code: i32, reason: &str) -> PodView {
        let state = json!({"terminated": {"exitCode": exit_code, "reason": reason, "message": "output"}});
        pod_with(json!({"phase": "Failed", "containerStatuses": [{"name": container, "state": state}]}))
    }

    fn end_cause(pod: &PodView) -> Option<EndCause> {
        PodEnd::of(pod).unwrap().to_error().end_cause()
    }

    #[test]
    fn a_pending_or_running_pod_has_not_ended() {
        for phase in ["Pending", "Running"] {
            let pod = pod_with(json!({"phase": phase}));
            assert!(PodEnd::of(&pod).is_none() && start_error(&pod).is_none());
        }
    }

    #[test]
    fn the_agents_exit_tells_why_the_sandbox_ended() {
        let end = |code, reason| PodEnd::of(&failed_pod(SANDBOX_CONTAINER, code, reason)).unwrap();
        assert!(matches!(end(EXIT_EXPIRED, "Error"), PodEnd::Ended(EndReason::Expired)));
        assert!(matches!(
            end(EXIT_OWNER_GONE, "Completed"),
            PodEnd::Ended(EndReason::OwnerGone)
        ));
        assert!(matches!(end(137, "OOMKilled"), PodEnd::Ended(EndReason::OutOfMemory)));
        assert!(matches!(end(1, "Error"), PodEnd::Ended(EndReason::Failed { .. })));
    }

    #[test]
    fn an_eviction_outranks_a_deletion_which_outranks_a_failure() {
        let mut pod = failed_pod(SANDBOX_CONTAINER, 137, "Error");
        pod.metadata.deletion_timestamp = Some("2026-01-01T00:00:00Z".into());
        assert!(matches!(PodEnd::of(&pod), Some(PodEnd::Ended(EndReason::TornDown))));
        pod.status.reason = "Evicted".into();
        assert_eq!(end_cause(&pod), Some(EndCause::Evicted));
    }

    #[test]
    fn a_failed_start_is_classified_by_container_and_exit_code() {
        for (container, exit_code, expected) in [
            (INSTALL_CONTAINER, EXIT_UPLOAD_INCOMPLETE, ErrorKind::Unreachable),
            (INSTALL_CONTAINER, EXIT_NETWORK_STILL_UP, ErrorKind::Unsupported),
            (INSTALL_CONTAINER, 1, ErrorKind::Gone),
            (SANDBOX_CONTAINER, EXIT_NETWORK_STILL_UP, ErrorKind::Gone),
        ] {
            let error = start_error(&failed_pod(container, exit_code, "Error")).unwrap();
            assert_eq!(error.kind(), expected, "{container} {exit_code}");
        }
    }

    #[test]
    fn a_node_that_rejects_the_pod_or_its_image_ends_the_start() {
        let rejected = pod_with(json!({"phase": "Failed", "reason": "OutOfmemory"}));
        assert_eq!(start_error(&rejected).unwrap().kind(), ErrorKind::Unschedulable);
        let state = json!({"waiting": {"reason": "ErrImagePull", "message": "not found"}});
        let waiting = pod_with(json!({"phase": "Pending", "initContainerStatuses": [{"state": state}]}));
        assert_eq!(start_error(&waiting).unwrap().kind(), ErrorKind::ImageNotFound);
    }
}
