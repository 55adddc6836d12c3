//! Serves any sandkit backend over E2B's protocol, so that an application written on E2B's own
//! SDK runs on it unchanged. [`serve_mcp`] serves one sandbox's tools to an MCP client.
//!
//! ```no_run
//! # async fn serve(backend: sandkit_core::Backend) -> sandkit_core::Result<()> {
//! let gateway = sandkit_gateway::Gateway::new(backend).template("base", "python:3.12");
//! let server = gateway.bind(([127, 0, 0, 1], 3000).into()).await?;
//! for (name, value) in server.client_variables() {
//!     println!("{name}={value}");
//! }
//! server.run(std::future::pending()).await
//! # }
//! ```
//!
//! # Modules
//!
//! `server` listens, `connections` serves each connection, and `routing` sends each request one of four ways, by its `target` and its path:
//!
//! - `control` is E2B's control plane, which creates, lists and ends sandboxes, and builds `templates`. It needs an API key.
//! - `envd` runs commands and moves files, as the daemon of that name does in E2B's sandboxes. It needs the
//!   sandbox's access token.
//! - `interpreter` runs cells, as E2B's code interpreter does. It needs the sandbox's tokens too.
//! - `ports` is a reverse proxy to the servers inside a sandbox.
//!
//! All four act on the `manager`, which tracks the sandboxes, enforces their timeouts and keeps their descriptors in
//! the `store`. `failure` turns errors into responses. A *tenant* is the holder of one API key.

#![forbid(unsafe_code)]

mod connections;
mod control;
mod envd;
mod extract;
mod failure;
mod interpreter;
mod keys;
mod manager;
mod ports;
mod routing;
mod server;
mod settings;
mod store;
mod target;
mod templates;
#[cfg(test)]
mod tests;

pub use sandkit_mcp::serve_mcp;
pub use server::Server;
pub use settings::Gateway;
