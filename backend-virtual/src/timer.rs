//! One background thread that runs timeouts and lifetimes, so that they fire even if the caller's runtime is blocked
//! or has shut down.

use std::sync::Mutex;

use sandkit_core::{Error, Result};
use sandkit_support::lock;
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

/// The runtime of the timer thread, which starts on first use, with the pid of the process that has the thread.
/// A forked child inherits this value, but not the thread.
static TIMER_RUNTIME: Mutex<Option<(u32, Handle)>> = Mutex::new(None);

/// A task on the timer thread. Dropping this value cancels the task.
pub(crate) struct TimerTask(AbortHandle);

impl TimerTask {
    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        let mut runtime = lock(&TIMER_RUNTIME);
        let own_pid = std::process::id();
        let (_, handle) = match &*runtime {
            Some(started) if started.0 == own_pid => started,
            _ => {
                let cannot_start = |cause| Error::io("cannot start the thread that keeps time", cause);
                runtime.insert((own_pid, start_timer_thread().map_err(cannot_start)?))
            }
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
