//! Parses the values in a backend's `NAME?KEY=VALUE&…` string.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// A value that cannot be parsed. The core converts it to an error of the kind `InvalidInput`.
#[derive(Debug, PartialEq, Eq)]
pub struct InvalidValue {
    /// What is wrong with the value.
    pub message: String,
    /// What the user should write instead.
    pub fix: String,
}

/// Parses a duration such as `30s`, `10m`, `1.5h` or `1h 30min`. The unit is required.
pub fn parse_duration(text: &str) -> Result<Duration, InvalidValue> {
    // Lower case, or `10M` would be ten months.
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| InvalidValue {
        message: format!("`{text}` is not a duration"),
        fix: "write a number and a unit, such as 30s, 10m or 1h30m".into(),
    })
}

/// One setting: its key, and its value if the user gave one.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    key: &'a str,
    value: Option<&'a str>,
}

impl<'a> Setting<'a> {
    /// The setting `key`, with the user's `value`.
    pub fn new(key: &'a str, value: Option<&'a str>) -> Self {
        Self { key, value }
    }

    /// The value as a duration, which must lie within `allowed_seconds`.
    pub fn duration(
        self,
        default_seconds: u64,
        allowed_seconds: RangeInclusive<u64>,
    ) -> Result<Duration, InvalidValue> {
        let duration = match self.value {
            Some(text) => parse_duration(text)?,
            None => Duration::from_secs(default_seconds),
        };
        let min = Duration::from_secs(*allowed_seconds.start());
        let max = Duration::from_secs(*allowed_seconds.end());
        if (min..=max).contains(&duration) {
            return Ok(duration);
        }
        Err(InvalidValue {
            message: format!("`{}` is from {min:?} to {}h", self.key, max.as_secs() / 3600),
            fix: "leave it out".into(),
        })
    }

    /// The items of a comma-separated list. An absent setting has none.
    pub fn list(self) -> impl Iterator<Item = &'a str> {
        self.value.into_iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    /// The items of a comma-separated list of `LEFT=RIGHT`. An error shows `form`, such as `IMAGE=NAME`.
    pub fn pairs(self, form: &str) -> Result<BTreeMap<String, String>, InvalidValue> {
        let parse_pair = |pair: &str| match pair.rsplit_once('=') {
            Some((left, right)) if !left.is_empty() && !right.is_empty() => {
                Ok((left.trim().to_owned(), right.trim().to_owned()))
            }
            _ => Err(InvalidValue {
                message: format!("`{pair}` is not {form}"),
                fix: format!("write {}={form},{form}", self.key),
            }),
        };
        self.list().map(parse_pair).collect()
    }
}

/// Shows only the key, because a value may be a credential.
impl std::fmt::Debug for Setting<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Setting").field(&self.key).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_a_default_and_bounds() {
        let lease = |value| Setting::new("lease", value).duration(60, 3..=3600);
        assert_eq!(lease(None), Ok(Duration::from_secs(60)));
        assert_eq!(lease(Some("10M")), Ok(Duration::from_secs(600)));
        assert_eq!(lease(Some("2s")).unwrap_err().message, "`lease` is from 3s to 1h");
        assert_eq!(lease(Some("10")).unwrap_err().message, "`10` is not a duration");
    }

    #[test]
    fn pairs_split_at_the_last_equals_sign_and_need_both_sides() {
        let images = |value| Setting::new("images", Some(value)).pairs("IMAGE=NAME");
        let expected = BTreeMap::from([("a=b".into(), "c".into()), ("d".into(), "e".into())]);
        assert_eq!(images("a=b=c, d = e"), Ok(expected));
        assert_eq!(images("a=").unwrap_err().fix, "write images=IMAGE=NAME,IMAGE=NAME");
    }
}
