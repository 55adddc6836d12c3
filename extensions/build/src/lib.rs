//! Builds a Dockerfile into a named image, in sandboxes and with no Docker daemon.
//!
//! ```no_run
//! # use sandkit_build::Build;
//! # use sandkit_core::*;
//! # async fn example(backend: Backend) -> Result<()> {
//! let build = Build::new("./app").arg("VERSION", "1.2").allow("pypi.org");
//! build.run(&backend, "app:1").await?;
//! let sandbox = backend.spawn(Spec::image("app:1")).await?;
//! # Ok(()) }
//! ```

// A build has four phases, each of which ends before the next starts:
//
// 1. `dockerfile` parses the text.
// 2. `plan::outline` finds the stages that the target needs, and refuses what sandkit does not support.
// 3. `plan` expands the variables, reads the `context`, and works out each stage's steps and configuration.
// 4. `execute` takes each step from the `cache`, or performs it in a `stage_sandbox` through `run` or `copy`.

#![cfg(unix)]
#![forbid(unsafe_code)]

mod cache;
mod context;
mod copy;
mod dockerfile;
mod events;
mod execute;
mod guest_files;
mod locate;
mod options;
mod pattern;
mod plan;
mod run;
mod stage_sandbox;

pub use cache::{CACHE_LABEL, prune_cache, prune_cache_scope};
pub use events::BuildEvent;
pub use options::{Build, BuildReport};
