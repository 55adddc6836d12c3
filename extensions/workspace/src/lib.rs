//! Workspaces: named, versioned sets of files that outlive sandboxes.
//!
//! ```no_run
//! use sandkit_core::{Backend, Command, Spec};
//! use sandkit_workspace::{Seed, Workspaces};
//!
//! # async fn work(backend: Backend) -> sandkit_core::Result<()> {
//! let workspace = Workspaces::from_env()?.create("fix-login", Seed::folder("./app")).await?;
//! let checkout = workspace.spawn(&backend, Spec::image("python:3.12")).await?;
//! checkout.sandbox().exec(Command::shell("echo fixed >> NOTES")).await?;
//! checkout.close().await?;
//!
//! // The host's folder changes only when an apply is committed.
//! let apply = workspace.prepare_apply().await?;
//! println!("{}", apply.patch());
//! apply.commit().await?;
//! # Ok(()) }
//! ```
//!
//! [`WorkspaceManager`] works on workspaces by name, with the rules of the `sandkit` program.
//!
//! # Modules, in the order of a workspace's life
//!
//! - `store` creates and finds workspaces, `seed` imports the first files, and `workspace` is the handle.
//! - `checkout` ties a workspace to a sandbox. `restore` writes a version to the sandbox's `work_folder`,
//!   and `capture` reads that folder back, with the help of `walk` and `size_limit`.
//! - `tree` lists a version's files, `objects` stores contents and trees by digest, and `state` lists the
//!   versions. `locks` lets one process at a time change the state, and `markers` back up its holder.
//! - `changes` compares two trees, and `patch` shows the result. `apply` plans the changes to a host folder, and
//!   `host_folder` writes them.

#![forbid(unsafe_code)]

mod apply;
mod capture;
mod changes;
mod checkout;
mod errors;
mod git;
mod host_folder;
mod ignores;
mod locks;
mod manager;
mod markers;
mod objects;
mod patch;
mod paths;
mod restore;
mod seed;
mod size_limit;
mod state;
mod store;
mod tree;
mod version;
mod walk;
mod work_folder;
mod workspace;

pub use apply::Apply;
pub use checkout::{Checkout, Saved};
pub use manager::{WorkspaceClient, WorkspaceManager, WorkspaceNotice};
pub use patch::Patch;
pub use seed::Seed;
pub use store::Workspaces;
pub use version::Version;
pub use workspace::{Workspace, WorkspaceInfo};

/// What sandkit-tools needs from this crate. This module is no part of the API, and any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::checkout::{list_versions, temporary_checkout};
    pub use crate::errors::invalid;
    pub use crate::paths::{is_normalized, relative};
    pub use crate::version::previous_version_number;
    pub use crate::walk::{Listing, MAX_CONCURRENT_CALLS, Walk, has_vanished, is_unreadable, read_within};
    pub use crate::workspace::diff_under;
}
