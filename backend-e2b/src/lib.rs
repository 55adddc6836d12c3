//! The sandkit backend for [E2B](https://e2b.dev), and for servers that speak its protocol.
//!
//! It reads E2B's own variables: `E2B_API_KEY`, `E2B_DOMAIN`, `E2B_API_URL` and `E2B_SANDBOX_URL`.

mod api;
mod backend;
mod envd;
mod network;
mod pids;
mod record;
mod remote;
mod sandbox;
mod settings;
mod snapshots;
mod spawn;

use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_remote::settings::Variables;

const NAME: &str = "e2b";

/// Opens `e2b`.
#[derive(Debug, Clone, Default)]
pub struct E2b {
    variables: Variables,
}

impl E2b {
    /// Reads the environment when it is opened.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads these variables, and none of the environment's.
    pub fn with_variables(variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self {
            variables: Variables::only(variables),
        }
    }
}

#[async_trait]
impl BackendFactory for E2b {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        &["template", "templates", "lease", "request_timeout", "ports"]
    }

    fn best_case(&self) -> Option<Description> {
        Some(backend::best_case())
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(
            backend::Driver::open(settings::Config::read(&settings, &self.variables)?).await?,
        ))
    }
}
