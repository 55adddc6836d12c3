//! One thread that keeps timeouts and lifetimes, whatever becomes of the caller's runtime.

use std::sync::Mutex;

use sandkit_core::{Error, Result};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use crate::lock;

static CLOCK: Mutex<Option<Handle>> = Mutex::new(None);

/// Runs timed work until it ends or this is dropped.
pub(crate) struct Alarm(AbortHandle);

impl Alarm {
    pub(crate) fn set(work: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        let mut clock = lock(&CLOCK);
        let handle = match &*clock {
            Some(handle) => handle,
            None => clock.insert(start().map_err(|cause| Error::io("cannot start the thread that keeps time", cause))?),
        };
        Ok(Self(handle.spawn(work).abort_handle()))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn start() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("sandkit-clock".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
