//! Reads the keyword options of a spawn, a build or a project, which Python passes as a JSON object.

use std::path::PathBuf;
use std::time::Duration;

use sandkit::{Error, ErrorKind, Network, Result, Secret, SnapshotId, Spec, parse_duration};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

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

pub(crate) fn parse_spec(json: &str) -> Result<Spec> {
    let mut options: Map<String, Value> = parse(json)?;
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

/// A duration with its unit, such as `1.5s`.
pub(crate) struct DurationText(pub(crate) Duration);

impl<'de> Deserialize<'de> for DurationText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        parse_duration(&text).map(Self).map_err(serde::de::Error::custom)
    }
}
