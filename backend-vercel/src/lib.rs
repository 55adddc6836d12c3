//! The sandkit backend for [Vercel Sandbox](https://vercel.com/docs/vercel-sandbox).
//!
//! The backend reads Vercel's own environment variables: `VERCEL_OIDC_TOKEN`, or `VERCEL_TOKEN` with `VERCEL_TEAM_ID`
//! and `VERCEL_PROJECT_ID`; and `VERCEL_REGION`. `SANDKIT_VERCEL_URL` names another server.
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
mod commands;
mod control;
mod credentials;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_remote::settings::Variables;
use sandkit_remote::vendor::{self, VendorConfig};

use crate::api::Api;
use crate::credentials::Credentials;

const NAME: &str = "vercel";
const DEFAULT_URL: &str = "https://vercel.com/api";
/// The longest lifetime on Vercel's smallest plan.
const DEFAULT_MAX_LIFETIME: Duration = Duration::from_mins(45);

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
        Some(vendor::describe(NAME))
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let url = self
            .variables
            .base_url("SANDKIT_VERCEL_URL")?
            .unwrap_or_else(|| DEFAULT_URL.into());
        let mut config = VendorConfig::new(NAME, &url, DEFAULT_MAX_LIFETIME, &settings)?;
        let credentials = Credentials::read(&self.variables)?;
        config.is_text_only = true;
        config.details.insert("project".into(), credentials.project.clone());
        let region = self.variables.get("VERCEL_REGION");
        let api = Api::new(url, credentials, region, config.request_timeout)?;
        Ok(vendor::open(config, api))
    }
}
