//! Hands a sandbox to an agent: [`Tools`] for a model to call, and [`Workspaces`] whose files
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

mod tools;

pub use sandkit_workspace::{Apply, Checkout, Patch, Saved, Seed, Version, Workspace, WorkspaceInfo, Workspaces};
pub use tools::{ToolDefinition, ToolOutput, Tools};

use sandkit_support::lock;

fn invalid(message: impl Into<String>) -> sandkit_core::Error {
    sandkit_core::Error::new(sandkit_core::ErrorKind::InvalidInput, message)
}
