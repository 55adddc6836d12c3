//! Reads the kinds of setting that several backends have.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use sandkit_core::driver::Settings;
use sandkit_core::{Error, ErrorKind, Result, parse_duration};

/// A setting that is wrong.
pub fn invalid(message: String, fix: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, message).with_fix(fix)
}

/// The default and the bounds are in seconds.
pub fn duration(settings: &Settings, key: &str, usual: u64, bounds: RangeInclusive<u64>) -> Result<Duration> {
    let chosen = settings.get(key).map_or(Ok(Duration::from_secs(usual)), parse_duration)?;
    let (least, most) = (Duration::from_secs(*bounds.start()), Duration::from_secs(*bounds.end()));
    if (least..=most).contains(&chosen) {
        return Ok(chosen);
    }
    Err(invalid(format!("`{key}` is from {least:?} to {}h", bounds.end() / 3600), "leave it out"))
}

/// How long a sandbox outlives an owner that has died.
pub fn lease(settings: &Settings) -> Result<Duration> {
    duration(settings, "lease", 60, 3..=3600)
}

/// A list with commas.
pub fn words<'a>(settings: &'a Settings, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    settings.get(key).into_iter().flat_map(|list| list.split(',')).map(str::trim)
}

/// A list of pairs, each of this `form`.
pub fn pairs(settings: &Settings, key: &str, form: &str) -> Result<BTreeMap<String, String>> {
    let split = |pair: &str| {
        let halves = pair.rsplit_once('=').filter(|(left, right)| !left.is_empty() && !right.is_empty());
        halves
            .map(|(left, right)| (left.trim().to_owned(), right.trim().to_owned()))
            .ok_or_else(|| invalid(format!("`{pair}` is not {form}"), &format!("write {key}={form},{form}")))
    };
    words(settings, key).map(split).collect()
}
