//! Ends what a handle owns once Python collects the handle, or once the interpreter exits.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sandkit::Result;
use sandkit_support::{LogFailure, lock};
use tokio_util::task::TaskTracker;

use crate::runtime::Runtime;

/// After this, a local sandbox is left to its keeper, and a service's to its lease.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the tasks that undo a cancelled call may delay the exit.
const UNDO_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The clean-ups of one process.
#[derive(Default)]
pub(crate) struct Cleanups {
    last_id: AtomicU64,
    /// An interpreter does not collect every object at its exit, so the work is kept here and not in the handle.
    waiting: Mutex<HashMap<u64, BoxFuture<'static, ()>>>,
    /// The exit waits for these tasks.
    pub(crate) running: TaskTracker,
    last_cancellation: Mutex<Option<Instant>>,
}

impl Cleanups {
    pub(crate) fn note_cancellation(&self) {
        *lock(&self.last_cancellation) = Some(Instant::now());
    }
}

/// Starts its work when it is dropped, or else at the interpreter's exit. In a forked child it does neither.
pub(crate) struct Cleanup {
    id: u64,
    runtime: &'static Runtime,
}

impl Cleanup {
    /// `action` names the work in the log, as in `"tear down the sandbox"`.
    pub(crate) fn new(action: &'static str, work: impl Future<Output = Result<()>> + Send + 'static) -> Result<Self> {
        let runtime = Runtime::current()?;
        let id = runtime.cleanups.last_id.fetch_add(1, Ordering::Relaxed);
        let work = work.map(move |result| result.log_failure(action));
        lock(&runtime.cleanups.waiting).insert(id, work.boxed());
        Ok(Self { id, runtime })
    }

    /// Discards the work.
    pub(crate) fn disarm(&self) {
        let _context = self.runtime.tokio.enter();
        drop(self.take_work());
    }

    /// Whether the work is still to be done, and by this process.
    pub(crate) fn is_armed(&self) -> bool {
        self.runtime.is_in_this_process() && lock(&self.runtime.cleanups.waiting).contains_key(&self.id)
    }

    fn take_work(&self) -> Option<BoxFuture<'static, ()>> {
        let is_own = self.runtime.is_in_this_process();
        is_own.then(|| lock(&self.runtime.cleanups.waiting).remove(&self.id))?
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let Some(work) = self.take_work() {
            let Runtime { cleanups, tokio, .. } = self.runtime;
            cleanups.running.spawn_on(work, tokio.handle());
        }
    }
}

/// Has the interpreter run every clean-up as its last act, so that a user's `atexit` function still has its sandboxes.
pub(crate) fn run_at_exit() {
    // SAFETY: the module's initialisation holds the GIL, and `finish_all` calls nothing of Python's.
    unsafe { pyo3::ffi::Py_AtExit(Some(finish_all)) };
}

extern "C" fn finish_all() {
    let Some(Runtime { cleanups, tokio, .. }) = Runtime::if_started() else {
        return;
    };
    let waiting = std::mem::take(&mut *lock(&cleanups.waiting));
    for work in waiting.into_values() {
        cleanups.running.spawn_on(work, tokio.handle());
    }
    wait_until(Instant::now() + EXIT_TIMEOUT, || cleanups.running.is_empty());
    let last_cancellation = *lock(&cleanups.last_cancellation);
    if let Some(time) = last_cancellation {
        wait_until(time + UNDO_TIMEOUT, || tokio.metrics().num_alive_tasks() == 0);
    }
}

fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(POLL_INTERVAL);
    }
}
