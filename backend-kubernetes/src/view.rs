//! The parts of a pod that sandkit reads, and what it keeps there.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Limits, Result, SandboxInfo};
use sandkit_host::Record;
use serde::Deserialize;
use serde_json::Value;

/// The container that is the sandbox.
pub(crate) const SANDBOX: &str = "sandbox";
/// The init container that receives the agent.
pub(crate) const INSTALL: &str = "sandkit-install";
/// The init container that tells the image's user and work folder.
pub(crate) const DESCRIBE: &str = "sandkit-describe";

pub(crate) const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "sandkit");
/// The label that says what keeps it off the network.
pub(crate) const SEAL: &str = "sandkit/network";

/// Annotations. The record is there once the sandbox is ready, and times are milliseconds since 1970.
pub(crate) mod note {
    pub(crate) const RECORD: &str = "sandkit/record";
    pub(crate) const START_BY: &str = "sandkit/start-by";
    pub(crate) const EXPIRES_AT: &str = "sandkit/expires-at";
    pub(crate) const CEILING: &str = "sandkit/ceiling";
    pub(crate) const PAUSED: &str = "sandkit/paused";
    pub(crate) const NETWORK: &str = "sandkit/allowed";
}

#[derive(Clone, Deserialize)]
pub(crate) struct PodView {
    pub(crate) metadata: Metadata,
    #[serde(default)]
    pub(crate) spec: PodSpec,
    #[serde(default)]
    pub(crate) status: Status,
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
    containers: Vec<Container>,
    volumes: Vec<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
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
pub(crate) struct Status {
    pub(crate) phase: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    conditions: Vec<Condition>,
    pub(crate) init_container_statuses: Vec<ContainerStatus>,
    pub(crate) container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Condition {
    r#type: String,
    status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContainerStatus {
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) state: State,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    pub(crate) waiting: Option<Detail>,
    pub(crate) running: Option<Detail>,
    pub(crate) terminated: Option<Detail>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Detail {
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) exit_code: i32,
}

impl PodView {
    pub(crate) fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses)
    }

    pub(crate) fn is_running(&self, name: &str) -> bool {
        self.containers()
            .any(|container| container.name == name && container.state.running.is_some())
    }

    pub(crate) fn end_of(&self, name: &str) -> Option<&Detail> {
        self.containers()
            .find(|container| container.name == name)?
            .state
            .terminated
            .as_ref()
    }

    pub(crate) fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind && condition.status == status)
    }

    fn sandbox(&self) -> Option<&Container> {
        self.spec.containers.iter().find(|container| container.name == SANDBOX)
    }

    /// What admission has added that would open the sandbox.
    pub(crate) fn loosening(&self) -> Option<&'static str> {
        let (spec, sandbox) = (&self.spec, self.sandbox()?);
        let is_token = |volume: &&Value| {
            volume["projected"]["sources"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|source| source["serviceAccountToken"].is_object())
        };
        let is_mounted = |volume: &Value| {
            sandbox
                .volume_mounts
                .iter()
                .any(|mount| mount["name"] == volume["name"])
        };
        let gifts = [
            (
                spec.host_network || spec.host_pid || spec.host_ipc,
                "a namespace of its node",
            ),
            (spec.share_process_namespace, "shared processes"),
            (sandbox.security_context["privileged"] == true, "privileges"),
            (
                spec.volumes.iter().filter(is_token).any(is_mounted),
                "a service-account token",
            ),
        ];
        gifts.into_iter().find_map(|(is_given, gift)| is_given.then_some(gift))
    }

    fn note(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub(crate) fn time(&self, key: &str) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.note(key)?.parse().ok()?))
    }

    pub(crate) fn record(&self) -> Option<Result<Record>> {
        self.note(note::RECORD).map(Record::decode)
    }

    pub(crate) fn info(&self, namespace: &str, record: &Record) -> SandboxInfo {
        let expires_at = self.time(note::EXPIRES_AT).unwrap_or(UNIX_EPOCH);
        let mut info = record.info(expires_at, self.note(note::PAUSED).is_some(), self.note(note::NETWORK));
        let facts = [
            ("pod", Some(format!("{namespace}/{}", self.metadata.name))),
            ("node", self.spec.node_name.clone()),
            ("runtime_class", self.spec.runtime_class_name.clone()),
            ("network", self.metadata.labels.get(SEAL).cloned()),
        ];
        info.details = facts
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        info
    }

    /// What the template or a LimitRange set, where `asked` is silent.
    #[allow(clippy::cast_possible_truncation, reason = "it saturates")]
    pub(crate) fn limits_beyond(&self, asked: Limits) -> Limits {
        let limit = |resource: &str| quantity(self.sandbox()?.resources.limits.get(resource)?);
        let size = |resource| limit(resource).map(|bytes| ByteSize::bytes(bytes as u64));
        let mut limits = Limits::default();
        limits.memory = size("memory").filter(|_| asked.memory.is_none());
        limits.cpus = limit("cpu").filter(|_| asked.cpus.is_none());
        limits.disk = size("ephemeral-storage");
        limits
    }
}

pub(crate) fn millis(time: SystemTime) -> String {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis()
        .to_string()
}

fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (value, suffix) = (number.parse::<f64>().ok()?, &text[number.len()..]);
    let power = |suffixes: [&'static str; 6]| suffixes.into_iter().zip(1..).find(|(known, _)| *known == suffix);
    match suffix {
        "" => Some(value),
        "m" => Some(value / 1000.0),
        _ => (power(["k", "M", "G", "T", "P", "E"]).map(|(_, power)| value * 1000_f64.powi(power)))
            .or_else(|| power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|(_, power)| value * 1024_f64.powi(power))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        let read = ["2", "250m", "1k", "3Mi", "1e3", "1Xi", ""].map(quantity);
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
        let info = pod.info("ci", &pod.record().unwrap().unwrap());
        assert_eq!(
            (&*info.image, &*info.env["A"], info.detached, info.paused),
            ("debian:test", "1", true, true)
        );
        assert_eq!(info.network, sandkit_core::Network::allow(["example.com"]));
        assert!(info.created_at < info.expires_at && Some(info.expires_at) < pod.time(note::CEILING));
    }
}
