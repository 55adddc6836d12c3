//! A sandbox's file changes as an OCI layer: finding them, packing them and applying them.
//!
//! The same code runs in the agent and, where the host holds a sandbox's files, as a role of its own.

pub mod format;

use serde::{Deserialize, Serialize};

use crate::plan::Content;
use crate::wire::{Failure, Raw};

/// Where every runtime mounts something of its own.
pub const RUNTIME_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// An absolute path that may differ from the image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Candidate {
    /// It goes into the layer if it exists.
    Written(Raw),
    /// The image has it, so the layer deletes it unless it exists.
    Inherited(Raw),
}

/// A sandbox's files as the host sees them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Disk {
    /// What the sandbox wrote: an overlay's upper folder, or with `skeleton` its whole root.
    pub written: Raw,
    /// The image's files.
    pub image: Raw,
    /// What a root with no overlay began as. It is made at `image` when first needed.
    pub skeleton: Option<Vec<Content>>,
    /// Mount points, free of links. What they cover is no part of a layer.
    pub mounted: Vec<Raw>,
    /// The user and group that own every file, on a backend with one user.
    pub sole_owner: Option<(u32, u32)>,
}

/// What the role `layer` reads from stdin. It ends by writing a [`Report`] to stderr.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Prints the changes as a layer.
    Changes {
        /// Whose.
        disk: Disk,
        /// Whether sandkit's own files are kept, since saved processes may have them open.
        exact: bool,
    },
    /// Prints, as a layer, what the image has at these paths.
    Originals {
        /// Whose image.
        disk: Disk,
        /// The paths.
        paths: Vec<Raw>,
    },
    /// Prints the [`Candidate`]s as JSON, whichever way the overlay marks deletions.
    Survey(Disk),
}

/// The pipes and sockets that were left out, or why the job failed.
pub type Report = Result<Vec<Raw>, Failure>;

/// How to apply a layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    /// Where it starts in its file.
    pub offset: u64,
    /// Its size.
    pub length: u64,
    /// Who will own its files.
    pub owners: Owners,
}

/// Who owns the files of a layer once it is applied.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Owners {
    /// Whom it names.
    Kept,
    /// This user, whomever it names.
    GivenTo(String),
    /// The sandbox's one user, and it must name this user and group.
    Only(u32, u32),
    /// The sandbox's one user, whomever it names.
    Flattened,
}
