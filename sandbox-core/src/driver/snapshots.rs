//! Requests and replies about snapshots, layers, diffs and pausing.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::redact::Redacted;
use crate::{GuestPath, SnapshotId, SnapshotKind};

/// What a new sandbox starts from, besides its image: see [`Spec::get_origin`](crate::Spec::get_origin).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Origin {
    /// A snapshot.
    #[non_exhaustive]
    Snapshot {
        /// The snapshot's id.
        id: SnapshotId,
        /// Whether to restore the files alone, or the processes too.
        kind: SnapshotKind,
    },
    /// An archive's changes.
    Layer(Layer),
}

/// File changes as an OCI layer, with the image that they were made on.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Layer {
    /// The uncompressed tar, whose checksum has been verified.
    pub tar: Section,
    /// The image's name at the export. The name may mean another image now.
    pub image: String,
    /// The image's [`image_id`](crate::SandboxInfo::image_id). Restoring on any other image is
    /// [`ImageMismatch`](crate::ErrorKind::ImageMismatch).
    pub image_id: String,
}

impl Layer {
    /// The changes in `tar`, over the image with this name and id.
    #[doc(hidden)]
    pub fn new(tar: Section, image: String, image_id: String) -> Self {
        Self { tar, image, image_id }
    }
}

/// A range of bytes in a host file. Reading blocks and advances through the range, and does not affect a clone.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Section {
    /// The file.
    #[doc(hidden)]
    pub file: Arc<File>,
    /// Where the unread bytes start.
    #[doc(hidden)]
    pub offset: u64,
    /// The number of unread bytes.
    #[doc(hidden)]
    pub length: u64,
}

impl Section {
    /// `length` bytes of `file`, from `offset`.
    #[doc(hidden)]
    pub fn new(file: Arc<File>, offset: u64, length: u64) -> Self {
        Self { file, offset, length }
    }
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.length.try_into().unwrap_or(usize::MAX));
        #[cfg(unix)]
        let length = std::os::unix::fs::FileExt::read_at(&*self.file, &mut buffer[..wanted], self.offset)?;
        #[cfg(windows)]
        let length = std::os::windows::fs::FileExt::seek_read(&*self.file, &mut buffer[..wanted], self.offset)?;
        if length == 0 && wanted > 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file is cut short"));
        }
        self.offset += length as u64;
        self.length -= length as u64;
        Ok(length)
    }
}

/// One item of a layer that is being streamed.
#[derive(Clone)]
#[non_exhaustive]
pub enum LayerItem {
    /// The next chunk of the tar.
    Data(Bytes),
    /// A path that the layer does not hold, such as a mount.
    LeftOut(GuestPath),
}

impl fmt::Debug for LayerItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Data(data) => f.debug_tuple("Data").field(&Redacted::new(data)).finish(),
            Self::LeftOut(path) => f.debug_tuple("LeftOut").field(path).finish(),
        }
    }
}

extensible! {
    /// Asks for a snapshot of one moment. The sandbox keeps running.
    SnapshotRequest(
        /// What the snapshot should hold.
        kind: SnapshotKind,
    ) {
        /// Whether the caller will soon delete the snapshot, as a fork does. If the caller dies, `gc` may remove such a
        /// snapshot.
        temporary: bool,
        /// The snapshot's labels. Only a backend with [`SnapshotLabels`](crate::Capability::SnapshotLabels) gets any.
        labels: BTreeMap<String, String>,
        /// How long the snapshot lasts. That capability is needed for this too.
        lifetime: Option<Duration>,
        /// Whether no sandbox may ever start from the snapshot, so that getting it ready for one can wait.
        is_lazy: bool,
    };

    /// Asks for the workload to be killed, and for the files to be as a snapshot has them.
    RestoreRequest(
        /// The snapshot's id.
        id: SnapshotId,
    );

    /// Asks for an image with the sandbox's files, variables, user and work folder.
    CommitRequest(
        /// The name by which a spec finds the image. An earlier image of that name is replaced.
        name: String,
    ) {
        /// The image's whole configuration, in place of the sandbox's settings.
        config: Option<crate::ImageConfig>,
    };

    /// Asks for the backend's snapshots.
    SnapshotsRequest();

    /// Asks about one snapshot. A snapshot that does not exist is [`NotFound`](crate::ErrorKind::NotFound).
    FindSnapshotRequest(
        /// The snapshot's id.
        id: SnapshotId,
    );

    /// Asks for a snapshot to be deleted. Sandboxes that started from the snapshot keep running.
    DeleteSnapshotRequest(
        /// The snapshot's id.
        id: SnapshotId,
    );

    /// Asks for every file change since the image, at one moment, as an OCI layer.
    LayerRequest();

    /// Asks how the files differ, in any order.
    DiffRequest() {
        /// The snapshot to compare with, in place of the image.
        since: Option<SnapshotId>,
        /// A folder whose differences the caller will discard, so that the driver may leave them out.
        unwanted: Option<GuestPath>,
    };

    /// Asks for the workload to be frozen. A sandbox that is already paused is a success.
    PauseRequest();

    /// Asks for the workload to continue. A sandbox that is not paused is a success.
    ResumeRequest();
}
