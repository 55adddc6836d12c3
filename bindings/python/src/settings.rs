//! Reads the keyword options of a spawn, a build or a project, which Python passes as a JSON object.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::pyfunction;
use sandkit::{Error, ErrorKind, Network, Result, Secret, SnapshotId, Spec, parse_duration};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::values::Raised;

/// What a restored snapshot, a migration and a fork all inherit.
const INHERITED_GRANTS: [&str; 2] = ["secrets", "allow_privilege_escalation"];

/// An error names the option that is wrong.
pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    from_value(serde_json::from_str(json).map_err(|cause| invalid(format!("an option is malformed: {cause}")))?)
}

fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| invalid(format!("`{}`: {}", error.path(), error.inner())))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The options that a spec file cannot have, or has in another form.
#[derive(Deserialize)]
struct SpecExtras {
    #[serde(default)]
    secrets: Vec<SecretSettings>,
    snapshot: Option<SnapshotId>,
    archive: Option<PathBuf>,
    #[serde(default)]
    detached: bool,
}

/// The spec of a spawn or a pool.
pub(crate) fn parse_spec(json: &str) -> Result<Spec> {
    let options: Map<String, Value> = parse(json)?;
    if options.contains_key("snapshot") {
        refuse_withdrawals(&options, &INHERITED_GRANTS)?;
    }
    spec_of(options)
}

/// What overrides the settings that a migration inherits.
pub(crate) fn parse_migration_spec(json: &str) -> Result<Spec> {
    let options = parse(json)?;
    refuse_withdrawals(&options, &INHERITED_GRANTS)?;
    spec_of(options)
}

/// What overrides the settings that a fork inherits.
pub(crate) fn parse_fork_spec(json: &str) -> Result<Spec> {
    let options = parse(json)?;
    refuse_withdrawals(&options, &INHERITED_GRANTS)?;
    refuse_withdrawals(&options, &["mounts"])?;
    spec_of(options)
}

/// A spec can only add to these `inherited` settings, so an empty list or `False` would be ignored.
fn refuse_withdrawals(options: &Map<String, Value>, inherited: &[&str]) -> Result<()> {
    let withdraws = |value: &Value| *value == json!([]) || *value == json!(false);
    match inherited.iter().find(|name| options.get(**name).is_some_and(withdraws)) {
        Some(name) => Err(invalid(format!("`{name}` cannot take away what a copy inherits"))
            .with_fix("leave the option out, or spawn from an archive of `export`, which grants nothing")),
        None => Ok(()),
    }
}

fn spec_of(mut options: Map<String, Value>) -> Result<Spec> {
    // To a spec, an empty list is no choice, and a copy would inherit its source's network.
    if options.get("allow") == Some(&json!([])) {
        options.entry("network").or_insert("none".into());
    }
    let extras = ["secrets", "snapshot", "archive", "detached"].map(|name| options.remove_entry(name));
    let extras: SpecExtras = from_value(Value::Object(extras.into_iter().flatten().collect()))?;
    let mut spec: Spec = from_value(Value::Object(options))?;
    for secret in extras.secrets {
        spec = spec.secret(secret.into_secret()?);
    }
    spec = match (extras.snapshot, extras.archive) {
        (Some(_), Some(_)) => return Err(invalid("give `snapshot` or `archive`, not both".into())),
        (Some(id), None) => spec.with_snapshot(id),
        (None, Some(file)) => spec.with_archive(file),
        (None, None) => spec,
    };
    Ok(if extras.detached { spec.detached() } else { spec })
}

/// The fields of `sandkit.Secret`.
#[derive(Deserialize)]
#[serde(expecting = "a sandkit.Secret")]
pub(crate) struct SecretSettings {
    name: String,
    host: String,
    value: Option<String>,
    only_in: Vec<String>,
    trusting: Option<String>,
}

impl SecretSettings {
    pub(crate) fn into_secret(self) -> Result<Secret> {
        let secret = match self.value {
            Some(value) => Secret::new(self.name, self.host, value),
            None => Secret::new(self.name, self.host, "").read_from_env()?,
        };
        let secret = self.only_in.into_iter().fold(secret, Secret::only_in);
        Ok(self.trusting.into_iter().fold(secret, Secret::trusting))
    }
}

/// The network that the options `network` and `allow` describe together.
pub(crate) fn network_of(kind: Option<&str>, allow: Vec<String>) -> Result<Network> {
    match (kind, allow.is_empty()) {
        (None, true) => Ok(Network::None),
        (None, false) => Ok(Network::Allow(allow)),
        (Some(kind), true) => kind.parse(),
        (Some(_), false) => Err(invalid("give `network` or `allow`, not both".into())),
    }
}

/// Whether the proxy takes `rule` as opening a private address, or one of this machine's.
#[pyfunction]
pub(crate) fn names_private_address(rule: String) -> Result<bool, Raised> {
    Ok(sandkit_egress::Policy::new(&Network::Allow(vec![rule]))?.allows_private_addresses())
}

/// A duration with its unit, such as `1.5s`.
pub(crate) struct DurationText(pub(crate) Duration);

impl<'de> Deserialize<'de> for DurationText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        parse_duration(&text).map(Self).map_err(serde::de::Error::custom)
    }
}
