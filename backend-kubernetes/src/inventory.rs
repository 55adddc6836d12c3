//! Finds sandkit's pods, to connect to, list or garbage-collect them.
//!
//! A pod is named `sandkit-RANDOM`, and its sandbox's id ends in `NAMESPACE-RANDOM`. So the id is all that
//! a client needs to find the pod.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, future};
use sandkit_core::driver::Opened;
use sandkit_core::{Filter, Result, SandboxId, SandboxInfo};
use sandkit_host::{AgentDriver, no_such_sandbox};

use crate::NAME;
use crate::api::Api;
use crate::names::{GROUP_LABEL, MANAGED_BY_LABEL, MANAGED_BY_VALUE, annotation, is_valid_label, is_valid_namespace};
use crate::pod_handle::PodHandle;
use crate::pod_status::PodEnd;
use crate::pod_view::PodView;
use crate::sandbox_pod::SandboxPod;

const POD_NAME_PREFIX: &str = "sandkit-";
/// How long `gc` leaves an overdue pod alone, because clients' clocks differ.
const EXPIRY_GRACE: Duration = Duration::from_secs(120);

pub(crate) fn new_pod_name() -> Result<String> {
    Ok(format!("{POD_NAME_PREFIX}{}", SandboxId::random(NAME)?.local()))
}

pub(crate) fn sandbox_id(api: &Api, pod_name: &str) -> Result<SandboxId> {
    let random_part = pod_name.trim_start_matches(POD_NAME_PREFIX);
    SandboxId::new(NAME, &format!("{}-{random_part}", api.namespace))
}

pub(crate) async fn connect(api: &Api, id: &SandboxId) -> Result<Opened> {
    let (namespace, random_part) = match id.local().rsplit_once('-') {
        Some((namespace, random_part)) if is_valid_namespace(namespace) => (namespace, random_part),
        _ => return Err(no_such_sandbox(id)),
    };
    let api = Api {
        client: api.client.clone(),
        namespace: namespace.into(),
    };
    let pod_name = format!("{POD_NAME_PREFIX}{random_part}");
    let pod = api.get(&pod_name).await?.ok_or_else(|| no_such_sandbox(id))?;
    if let Some(end) = PodEnd::of(&pod) {
        return Err(end.to_error());
    }
    let descriptor = pod.descriptor().ok_or_else(|| no_such_sandbox(id))??;
    let info = pod.sandbox_info(namespace, &descriptor);
    let sandbox_pod = SandboxPod::new(PodHandle::new(api, pod_name), descriptor.clone(), None);
    AgentDriver::open_existing(Arc::new(sandbox_pod), &descriptor, info)
}

/// Selects sandkit's pods by the filter's labels that are valid in Kubernetes.
pub(crate) fn label_selector(filter: &Filter) -> String {
    let mut selector = format!("{MANAGED_BY_LABEL}={MANAGED_BY_VALUE}");
    for (key, value) in filter.labels() {
        if is_valid_label(key, value) {
            selector += &format!(",{key}={value}");
        }
    }
    if let Some(group) = filter.get_group().filter(|group| is_valid_label(GROUP_LABEL, group)) {
        selector += &format!(",{GROUP_LABEL}={group}");
    }
    selector
}

/// Lists the live sandboxes. A pod with an unreadable descriptor is skipped, so that it cannot fail the whole list.
pub(crate) fn list(api: &Api, filter: &Filter) -> impl Stream<Item = Result<SandboxInfo>> + use<> {
    let namespace = api.namespace.clone();
    api.list(label_selector(filter)).try_filter_map(move |pod| {
        future::ok(match pod.descriptor() {
            Some(Ok(descriptor)) if PodEnd::of(&pod).is_none() => Some(pod.sandbox_info(&namespace, &descriptor)),
            _ => None,
        })
    })
}

/// A running agent ends by itself, so a pod is abandoned only if it has ended, never started, or failed to end.
fn is_abandoned(pod: &PodView) -> bool {
    let expiry = pod.time_annotation(annotation::EXPIRES_AT);
    let Some(deadline) = expiry.or(pod.time_annotation(annotation::START_DEADLINE)) else {
        // The pod has sandkit's label, but sandkit did not create it.
        return false;
    };
    let is_overdue = deadline.elapsed().is_ok_and(|elapsed| elapsed > EXPIRY_GRACE);
    pod.metadata.deletion_timestamp.is_none() && (is_overdue || PodEnd::of(pod).is_some())
}

/// Deletes the abandoned pods, and returns their sandbox ids.
pub(crate) async fn gc(api: &Api) -> Result<Vec<SandboxId>> {
    let pods: Vec<_> = api.list(label_selector(&Filter::all())).try_collect().await?;
    let mut removed = Vec::new();
    for pod in pods {
        let name = &pod.metadata.name;
        if is_abandoned(&pod) && api.delete(name).await? {
            tracing::debug!(pod = %name, "deleted an abandoned pod");
            removed.push(sandbox_id(api, name)?);
        }
    }
    Ok(removed)
}
