//! E2B's messages, as the backend sends them and the gateway reads them. Internal to sandkit.

#![allow(missing_docs, reason = "the names are E2B's own")]

pub mod connect;
pub mod control;
pub mod filesystem;
pub mod process;
mod proto_json;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
pub use proto_json::Base64;
use sha2::{Digest, Sha256};

/// Where envd listens in a sandbox.
pub const ENVD_PORT: u16 = 49983;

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
    /// Only from sandkit's gateway, on `/health`: what its backend is.
    pub const ISOLATION: &str = "sandkit-isolation";
    /// The same: that backend's capabilities, joined by commas.
    pub const CAPABILITIES: &str = "sandkit-capabilities";
}

/// What makes a URL for `operation` (`read` or `write`) on `path` valid without a header.
pub fn signature(path: &str, operation: &str, user: &str, token: &str, expiry: Option<i64>) -> String {
    let expiry = expiry.map(|seconds| format!(":{seconds}")).unwrap_or_default();
    let digest = Sha256::digest(format!("{path}:{operation}:{user}:{token}{expiry}"));
    format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
}
