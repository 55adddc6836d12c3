//! The sandkit backend for [Vercel Sandbox](https://vercel.com/docs/vercel-sandbox).
//!
//! The backend reads Vercel's own environment variables: `VERCEL_OIDC_TOKEN` or `VERCEL_OIDC_TOKEN_FILE`, or
//! `VERCEL_TOKEN` with `VERCEL_TEAM_ID` and `VERCEL_PROJECT_ID`; and `VERCEL_REGION`. `SANDKIT_VERCEL_URL` names another
//! server.
//!
//! ```no_run
//! # async fn example() -> sandkit_core::Result<()> {
//! let mut registry = sandkit_core::Registry::new();
//! registry.register(sandkit_vercel::Vercel::new())?;
//! let backend = registry.open("vercel?lease=2m").await?;
//! # Ok(()) }
//! ```
//!
//! # How it works
//!
//! This crate only translates Vercel's HTTP API. The drivers are in `sandkit-remote`, whose crate page follows one
//! `exec` from end to end.
//!
//! | Module | Job |
//! |---|---|
//! | `control` | Implements `Vendor`: creates, lists, saves and deletes VMs |
//! | `commands` | Implements `ProcessApi`: starts programs in one VM, and carries their I/O |
//! | `api`, `credentials` | Build authenticated requests, and map Vercel's error codes |
//! | `wire` | Converts Vercel's JSON |

#![forbid(unsafe_code)]

mod api;
mod builder;
mod commands;
mod control;
mod credentials;
mod wire;

use std::sync::Arc;
use std::time::Duration;

pub use builder::VercelBuilder;
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Result, SpecReport};
use sandkit_remote::settings::Variables;
use sandkit_remote::supervised::TransportLimits;
use sandkit_remote::vendor::{self, ImageSource, ServiceProfile, SnapshotMethod, VendorConfig};

use crate::api::Api;
use crate::credentials::Credentials;

const NAME: &str = "vercel";
const DEFAULT_URL: &str = "https://vercel.com/api";

static PROFILE: ServiceProfile = ServiceProfile {
    backend: NAME,
    describe: || vendor::usual_description(NAME),
    image_noun: "image",
    default_image: "default",
    image_source: ImageSource::AccountOrDefault,
    // What the smallest plan allows.
    max_lifetime: Duration::from_mins(45),
    transport_limits: TransportLimits {
        // Vercel allows a sandbox 4 KiB of variables, and may allow a command no more.
        max_inline_bytes: 1500,
        // As in Vercel's own client.
        max_stdin_chunk: 512 << 10,
        output_window: 2 << 20,
        is_text_only: true,
    },
    snapshot_method: SnapshotMethod::OfCopy,
    round_size: wire::round_size,
    refusals: wire::refusals,
};

/// The factory for the backend `vercel`.
///
/// # Errors
///
/// Opening the backend fails as `Unavailable` if an environment variable is missing or malformed, and as
/// `InvalidInput` if a setting is malformed.
#[derive(Debug, Clone, Default)]
pub struct Vercel {
    variables: Variables,
}

impl Vercel {
    /// A factory that reads Vercel's variables from the environment when the backend is opened.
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
impl BackendFactory for Vercel {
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
        let url = self
            .variables
            .base_url("SANDKIT_VERCEL_URL")?
            .unwrap_or_else(|| DEFAULT_URL.into());
        let mut config = VendorConfig::new(&PROFILE, &url, &settings)?;
        let credentials = Credentials::read(&self.variables)?;
        let details = &mut config.description.details;
        details.insert("project".into(), credentials.project.clone());
        let region = self.variables.get("VERCEL_REGION");
        let api = Api::new(url, credentials, region, config.request_timeout)?;
        Ok(vendor::open(config, api))
    }
}
