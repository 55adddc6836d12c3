//! A sandbox's file changes as an OCI layer: the requests to pack and apply one, and its [`format`](mod@format).
//!
//! sandkit-linux does the work: in the agent, or in [`Role::ReadLayer`](crate::Role::ReadLayer) where the host
//! holds the sandbox's files.

pub mod format;

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::id_map::IdMap;
use crate::plan::PlannedEntry;
use crate::wire::{ByteString, Failure};

/// Where every runtime mounts something of its own.
pub const RUNTIME_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// An absolute path that may differ from the image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Candidate {
    /// The path goes into the layer if it exists.
    Written(ByteString),
    /// The image has the path, so the layer deletes it if it no longer exists.
    Inherited(ByteString),
}

impl Candidate {
    /// The path, whose order is that of a layer: each folder directly before its content.
    pub fn path(&self) -> &Path {
        let (Self::Written(path) | Self::Inherited(path)) = self;
        path.as_path()
    }
}

/// The folders from which a sandbox's layer is made, as seen from outside its root: by the host, or by a VM's agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LayerFolders {
    /// What the sandbox wrote: an overlay's upper folder, or with `skeleton` its whole root.
    pub written: ByteString,
    /// The image's files.
    pub image: ByteString,
    /// The initial entries of a root that has no overlay. They are created at `image` when first needed.
    pub skeleton: Option<Vec<PlannedEntry>>,
    /// Mount points, with symbolic links resolved. A layer leaves out what they cover.
    #[serde(rename = "mounted")]
    pub mount_points: Vec<ByteString>,
    /// The user and group that own every file, on a backend with one user.
    #[serde(rename = "sole_owner")]
    pub single_user: Option<(u32, u32)>,
    /// The user namespace in which to read the files, if they may belong to subordinate ids.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id_map: Option<IdMap>,
}

/// What [`Role::ReadLayer`](crate::Role::ReadLayer) reads from stdin. It ends by writing a [`LayerReport`] to stderr.
#[derive(Debug, Serialize, Deserialize)]
pub enum LayerJob {
    /// Prints the changes as a layer.
    Changes {
        /// The sandbox's files.
        #[serde(rename = "disk")]
        layer_folders: LayerFolders,
        /// Whether to include the files that the agent made for itself, since saved processes may have them open.
        #[serde(rename = "exact")]
        keep_agent_files: bool,
    },
    /// Prints, as a layer, what the image has at these paths.
    Originals {
        /// The sandbox's files, of which only the image is read.
        #[serde(rename = "disk")]
        layer_folders: LayerFolders,
        /// The absolute paths to read.
        paths: Vec<ByteString>,
    },
    /// Prints the [`Candidate`]s as JSON, whichever way the overlay marks deletions.
    #[serde(rename = "Survey")]
    ListCandidates(LayerFolders),
}

impl LayerJob {
    /// The sandbox's files.
    pub fn layer_folders(&self) -> &LayerFolders {
        let (Self::Changes { layer_folders, .. }
        | Self::Originals { layer_folders, .. }
        | Self::ListCandidates(layer_folders)) = self;
        layer_folders
    }
}

/// The pipes and sockets that were left out, or why the job failed.
pub type LayerReport = Result<Vec<ByteString>, Failure>;

/// How to apply a layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RestoreOptions {
    /// Where the layer starts in its file.
    pub offset: u64,
    /// The layer's size in bytes.
    pub length: u64,
    /// Who will own the layer's files.
    pub owners: Ownership,
}

/// Who owns the files of a layer once it is applied.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ownership {
    /// Each file keeps the owner that the layer names.
    #[serde(rename = "Kept")]
    Preserve,
    /// This user gets every new file.
    #[serde(rename = "GivenTo")]
    AssignTo(String),
    /// The sandbox's only user gets every file. The layer is refused if a new file names another uid or gid than these.
    #[serde(rename = "Only")]
    RequireSingle(u32, u32),
    /// The sandbox's only user gets every file, whatever owner the layer names.
    #[serde(rename = "Flattened")]
    Flatten,
}
