//! Runs work on other Tokio tasks.

use tokio::task::JoinError;

use crate::{Error, Result};

/// Runs `work` on Tokio's blocking threads. All file I/O on the host belongs there.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(interrupted_error)?
}

/// Runs `work` even if the caller is cancelled. The result is then dropped, which triggers any clean-up guard in it.
pub async fn run_to_completion<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(interrupted_error)?
}

fn interrupted_error(cause: JoinError) -> Error {
    Error::io("a background step was interrupted", cause.into())
}
