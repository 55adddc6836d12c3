//! envd's `filesystem.Filesystem` service, and `/files`.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::connect::Empty;
use crate::proto_json::{as_text, is_zero};

/// The request of `Stat`, `MakeDir`, `ListDir` and `Remove`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AtPath {
    pub path: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub depth: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

#[derive(Debug, Serialize)]
pub struct OneEntry {
    pub entry: Entry,
}

#[derive(Debug, Serialize)]
pub struct Entries {
    pub entries: Vec<Entry>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// A link's is its target's.
    #[serde(rename = "type")]
    pub kind: FileType,
    pub path: String,
    #[serde(serialize_with = "as_text")]
    pub size: u64,
    pub mode: u32,
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: DateTime<Utc>,
    #[serde(skip_serializing_if = "is_zero")]
    pub symlink_target: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub is_symlink: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum FileType {
    #[serde(rename = "FILE_TYPE_UNSPECIFIED")]
    Other,
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    pub path: String,
    pub recursive: bool,
    pub include_entry: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchReply {
    Start(Empty),
    Filesystem(Box<Event>),
    Keepalive(Empty),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    pub watcher_id: String,
}

#[derive(Debug, Serialize)]
pub struct Events {
    pub events: Vec<Event>,
}

#[derive(Debug, Serialize)]
pub struct Event {
    /// From the watched folder.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: EventType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum EventType {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
}

/// The query of `/files`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Transfer {
    pub path: String,
    pub username: String,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

/// One file of an upload's reply.
#[derive(Debug, Serialize)]
pub struct Written {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub metadata: BTreeMap<String, String>,
}
