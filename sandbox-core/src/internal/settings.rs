//! Reads the settings that several backends have.

use std::time::Duration;

use sandkit_support::{InvalidValue, Setting};

use crate::driver::Settings;
use crate::{Error, ErrorKind, Result, Spec};

/// The setting named `key`, ready to be parsed.
pub fn setting<'a>(settings: &'a Settings, key: &'a str) -> Setting<'a> {
    Setting::new(key, settings.get(key))
}

#[doc(hidden)]
impl From<InvalidValue> for Error {
    fn from(invalid: InvalidValue) -> Self {
        Self::invalid(invalid.message).with_fix(invalid.fix)
    }
}

/// The error for a setting whose value is wrong.
pub fn invalid(message: String, fix: &str) -> Error {
    Error::invalid(message).with_fix(fix)
}

/// The setting `lease`: how long a sandbox outlives an owner that has died.
pub fn lease(settings: &Settings) -> Result<Duration> {
    Ok(setting(settings, "lease").duration(60, 3..=3600)?)
}

/// The setting `max_lifetime`: the longest that a sandbox can live.
pub fn max_lifetime(settings: &Settings, default_seconds: u64) -> Result<Duration> {
    Ok(setting(settings, "max_lifetime").duration(default_seconds, 1..=crate::spec::MAX_LIFETIME.as_secs())?)
}

/// Shortens the default lifetime to `max_lifetime`, and refuses a longer lifetime that the spec sets.
pub fn within_lifetime(spec: Spec, max_lifetime: Duration) -> Result<Spec> {
    match spec.get_lifetime() {
        lifetime if lifetime <= max_lifetime => Ok(spec),
        _ if spec.sets_lifetime() => {
            let limit = humantime::format_duration(max_lifetime);
            let fix =
                format!("ask for at most {limit}, or open the backend with `?max_lifetime=TIME` if it allows more");
            Err(past_max_lifetime().with_fix(fix))
        }
        _ => Ok(spec.lifetime(max_lifetime)),
    }
}

/// The error for a lifetime that is longer than the setting `max_lifetime`.
pub fn past_max_lifetime() -> Error {
    Error::new(
        ErrorKind::LimitExceeded,
        "that lifetime is longer than the setting `max_lifetime`",
    )
    .with_fix("open the backend with a higher one, before the spawn")
}
