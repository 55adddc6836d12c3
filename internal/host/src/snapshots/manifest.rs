//! A snapshot's `snapshot.json`.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Result, SnapshotId, SnapshotInfo, SnapshotKind};
use sandkit_protocol::layer::Cursor;
use serde::{Deserialize, Serialize};

use super::memory::MemoryManifest;
use crate::descriptor::StoredInfo;
use crate::layers::{LayerRef, Stack};

pub(super) const VERSION: u32 = 2;
pub(super) const MANIFEST_FILE: &str = "snapshot.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    pub(super) source: StoredInfo,
    pub(super) source_expires_at: SystemTime,
    pub(super) created_at: SystemTime,
    /// Whether the snapshot exists only for a fork, and is left out of listings.
    pub(super) temporary: bool,
    /// In version 1, the length of `layer.tar`, which has all of the file changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) layer_size: Option<u64>,
    /// The file changes, lowest layer first.
    #[serde(default)]
    pub(super) layers: Vec<LayerRef>,
    /// What lies over `layers` when the memory is restored: the files that the agent made for itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) agent_layers: Vec<LayerRef>,
    /// Lets the source's next snapshot skip the files that this one has.
    #[serde(default)]
    pub(super) cursor: Option<Cursor>,
    pub(super) left_out: Vec<GuestPath>,
    pub(super) memory: Option<MemoryManifest>,
    #[serde(default)]
    pub(super) labels: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) expires_at: Option<SystemTime>,
}

impl Manifest {
    /// Reads the manifest of the snapshot `id` in `folder`, even one that has expired. Blocks.
    pub(super) fn read(id: &SnapshotId, folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u64,
        }

        let json = fs::read(folder.join(MANIFEST_FILE)).map_err(unreadable(id))?;
        if let Ok(VersionOnly { version }) = serde_json::from_slice(&json)
            && version > VERSION.into()
        {
            let message =
                format!("the snapshot {id} is of a newer version, {version}, and this sandkit reads up to {VERSION}");
            return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
        }
        serde_json::from_slice(&json).map_err(|cause| damaged(id, cause))
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= SystemTime::now())
    }

    pub(super) fn stack(&self, folder: PathBuf) -> Stack {
        Stack::new(folder, self.layers.clone())
    }

    pub(super) fn info(&self, id: SnapshotId) -> SnapshotInfo {
        let kind = if self.memory.is_some() {
            SnapshotKind::Memory
        } else {
            SnapshotKind::Files
        };
        let layers_size: u64 = self
            .layers
            .iter()
            .chain(&self.agent_layers)
            .map(|layer| layer.size)
            .sum();
        let memory_size = self.memory.as_ref().map_or(0, |memory| memory.disk_usage);
        let mut info = SnapshotInfo::new(id, kind, self.source.to_info(self.source_expires_at));
        info.created_at = self.created_at;
        info.size = ByteSize::bytes(self.layer_size.unwrap_or(layers_size) + memory_size);
        info.left_out = self.left_out.clone();
        info.labels = self.labels.clone();
        info.expires_at = self.expires_at;
        info
    }
}

pub(super) fn unreadable(id: &SnapshotId) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}"))
            .with_fix("`sandkit snapshots` lists them"),
        _ => Error::io(format_args!("cannot read the snapshot {id}"), cause),
    }
}

pub(super) fn damaged(id: &SnapshotId, reason: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidData,
        format!("the snapshot {id} is damaged: {reason}"),
    )
    .with_fix(format!("delete it: sandkit snapshots rm {id}"))
}
