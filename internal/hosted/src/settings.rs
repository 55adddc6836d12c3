//! Reads the environment variables and settings that several hosted backends have.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::driver::Settings;
use sandkit_core::internal::settings::setting;
use sandkit_core::{Error, ErrorKind, Result};

/// The setting `request_timeout`: the timeout of an ordinary request.
pub fn request_timeout(settings: &Settings) -> Result<Duration> {
    Ok(setting(settings, "request_timeout").duration(30, 1..=3600)?)
}

/// The timeout of a slow operation, such as starting, saving or deleting a VM.
pub fn long_timeout(request_timeout: Duration) -> Duration {
    request_timeout * 10
}

/// Where a backend reads its vendor's environment variables. The default is the process's environment.
#[derive(Clone, Default)]
pub struct Variables {
    /// If present, used in place of the process's environment.
    given: Option<BTreeMap<String, String>>,
}

impl Variables {
    /// Reads only the `given` variables, and none from the process's environment.
    pub fn only(given: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let given = given.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self {
            given: Some(given.collect()),
        }
    }

    /// A variable's trimmed value. An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        let value = match &self.given {
            Some(given) => given.get(name)?.clone(),
            None => std::env::var(name).ok()?,
        };
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// A variable without which the backend is `Unavailable`. The error tells the user `fix`.
    pub fn require(&self, name: &str, fix: &str) -> Result<String> {
        self.get(name)
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, format!("{name} is not set")).with_fix(fix))
    }

    /// A variable that holds a base URL: see [`parse_base_url`].
    pub fn base_url(&self, name: &str) -> Result<Option<String>> {
        self.get(name).map(|text| parse_base_url(name, &text)).transpose()
    }
}

/// Hides the variables, which hold credentials.
impl std::fmt::Debug for Variables {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Variables").finish_non_exhaustive()
    }
}

/// Checks that `text` is an HTTP or HTTPS URL, and removes its trailing slashes. The error names `variable`.
pub fn parse_base_url(variable: &str, text: &str) -> Result<String> {
    let is_http = reqwest::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if !is_http {
        let error = Error::new(ErrorKind::Unavailable, format!("{variable} does not make a URL"));
        return Err(error.with_fix("write a URL as http://127.0.0.1:3000, and a domain as example.com"));
    }
    Ok(text.trim_end_matches('/').to_owned())
}

/// The scheme, host and port of `url`, without its user-info, path and query.
pub fn origin(url: &str) -> String {
    reqwest::Url::parse(url)
        .map(|url| url.origin().ascii_serialization())
        .unwrap_or_default()
}

/// Maps the image that a spec names to one of the service's own, since most services pull from no registry.
#[derive(Debug, Clone)]
pub struct ImageMap {
    /// The service's word for an image, such as `template`.
    noun: &'static str,
    /// The service's image for a spec that names none.
    pub default_image: String,
    /// The service's image for each image that a spec may name.
    mapped: BTreeMap<String, String>,
}

impl ImageMap {
    /// Reads two settings. If `noun` is `template`, then `template` is the default and `templates` is the map.
    pub fn from_settings(settings: &Settings, noun: &'static str, default_image: &str) -> Result<Self> {
        Ok(Self {
            noun,
            default_image: settings.get(noun).unwrap_or(default_image).into(),
            mapped: setting(settings, &format!("{noun}s")).pairs("IMAGE=NAME")?,
        })
    }

    /// Whether the settings name one of the service's images for `image`.
    pub fn is_mapped(&self, image: &str) -> bool {
        self.mapped.contains_key(image)
    }

    /// The service's image for `image`. A service's image that the settings mention also stands for itself.
    ///
    /// # Errors
    ///
    /// `ImageNotFound` for any other image.
    pub fn resolve(&self, backend: &str, image: &str) -> Result<&str> {
        let Self {
            noun,
            default_image,
            mapped,
        } = self;
        if let Some(service_image) = mapped.get(image) {
            return Ok(service_image);
        }
        if let Some(service_image) = mapped.values().chain([default_image]).find(|name| *name == image) {
            return Ok(service_image);
        }
        let message = format!("the service runs its own {noun}s, and none is set for `{image}`");
        let fix = format!(
            "open `{backend}?{noun}s={image}=NAME`, or `{backend}?{noun}={image}` if that is the {noun}'s own name, \
             or set the image to `{default_image}`"
        );
        Err(Error::new(ErrorKind::ImageNotFound, message).with_fix(fix))
    }
}
