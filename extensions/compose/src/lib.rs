//! Runs a compose file's services as a group of sandboxes, with no Docker daemon.
//!
//! ```no_run
//! # use sandkit_compose::Compose;
//! # use sandkit_core::*;
//! # async fn example(backend: Backend) -> Result<()> {
//! let project = Compose::new("compose.yaml").group("shop").up(&backend).await?;
//! project.service("web")?.exec(Command::shell("pytest")).await?;
//! project.down().await
//! # }
//! ```

// `load` reads the files, through `yaml` and `variables`, into the `model`. `host_paths` keeps them to their folder.
// `start` turns the model into sandboxes and starts their entry points, and `stop` ends them.

#![cfg(unix)]
#![forbid(unsafe_code)]

mod env_file;
#[doc(hidden)]
pub mod harness;
mod host_paths;
mod labels;
mod load;
mod model;
mod options;
mod project;
mod start;
mod stop;
mod variables;
mod yaml;

pub use labels::SERVICE_LABEL;
pub use options::{Compose, ComposeEvent, Summary};
pub use project::{Project, PublishedPort};
pub use stop::{down, remove_anonymous_volumes, remove_volumes, stop_services};
