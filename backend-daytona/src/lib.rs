//! The sandkit backend for [Daytona](https://www.daytona.io), on its v2 API.
//!
//! It reads Daytona's own variables: `DAYTONA_API_KEY` and `DAYTONA_V2_API_URL`.

mod api;
mod control;
mod network;
mod toolbox;

use std::sync::Arc;

use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::hosted::{self, Terms};
use sandkit_remote::settings::Variables;

const NAME: &str = "daytona";

/// Opens `daytona`.
#[derive(Debug, Clone, Default)]
pub struct Daytona {
    variables: Variables,
}

impl Daytona {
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
impl BackendFactory for Daytona {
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
        let url = match self.variables.url("DAYTONA_V2_API_URL")? {
            Some(url) => url,
            // Daytona's own client ignores it, and sends the key to the cloud.
            None if self.variables.get("DAYTONA_API_URL").is_some() => {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "DAYTONA_API_URL is set, and the v2 API does not use it",
                )
                .with_fix("set DAYTONA_V2_API_URL, or unset it"));
            }
            None => "https://api.daytona.com".into(),
        };
        let terms = Terms::read(NAME, &url, 24 * 3600, &settings)?;
        let key = self
            .variables
            .require("DAYTONA_API_KEY", "set it to a key of your project")?;
        let api = api::Api::new(url, key, terms.deadline)?;
        Ok(hosted::open(terms, api))
    }
}
