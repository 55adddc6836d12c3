//! The keys of Harbor's `task.toml` that bear on a run of the reference solution.
//!
//! The other keys describe the task to an agent or a reader, or say which files to keep afterwards.

use std::collections::BTreeMap;

use sandkit_core::Result;
use sandkit_core::internal::escaped;
use serde::Deserialize;
use toml::Value;

use crate::invalid_input;
use crate::tasks::folder::definition::unsupported;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub(super) environment: EnvironmentSettings,
    pub(super) agent: PhaseSettings,
    pub(super) solution: PhaseSettings,
    pub(super) verifier: PhaseSettings,
    steps: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct EnvironmentSettings {
    pub(super) build_timeout_sec: Option<f64>,
    pub(super) docker_image: Option<String>,
    pub(super) cpus: Option<f64>,
    pub(super) memory_mb: Option<u64>,
    /// The older form of `memory_mb`, such as `2G`.
    pub(super) memory: Option<String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) workdir: Option<String>,
    pub(super) healthcheck: Option<HealthSettings>,
    network_mode: Option<NetworkMode>,
    pub(super) allowed_hosts: Vec<String>,
    /// The older form of `network_mode`.
    allow_internet: Option<bool>,
    os: Option<String>,
    gpus: u32,
    tpu: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PhaseSettings {
    pub(super) timeout_sec: Option<f64>,
    pub(super) user: Option<User>,
    pub(super) env: BTreeMap<String, String>,
    network_mode: Option<NetworkMode>,
    environment_mode: Option<String>,
    environment: Option<Value>,
    collect: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum NetworkMode {
    NoNetwork,
    Public,
    Allowlist,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a user's name or id")]
pub(super) enum User {
    Name(String),
    Id(u32),
}

#[derive(Deserialize)]
pub(super) struct HealthSettings {
    pub(super) command: String,
    pub(super) interval_sec: Option<f64>,
    pub(super) timeout_sec: Option<f64>,
    #[serde(default)]
    pub(super) start_period_sec: f64,
    pub(super) retries: Option<u32>,
}

impl Settings {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let settings: Self = toml::from_str(text).map_err(|cause| {
            let line = cause.span().map_or(1, |span| {
                text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1
            });
            invalid_input(format!("line {line}: {}", escaped(cause.message())))
        })?;
        settings.refuse_unsupported_keys()?;
        Ok(settings)
    }

    fn refuse_unsupported_keys(&self) -> Result<()> {
        let Self {
            environment,
            agent,
            verifier,
            ..
        } = self;
        let has_own_network = |phase: &PhaseSettings| match phase.network_mode {
            Some(mode) => mode == NetworkMode::Allowlist || mode != environment.network_mode(),
            None => false,
        };
        let is_verifier_apart =
            verifier.environment.is_some() || verifier.environment_mode.as_deref() == Some("separate");
        let features = [
            (!self.steps.is_empty(), "a task of several `steps`"),
            (environment.gpus > 0, "`environment.gpus`"),
            (environment.tpu.is_some(), "`environment.tpu`"),
            (
                environment
                    .os
                    .as_ref()
                    .is_some_and(|os| !os.eq_ignore_ascii_case("linux")),
                "an `environment.os` other than linux",
            ),
            (is_verifier_apart, "a verifier with a separate `environment`"),
            (!verifier.collect.is_empty(), "`verifier.collect`"),
            (
                has_own_network(agent) || has_own_network(verifier),
                "a `network_mode` for only the agent or the verifier",
            ),
        ];
        match features.into_iter().find(|(is_used, _)| *is_used) {
            Some((_, feature)) => Err(unsupported(feature)),
            None => Ok(()),
        }
    }
}

impl EnvironmentSettings {
    pub(super) fn network_mode(&self) -> NetworkMode {
        match (self.network_mode, self.allow_internet) {
            (Some(mode), _) => mode,
            (None, Some(false)) => NetworkMode::NoNetwork,
            (None, _) => NetworkMode::Public,
        }
    }
}

impl User {
    pub(super) fn to_name(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Id(id) => id.to_string(),
        }
    }
}
