//! The messages of E2B's protocol, which sandkit's E2B backend sends as a client and its gateway reads as a server.
//!
//! | Module | Job |
//! |---|---|
//! | [`control`] | The control plane: a REST API that creates, pauses and deletes sandboxes |
//! | [`templates`] | The part of the control plane that builds templates |
//! | [`process`], [`filesystem`] | The two services of envd, E2B's daemon in each sandbox |
//! | [`connect`] | The Connect protocol, in which envd's services are called |
//! | [`header`] | The names of HTTP headers |
//!
//! This crate is internal to sandkit: any release may change it.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "the names are E2B's own")]

pub mod connect;
pub mod control;
pub mod filesystem;
pub mod process;
mod proto_json;
pub mod templates;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
pub use proto_json::Base64;
use sha2::{Digest, Sha256};

/// The port on which envd listens in a sandbox.
pub const ENVD_PORT: u16 = 49983;
/// The port of E2B's code interpreter in a sandbox.
pub const INTERPRETER_PORT: u16 = 49999;

/// The names of the HTTP headers that the protocol uses.
pub mod header {
    pub const API_KEY: &str = "x-api-key";
    pub const ACCESS_TOKEN: &str = "x-access-token";
    pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
    pub const SANDBOX_ID: &str = "e2b-sandbox-id";
    pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
    pub const NEXT_TOKEN: &str = "x-next-token";
    pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
    pub const SHOULD_RETRY: &str = "should-retry";
    pub const TIMEOUT: &str = "connect-timeout-ms";
    pub const KEEPALIVE: &str = "keepalive-ping-interval";
    /// Sent only by sandkit's gateway, on `/health`: the isolation level of the gateway's backend.
    pub const ISOLATION: &str = "sandkit-isolation";
    /// Sent only by sandkit's gateway, on `/health`: the capabilities of the gateway's backend, joined by commas.
    pub const CAPABILITIES: &str = "sandkit-capabilities";
}

/// The signature that lets a URL `read` or `write` (the `operation`) the file `path` without the access token's header.
pub fn signature(path: &str, operation: &str, user: &str, token: &str, expiry: Option<i64>) -> String {
    let expiry = expiry.map(|seconds| format!(":{seconds}")).unwrap_or_default();
    let digest = Sha256::digest(format!("{path}:{operation}:{user}:{token}{expiry}"));
    format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
}
