//! Converts between an image's JSON configuration and the contract's [`ImageConfig`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandkit_core::{HealthCheck, HealthTest, ImageConfig};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::Config;

/// The label in which a Docker engine keeps the path from which sandkit loaded an image.
pub const SOURCE_LABEL: &str = "sandkit.source";

/// A health check as Docker writes it. Times are in nanoseconds, and zero means the default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HealthFields {
    test: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    interval: u64,
    #[serde(skip_serializing_if = "is_zero")]
    timeout: u64,
    #[serde(skip_serializing_if = "is_zero")]
    start_period: u64,
    #[serde(skip_serializing_if = "is_zero")]
    start_interval: u64,
    #[serde(skip_serializing_if = "is_zero")]
    retries: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl From<HealthFields> for HealthCheck {
    fn from(fields: HealthFields) -> Self {
        let duration = |nanos| (nanos > 0).then(|| Duration::from_nanos(nanos));
        let mut check = Self::default();
        check.test = match fields.test.split_first() {
            Some((kind, argv)) if kind == "CMD" => HealthTest::Program(argv.to_vec()),
            Some((kind, words)) if kind == "CMD-SHELL" => HealthTest::ShellLine(words.join(" ")),
            _ => HealthTest::Disabled,
        };
        check.interval = duration(fields.interval);
        check.timeout = duration(fields.timeout);
        check.start_period = duration(fields.start_period);
        check.start_interval = duration(fields.start_interval);
        check.retries = u32::try_from(fields.retries).ok().filter(|retries| *retries > 0);
        check
    }
}

impl From<HealthCheck> for HealthFields {
    fn from(check: HealthCheck) -> Self {
        let nanos = |time: Option<Duration>| time.map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        Self {
            test: match check.test {
                HealthTest::Program(argv) => std::iter::once("CMD".into()).chain(argv).collect(),
                HealthTest::ShellLine(line) => vec!["CMD-SHELL".into(), line],
                _ => vec!["NONE".into()],
            },
            interval: nanos(check.interval),
            timeout: nanos(check.timeout),
            start_period: nanos(check.start_period),
            start_interval: nanos(check.start_interval),
            retries: check.retries.unwrap_or(0).into(),
        }
    }
}

impl Config {
    /// A field that is missing, null or of another type counts as not set.
    fn field<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        let value = self.other.get(name);
        value.and_then(|value| T::deserialize(value).ok()).unwrap_or_default()
    }

    /// The image's labels, without the one that sandkit adds in an engine.
    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        let mut labels: BTreeMap<String, String> = self.field("Labels");
        labels.remove(SOURCE_LABEL);
        labels
    }
}

impl From<Config> for ImageConfig {
    fn from(json: Config) -> Self {
        let mut config = Self::default();
        config.entrypoint = json.field("Entrypoint");
        config.command = json.field("Cmd");
        config.health_check = json.field::<Option<HealthFields>>("Healthcheck").map(HealthCheck::from);
        config.shell = json.field("Shell");
        config.labels = json.labels();
        config.exposed_ports = json
            .field::<BTreeMap<String, Value>>("ExposedPorts")
            .into_keys()
            .collect();
        config.stop_signal = json.field("StopSignal");
        config.on_build = json.field("OnBuild");
        let variables = json.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        config.env = variables.map(|(name, value)| (name.into(), value.into())).collect();
        config.user = json.user.unwrap_or_default();
        config.workdir = json.working_dir.unwrap_or_default();
        config.volumes = json.volumes.unwrap_or_default().into_keys().collect();
        config
    }
}

impl From<ImageConfig> for Config {
    fn from(config: ImageConfig) -> Self {
        let as_keys = |names: BTreeSet<String>| BTreeMap::from_iter(names.into_iter().map(|name| (name, json!({}))));
        let other = [
            ("Entrypoint", json!(config.entrypoint)),
            ("Cmd", json!(config.command)),
            ("Healthcheck", json!(config.health_check.map(HealthFields::from))),
            ("Shell", json!(config.shell)),
            ("Labels", json!(config.labels)),
            ("ExposedPorts", json!(as_keys(config.exposed_ports))),
            ("StopSignal", json!(config.stop_signal)),
            ("OnBuild", json!(config.on_build)),
        ];
        let empty_values = [json!(null), json!(""), json!([]), json!({})];
        let set_fields = other.into_iter().filter(|(_, value)| !empty_values.contains(value));
        Self {
            env: Some(
                config
                    .env
                    .iter()
                    .map(|(name, value)| format!("{name}={value}"))
                    .collect(),
            ),
            user: Some(config.user),
            working_dir: Some(config.workdir),
            volumes: (!config.volumes.is_empty()).then(|| as_keys(config.volumes)),
            other: set_fields.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_survives_both_conversions() {
        let written = json!({
            "Env": ["A=1=2"], "User": "app", "WorkingDir": "/w", "Volumes": {"/data": {}},
            "Entrypoint": ["run"], "Cmd": ["-v"], "Shell": ["bash", "-c"], "Labels": {"a": "b"},
            "ExposedPorts": {"80/tcp": {}}, "StopSignal": "SIGINT", "OnBuild": ["RUN x"],
            "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 5, "Retries": 2},
        });
        let config = ImageConfig::from(Config::deserialize(&written).unwrap());
        assert_eq!(json!(Config::from(config)), written);
    }
}
