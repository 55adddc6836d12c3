//! Asks the backends about the sandboxes whose records have no end.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, stream};

use super::{RecordOutcome, RecordSummary, Records, ends};
use crate::internal::blocking;
use crate::{Backend, Capability, EndCause, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo};

/// How long one backend may take in all. A list must not hang on a backend that is down.
const BACKEND_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_CONNECTS: usize = 16;

type Open = dyn Fn(String) -> BoxFuture<'static, Result<Backend>> + Send + Sync;

/// Opens a backend by its name. The assertion keeps [`Records`] unwind safe, and the closure is only ever called.
#[derive(Clone)]
pub(super) struct BackendOpener(Arc<AssertUnwindSafe<Box<Open>>>);

impl fmt::Debug for BackendOpener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackendOpener").finish_non_exhaustive()
    }
}

impl Records {
    /// Lets lists, deletions and pages ask a sandbox's backend whether the sandbox still runs. `open` gets the name of
    /// a backend, and is called only for records that have no end.
    ///
    /// Without this, the outcome of a detached sandbox is [`Unknown`](RecordOutcome::Unknown) until a client tears it
    /// down, and the page of a running sandbox lacks its changed files.
    ///
    /// ```
    /// # use sandkit_core::{Backend, Records, Result};
    /// # mod sandkit { pub async fn open(_: &str) -> sandkit_core::Result<sandkit_core::Backend> { unreachable!() } }
    /// let records = Records::at("records").ask_backends(|name| async move { sandkit::open(&name).await });
    /// ```
    #[must_use]
    pub fn ask_backends<F>(mut self, open: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Backend>> + Send + 'static,
    {
        let open: Box<Open> = Box::new(move |name| open(name).boxed());
        self.opener = Some(BackendOpener(Arc::new(AssertUnwindSafe(open))));
        self
    }

    pub(super) async fn open_backend(&self, name: &str) -> Result<Backend> {
        match &self.opener {
            Some(BackendOpener(open)) => (open.0)(name.to_owned()).await,
            None => Err(Error::invalid("`Records::ask_backends` is not set")),
        }
    }

    /// Corrects the outcomes of the `records` that have no end, as far as their backends answer.
    pub(super) async fn settle_outcomes(&self, records: &mut [RecordSummary]) {
        let mut by_backend = BTreeMap::<String, Vec<&mut RecordSummary>>::new();
        for record in records {
            if matches!(record.outcome, RecordOutcome::Running | RecordOutcome::Unknown) {
                by_backend.entry(record.id.backend().into()).or_default().push(record);
            }
        }
        let mut tasks = Vec::new();
        for (name, records) in by_backend {
            tasks.push(self.settle_on_backend(name, records));
        }
        join_all(tasks).await;
    }

    async fn settle_on_backend(&self, name: String, records: Vec<&mut RecordSummary>) {
        let ids = records.iter().map(|record| record.id.clone()).collect();
        let mut answers = HashMap::new();
        let reason = match tokio::time::timeout(BACKEND_TIMEOUT, self.ask(&name, ids, &mut answers)).await {
            Ok(Err(error)) => error.message().to_owned(),
            _ => "it did not answer in time".into(),
        };
        for record in records {
            let problem = match answers.remove(&record.id) {
                Some(Answer::Outcome(outcome)) => {
                    record.outcome = outcome;
                    continue;
                }
                // A live owner is the better witness: an in-process backend knows only its own process's sandboxes.
                _ if record.outcome == RecordOutcome::Running => continue,
                Some(Answer::NoTrace) if has_outlived_its_lifetime(record) => {
                    record.outcome = RecordOutcome::Lost;
                    continue;
                }
                Some(Answer::NoTrace) => {
                    format!("{name} does not know the sandbox, which may run under other settings")
                }
                Some(Answer::Failed(reason)) => format!("cannot ask {name} whether the sandbox runs: {reason}"),
                None => format!("cannot ask {name} whether the sandbox runs: {reason}"),
            };
            record.problem = Some(problem);
        }
    }

    /// Adds to `answers` as they come, so that a timeout loses only the rest.
    async fn ask(&self, name: &str, ids: Vec<SandboxId>, answers: &mut HashMap<SandboxId, Answer>) -> Result<()> {
        let backend = self.open_backend(name).await?;
        if backend.capabilities().supports(Capability::Labels) {
            for info in backend.list(Filter::all()).await? {
                answers.insert(info.id.clone(), Answer::of_live(&info));
            }
        }
        let mut questions = Vec::new();
        for id in ids {
            if !answers.contains_key(&id) {
                questions.push(self.ask_about(&backend, id));
            }
        }
        let mut replies = stream::iter(questions).buffer_unordered(CONCURRENT_CONNECTS);
        while let Some((id, answer)) = replies.next().await {
            answers.insert(id, answer);
        }
        Ok(())
    }

    /// Connects to a sandbox that the backend did not list, because the error says how the sandbox ended.
    async fn ask_about(&self, backend: &Backend, id: SandboxId) -> (SandboxId, Answer) {
        let info = async { backend.connect(&id).await?.info().await };
        let answer = match info.await {
            Ok(info) => Answer::of_live(&info),
            Err(error) if error.kind() != ErrorKind::Gone => Answer::Failed(error.message().into()),
            Err(error) => match error.end_cause() {
                None | Some(EndCause::UnknownHere) => Answer::NoTrace,
                Some(cause) => match RecordOutcome::of_end_cause(cause) {
                    Some(outcome) => Answer::Outcome(outcome),
                    None => self.answer_from_last_command(&id).await,
                },
            },
        };
        (id, answer)
    }

    async fn answer_from_last_command(&self, id: &SandboxId) -> Answer {
        let path = self.path(id);
        let read = move || {
            let outcome = ends::open(&path).and_then(|file| RecordOutcome::of_last_command(&file));
            outcome.map_err(|cause| Error::io("cannot read the record", cause))
        };
        match blocking(read).await {
            Ok(outcome) => Answer::Outcome(outcome),
            Err(error) => Answer::Failed(error.message().into()),
        }
    }
}

/// What a backend says of one sandbox.
enum Answer {
    Outcome(RecordOutcome),
    /// The sandbox ended long ago, or lives on another engine, cluster or account.
    NoTrace,
    Failed(String),
}

impl Answer {
    fn of_live(info: &SandboxInfo) -> Self {
        Self::Outcome(if info.stopped {
            RecordOutcome::Stopped
        } else if info.paused {
            RecordOutcome::Paused
        } else {
            RecordOutcome::Running
        })
    }
}

/// Counts from the last entry, because an entry may have renewed the lifetime.
fn has_outlived_its_lifetime(record: &RecordSummary) -> bool {
    record.last_entry_at.elapsed().is_ok_and(|idle| idle > record.lifetime)
}
