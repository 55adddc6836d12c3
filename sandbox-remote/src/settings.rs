//! Reads the kinds of setting that several backends have.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use sandkit_core::driver::Settings;
use sandkit_core::{Error, ErrorKind, Result, Spec, parse_duration};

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

/// The longest that a sandbox can live. The default is in seconds.
pub fn max_lifetime(settings: &Settings, usual: u64) -> Result<Duration> {
    duration(settings, "max_lifetime", usual, 1..=366 * 24 * 3600)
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
    Error::new(ErrorKind::LimitExceeded, "that lifetime is longer than the setting `max_lifetime`")
        .with_fix("open the backend with a higher one, before the spawn")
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

/// The deadline for an ordinary call.
pub fn deadline(settings: &Settings) -> Result<Duration> {
    duration(settings, "request_timeout", 30, 1..=3600)
}

/// A vendor's own variables: the environment's, or only those given.
#[derive(Clone, Default)]
pub struct Variables(Option<BTreeMap<String, String>>);

impl Variables {
    /// These, and none of the environment's.
    pub fn only(given: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self(Some(given.into_iter().map(|(name, value)| (name.into(), value.into())).collect()))
    }

    /// An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        let value = self.0.as_ref().map_or_else(|| std::env::var(name).ok(), |given| given.get(name).cloned());
        value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// One without which the backend cannot be opened.
    pub fn require(&self, name: &str, fix: &str) -> Result<String> {
        self.get(name).ok_or_else(|| Error::new(ErrorKind::Unavailable, format!("{name} is not set")).with_fix(fix))
    }

    /// One that holds the start of URLs.
    pub fn url(&self, name: &str) -> Result<Option<String>> {
        self.get(name).map(|text| base_url(name, &text)).transpose()
    }
}

/// Shows none.
impl std::fmt::Debug for Variables {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Variables").finish_non_exhaustive()
    }
}

/// `text` without its last slash. It comes from the variable `name`.
pub fn base_url(name: &str, text: &str) -> Result<String> {
    match reqwest::Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(text.trim_end_matches('/').to_owned()),
        _ => Err(Error::new(ErrorKind::Unavailable, format!("{name} does not make a URL"))
            .with_fix("write a URL as http://127.0.0.1:3000, and a domain as example.com")),
    }
}

/// The scheme and host of a URL, which hold no credential.
pub fn origin(url: &str) -> String {
    reqwest::Url::parse(url).map(|url| url.origin().ascii_serialization()).unwrap_or_default()
}

/// What a service has in place of images, from the settings `WORD` and `WORDs`.
#[derive(Debug)]
pub struct Images {
    word: &'static str,
    /// For a spec with no image.
    pub usual: String,
    mapped: BTreeMap<String, String>,
}

impl Images {
    /// `word` is the service's name for one.
    pub fn read(settings: &Settings, word: &'static str, usual: &str) -> Result<Self> {
        let mapped = pairs(settings, &format!("{word}s"), "IMAGE=NAME")?;
        Ok(Self { word, usual: settings.get(word).unwrap_or(usual).into(), mapped })
    }

    /// A name that the settings give also stands for itself.
    pub fn find(&self, backend: &str, image: &str) -> Result<&str> {
        let Self { word, usual, mapped } = self;
        let named = || mapped.values().chain([usual]).find(|name| *name == image);
        mapped.get(image).or_else(named).map(String::as_str).ok_or_else(|| {
            Error::new(
                ErrorKind::ImageNotFound,
                format!("the service runs its own {word}s, and none is set for `{image}`"),
            )
            .with_fix(format!("open `{backend}?{word}s={image}=NAME`, or set the image to `{usual}`"))
        })
    }
}
