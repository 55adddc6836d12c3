//! Locks that keep two processes from doing the same work.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Takes an exclusive lock on a `.lock` file beside `path`. Dropping the returned file releases the lock.
///
/// This polls instead of blocking, so that hundreds of waiting spawns do not use up the threads that the holder needs.
pub async fn lock_beside(path: &Path) -> io::Result<File> {
    let file = File::create(path.with_extension("lock"))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL_INTERVAL).await,
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
}
