//! A sandbox's file changes as an OCI layer: the requests to pack and apply one, and its [`format`](mod@format).
//!
//! sandkit-linux does the work: in the agent, or in [`Role::ReadLayer`](crate::Role::ReadLayer) where the host
//! holds the sandbox's files.

pub mod content;
mod cursor;
pub mod format;

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::cursor::{Cursor, Stamp, Time};
use crate::id_map::IdMap;
use crate::plan::PlannedEntry;
use crate::wire::{ByteString, Failure};

/// Where every runtime mounts something of its own.
pub const RUNTIME_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Says whether an overlay can rename a lower folder, unless its mount says otherwise.
pub const REDIRECT_DIR_PARAMETER: &str = "/sys/module/overlay/parameters/redirect_dir";

/// An absolute path that may differ from the image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Candidate {
    /// The path goes into the layer if it exists.
    Written(ByteString),
    /// The image has the path, so the layer deletes it if it no longer exists.
    Inherited(ByteString),
    /// The path was written, and still counts as the image's.
    AsInImage(ByteString),
    /// Of an image: the path goes into the layer with all that is under it.
    Subtree(ByteString),
    /// Where a written file has data, for an agent whose root cannot tell data from holes. The ranges are in order.
    Extents(ByteString, Vec<Range<u64>>),
}

impl Candidate {
    /// Every file of an image.
    pub fn whole_image() -> Self {
        Self::Subtree(ByteString::from_os_str("/"))
    }

    /// The path, whose order is that of a layer: each folder directly before its content.
    pub fn path(&self) -> &Path {
        let (Self::Written(path)
        | Self::Inherited(path)
        | Self::AsInImage(path)
        | Self::Subtree(path)
        | Self::Extents(path, _)) = self;
        path.as_path()
    }
}

/// The folders from which a sandbox's layer is made, as seen from outside its root: by the host, or by a VM's agent.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LayerFolders {
    /// What the sandbox wrote: an overlay's upper folder, or else its whole root.
    pub written: ByteString,
    /// The unpacked layers of the snapshot that the sandbox started from, topmost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshot_layers: Vec<ByteString>,
    /// The image's files, or its topmost layer.
    pub image: ByteString,
    /// The image's other layers, topmost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lower_image_layers: Vec<ByteString>,
    /// The initial entries of the image `host`. They are created at `image` when first needed.
    pub skeleton: Option<Vec<PlannedEntry>>,
    /// Mount points, with symbolic links resolved. A layer leaves out what they cover.
    #[serde(rename = "mounted")]
    pub mount_points: Vec<ByteString>,
    /// The user and group that own every file, on a backend with one user.
    #[serde(rename = "sole_owner")]
    pub single_user: Option<(u32, u32)>,
    /// The sandbox's user namespace, in which files that belong to subordinate ids are read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id_map: Option<IdMap>,
}

impl LayerFolders {
    /// Whether `written` is an overlay's upper folder. The image `host` has an overlay only under a snapshot's layers.
    pub fn is_overlay(&self) -> bool {
        self.skeleton.is_none() || !self.snapshot_layers.is_empty()
    }

    /// The image's layers, topmost first.
    pub fn image_layers(&self) -> Vec<ByteString> {
        [std::slice::from_ref(&self.image), &self.lower_image_layers].concat()
    }

    /// Every folder below `written`, topmost first.
    pub fn lowers(&self) -> Vec<ByteString> {
        [self.snapshot_layers.clone(), self.image_layers()].concat()
    }

    /// The sandbox's id map, if that has subordinate ids.
    pub fn subordinate_ids(&self) -> Option<&IdMap> {
        self.id_map.as_ref().filter(|id_map| id_map.has_subordinate_ids())
    }
}

/// What [`Role::ReadLayer`](crate::Role::ReadLayer) reads from stdin. It ends by writing a [`LayerReport`] to stderr.
#[derive(Debug, Serialize, Deserialize)]
pub enum LayerJob {
    /// Prints a capture of the changes.
    Changes {
        /// The sandbox's files.
        layer_folders: LayerFolders,
        /// The capture whose files need not be read again.
        since: Option<Cursor>,
    },
    /// Prints the files that the agent made for itself, which saved processes may have open.
    AgentFiles(LayerFolders),
    /// Prints a capture of what the image has at some paths.
    Originals {
        /// The sandbox's files, of which only the image is read.
        layer_folders: LayerFolders,
        /// What to read.
        candidates: Vec<Candidate>,
    },
    /// Prints the [`Candidate`]s as JSON, whichever way the overlay marks deletions.
    #[serde(rename = "Survey")]
    ListCandidates(LayerFolders),
    /// Prints the file at `written`, which is a container's table of mounts, and then [`REDIRECT_DIR_PARAMETER`].
    PrintMounts(LayerFolders),
    /// Creates `written`, as the upper folder of an overlay to which the layer that follows on stdin was applied.
    Unpack(LayerFolders),
}

impl LayerJob {
    /// The sandbox's files.
    pub fn layer_folders(&self) -> &LayerFolders {
        let (Self::Changes { layer_folders, .. }
        | Self::AgentFiles(layer_folders)
        | Self::Originals { layer_folders, .. }
        | Self::ListCandidates(layer_folders)
        | Self::PrintMounts(layer_folders)
        | Self::Unpack(layer_folders)) = self;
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
