//! Cancellation, where a request that has been sent cannot be called back.

use futures_util::future::BoxFuture;
use sandkit_core::{Error, Result};

/// Runs `work` even if the caller leaves. Its result is then dropped, with any [`Undo`] in it.
pub async fn to_the_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|cause| Error::io("a background step was interrupted", cause.into()))?
}

/// Does something in the background when it is dropped.
pub struct Undo(std::sync::Mutex<Option<BoxFuture<'static, ()>>>);

impl Undo {
    /// A failure of `work` is only logged, since nobody waits for it.
    pub fn new(work: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        let logged = async {
            if let Err(error) = work.await {
                tracing::debug!(%error, "a clean-up in the background failed");
            }
        };
        Self(Some(Box::pin(logged) as BoxFuture<'static, ()>).into())
    }

    /// Drops it, and does nothing.
    pub fn cancel(mut self) {
        self.take();
    }

    /// Does it now.
    pub async fn run(mut self) {
        if let Some(work) = self.take() {
            tokio::spawn(work).await.ok();
        }
    }

    fn take(&mut self) -> Option<BoxFuture<'static, ()>> {
        self.0.get_mut().ok()?.take()
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(work);
        }
    }
}

impl std::fmt::Debug for Undo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Undo").finish_non_exhaustive()
    }
}
