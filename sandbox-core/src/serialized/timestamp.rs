//! A time as RFC 3339 text in UTC. For `#[serde(with)]`.
//!
//! A guest can give a file any time. One before 1970 or after 9999 is written as `@SECONDS`, as GNU `date` reads it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The time from the epoch to the start of the year 10000.
const RFC_3339_SPAN: Duration = Duration::from_secs(253_402_300_800);

fn format(time: SystemTime) -> String {
    let (sign, distance) = match time.duration_since(UNIX_EPOCH) {
        Ok(after) if after < RFC_3339_SPAN => return humantime::format_rfc3339(time).to_string(),
        Ok(after) => ("", after),
        Err(before) => ("-", before.duration()),
    };
    format!("@{sign}{}.{:09}", distance.as_secs(), distance.subsec_nanos())
}

fn parse<E: Error>(text: &str) -> Result<SystemTime, E> {
    let time = match text.strip_prefix('@') {
        Some(seconds) => parse_epoch_seconds(seconds),
        None => humantime::parse_rfc3339(text).ok(),
    };
    time.ok_or_else(|| E::custom(format!("{text:?} is not a time in UTC, such as 2030-01-31T12:00:00Z")))
}

fn parse_epoch_seconds(text: &str) -> Option<SystemTime> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let (seconds, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
    let distance = Duration::new(seconds.parse().ok()?, nanoseconds);
    if text.starts_with('-') {
        UNIX_EPOCH.checked_sub(distance)
    } else {
        UNIX_EPOCH.checked_add(distance)
    }
}

pub(crate) fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format(*time))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
    parse(&String::deserialize(deserializer)?)
}

/// The same form for an `Option`.
pub(crate) mod optional {
    use super::{Deserialize, Deserializer, Serialize, Serializer, SystemTime, format, parse};

    pub(crate) fn serialize<S: Serializer>(time: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
        time.map(format).serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SystemTime>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.as_deref().map(parse).transpose()
    }
}
