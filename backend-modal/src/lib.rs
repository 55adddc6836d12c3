//! The sandkit backend for [Modal](https://modal.com)'s sandboxes.
//!
//! Modal does not support its gRPC API for third parties, and may change it without notice. This backend follows
//! version 1.7.1 of Modal's Python client, and has been tested only against a mock server.
//!
//! The backend reads Modal's own settings: `MODAL_TOKEN_ID` and `MODAL_TOKEN_SECRET`, or else `~/.modal.toml`.
//!
//! ```no_run
//! # async fn example() -> sandkit_core::Result<()> {
//! let mut registry = sandkit_core::Registry::new();
//! registry.register(sandkit_modal::Modal::new())?;
//! let backend = registry.open("modal?app=evals").await?;
//! # Ok(()) }
//! ```
//!
//! # How it works
//!
//! This crate only translates Modal's API. The drivers are in `sandkit-remote`, whose crate page follows one `exec`
//! from end to end, and the messages are in `sandkit-modal-protocol`.
//!
//! | Module | Job |
//! |---|---|
//! | `vendor` | Implements `Vendor`, from the modules below |
//! | `sandboxes`, `images`, `snapshots`, `network` | The requests about each of those |
//! | `specs` | Sizes, refusals and caveats |
//! | `tags` | Stores what Modal does not report about a sandbox |
//! | `watchdog` | Keeps a sandbox's deadline inside the sandbox |
//! | `processes`, `output` | Implement `ProcessApi`: start, write to and kill a program; read its output |
//! | `control`, `router` | The clients of Modal's two gRPC services, with their tokens |
//! | `grpc` | Connections, retries and errors |
//! | `profile` | Reads Modal's variables and `~/.modal.toml` |

#![forbid(unsafe_code)]

mod builder;
mod control;
mod grpc;
mod images;
mod network;
mod output;
mod processes;
mod profile;
mod router;
mod sandboxes;
mod snapshots;
mod specs;
mod tags;
mod vendor;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

pub use builder::ModalBuilder;
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Error, ErrorKind, Isolation, Result, SpecReport};
use sandkit_remote::settings::Variables;
use sandkit_remote::supervised::TransportLimits;
use sandkit_remote::vendor::{ImageSource, ServiceProfile, SnapshotMethod, VendorConfig, usual_description};

use crate::control::Control;
use crate::profile::Profile;
use crate::vendor::ModalVendor;

const NAME: &str = "modal";
const SETTINGS: &[&str] = &[
    "app",
    "image",
    "images",
    "lease",
    "max_lifetime",
    "request_timeout",
    "create_wait",
];
const DEFAULT_APP: &str = "sandkit";
const MAX_APP_NAME_BYTES: usize = 64;

static SERVICE: ServiceProfile = ServiceProfile {
    backend: NAME,
    describe,
    image_noun: "image",
    // Small, and has Perl.
    default_image: "debian:bookworm-slim",
    image_source: ImageSource::Registries,
    max_lifetime: Duration::from_hours(24),
    transport_limits: TransportLimits {
        // Variables travel as a Modal secret, whose limit the client does not state. This keeps each under 32 KiB.
        max_inline_bytes: 15 << 10,
        // As in Modal's own client.
        max_stdin_chunk: 256 << 10,
        output_window: 2 << 20,
        is_text_only: false,
    },
    snapshot_method: SnapshotMethod::InPlace {
        boot_empties_tmp: false,
    },
    round_size: specs::round_size,
    refusals: specs::refusals,
};

/// The factory for the backend `modal`.
///
/// # Errors
///
/// Opening the backend fails as `Unavailable` if one of Modal's own settings is missing, malformed or not supported,
/// and as `InvalidInput` if a setting of the backend is malformed.
#[derive(Debug, Clone, Default)]
pub struct Modal {
    variables: Variables,
}

impl Modal {
    /// A factory that reads Modal's variables and `~/.modal.toml` when the backend is opened.
    pub fn new() -> Self {
        Self::default()
    }

    /// A factory that reads only `variables`, and nothing from the environment.
    ///
    /// It reads a file of profiles only if `variables` has `MODAL_CONFIG_PATH` or the home folder's variable.
    pub fn with_variables(variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self {
            variables: Variables::only(variables),
        }
    }
}

#[async_trait]
impl BackendFactory for Modal {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        SETTINGS
    }

    fn best_case(&self) -> Option<Description> {
        Some(describe())
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        app_name(&request.settings)?;
        let config = read_config("", &request.settings)?;
        let mut report = sandkit_remote::vendor::check(&SERVICE, &request)?;
        report
            .refusals
            .extend(specs::image_refusal(&request.spec, &config.images));
        report.caveats.extend(specs::caveats(&request.spec));
        Ok(report)
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let variables = self.variables.clone();
        // Opening reads the profile and the system's CA certificates from disk.
        let opening = tokio::task::spawn_blocking(move || open(&variables, &settings));
        opening
            .await
            .map_err(|cause| Error::io("cannot read Modal's settings", cause.into()))?
    }
}

fn describe() -> Description {
    let mut description = usual_description(NAME);
    // Modal's default runtime is gVisor.
    description.isolation = Isolation::UserSpaceKernel;
    description.caveats = specs::general_caveats();
    description
}

fn open(variables: &Variables, settings: &Settings) -> Result<Arc<dyn BackendDriver>> {
    let app = app_name(settings)?;
    let profile = Profile::load(variables)?;
    let mut config = read_config(&profile.servers[0].to_string(), settings)?;
    let details = &mut config.description.details;
    details.insert("app".into(), app.clone());
    if !profile.environment.is_empty() {
        details.insert("environment".into(), profile.environment.clone());
    }
    let control = Control::new(profile, variables, app, config.request_timeout)?;
    let vendor = ModalVendor::new(control, config.max_lifetime);
    Ok(sandkit_remote::vendor::open(config, vendor))
}

/// Every sandbox has `max_lifetime` as its timeout, so one that Modal refuses would fail every spawn.
fn read_config(url: &str, settings: &Settings) -> Result<VendorConfig> {
    let config = VendorConfig::new(&SERVICE, url, settings)?;
    if config.max_lifetime > SERVICE.max_lifetime {
        let error = Error::new(
            ErrorKind::InvalidInput,
            "the setting `max_lifetime` is over Modal's limit",
        );
        return Err(error.with_fix("use at most 24h"));
    }
    Ok(config)
}

fn app_name(settings: &Settings) -> Result<String> {
    let name = settings.get("app").unwrap_or(DEFAULT_APP);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_APP_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(name.into());
    }
    let message = format!("the setting `app` is not a name for an app on Modal: {name:?}");
    Err(Error::new(ErrorKind::InvalidInput, message).with_fix("use up to 64 letters, digits, `-`, `_` and `.`"))
}
