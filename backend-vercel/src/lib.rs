//! The sandkit backend for [Vercel Sandbox](https://vercel.com/docs/vercel-sandbox).
//!
//! It reads Vercel's own variables: `VERCEL_OIDC_TOKEN`, or `VERCEL_TOKEN` with `VERCEL_TEAM_ID` and
//! `VERCEL_PROJECT_ID`; and `VERCEL_REGION`. `SANDKIT_VERCEL_URL` names another server.

mod api;
mod commands;
mod control;
mod credentials;
mod wire;

use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_remote::hosted::{self, Terms};
use sandkit_remote::settings::Variables;

const NAME: &str = "vercel";

/// Opens `vercel`.
#[derive(Debug, Clone, Default)]
pub struct Vercel {
    variables: Variables,
}

impl Vercel {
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
impl BackendFactory for Vercel {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        hosted::SETTINGS
    }

    fn best_case(&self) -> Option<Description> {
        Some(hosted::describe(NAME))
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let url = self
            .variables
            .url("SANDKIT_VERCEL_URL")?
            .unwrap_or_else(|| "https://vercel.com/api".into());
        let mut terms = Terms::read(NAME, &url, 45 * 60, &settings)?;
        let credentials = credentials::Credentials::read(&self.variables)?;
        terms.is_text_only = true;
        terms.details.insert("project".into(), credentials.project.clone());
        let api = api::Api::new(url, credentials, self.variables.get("VERCEL_REGION"), terms.deadline)?;
        Ok(hosted::open(terms, api))
    }
}
