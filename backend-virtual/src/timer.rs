//! One background thread that runs timeouts and lifetimes, so that they fire even if the caller's runtime is blocked
//! or has shut down.

use std::sync::Mutex;

use sandkit_core::{Error, Result};
use sandkit_support::lock;
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

/// The runtime of the timer thread, which starts on first use.
static TIMER_RUNTIME: Mutex<Option<Handle>> = Mutex::new(None);

/// A task on the timer thread. Dropping this value cancels the task.
pub(crate) struct TimerTask(AbortHandle);

impl TimerTask {
    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        let mut runtime = lock(&TIMER_RUNTIME);
        let handle = match &*runtime {
            Some(handle) => handle,
            None => runtime.insert(
                start_timer_thread().map_err(|cause| Error::io("cannot start the thread that keeps time", cause))?,
            ),
        };
        Ok(Self(handle.spawn(work).abort_handle()))
    }
}

impl Drop for TimerTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn start_timer_thread() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("sandkit-clock".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
