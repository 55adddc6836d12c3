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

mod control;
mod envd;
mod failure;
mod fleet;
mod keys;
mod ports;
mod server;
mod settings;
mod store;

pub use sandkit_mcp::serve_mcp;
pub use server::Server;
pub use settings::Gateway;

use sandkit_support::lock;
