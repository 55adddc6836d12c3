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
//! each sandbox. This crate only translates them. The drivers are in `sandkit-remote`, whose crate page follows one
//! `exec` from end to end.
//!
//! | Module | Job |
//! |---|---|
//! | `control` | Implements `Vendor`: lists, pauses, saves and deletes VMs |
//! | `create`, `template_size` | Create a VM exactly once, in a size that its template allows |
//! | `image_env` | Gives a sandbox its image's variables, which E2B drops |
//! | `envd` | Implements `ProcessApi` and `FileApi` |
//! | `api`, `server` | Requests to the control plane; where that is, and what it can do |
//! | `metadata`, `network` | Convert E2B's description of a sandbox, and its network rules |
//! | `phrases` | The texts by which some of E2B's errors must be recognised |

#![forbid(unsafe_code)]

mod api;
mod builder;
mod control;
mod create;
mod envd;
mod image_env;
mod metadata;
mod network;
mod phrases;
mod server;
mod template_size;

use std::sync::Arc;
use std::time::Duration;

pub use builder::{E2bBuilder, E2bPorts};
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Capability, Result, SpecReport};
use sandkit_remote::settings::Variables;
use sandkit_remote::supervised::TransportLimits;
use sandkit_remote::vendor::{self, ImageSource, ServiceProfile, SnapshotMethod, VendorConfig};

use crate::api::Api;
use crate::control::ControlPlane;
use crate::image_env::ImageEnv;
use crate::server::{Gateway, Server};

const NAME: &str = "e2b";

static PROFILE: ServiceProfile = ServiceProfile {
    backend: NAME,
    describe,
    image_noun: "template",
    default_image: "base",
    image_source: ImageSource::Account,
    // E2B itself shortens a lifetime to what the plan allows, and a paused sandbox may last far longer.
    max_lifetime: Duration::from_hours(366 * 24),
    transport_limits: TransportLimits {
        // A program's arguments and variables may have 1 MiB together on a gateway of 0.1.0.
        max_inline_bytes: 384 << 10,
        max_stdin_chunk: 1 << 20,
        output_window: 0,
        is_text_only: false,
    },
    snapshot_method: SnapshotMethod::InPlace { boot_empties_tmp: true },
    round_size: |size| size.rounded_up(template_size::MEMORY_STEP_MIB),
    refusals: |_| Vec::new(),
};

fn describe() -> Description {
    let mut description = vendor::usual_description(NAME);
    description.capabilities = description
        .capabilities
        .with(Capability::MemorySnapshot)
        .with(Capability::Pause);
    description
}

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
        &[
            "template",
            "templates",
            "image_env",
            "lease",
            "max_lifetime",
            "request_timeout",
            "create_wait",
            "ports",
        ]
    }

    fn best_case(&self) -> Option<Description> {
        Some(describe())
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        let config = VendorConfig::new(&PROFILE, "", &request.settings)?;
        let mut report = vendor::check(&PROFILE, &request)?;
        let image_env = ImageEnv::new(&request.settings, config.images)?;
        report.caveats.extend(image_env.caveat_if_unread(&request.spec));
        Ok(report)
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let server = Server::read(&settings, &self.variables)?;
        let mut config = VendorConfig::new(&PROFILE, &server.api_url, &settings)?;
        let mut image_env = Some(ImageEnv::new(&settings, config.images.clone())?);
        let api = Api::new(server, &self.variables, config.request_timeout)?;
        if let Some(gateway) = Gateway::detect(&api).await? {
            gateway.restrict(&mut config.description)?;
            if gateway.applies_image_env() {
                image_env = None;
            }
        }
        Ok(vendor::open(config, ControlPlane { api, image_env }))
    }
}
