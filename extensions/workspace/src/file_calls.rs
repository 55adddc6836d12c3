//! Helpers for the file calls that every backend has.

use futures_util::TryStreamExt;
use sandkit_core::{Error, ErrorKind, Files, GuestPath, Result};

/// How many file calls are in flight, which hides a service's latency.
pub const MAX_CONCURRENT_CALLS: usize = 16;

/// A file's content, or `None` if there is more than `limit`.
pub async fn read_within(files: &Files, path: &GuestPath, limit: u64) -> Result<Option<Vec<u8>>> {
    let mut chunks = files.read_stream(path).await?;
    let mut content = Vec::new();
    while let Some(chunk) = chunks.try_next().await? {
        if (content.len() + chunk.len()) as u64 > limit {
            return Ok(None);
        }
        content.extend_from_slice(&chunk);
    }
    Ok(Some(content))
}

/// Whether a path was deleted, or became another kind of file, after it was listed.
pub fn has_vanished(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::NotAFolder | ErrorKind::IsAFolder
    )
}

/// Whether the path is forbidden, too long or a pipe.
pub fn is_unreadable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput)
}
