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

use std::collections::BTreeMap;
use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Settings, async_trait};

const NAME: &str = "e2b";

/// Opens `e2b`.
#[derive(Clone, Default)]
pub struct E2b {
    variables: Option<BTreeMap<String, String>>,
}

impl E2b {
    /// Reads the environment when it is opened.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads these variables, and none of the environment's.
    pub fn with_variables(variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self { variables: Some(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()) }
    }
}

#[async_trait]
impl BackendFactory for E2b {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        &["template", "templates", "lease", "timeout", "ports"]
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let variable = |name: &str| {
            self.variables.as_ref().map_or_else(|| std::env::var(name).ok(), |given| given.get(name).cloned())
        };
        Ok(Arc::new(backend::Driver::open(settings::Config::read(&settings, variable)?).await?))
    }
}

/// Shows no variable.
impl std::fmt::Debug for E2b {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("E2b").finish_non_exhaustive()
    }
}
