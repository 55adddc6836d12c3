//! The one thread that writes all of a process's records, so that a slow disk never blocks the async runtime.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use sandkit_support::lock;
use tokio::sync::oneshot;

/// How long an exiting process waits for queued entries. A disk that hangs must not keep the process alive.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

static SHARED: Mutex<Option<WriterThread>> = Mutex::new(None);

type Task = Box<dyn FnOnce() + Send>;

/// A handle on a thread that runs tasks in the order of their submission.
///
/// Each [`RecordWriter`](super::writer::RecordWriter) bounds its own share of the queue, so that one sandbox's flood
/// cannot take the place of another sandbox's entries.
#[derive(Clone)]
pub(super) struct WriterThread {
    tasks: mpsc::Sender<Task>,
}

impl WriterThread {
    /// The process's thread, which the first call starts.
    pub(super) fn shared() -> io::Result<Self> {
        let mut shared = lock(&SHARED);
        if let Some(thread) = &*shared {
            return Ok(thread.clone());
        }
        let thread = Self::start()?;
        register_flush_at_exit()?;
        Ok(shared.insert(thread).clone())
    }

    /// Starts a thread, which ends when its last handle is dropped.
    pub(super) fn start() -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel::<Task>();
        std::thread::Builder::new().name("sandkit-record".into()).spawn(|| {
            for task in queue {
                // A task logs, and a subscriber that panics must not stop every record of the process.
                catch_unwind(AssertUnwindSafe(task)).ok();
            }
        })?;
        Ok(Self { tasks })
    }

    /// Queues `task`, without blocking.
    pub(super) fn submit(&self, task: impl FnOnce() + Send + 'static) {
        // The send cannot fail: the thread lives as long as this handle.
        self.tasks.send(Box::new(task)).ok();
    }

    /// Runs `task` after every task that is queued already, and returns its result.
    pub(super) async fn run(&self, task: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let (sender, result) = oneshot::channel();
        self.submit(move || drop(sender.send(task())));
        result.await.map_err(io::Error::other)?
    }

    /// Waits until every task that is queued already has run.
    pub(super) async fn flush(&self) {
        self.run(|| Ok(())).await.ok();
    }
}

/// Waits until everything that this process has recorded so far is written.
pub(super) async fn flush_all_records() {
    let thread = lock(&SHARED).clone();
    if let Some(thread) = thread {
        thread.flush().await;
    }
}

/// Blocks until everything that this process has recorded so far is written, or a timeout passes.
extern "C" fn flush_records_before_exit() {
    let Some(thread) = lock(&SHARED).clone() else { return };
    let (sender, flushed) = mpsc::channel::<()>();
    thread.submit(move || drop(sender));
    flushed.recv_timeout(EXIT_FLUSH_TIMEOUT).ok();
}

/// A `Drop` cannot wait for its entries, and a program often exits right after it drops its sandbox.
#[allow(unsafe_code, reason = "the standard library has no exit hook")]
fn register_flush_at_exit() -> io::Result<()> {
    // SAFETY: the handler takes no arguments, uses only a static, and neither unwinds nor calls `exit`.
    match unsafe { libc::atexit(flush_records_before_exit) } {
        0 => Ok(()),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    }
}
