//! The requests and responses of E2B's control plane. Durations are in seconds.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::proto_json::is_zero;

/// The least `pausedRetentionSeconds` that E2B accepts.
pub const MIN_RETENTION_SECONDS: u64 = 3600;
/// The CIDR block that stands for every address in `denyOut`.
pub const ALL_ADDRESSES: &str = "0.0.0.0/0";

/// Collects the fields that a type does not declare, so that a server can refuse them rather than ignore them.
pub type UnknownFields = BTreeMap<String, serde_json::Value>;

/// The body of an error response.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
}

/// The request that creates a sandbox.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub timeout: Option<u64>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "is_zero")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    #[serde(skip_serializing_if = "is_zero")]
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB", skip_serializing_if = "is_zero")]
    pub memory_mb: Option<u32>,
    #[serde(skip_serializing_if = "is_zero")]
    pub auto_pause: Option<bool>,
    #[serde(skip_serializing_if = "is_zero")]
    pub auto_pause_memory: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<AutoResume>,
    #[serde(skip_serializing_if = "is_zero")]
    pub paused_retention_seconds: Option<u64>,
    /// Asks for an envd access token, which `/v2/sandboxes` always gives.
    #[serde(skip_serializing_if = "is_zero")]
    pub secure: Option<bool>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

/// Hides the variables and the metadata.
impl std::fmt::Debug for NewSandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NewSandbox")
            .field("template_id", &self.template_id)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AutoResume {
    pub enabled: bool,
}

/// A sandbox's network rules: part of [`NewSandbox`], and the whole body of a request that changes them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkConfig {
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "is_zero")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "is_zero")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "is_zero")]
    pub mask_request_host: Option<String>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

/// Hides the unknown fields, which may hold headers to inject.
impl std::fmt::Debug for NetworkConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NetworkConfig")
            .field("allow_out", &self.allow_out)
            .field("deny_out", &self.deny_out)
            .field("allow_internet_access", &self.allow_internet_access)
            .finish_non_exhaustive()
    }
}

/// The ids, tokens and domain with which a client reaches a sandbox.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxAccess {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "clientID", default)]
    pub client_id: String,
    pub envd_version: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub envd_access_token: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub traffic_access_token: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub domain: Option<String>,
}

/// Hides the tokens.
impl std::fmt::Debug for SandboxAccess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SandboxAccess")
            .field("sandbox_id", &self.sandbox_id)
            .finish_non_exhaustive()
    }
}

/// A sandbox's state, alone or in a list.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub access: SandboxAccess,
    pub started_at: DateTime<Utc>,
    pub end_at: DateTime<Utc>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    #[serde(rename = "diskSizeMB", default)]
    pub disk_size_mb: u64,
    pub state: State,
    /// E2B's SDK needs this key and `expiresAt` to be present, even when they are null.
    pub paused_retention_seconds: Option<u64>,
    /// When a paused sandbox is deleted.
    pub expires_at: Option<DateTime<Utc>>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub lifecycle: Option<Lifecycle>,
}

/// Hides the metadata, in which sandkit stores a sandbox's variables.
impl std::fmt::Debug for SandboxDetail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SandboxDetail")
            .field("access", &self.access)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Paused,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub auto_resume: bool,
    /// `kill` or `pause`.
    pub on_timeout: &'static str,
}

/// The body of the actions `timeout`, `connect`, `pause`, `snapshots` and `fork`. Each reads only a few of the fields.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ActionRequest {
    #[serde(skip_serializing_if = "is_zero")]
    pub timeout: Option<u64>,
    #[serde(skip_serializing_if = "is_zero")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub memory: Option<bool>,
    #[serde(skip_serializing_if = "is_zero")]
    pub count: Option<usize>,
    #[serde(skip_serializing_if = "is_zero")]
    pub require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

/// The request that sets how long a paused sandbox is kept.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    pub paused_retention_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    #[serde(default)]
    pub names: Vec<String>,
}

/// The outcome for one clone of a fork.
#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    Sandbox(SandboxAccess),
    Error(ApiError),
}

/// One sample of a sandbox's use of resources.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    pub timestamp: DateTime<Utc>,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Percent-encodes every character that is not unreserved in a URL.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Encodes the query parameter `metadata`. As in E2B's SDK, each key and value is escaped twice beforehand.
pub fn encode_filter<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let pairs = pairs.map(|(key, value)| format!("{}={}", escape(&escape(key)), escape(&escape(value))));
    pairs.collect::<Vec<_>>().join("&")
}

/// The inverse of [`encode_filter`]. `None` if `filter` is malformed.
pub fn decode_filter(filter: &str) -> Option<Vec<(String, String)>> {
    let decode = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        Some((unescape(key)?, unescape(value)?))
    };
    unescape(filter)?
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(decode)
        .collect()
}

fn unescape(text: &str) -> Option<String> {
    let with_spaces = text.replace('+', " ");
    let decoded = percent_decode_str(&with_spaces).decode_utf8().ok()?;
    Some(decoded.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_escaped_as_the_sdk_does_it() {
        let filter = encode_filter([("a b", "c&d"), ("e", "f")].into_iter());
        assert_eq!(escape(&filter), "a%252520b%3Dc%252526d%26e%3Df");
        assert_eq!(
            decode_filter(&filter).unwrap(),
            [("a b".into(), "c&d".into()), ("e".into(), "f".into())]
        );
        assert_eq!(decode_filter("no value"), None);
    }
}
