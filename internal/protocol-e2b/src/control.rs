//! The control plane. Times are in seconds.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::proto_json::is_zero;

/// The least `pausedRetentionSeconds`.
pub const MIN_RETENTION: u64 = 3600;
/// In `denyOut`, every address.
pub const EVERYWHERE: &str = "0.0.0.0/0";

/// The fields that a type does not name, so that none is ignored.
pub type Others = BTreeMap<String, serde_json::Value>;

#[derive(Debug, Serialize, Deserialize)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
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
    /// Asks for an access token, which the newer route always gives.
    #[serde(skip_serializing_if = "is_zero")]
    pub secure: Option<bool>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AutoResume {
    pub enabled: bool,
}

/// Part of a new sandbox, and the whole of a change to its network.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
    pub others: Others,
}

/// How to reach a sandbox.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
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

/// Shows no token.
impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Access")
            .field("sandbox_id", &self.sandbox_id)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    pub access: Access,
    pub started_at: DateTime<Utc>,
    pub end_at: DateTime<Utc>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    #[serde(rename = "diskSizeMB", default)]
    pub disk_size_mb: u64,
    pub state: State,
    /// The SDK needs this key and the next even when they are null.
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

/// The body of `timeout`, `connect`, `pause`, `snapshots` and `fork`, each of which takes a few of these.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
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
    pub others: Others,
}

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

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Forked {
    Sandbox(Access),
    Error(ApiError),
}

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

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The value of the query parameter `metadata`. Each part is escaped twice, before the query itself is.
pub fn encode_filter<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let pairs = pairs.map(|(key, value)| format!("{}={}", escape(&escape(key)), escape(&escape(value))));
    pairs.collect::<Vec<_>>().join("&")
}

pub fn decode_filter(filter: &str) -> Option<Vec<(String, String)>> {
    let unescape = |text: &str| {
        Some(
            percent_decode_str(&text.replace('+', " "))
                .decode_utf8()
                .ok()?
                .into_owned(),
        )
    };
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
