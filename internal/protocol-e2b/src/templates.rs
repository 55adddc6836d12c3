//! The messages that build and tag templates.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::control::UnknownFields;

/// The request for a new build of a template, which is made if it is missing.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NewBuild {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    pub name: String,
    pub tags: Option<Vec<String>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

#[derive(Debug, Serialize)]
pub struct RequestedBuild {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub public: bool,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
}

/// Where to send the files of one `COPY`, as a tar.
#[derive(Debug, Serialize)]
pub struct UploadLink {
    pub present: bool,
    pub url: String,
}

/// What a build does.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub steps: Vec<Step>,
    /// Whether to leave the cache unused.
    pub force: bool,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: bool,
    /// This field and the next two say how the client packs the step's files, and ask nothing of the server.
    pub force_upload: Option<bool>,
    pub resolve_symlinks: Option<bool>,
    pub gzip: Option<bool>,
    #[serde(flatten)]
    pub unknown_fields: UnknownFields,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildInfo {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildStatus,
    pub logs: Vec<String>,
    pub log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<FailureReason>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Debug, Clone, Serialize)]
pub struct LogEntry {
    pub timestamp: DateTime<Utc>,
    /// `info` or `warn`.
    pub level: &'static str,
    pub message: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct FailureReason {
    pub message: String,
    /// `base`, the step's number from 1, or `finalize`.
    pub step: String,
}

#[derive(Debug, Serialize)]
pub struct AliasInfo {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub public: bool,
}

#[derive(Debug, Deserialize)]
pub struct AssignTags {
    /// `NAME` or `NAME:TAG`.
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct AssignedTags {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub tags: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RemoveTags {
    pub name: String,
    pub tags: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub created_at: DateTime<Utc>,
}
