//! Reads from a pod why it has ended, or why it will not start.

use sandkit_core::{EndCause, Error, ErrorKind};
use sandkit_host::gone;
use sandkit_protocol::boot::{EXPIRED, OWNER_GONE};
use sandkit_protocol::plan::Ending;

use crate::api::printable;
use crate::view::{ContainerStatus, Detail, PodView, SANDBOX};

/// How a sandbox ended.
#[derive(Clone)]
pub(crate) enum Fate {
    Ended(Ending),
    Evicted(String),
    /// Its pod is no longer there to ask.
    Unknown,
}

impl Fate {
    /// `None` while it lives, or may yet start.
    pub(crate) fn of(pod: Option<&PodView>) -> Option<Self> {
        let Some(pod) = pod else { return Some(Self::Unknown) };
        let (status, is_deleted) = (&pod.status, pod.metadata.deletion_timestamp.is_some());
        let (end, is_over) = (
            pod.end_of(SANDBOX),
            matches!(status.phase.as_str(), "Failed" | "Succeeded"),
        );
        if !is_deleted && !is_over && end.is_none() {
            return None;
        }
        let disruption = pod
            .condition("DisruptionTarget", "True")
            .map(|condition| &condition.message);
        if let Some(said) = (status.reason == "Evicted").then_some(&status.message).or(disruption) {
            return Some(Self::Evicted(printable(said)));
        }
        let failed = |container: &ContainerStatus| {
            let end = container.state.terminated.as_ref().filter(|end| end.exit_code != 0)?;
            Some(if end.reason == "OOMKilled" {
                Ending::OutOfMemory
            } else {
                failure(&container.name, end)
            })
        };
        Some(Self::Ended(match end.map(|end| end.exit_code) {
            Some(EXPIRED) => Ending::Expired,
            _ if is_deleted => Ending::TornDown,
            _ if status.reason == "DeadlineExceeded" => Ending::Expired,
            Some(OWNER_GONE) => Ending::OwnerGone,
            _ => pod.containers().find_map(failed).unwrap_or_else(|| Ending::Failed {
                report: format!("the pod has ended: {} {}", status.reason, printable(&status.message)),
            }),
        }))
    }

    pub(crate) fn error(&self) -> Error {
        match self {
            Self::Ended(ending) => gone(Some(ending)),
            Self::Evicted(said) => Error::new(ErrorKind::Gone, format!("the sandbox's pod was evicted: {said}"))
                .with_end_cause(EndCause::Evicted),
            Self::Unknown => Error::new(ErrorKind::Gone, "the sandbox has ended, and its pod has been deleted"),
        }
    }
}

fn failure(container: &str, end: &Detail) -> Ending {
    let said = printable(&end.message);
    Ending::Failed {
        report: format!("the container {container} ended with code {}: {said}", end.exit_code),
    }
}

/// Why a pod that is starting will never be a sandbox.
pub(crate) fn obstacle(pod: &PodView) -> Option<Error> {
    let status = &pod.status;
    // The node turned down what the scheduler gave it.
    if status.reason.starts_with("OutOf")
        || matches!(status.reason.as_str(), "NodeAffinity" | "UnexpectedAdmissionError")
    {
        return Some(unschedulable(&status.message));
    }
    let ended = Fate::of(Some(pod)).map(|fate| match fate {
        Fate::Ended(Ending::Failed { report }) if report.contains("cannot take") => Error::new(
            ErrorKind::Unsupported,
            format!("the network `none` cannot be enforced: {report}"),
        )
        .with_fix("set `network=policy` if a NetworkPolicy is in force, or `network=cluster`"),
        Fate::Ended(Ending::Failed { report }) if report.contains("did not arrive") => {
            Error::new(ErrorKind::Unreachable, report)
        }
        fate => fate.error(),
    });
    ended.or_else(|| pod.containers().find_map(stuck))
}

pub(crate) fn unschedulable(said: &str) -> Error {
    Error::new(
        ErrorKind::Unschedulable,
        format!("no node took the pod: {}", printable(said)),
    )
    .with_retry_safe(true)
    .with_fix("ask for less, check `node_selector` and `tolerations`, or raise `schedule_timeout`")
}

fn stuck(container: &ContainerStatus) -> Option<Error> {
    let Detail { reason, message, .. } = container.state.waiting.as_ref()?;
    let error = |kind| {
        let (image, said) = (&container.image, printable(message));
        Error::new(
            kind,
            format!("the node cannot run the image `{image}` ({reason}): {said}"),
        )
    };
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.to_lowercase().contains(phrase));
    let is_pull = matches!(
        reason.as_str(),
        "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable"
    );
    Some(match reason.as_str() {
        _ if is_pull && says(&["too many requests", "toomanyrequests"]) => {
            error(ErrorKind::RateLimited).with_retry_safe(true)
        }
        _ if is_pull && says(&["unauthorized", "forbidden", "denied", "authorization failed"]) => {
            error(ErrorKind::Unauthorized).with_fix("check the image's name, and set `pull_secrets`")
        }
        reason
            if is_pull && says(&["not found", "manifest unknown"])
                || matches!(reason, "ErrImageNeverPull" | "InvalidImageName") =>
        {
            error(ErrorKind::ImageNotFound).with_fix("check the image's name and tag")
        }
        _ if is_pull && says(&["no such host", "connection refused", "network is unreachable", "x509"]) => {
            error(ErrorKind::Unreachable)
                .with_fix("name an image, and an `init_image`, in a registry that the nodes reach and trust")
        }
        "CreateContainerConfigError" => error(ErrorKind::InvalidInput).with_fix("check `pod_template`"),
        "CreateContainerError" if says(&["no users found", "unable to find user"]) => {
            error(ErrorKind::InvalidImage).with_fix("set `user`")
        }
        // The kubelet tries again.
        _ => return None,
    })
}
