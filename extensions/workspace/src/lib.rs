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
//! - `store` creates and finds workspaces, and `workspace` is the handle. `seed` fetches the first files, with the help
//!   of `import` and `history`.
//! - `checkout` ties a workspace to a sandbox. `restore` writes a version to the sandbox's `work_folder`, and
//!   `capture` finds what has changed there. `size_limit` and `left_out` cover what a save cannot hold.
//! - `tree` lists a version's files, each as a `node`. `objects` stores contents by digest, `tree_store` stores trees
//!   there, and `state` lists the versions. `locks` lets one process at a time change the state, and `markers` back up
//!   its holder.
//! - `rollback` returns to an earlier version, and `refresh` brings in the host's newer files.
//! - `changes` compares two trees, and `patch` shows the result. `apply` plans the changes to a host folder, and
//!   `host_folder` writes them.

#![forbid(unsafe_code)]

mod apply;
mod capture;
mod changes;
mod checkout;
mod errors;
mod file_calls;
mod git;
mod history;
mod host_folder;
mod ignores;
mod import;
mod left_out;
mod locks;
mod manager;
mod markers;
mod node;
mod objects;
mod patch;
mod paths;
mod refresh;
mod restore;
mod rollback;
mod seed;
mod size_limit;
mod state;
mod store;
mod tree;
mod tree_store;
mod version;
mod work_folder;
mod workspace;

pub use apply::Apply;
pub use checkout::{Checkout, Saved};
pub use left_out::LeftOutReason;
pub use manager::{WorkspaceClient, WorkspaceManager, WorkspaceNotice};
pub use patch::Patch;
pub use refresh::Refreshed;
pub use seed::Seed;
pub use store::Workspaces;
pub use version::Version;
pub use workspace::{Workspace, WorkspaceInfo};

/// What sandkit's other crates need from this one. This module is no part of the API, and any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::checkout::{
        is_refresh_requested, list_versions, refresh_as_requested, save_thoroughly, temporary_checkout,
        undo_own_changes,
    };
    pub use crate::errors::{invalid, recovery_fix};
    pub use crate::file_calls::{MAX_CONCURRENT_CALLS, has_vanished, is_unreadable, read_within};
    pub use crate::paths::{is_normalized, relative};
    pub use crate::rollback::{Refreshes, version_before_last_change};
    pub use crate::workspace::diff_under;
}
