//! Hands a sandbox to an AI agent: [`Tools`] for a model to call, and [`Workspaces`] whose files
//! outlive their sandboxes.
//!
//! ```no_run
//! use sandkit_tools::{Seed, Tools, Workspaces};
//!
//! # async fn work(backend: sandkit_core::Backend) -> sandkit_core::Result<()> {
//! let workspace = Workspaces::from_env()?.create("fix-login", Seed::folder("./app")).await?;
//! let checkout = workspace.spawn(&backend, sandkit_core::Spec::image("python:3.12")).await?;
//! let tools = Tools::in_workspace(&checkout).await?;
//!
//! // Offer `tools.definitions()` to the model, and pass on each call that it makes.
//! let output = tools.call("run", serde_json::json!({ "command": "python -m unittest" })).await;
//! println!("{}", output.text);
//!
//! checkout.close().await?;
//! println!("{}", workspace.diff().await?);
//! # Ok(()) }
//! ```
//!
//! # Modules
//!
//! `tools` holds the catalogue and dispatches each call. `definition` derives a tool's schema from its struct and
//! parses the call's arguments into that struct. The tools are in `commands`, `code`, `background`, `read`, `edit`, `find`,
//! `preview` and `versions`, which also saves around each change. `text` and `image` format results for the model.

#![forbid(unsafe_code)]

mod background;
mod code;
mod commands;
mod definition;
mod edit;
mod find;
mod image;
mod preview;
mod read;
mod text;
mod tools;
mod versions;

pub use definition::ToolDefinition;
pub use image::ToolImage;
pub use sandkit_workspace::{
    Apply, Checkout, LeftOutReason, Patch, Refreshed, Saved, Seed, Version, Workspace, WorkspaceClient, WorkspaceInfo,
    WorkspaceManager, WorkspaceNotice, Workspaces,
};
pub use tools::{ToolOutput, Tools};

/// What sandkit's other crates need from this one. This module is no part of the API, and any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use sandkit_workspace::internal::recovery_fix;

    pub use crate::tools::{definitions_before_start, instructions_before_start, is_tool};
    pub use crate::versions::OTHER_PROCESS;
}
