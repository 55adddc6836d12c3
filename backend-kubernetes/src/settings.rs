//! Parses the backend's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::Result;
use sandkit_core::driver::Settings;
use sandkit_core::internal::blocking;
use sandkit_core::internal::settings::{invalid, lease, max_lifetime, setting};
use serde_json::{Value, json};

use crate::template;

pub(crate) const KEYS: &[&str] = &[
    "kubeconfig",
    "context",
    "namespace",
    "runtime_class",
    "node_selector",
    "tolerations",
    "pull_secrets",
    "pod_template",
    "init_image",
    "network",
    "lease",
    "max_lifetime",
    "schedule_timeout",
    "start_timeout",
    "agent",
];

const HOUR_SECONDS: u64 = 3600;

/// What keeps a sandbox off its pod's network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NetworkMode {
    /// An init container takes the pod's network interfaces down.
    InterfacesDown,
    /// The operator vouches that a NetworkPolicy blocks the pod's traffic.
    NetworkPolicy,
    /// Nothing: the sandbox has the cluster's network.
    Open,
}

impl NetworkMode {
    /// The value of the `network` setting and of the pod's label.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::InterfacesDown => "down",
            Self::NetworkPolicy => "policy",
            Self::Open => "cluster",
        }
    }

    fn parse(name: &str) -> Result<Self> {
        [Self::InterfacesDown, Self::NetworkPolicy, Self::Open]
            .into_iter()
            .find(|mode| mode.name() == name)
            .ok_or_else(|| invalid(format!("`network` cannot be `{name}`"), "use down, policy or cluster"))
    }
}

/// The settings that shape each pod. Those that find the cluster are read in [`crate::client`].
pub(crate) struct Config {
    pub(crate) runtime_class: Option<String>,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Value>,
    pub(crate) pull_secrets: Vec<String>,
    pub(crate) template: Value,
    /// The image of the install container, which needs a shell.
    pub(crate) init_image: String,
    pub(crate) network_mode: NetworkMode,
    /// How long a sandbox outlives its owner's last renewal.
    pub(crate) lease: Duration,
    pub(crate) max_lifetime: Duration,
    pub(crate) schedule_timeout: Duration,
    /// Whether a pod for which a node is being added may wait past `schedule_timeout`. A timeout that the user set holds.
    pub(crate) waits_for_autoscaler: bool,
    pub(crate) start_timeout: Duration,
}

impl Config {
    pub(crate) async fn read(settings: &Settings) -> Result<Self> {
        let network_mode = NetworkMode::parse(settings.get("network").unwrap_or("down"))?;
        let template_path = settings.get("pod_template").map(str::to_owned);
        let read_template = move || match template_path {
            Some(path) => template::read(&path),
            None => Ok(json!({})),
        };
        Ok(Self {
            runtime_class: settings.get("runtime_class").map(Into::into),
            node_selector: setting(settings, "node_selector").pairs("LABEL=VALUE")?,
            tolerations: setting(settings, "tolerations")
                .list()
                .map(toleration_for)
                .collect::<Result<_>>()?,
            pull_secrets: setting(settings, "pull_secrets").list().map(Into::into).collect(),
            template: blocking(read_template).await?,
            init_image: settings.get("init_image").unwrap_or("busybox:stable").into(),
            network_mode,
            lease: lease(settings)?,
            max_lifetime: max_lifetime(settings, 24 * HOUR_SECONDS)?,
            schedule_timeout: setting(settings, "schedule_timeout").duration(60, 1..=HOUR_SECONDS)?,
            waits_for_autoscaler: settings.get("schedule_timeout").is_none(),
            start_timeout: setting(settings, "start_timeout").duration(600, 1..=HOUR_SECONDS)?,
        })
    }
}

/// Builds the toleration for a taint written as `kubectl taint` takes it: `KEY[=VALUE][:EFFECT]`.
fn toleration_for(taint: &str) -> Result<Value> {
    let (pair, effect) = taint.split_once(':').unwrap_or((taint, ""));
    let (key, value) = match pair.split_once('=') {
        Some((key, value)) => (key, Some(value)),
        None => (pair, None),
    };
    if key.is_empty() || !["", "NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect) {
        return Err(invalid(
            format!("`{taint}` is not a taint"),
            "write tolerations=KEY=VALUE:NoSchedule,KEY",
        ));
    }
    let operator = if value.is_some() { "Equal" } else { "Exists" };
    Ok(json!({"key": key, "value": value, "effect": effect, "operator": operator}))
}
