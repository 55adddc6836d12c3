//! The messages of envd's `filesystem.Filesystem` service, and of its `/files` endpoint for uploads and downloads.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::connect::Empty;
use crate::proto_json::{as_text, is_zero};

/// The request of `Stat`, `MakeDir`, `ListDir` and `Remove`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    pub path: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub depth: u32,
}

/// The request of `Move`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

/// The response of `Stat`, `MakeDir` and `Move`.
#[derive(Debug, Serialize)]
pub struct OneEntry {
    pub entry: Entry,
}

/// The response of `ListDir`.
#[derive(Debug, Serialize)]
pub struct Entries {
    pub entries: Vec<Entry>,
}

/// The metadata of a file, folder or symlink.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// For a symlink, the type of its target.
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

/// The request of `WatchDir` and `CreateWatcher`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    pub path: String,
    pub recursive: bool,
    pub include_entry: bool,
}

/// One message in the response of `WatchDir`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchReply {
    Start(Empty),
    Filesystem(Box<Event>),
    Keepalive(Empty),
}

/// Names a watcher that is polled rather than streamed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    pub watcher_id: String,
}

/// The response of `GetWatcherEvents`.
#[derive(Debug, Serialize)]
pub struct Events {
    pub events: Vec<Event>,
}

/// One change under a watched folder.
#[derive(Debug, Serialize)]
pub struct Event {
    /// The path, relative to the watched folder.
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
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FilesQuery {
    pub path: String,
    pub username: String,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

/// Hides the signature.
impl std::fmt::Debug for FilesQuery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FilesQuery")
            .field("path", &self.path)
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

/// One file in the response to an upload.
#[derive(Debug, Serialize)]
pub struct UploadedFile {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub metadata: BTreeMap<String, String>,
}
