//! A duration as a number of milliseconds, with a fraction if the duration has one. For `#[serde(with)]`.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number of milliseconds")]
enum Milliseconds {
    Whole(u64),
    /// Exact to the nanosecond for up to about ten days.
    Fractional(f64),
}

impl Milliseconds {
    fn of(duration: Duration) -> Self {
        match u64::try_from(duration.as_millis()) {
            Ok(count) if Duration::from_millis(count) == duration => Self::Whole(count),
            _ => Self::Fractional(duration.as_nanos() as f64 / 1e6),
        }
    }

    fn into_duration<E: Error>(self) -> Result<Duration, E> {
        match self {
            Self::Whole(count) => Ok(Duration::from_millis(count)),
            Self::Fractional(count) => Duration::try_from_secs_f64(count / 1e3).map_err(E::custom),
        }
    }
}

pub(crate) fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    Milliseconds::of(*duration).serialize(serializer)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    Milliseconds::deserialize(deserializer)?.into_duration()
}

/// The same form for an `Option`.
pub(crate) mod optional {
    use super::{Deserialize, Deserializer, Duration, Milliseconds, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        duration.map(Milliseconds::of).serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        Option::deserialize(deserializer)?
            .map(Milliseconds::into_duration)
            .transpose()
    }
}
