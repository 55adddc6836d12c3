//! The archive's format: a plain tar of `files.tar`, `manifest.json` and `SHA256SUMS`.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::GuestPath;
use crate::spec::ExecDefaults;

pub(super) const FORMAT_NAME: &str = "sandkit-archive";
pub(super) const VERSION: u32 = 1;

pub(super) const FILES_MEMBER: &str = "files.tar";
pub(super) const MANIFEST_MEMBER: &str = "manifest.json";
pub(super) const CHECKSUMS_MEMBER: &str = "SHA256SUMS";

pub(super) const TAR_BLOCK: u64 = 512;
/// A tar ends with two blocks of zeros.
pub(super) const TAR_TRAILER: &[u8] = &[0; 1024];

/// The member `manifest.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) format: String,
    pub(super) version: u32,
    pub(super) created_at: String,
    pub(super) backend: String,
    #[serde(flatten)]
    pub(super) contents: Contents,
    pub(super) image_id: String,
    #[serde(flatten)]
    pub(super) exec_defaults: ExecDefaults,
    pub(super) left_out: Vec<GuestPath>,
}

/// What `files.tar` holds.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "contents", rename_all = "lowercase")]
pub(crate) enum Contents {
    /// Every change since the image, as an OCI layer.
    Layer,
    /// The whole of these folders.
    Folders { folders: Vec<GuestPath> },
}

/// The zeros that fill the last block of a tar member of this `size`.
pub(super) fn tar_padding(size: u64) -> &'static [u8] {
    let length = size.next_multiple_of(TAR_BLOCK) - size;
    &TAR_TRAILER[..usize::try_from(length).unwrap_or(0)]
}

/// For each checksummed member, its name and its line in `SHA256SUMS`, as `sha256sum` prints it.
pub(super) fn checksum_lines(files_hasher: Sha256, manifest: &[u8]) -> [(&'static str, String); 2] {
    let digests = [
        (FILES_MEMBER, files_hasher.finalize()),
        (MANIFEST_MEMBER, Sha256::digest(manifest)),
    ];
    digests.map(|(name, digest)| (name, format!("{}  {name}\n", hex::encode(digest))))
}
