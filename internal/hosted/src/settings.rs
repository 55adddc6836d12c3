//! Reads the kinds of setting that several backends have.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::driver::Settings;
pub use sandkit_core::internal::settings::{invalid, lease, max_lifetime, past_max_lifetime, setting, within_lifetime};
use sandkit_core::{Error, ErrorKind, Result};

/// The deadline for an ordinary call.
pub fn deadline(settings: &Settings) -> Result<Duration> {
    Ok(setting(settings, "request_timeout").duration(30, 1..=3600)?)
}

/// A vendor's own variables: the environment's, or only those given.
#[derive(Clone, Default)]
pub struct Variables(Option<BTreeMap<String, String>>);

impl Variables {
    /// These, and none of the environment's.
    pub fn only(given: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self(Some(
            given
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        ))
    }

    /// An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        let value = self
            .0
            .as_ref()
            .map_or_else(|| std::env::var(name).ok(), |given| given.get(name).cloned());
        value
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    }

    /// One without which the backend cannot be opened.
    pub fn require(&self, name: &str, fix: &str) -> Result<String> {
        self.get(name)
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, format!("{name} is not set")).with_fix(fix))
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
        _ => Err(
            Error::new(ErrorKind::Unavailable, format!("{name} does not make a URL"))
                .with_fix("write a URL as http://127.0.0.1:3000, and a domain as example.com"),
        ),
    }
}

/// The scheme and host of a URL, which hold no credential.
pub fn origin(url: &str) -> String {
    reqwest::Url::parse(url)
        .map(|url| url.origin().ascii_serialization())
        .unwrap_or_default()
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
        let mapped = setting(settings, &format!("{word}s")).pairs("IMAGE=NAME")?;
        Ok(Self {
            word,
            usual: settings.get(word).unwrap_or(usual).into(),
            mapped,
        })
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
            .with_fix(format!(
                "open `{backend}?{word}s={image}=NAME`, or set the image to `{usual}`"
            ))
        })
    }
}
