//! Requests and replies about saved states.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;

use crate::{GuestPath, SnapshotId, SnapshotKind};

/// What a new sandbox starts from, besides its image: see [`Spec::get_origin`](crate::Spec::get_origin).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Origin {
    /// A snapshot.
    #[non_exhaustive]
    Snapshot {
        /// Which one.
        id: SnapshotId,
        /// How much of it.
        kind: SnapshotKind,
    },
    /// An archive's changes.
    Layer(Layer),
}

/// File changes as an OCI layer, with the image that they were made on.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Layer {
    /// The plain tar, whose checksum has been verified.
    pub tar: Section,
    /// The image's name then, which may mean another image now.
    pub image: String,
    /// Its [`image_id`](crate::SandboxInfo::image_id). Any other image is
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

/// Stored bytes. Reading uses them up, and does not affect a clone.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Section {
    /// The file.
    #[doc(hidden)]
    pub file: Arc<File>,
    /// Where the part starts.
    #[doc(hidden)]
    pub offset: u64,
    /// Its size.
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
        (self.offset, self.length) = (self.offset + length as u64, self.length - length as u64);
        Ok(length)
    }
}

/// One step of a layer on the move.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum LayerItem {
    /// More of the tar.
    Data(Bytes),
    /// Something that it does not hold, such as a mount.
    LeftOut(GuestPath),
}

extensible! {
    /// Asks for a snapshot of one moment. The sandbox goes on.
    SnapshotRequest(
        /// What it should hold.
        kind: SnapshotKind,
    ) {
        /// Whether the caller will delete it at once, so that it is garbage if the caller dies.
        temporary: bool,
    };

    /// Asks for the backend's snapshots.
    SnapshotsRequest();

    /// Asks about one snapshot. One that does not exist is [`NotFound`](crate::ErrorKind::NotFound).
    FindSnapshotRequest(
        /// Which one.
        id: SnapshotId,
    );

    /// Asks for a snapshot to go. Sandboxes that started from it go on.
    DeleteSnapshotRequest(
        /// Which one.
        id: SnapshotId,
    );

    /// Asks for every file change since the image, at one moment, as an OCI layer.
    LayerRequest();

    /// Asks how the files differ, in any order.
    DiffRequest() {
        /// From this snapshot, and not from the image.
        since: Option<SnapshotId>,
    };

    /// Asks for the workload to stop. One that is paused already is a success.
    PauseRequest();

    /// Asks for it to go on. One that is not paused is a success.
    ResumeRequest();
}
