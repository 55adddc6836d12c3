//! The parts of a pod that sandkit reads, and the sandbox's descriptor and state in its annotations.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Limits, Result, SandboxInfo};
use sandkit_host::SandboxDescriptor;
use serde::Deserialize;
use serde_json::Value;

use crate::names::{NETWORK_MODE_LABEL, SANDBOX_CONTAINER, annotation, decode_time};

/// A pod as the API server reports it, with only the fields that sandkit reads.
#[derive(Clone, Deserialize)]
pub(crate) struct PodView {
    pub(crate) metadata: Metadata,
    #[serde(default)]
    pub(crate) spec: PodSpec,
    #[serde(default)]
    pub(crate) status: PodStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) name: String,
    pub(crate) resource_version: String,
    pub(crate) deletion_timestamp: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub(crate) node_name: Option<String>,
    runtime_class_name: Option<String>,
    host_network: bool,
    #[serde(rename = "hostPID")]
    host_pid: bool,
    #[serde(rename = "hostIPC")]
    host_ipc: bool,
    share_process_namespace: bool,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: String,
    resources: Resources,
    security_context: Value,
    volume_mounts: Vec<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    pub(crate) phase: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Condition {
    r#type: String,
    status: String,
    pub(crate) message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContainerStatus {
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) state: ContainerState,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContainerState {
    pub(crate) waiting: Option<StateDetails>,
    pub(crate) running: Option<StateDetails>,
    pub(crate) terminated: Option<StateDetails>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StateDetails {
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) exit_code: i32,
}

impl PodView {
    /// The statuses of all containers, init containers first.
    pub(crate) fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses)
    }

    pub(crate) fn is_running(&self, container: &str) -> bool {
        self.container_statuses()
            .any(|status| status.name == container && status.state.running.is_some())
    }

    /// Whether the kubelet has nothing to run before `container`, and so is starting it or has started it.
    pub(crate) fn is_next_to_start(&self, container: &str) -> bool {
        let mut earlier = self
            .spec
            .init_containers
            .iter()
            .take_while(|init| init.name != container);
        // A sidecar is an init container that keeps running.
        let is_done = |init: &Container| match init.restart_policy.as_str() {
            "Always" => self.is_running(&init.name),
            _ => self.termination(&init.name).is_some(),
        };
        self.spec.node_name.is_some() && earlier.all(is_done)
    }

    /// How `container` ended, if it has.
    pub(crate) fn termination(&self, container: &str) -> Option<&StateDetails> {
        let status = self.container_statuses().find(|status| status.name == container)?;
        status.state.terminated.as_ref()
    }

    /// The name and final state of the first container that exited with a code other than 0.
    pub(crate) fn first_failed_container(&self) -> Option<(&str, &StateDetails)> {
        self.container_statuses()
            .filter_map(|status| Some((status.name.as_str(), status.state.terminated.as_ref()?)))
            .find(|(_, state)| state.exit_code != 0)
    }

    pub(crate) fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind && condition.status == status)
    }

    fn sandbox_container(&self) -> Option<&Container> {
        self.spec
            .containers
            .iter()
            .find(|container| container.name == SANDBOX_CONTAINER)
    }

    /// Names something that would break the sandbox's isolation, if a webhook or the template gave it to the pod.
    pub(crate) fn isolation_breach(&self) -> Option<&'static str> {
        let spec = &self.spec;
        let sandbox = self.sandbox_container()?;
        let is_mounted = |volume: &Value| {
            sandbox
                .volume_mounts
                .iter()
                .any(|mount| mount["name"] == volume["name"])
        };
        if spec.host_network || spec.host_pid || spec.host_ipc {
            Some("a namespace of its node")
        } else if spec.share_process_namespace {
            Some("shared processes")
        } else if sandbox.security_context["privileged"] == true {
            Some("privileges")
        } else if spec
            .volumes
            .iter()
            .any(|volume| holds_token(volume) && is_mounted(volume))
        {
            Some("a service-account token")
        } else {
            None
        }
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub(crate) fn time_annotation(&self, key: &str) -> Option<SystemTime> {
        decode_time(self.annotation(key)?)
    }

    /// Returns `None` until the sandbox is ready.
    pub(crate) fn descriptor(&self) -> Option<Result<SandboxDescriptor>> {
        self.annotation(annotation::DESCRIPTOR).map(SandboxDescriptor::decode)
    }

    /// Combines `descriptor` with the annotations that change during the sandbox's life.
    pub(crate) fn sandbox_info(&self, namespace: &str, descriptor: &SandboxDescriptor) -> SandboxInfo {
        let expires_at = self.time_annotation(annotation::EXPIRES_AT).unwrap_or(UNIX_EPOCH);
        let is_paused = self.annotation(annotation::PAUSED).is_some();
        let mut info = descriptor.info(expires_at, is_paused, self.annotation(annotation::NETWORK));
        let details = [
            ("pod", Some(format!("{namespace}/{}", self.metadata.name))),
            ("node", self.spec.node_name.clone()),
            ("runtime_class", self.spec.runtime_class_name.clone()),
            ("network", self.metadata.labels.get(NETWORK_MODE_LABEL).cloned()),
        ];
        info.details = details
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        info
    }

    pub(crate) fn has_memory_limit(&self) -> bool {
        self.resource_limit("memory").is_some()
    }

    /// The limits that the template or a LimitRange set, leaving out those that the user `requested`.
    #[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
    pub(crate) fn default_limits(&self, requested: Limits) -> Limits {
        let size_limit = |resource| self.resource_limit(resource).map(|bytes| ByteSize::bytes(bytes as u64));
        let mut limits = Limits::default();
        if requested.memory.is_none() {
            limits.memory = size_limit("memory");
        }
        if requested.cpus.is_none() {
            limits.cpus = self.resource_limit("cpu");
        }
        limits.disk = size_limit("ephemeral-storage");
        limits
    }

    fn resource_limit(&self, resource: &str) -> Option<f64> {
        parse_quantity(self.sandbox_container()?.resources.limits.get(resource)?)
    }
}

