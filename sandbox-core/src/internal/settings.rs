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

/// How long a sandbox outlives an owner that has died.
pub fn lease(settings: &Settings) -> Result<Duration> {
    Ok(setting(settings, "lease").duration(60, 3..=3600)?)
}

/// The longest that a sandbox can live. The default is in seconds.
pub fn max_lifetime(settings: &Settings, usual: u64) -> Result<Duration> {
    Ok(setting(settings, "max_lifetime").duration(usual, 1..=366 * 24 * 3600)?)
}

/// Shortens the default lifetime to `most`, and refuses a chosen one that is longer.
pub fn within_lifetime(spec: Spec, most: Duration) -> Result<Spec> {
    match spec.get_lifetime() {
        lifetime if lifetime <= most => Ok(spec),
        _ if spec.sets_lifetime() => Err(past_max_lifetime()),
        _ => Ok(spec.lifetime(most)),
    }
}

/// The refusal of such a lifetime.
pub fn past_max_lifetime() -> Error {
    Error::new(
        ErrorKind::LimitExceeded,
        "that lifetime is longer than the setting `max_lifetime`",
    )
    .with_fix("open the backend with a higher one, before the spawn")
}
