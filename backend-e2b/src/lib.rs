//! The sandkit backend for [E2B](https://e2b.dev), and for servers that speak its protocol.
//!
//! The backend reads E2B's own environment variables: `E2B_API_KEY`, `E2B_DOMAIN`, `E2B_API_URL` and `E2B_SANDBOX_URL`.
//!
//! ```no_run
//! # async fn example() -> sandkit_core::Result<()> {
//! let mut registry = sandkit_core::Registry::new();
//! registry.register(sandkit_e2b::E2b::new())?;
//! let backend = registry.open("e2b?template=base").await?;
//! # Ok(()) }
//! ```
//!
//! # How it works
//!
//! E2B has two APIs: the *control plane*, which creates, pauses and deletes sandboxes, and *envd*, E2B's daemon in
//! each sandbox. An `exec` goes from `sandbox` to the `SupervisedDriver` of `sandkit-remote`, which runs the command
//! under a supervisor script, and starts that script through `envd`.
//!
//! | Module | Job |
//! |---|---|
//! | `backend` | The `BackendDriver`: capabilities, and finding sandboxes |
//! | `spawn`, `create` | Make a new sandbox usable; create it exactly once |
//! | `sandbox` | The `SandboxDriver`: adds lifetime, pauses, network and snapshots to the supervised driver |
//! | `handle` | One sandbox on the control plane, with the deadline that its lease renews |
//! | `envd` | The `SandboxTransport`: programs and files |
//! | `snapshots` | The `SnapshotStore`, and taking a snapshot |
//! | `api`, `settings` | Requests to the control plane, and their configuration |
//! | `metadata`, `network` | Convert E2B's description of a sandbox, and its network rules |
//! | `phrases` | The texts by which some of E2B's errors must be recognised |

#![forbid(unsafe_code)]

mod api;
mod backend;
mod create;
mod envd;
mod handle;
mod metadata;
mod network;
mod phrases;
mod sandbox;
mod settings;
mod snapshots;
mod spawn;

use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_remote::settings::Variables;

use crate::backend::E2bBackend;
use crate::settings::Config;

const NAME: &str = "e2b";

/// The factory for the backend `e2b`.
///
/// # Errors
///
/// Opening the backend fails as `Unavailable` if an environment variable is missing or malformed, and as
/// `InvalidInput` if a setting is malformed. A server other than E2B's own is also `Unavailable` if it does not answer.
#[derive(Debug, Clone, Default)]
pub struct E2b {
    variables: Variables,
}

impl E2b {
    /// A factory that reads E2B's variables from the environment when the backend is opened.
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
        let config = Config::read(&settings, &self.variables)?;
        Ok(Arc::new(E2bBackend::open(config).await?))
    }
}
