//! Deserialises a spec's fields. Each value is validated as it is read, so that an error points at its line in the
//! file.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, de};

use crate::group::validate_hostname;
use crate::serialized::text_or_table;
use crate::units::scalar_text;
use crate::{ByteSize, GuestPath, Mount, Network, Spec, parse_duration};

/// Returns `value` if it is valid in a spec that has nothing else set.
fn validated<T: Clone, E: Error>(value: T, set: impl FnOnce(Spec, T) -> Spec) -> Result<T, E> {
    set(Spec::new(), value.clone())
        .validate()
        .map(|()| value)
        .map_err(E::custom)
}

pub(super) fn user<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    validated(scalar_text(deserializer)?, Spec::user).map(Some)
}

pub(super) fn group<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    validated(scalar_text(deserializer)?, Spec::group).map(Some)
}

/// The group that a host name needs may come later, as from a flag.
pub(super) fn hostname<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let name = scalar_text(deserializer)?;
    validate_hostname(&name).map_err(D::Error::custom)?;
    Ok(Some(name))
}

pub(super) fn workdir<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<GuestPath>, D::Error> {
    validated(GuestPath::deserialize(deserializer)?, Spec::workdir).map(Some)
}

pub(super) fn memory<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ByteSize>, D::Error> {
    validated(ByteSize::deserialize(deserializer)?, Spec::memory).map(Some)
}

pub(super) fn disk<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ByteSize>, D::Error> {
    validated(ByteSize::deserialize(deserializer)?, Spec::disk).map(Some)
}

pub(super) fn pids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let count = scalar_text(deserializer)?
        .trim()
        .parse()
        .map_err(|_| D::Error::custom("`pids` must be from 8 to 4194304"))?;
    validated(count, Spec::pids).map(Some)
}

pub(super) fn cpus<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`cpus` is a number of cores, such as 1.5")]
    enum Cores {
        Number(f64),
        Text(String),
    }
    let cores = match Cores::deserialize(deserializer)? {
        Cores::Number(cores) => cores,
        Cores::Text(text) => text.trim().parse().unwrap_or(f64::NAN),
    };
    validated(cores, Spec::cpus).map(Some)
}

pub(super) fn lifetime<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    validated(
        parse_duration(&scalar_text(deserializer)?).map_err(D::Error::custom)?,
        Spec::lifetime,
    )
    .map(Some)
}

pub(super) fn stop_when_idle<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let timeout = parse_duration(&scalar_text(deserializer)?).map_err(D::Error::custom)?;
    validated(timeout, |spec, timeout| spec.persistent().stop_when_idle(timeout)).map(Some)
}

pub(super) fn network<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Network>, D::Error> {
    text_or_table::<_, AllowList, _>(deserializer, "none, public, direct, or a table with `allow`").map(Some)
}

/// The form of [`Network::Allow`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AllowList {
    allow: Vec<String>,
}

impl TryFrom<AllowList> for Network {
    type Error = crate::Error;

    fn try_from(list: AllowList) -> crate::Result<Self> {
        let network = Self::Allow(list.allow);
        network.destinations()?;
        Ok(network)
    }
}

pub(super) fn allow<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    validated(Vec::deserialize(deserializer)?, |spec, allow| Spec { allow, ..spec })
}

pub(super) fn mounts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Mount>, D::Error> {
    validated(Vec::deserialize(deserializer)?, |spec, mounts| Spec { mounts, ..spec })
}

pub(super) fn env<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    validated(string_map(deserializer)?, |spec, env| Spec { env, ..spec })
}

pub(super) fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    validated(string_map(deserializer)?, |spec, labels| Spec { labels, ..spec })
}

fn string_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    deserializer.deserialize_any(StringMap)
}

/// Takes a map, or a list of `KEY=VALUE` as a compose file has.
struct StringMap;

impl<'de> de::Visitor<'de> for StringMap {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map, or a list of KEY=VALUE")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(BTreeMap::new())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        #[derive(Deserialize)]
        struct Text(#[serde(deserialize_with = "scalar_text")] String);

        let mut map = BTreeMap::new();
        while let Some((key, Text(value))) = entries.next_entry()? {
            map.insert(key, value);
        }
        Ok(map)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut map = BTreeMap::new();
        while let Some(item) = items.next_element::<String>()? {
            let Some((key, value)) = item.split_once('=') else {
                return Err(de::Error::custom("each item of this list must be KEY=VALUE"));
            };
            map.insert(key.to_owned(), value.to_owned());
        }
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_may_be_quoted() {
        let limits = serde_json::from_str::<Spec>(r#"{"cpus": "1.5", "pids": "64"}"#)
            .unwrap()
            .get_limits();
        assert_eq!((limits.cpus, limits.pids), (Some(1.5), Some(64)));
    }

    #[test]
    fn a_value_that_no_backend_takes_is_refused_with_its_line() {
        let many = |count: usize| {
            (0..count)
                .map(|index| format!(r#""K{index}": "{:999}""#, ""))
                .collect::<Vec<_>>()
                .join(",")
        };
        for (pair, cause) in [
            (r#""memory": "1MiB""#.into(), "at least 16MiB"),
            (r#""cpus": "many""#.into(), "from 0.01 to 4096"),
            (r#""pids": -1"#.into(), "from 8 to"),
            (r#""lifetime": "2 years""#.into(), "366 days"),
            (r#""allow": ["not a host"]"#.into(), "not a host"),
            (r#""workdir": "relative""#.into(), "must be absolute"),
            (r#""labels": {"sandkit/a": ""}"#.into(), "sandkit's own"),
            (
                format!(r#""labels": {{{}}}"#, many(66)),
                "labels are over the limit of 64KiB",
            ),
            (
                format!(r#""env": {{{}}}"#, many(530)),
                "variables are over the limit of 512KiB",
            ),
        ] {
            let error = serde_json::from_str::<Spec>(&format!("{{\n{pair},\n\"user\": \"a\"}}")).unwrap_err();
            assert!(error.line() == 2 && error.to_string().contains(cause), "{error}");
        }
    }
}
