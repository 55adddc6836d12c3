//! The backend's settings.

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

const HOUR: u64 = 3600;

/// What keeps a sandbox off its pod's network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Seal {
    /// Its interfaces are down.
    Down,
    /// The operator vouches for a NetworkPolicy.
    Policy,
    /// Nothing does.
    Cluster,
}

impl Seal {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Policy => "policy",
            Self::Cluster => "cluster",
        }
    }
}

pub(crate) struct Config {
    pub(crate) runtime_class: Option<String>,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Value>,
    pub(crate) pull_secrets: Vec<String>,
    pub(crate) template: Value,
    pub(crate) init_image: String,
    pub(crate) seal: Seal,
    pub(crate) lease: Duration,
    pub(crate) max_lifetime: Duration,
    pub(crate) schedule_timeout: Duration,
    pub(crate) start_timeout: Duration,
}

impl Config {
    pub(crate) async fn read(settings: &Settings) -> Result<Self> {
        let seal = settings.get("network").unwrap_or("down");
        let seal = [Seal::Down, Seal::Policy, Seal::Cluster]
            .into_iter()
            .find(|known| known.name() == seal)
            .ok_or_else(|| invalid(format!("`network` cannot be `{seal}`"), "use down, policy or cluster"))?;
        let file = settings.get("pod_template").map(str::to_owned);
        Ok(Self {
            runtime_class: settings.get("runtime_class").map(Into::into),
            node_selector: setting(settings, "node_selector").pairs("LABEL=VALUE")?,
            tolerations: setting(settings, "tolerations")
                .list()
                .map(toleration)
                .collect::<Result<_>>()?,
            pull_secrets: setting(settings, "pull_secrets").list().map(Into::into).collect(),
            template: blocking(move || file.map_or_else(|| Ok(json!({})), |file| template::read(&file))).await?,
            init_image: settings.get("init_image").unwrap_or("busybox:stable").into(),
            seal,
            lease: lease(settings)?,
            max_lifetime: max_lifetime(settings, 24 * HOUR)?,
            schedule_timeout: setting(settings, "schedule_timeout").duration(60, 1..=HOUR)?,
            start_timeout: setting(settings, "start_timeout").duration(600, 1..=HOUR)?,
        })
    }
}

/// `KEY[=VALUE][:EFFECT]`, as `kubectl taint` writes a taint.
fn toleration(taint: &str) -> Result<Value> {
    let (pair, effect) = taint.split_once(':').unwrap_or((taint, ""));
    let (key, value) = pair
        .split_once('=')
        .map_or((pair, None), |(key, value)| (key, Some(value)));
    if key.is_empty() || !["", "NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect) {
        return Err(invalid(
            format!("`{taint}` is not a taint"),
            "write tolerations=KEY=VALUE:NoSchedule,KEY",
        ));
    }
    Ok(json!({"key": key, "value": value, "effect": effect, "operator": value.map_or("Exists", |_| "Equal")}))
}
