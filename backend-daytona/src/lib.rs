//! The sandkit backend for [Daytona](https://www.daytona.io), on its v2 API.
//!
//! The backend reads Daytona's own environment variables: `DAYTONA_API_KEY` and `DAYTONA_V2_API_URL`.
//!
//! ```no_run
//! # async fn example() -> sandkit_core::Result<()> {
//! let mut registry = sandkit_core::Registry::new();
//! registry.register(sandkit_daytona::Daytona::new())?;
//! let backend = registry.open("daytona?lease=2m").await?;
//! # Ok(()) }
//! ```
//!
//! # How it works
//!
//! This crate only translates Daytona's HTTP API. The drivers are in `sandkit-remote`, whose crate page follows one
//! `exec` from end to end.
//!
//! | Module | Job |
//! |---|---|
//! | `control` | Implements `Vendor`: creates, lists, saves and deletes VMs |
//! | `network` | Reads and sets a VM's firewall policy |
//! | `toolbox` | Implements `ProcessApi`: starts programs in one VM, and writes to their stdin |
//! | `log_stream` | Parses a program's output and exit |
//! | `api` | Builds authenticated requests, and maps Daytona's error codes |

#![forbid(unsafe_code)]

mod api;
mod builder;
mod control;
mod log_stream;
mod network;
mod toolbox;

use std::sync::Arc;
use std::time::Duration;

pub use builder::DaytonaBuilder;
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Error, ErrorKind, Result, SpecReport};
use sandkit_remote::settings::Variables;
use sandkit_remote::supervised::TransportLimits;
use sandkit_remote::vendor::{self, ImageSource, ServiceProfile, SnapshotMethod, VendorConfig};

use crate::api::Api;

const NAME: &str = "daytona";
const DEFAULT_URL: &str = "https://api.daytona.com";

static PROFILE: ServiceProfile = ServiceProfile {
    backend: NAME,
    describe: || vendor::usual_description(NAME),
    image_noun: "image",
    default_image: "default",
    image_source: ImageSource::AccountOrDefault,
    // What the smallest plan allows.
    max_lifetime: Duration::from_hours(24),
    // Daytona documents no limits, so these keep each request as small as those of its own client.
    transport_limits: TransportLimits {
        max_inline_bytes: 32 << 10,
        max_stdin_chunk: 512 << 10,
        output_window: 2 << 20,
        is_text_only: false,
    },
    snapshot_method: SnapshotMethod::OfCopy,
    round_size: |size| size.rounded_up(1),
    refusals: control::refusals,
};

/// The factory for the backend `daytona`.
///
/// # Errors
///
/// Opening the backend fails as `Unavailable` if an environment variable is missing or malformed, and as
/// `InvalidInput` if a setting is malformed.
#[derive(Debug, Clone, Default)]
pub struct Daytona {
    variables: Variables,
}

impl Daytona {
    /// A factory that reads Daytona's variables from the environment when the backend is opened.
    pub fn new() -> Self {
        Self::default()
    }

    /// A factory that reads only `variables`, and nothing from the environment.
    pub fn with_variables(variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self {
            variables: Variables::only(variables),
        }
    }
}

#[async_trait]
impl BackendFactory for Daytona {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        vendor::SETTINGS
    }

    fn best_case(&self) -> Option<Description> {
        Some((PROFILE.describe)())
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        vendor::check(&PROFILE, &request)
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let url = api_url(&self.variables)?;
        let config = VendorConfig::new(&PROFILE, &url, &settings)?;
        let key = self
            .variables
            .require("DAYTONA_API_KEY", "set it to a key of your project")?;
        let api = Api::new(url, key, config.request_timeout)?;
        Ok(vendor::open(config, api))
    }
}

fn api_url(variables: &Variables) -> Result<String> {
    if let Some(url) = variables.base_url("DAYTONA_V2_API_URL")? {
        return Ok(url);
    }
    // Daytona's own client ignores this older variable, and sends a key that was meant for another server to the cloud.
    if variables.get("DAYTONA_API_URL").is_some() {
        let error = Error::new(
            ErrorKind::Unavailable,
            "DAYTONA_API_URL is set, and the v2 API does not use it",
        );
        return Err(error.with_fix("set DAYTONA_V2_API_URL, or unset it"));
    }
    Ok(DEFAULT_URL.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_older_url_variable_is_refused_unless_the_newer_is_set() {
        let url = |given: &[(&str, &str)]| api_url(&Variables::only(given.iter().copied()));
        let older = ("DAYTONA_API_URL", "http://127.0.0.1:1");
        let newer = ("DAYTONA_V2_API_URL", "http://127.0.0.1:2/");
        assert_eq!(url(&[]).unwrap(), DEFAULT_URL);
        assert_eq!(url(&[older]).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(url(&[older, newer]).unwrap(), "http://127.0.0.1:2");
    }
}
