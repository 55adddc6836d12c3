//! A stream whose items Python fetches one call at a time.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::{FutureExt, StreamExt, TryStreamExt, future, stream};
use pyo3::prelude::*;
use sandkit::{Result, Streamed};
use sandkit_support::lock;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::call::Call;
use crate::runtime::{Local, Runtime};
use crate::values::{Raised, ToPython, Value};

#[pyclass(frozen, generic, module = "sandkit._native")]
pub(crate) struct Stream(Local<Arc<Source>>);

struct Source {
    /// `None` once the stream has ended or has been closed.
    items: Mutex<Option<Streamed<Value>>>,
    /// A stream wakes only its latest reader, so readers take turns.
    turn: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

/// Adds items to a stream from [`Stream::reporting`].
#[derive(Clone)]
pub(crate) struct Reporter(mpsc::UnboundedSender<Result<Value>>);

impl Reporter {
    pub(crate) fn report(&self, item: impl ToPython) {
        self.0.send(Ok(Value::new(item))).ok();
    }
}

/// Dropped with work that is cut short, so that the interpreter's exit waits for the tasks that undo the work.
struct UnfinishedWork(&'static Runtime);

impl Drop for UnfinishedWork {
    fn drop(&mut self) {
        self.0.cleanups.note_cancellation();
    }
}

impl Stream {
    pub(crate) fn new<T: ToPython>(items: impl stream::Stream<Item = Result<T>> + Send + 'static) -> Result<Self> {
        let source = Source {
            items: Mutex::new(Some(Box::pin(items.map_ok(Value::new)))),
            turn: tokio::sync::Mutex::new(()),
            closed: CancellationToken::new(),
        };
        Local::new(Arc::new(source)).map(Self)
    }

    /// A stream of what some work reports, and then of the work's result. The work runs only while an item is awaited.
    pub(crate) fn reporting<T: ToPython, F>(make: impl FnOnce(Reporter) -> F) -> Result<Self>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let unfinished = UnfinishedWork(Runtime::current()?);
        let work = make(Reporter(sender.clone())).map(move |result| {
            std::mem::forget(unfinished);
            sender.send(result.map(Value::new)).ok();
        });
        let working = work.into_stream().filter_map(|()| future::ready(None));
        let reports = stream::poll_fn(move |context| receiver.poll_recv(context));
        // Reports come first, so that work which reports faster than Python reads is held back.
        let reports_first = |(): &mut ()| stream::PollNext::Left;
        Self::new(stream::select_with_strategy(reports, working, reports_first))
    }
}

#[pymethods]
impl Stream {
    /// Fetches the next item, or `None` after the last.
    fn next(&self) -> Result<Call, Raised> {
        self.0.call(|source| async move {
            let _turn = source.turn.lock().await;
            let next = future::poll_fn(|context| {
                let mut items = lock(&source.items);
                let next = items
                    .as_mut()
                    .map_or(Poll::Ready(None), |items| items.poll_next_unpin(context));
                if matches!(next, Poll::Ready(None | Some(Err(_)))) {
                    *items = None;
                }
                next
            });
            source.closed.run_until_cancelled(next).await.flatten().transpose()
        })
    }

    /// Drops the Rust stream now, and not only when Python collects this object.
    fn close(&self, py: Python<'_>) {
        if let (Ok(source), Some(runtime)) = (self.0.get(), Runtime::if_started()) {
            py.detach(|| {
                let _context = runtime.tokio.enter();
                source.closed.cancel();
                let items = lock(&source.items).take();
                drop(items);
            });
        }
    }
}