/// Whether a volume projects a service-account token.
fn holds_token(volume: &Value) -> bool {
    let mut sources = volume["projected"]["sources"].as_array().into_iter().flatten();
    sources.any(|source| source["serviceAccountToken"].is_object())
}

/// Parses a Kubernetes quantity, such as `250m` or `3Mi`.
fn parse_quantity(text: &str) -> Option<f64> {
    const DECIMAL_SUFFIXES: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];
    const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let number = text.trim_end_matches(char::is_alphabetic);
    let suffix = &text[number.len()..];
    let value: f64 = number.parse().ok()?;
    if suffix == "m" {
        return Some(value / 1000.0);
    }
    for (base, suffixes) in [(1000_f64, DECIMAL_SUFFIXES), (1024_f64, BINARY_SUFFIXES)] {
        if let Some((exponent, _)) = (0..).zip(suffixes).find(|(_, known)| *known == suffix) {
            return Some(value * base.powi(exponent));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        let read = ["2", "250m", "1k", "3Mi", "1e3", "1Xi", ""].map(parse_quantity);
        assert_eq!(
            read,
            [
                Some(2.0),
                Some(0.25),
                Some(1e3),
                Some(3_145_728.0),
                Some(1e3),
                None,
                None
            ]
        );
    }

    #[test]
    fn a_pod_of_version_1_opens() {
        let pod: PodView = serde_json::from_str(include_str!("../tests/pod-v1.json")).unwrap();
        let info = pod.sandbox_info("ci", &pod.descriptor().unwrap().unwrap());
        assert_eq!(
            (&*info.image, &*info.env["A"], info.detached, info.paused),
            ("debian:test", "1", true, true)
        );
        assert_eq!(info.network, sandkit_core::Network::allow(["example.com"]));
        assert!(
            info.created_at < info.expires_at
                && Some(info.expires_at) < pod.time_annotation(annotation::MAX_EXPIRES_AT)
        );
    }

    #[test]
    fn a_token_is_forbidden_only_if_the_sandbox_mounts_it() {
        let grant_with = |mounted_volume: &str| {
            let spec = serde_json::json!({
                "volumes": [{"name": "token", "projected": {"sources": [{"serviceAccountToken": {}}]}}],
                "containers": [{"name": SANDBOX_CONTAINER, "volumeMounts": [{"name": mounted_volume}]}],
            });
            let pod: PodView = serde_json::from_value(serde_json::json!({"metadata": {}, "spec": spec})).unwrap();
            pod.isolation_breach()
        };
        assert_eq!(grant_with("token"), Some("a service-account token"));
        assert_eq!(grant_with("other"), None);
    }
}
