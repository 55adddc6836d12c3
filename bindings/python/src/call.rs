//! A call in flight, for which a thread can block or an event loop can wait.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use pyo3::prelude::*;
use sandkit::{Error, ErrorKind, Result};
use sandkit_support::lock;
use tokio::task::AbortHandle;

use crate::runtime::{Local, Runtime};
use crate::values::{Raised, ToPython, Value};

/// How soon a blocked thread notices Ctrl-C.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A task stops at its next `await`, so only a step that computes for long takes this time.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

#[pyclass(frozen, generic, module = "sandkit._native")]
pub(crate) struct Call(Local<Task>);

struct Task {
    shared: Arc<Shared>,
    /// `None` for work that goes on even if nobody waits.
    abort: Option<AbortHandle>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_ended: Condvar,
}

#[derive(Default)]
struct State {
    has_ended: bool,
    result: Option<Result<Value>>,
    listener: Option<(Arc<Mailbox>, usize)>,
}

/// Ends the call when its task finishes or is aborted.
struct EndGuard(Arc<Shared>);

impl Call {
    /// Starts `work`. Cancelling or dropping the call drops the future, which kills a command or undoes a spawn.
    pub(crate) fn start<T: ToPython>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        let (shared, work) = reporting(work);
        let abort = Some(Runtime::current()?.tokio.spawn(work).abort_handle());
        Local::new(Task { shared, abort }).map(Self)
    }

    /// Starts a teardown, which neither a cancellation nor the interpreter's exit cuts short.
    pub(crate) fn start_cleanup<T: ToPython>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        let (shared, work) = reporting(work);
        let Runtime { cleanups, tokio, .. } = Runtime::current()?;
        cleanups.running.spawn_on(work, tokio.handle());
        Local::new(Task { shared, abort: None }).map(Self)
    }
}

impl<H: Clone> Local<H> {
    /// Starts the work that `make` makes from a clone of this handle.
    pub(crate) fn call<T: ToPython, F>(&self, make: impl FnOnce(H) -> F) -> Result<Call, Raised>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Ok(Call::start(make(self.get()?.clone()))?)
    }
}

/// Wraps `work` so that its result reaches the returned state.
fn reporting<T: ToPython>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> (Arc<Shared>, futures_util::future::BoxFuture<'static, ()>) {
    let shared = Arc::<Shared>::default();
    let guard = EndGuard(Arc::clone(&shared));
    let work = AssertUnwindSafe(work.boxed()).catch_unwind().map(move |outcome| {
        let panicked = |_| Err(Error::new(ErrorKind::Other, "sandkit panicked: stderr has the place"));
        let guard = guard;
        lock(&guard.0.state).result = Some(outcome.unwrap_or_else(panicked).map(Value::new));
    });
    (shared, work.boxed())
}

#[pymethods]
impl Call {
    /// Blocks until the call has ended, with the GIL released. A signal handler's exception ends the wait.
    fn wait(&self, py: Python<'_>) -> Result<(), Raised> {
        let shared = &self.0.get()?.shared;
        while !py.detach(|| shared.wait_for_end(SIGNAL_CHECK_INTERVAL)) {
            py.check_signals()?;
        }
        Ok(())
    }

    /// Has `waker` report `key` once the call has ended.
    fn notify(&self, waker: &Waker, key: usize) -> Result<(), Raised> {
        let mut state = lock(&self.0.get()?.shared.state);
        if state.has_ended {
            waker.mailbox.post(key);
        } else {
            state.listener = Some((Arc::clone(&waker.mailbox), key));
        }
        Ok(())
    }

    /// Returns or raises the result of a call that has ended.
    fn result<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>, Raised> {
        let result = lock(&self.0.get()?.shared.state).result.take();
        let value = result.ok_or_else(|| Error::new(ErrorKind::Other, "the call was cancelled"))??;
        Ok(value.to_python(py)?)
    }

    /// Stops the work, so that a later call comes after its cancellation. Discards any result.
    fn cancel(&self, py: Python<'_>) {
        if let Ok(task) = self.0.get()
            && task.abort_if_running()
        {
            py.detach(|| task.shared.wait_for_end(CANCEL_TIMEOUT));
        }
        if let (Ok(task), Some(runtime)) = (self.0.get(), Runtime::if_started()) {
            let _context = runtime.tokio.enter();
            let unread = lock(&task.shared.state).result.take();
            drop(unread);
        }
    }
}

impl Task {
    fn abort_if_running(&self) -> bool {
        let has_ended = lock(&self.shared.state).has_ended;
        let (Some(abort), false, Some(runtime)) = (&self.abort, has_ended, Runtime::if_started()) else {
            return false;
        };
        runtime.cleanups.note_cancellation();
        abort.abort();
        true
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.abort_if_running();
    }
}

impl Shared {
    fn wait_for_end(&self, timeout: Duration) -> bool {
        let waited = self
            .has_ended
            .wait_timeout_while(lock(&self.state), timeout, |state| !state.has_ended);
        waited.unwrap_or_else(PoisonError::into_inner).0.has_ended
    }
}

impl Drop for EndGuard {
    fn drop(&mut self) {
        let listener = {
            let mut state = lock(&self.0.state);
            state.has_ended = true;
            state.listener.take()
        };
        self.0.has_ended.notify_all();
        if let Some((mailbox, key)) = listener {
            mailbox.post(key);
        }
    }
}

/// Tells one event loop which calls have ended, through a socket that the loop watches.
#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Waker {
    mailbox: Arc<Mailbox>,
}

/// Has both ends of the socket, so that a write never raises SIGPIPE.
struct Mailbox {
    keys: Mutex<Vec<usize>>,
    reader: UnixStream,
    writer: UnixStream,
}

impl Mailbox {
    fn post(&self, key: usize) {
        lock(&self.keys).push(key);
        // If the socket is full, the loop is about to wake anyway.
        (&self.writer).write_all(&[0]).ok();
    }
}

#[pymethods]
impl Waker {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let keys = Mutex::default();
        Ok(Self {
            mailbox: Arc::new(Mailbox { keys, reader, writer }),
        })
    }

    /// The descriptor that becomes readable when a call has ended.
    fn fileno(&self) -> RawFd {
        self.mailbox.reader.as_raw_fd()
    }

    /// The keys of the calls that have ended since the last time.
    fn take_keys(&self) -> Vec<usize> {
        io::copy(&mut &self.mailbox.reader, &mut io::sink()).ok();
        std::mem::take(&mut lock(&self.mailbox.keys))
    }
}
