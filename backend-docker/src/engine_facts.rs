//! What the backend must know of an engine before its first call.
//!
//! The engine runs several programs to answer these questions, which takes far longer than a command in a sandbox. So a
//! container's keeper stores the answers, and a later client takes them from there.

use bollard::models::{SystemInfo, SystemVersion};
use sandkit_core::Result;
use sandkit_core::internal::Home;
use sandkit_host::ContainerKeeper;
use serde::{Deserialize, Serialize};

use crate::endpoint::Endpoint;
use crate::engine::{DEFAULT_NETWORK, Engine, LOOKUP_TIMEOUT};

#[derive(Serialize, Deserialize)]
pub(crate) struct EngineFacts {
    address: String,
    version: SystemVersion,
    pub(crate) system: SystemInfo,
    pub(crate) has_default_network: bool,
}

impl EngineFacts {
    /// Like [`ask`](Self::ask), unless a running keeper under `home` has the facts.
    pub(crate) async fn recall_or_ask(endpoint: Endpoint, home: &Home) -> Result<(Engine, Self)> {
        let parse = |json: &[u8]| {
            serde_json::from_slice(json)
                .ok()
                .filter(|facts: &Self| facts.address == endpoint.address)
        };
        if let Some(facts) = ContainerKeeper::engine_facts(home, crate::NAME, parse).await {
            return Ok((Engine::new(endpoint, facts.version.clone())?, facts));
        }
        Self::ask(endpoint).await
    }

    /// Connects to the engine at `endpoint`, and asks for its facts.
    pub(crate) async fn ask(endpoint: Endpoint) -> Result<(Engine, Self)> {
        let version = Engine::ask_version(&endpoint).await?;
        let engine = Engine::new(endpoint, version.clone())?;
        let default_network = engine.api.inspect_network(DEFAULT_NETWORK, None);
        let (system, default_network) = tokio::join!(
            engine.call(LOOKUP_TIMEOUT, engine.api.info()),
            engine.call_optional(LOOKUP_TIMEOUT, default_network)
        );
        let facts = Self {
            address: engine.address.clone(),
            version,
            system: SystemInfo {
                // These may hold a login.
                http_proxy: None,
                https_proxy: None,
                ..system?
            },
            has_default_network: matches!(default_network, Ok(Some(_))),
        };
        Ok((engine, facts))
    }

    pub(crate) fn is_podman(&self) -> bool {
        let mut components = self.version.components.iter().flatten();
        components.any(|component| component.name == "Podman Engine")
    }
}
