//! Clean-up that runs when a value is dropped, and logging for clean-up that nobody waits for.

use std::fmt::{self, Display};
use std::pin::Pin;
use std::sync::Mutex;

use tokio::runtime::Handle;

use crate::lock;

/// Runs a clean-up in the background when dropped, unless [`disarm`](Self::disarm) was called.
///
/// The guard remembers the Tokio runtime on which it was made, so it also works when another thread drops it.
#[must_use = "dropping the guard runs the clean-up at once"]
pub struct CleanupGuard {
    action: &'static str,
    runtime: Option<Handle>,
    /// The mutex makes the guard `Sync`, which a boxed future is not.
    work: Mutex<Option<Work>>,
}

enum Work {
    Async(Pin<Box<dyn Future<Output = ()> + Send>>),
    Blocking(Box<dyn FnOnce() + Send>),
}

impl CleanupGuard {
    /// Guards with async `work`. `action` names the work in the log, as in `"remove the container"`.
    pub fn new<E: Display>(action: &'static str, work: impl Future<Output = Result<(), E>> + Send + 'static) -> Self {
        let logged = async move { work.await.log_failure(action) };
        Self::with_work(action, Work::Async(Box::pin(logged)))
    }

    /// Guards with `work` that blocks. A runtime that shuts down waits for such work once the work has started.
    pub fn blocking<E: Display>(action: &'static str, work: impl FnOnce() -> Result<(), E> + Send + 'static) -> Self {
        let logged = move || work().log_failure(action);
        Self::with_work(action, Work::Blocking(Box::new(logged)))
    }

    fn with_work(action: &'static str, work: Work) -> Self {
        Self {
            action,
            runtime: Handle::try_current().ok(),
            work: Mutex::new(Some(work)),
        }
    }

    /// Drops the guard without running the clean-up.
    pub fn disarm(self) {
        lock(&self.work).take();
    }

    /// Runs the clean-up now and waits for it. The clean-up goes on if the caller stops waiting.
    pub async fn run(self) {
        if let Some(task) = self.start() {
            task.await.log_failure(self.action);
        }
    }

    fn start(&self) -> Option<tokio::task::JoinHandle<()>> {
        let work = lock(&self.work).take()?;
        // The current runtime is known to be alive, while the remembered one may have shut down.
        let runtime = Handle::try_current().ok().or_else(|| self.runtime.clone());
        match (work, runtime) {
            (Work::Async(work), Some(runtime)) => Some(runtime.spawn(work)),
            (Work::Blocking(work), Some(runtime)) => Some(runtime.spawn_blocking(work)),
            (Work::Blocking(work), None) => {
                work();
                None
            }
            (Work::Async(_), None) => {
                tracing::warn!("cannot {}: there is no Tokio runtime", self.action);
                None
            }
        }
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        self.start();
    }
}

impl fmt::Debug for CleanupGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CleanupGuard").field(&self.action).finish()
    }
}

/// Logs the failure of a step whose result no caller receives, such as a clean-up.
pub trait LogFailure {
    /// Logs an error as the warning "cannot `action`", and discards the result.
    fn log_failure(self, action: &str);
}

impl<T, E: Display> LogFailure for Result<T, E> {
    fn log_failure(self, action: &str) {
        if let Err(error) = self {
            tracing::warn!(%error, "cannot {action}");
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    /// A guard, and a receiver that succeeds only if the guard's clean-up runs.
    fn observed_guard() -> (CleanupGuard, oneshot::Receiver<()>) {
        let (sender, has_run) = oneshot::channel();
        let guard = CleanupGuard::new("notify the test", async { sender.send(()).map_err(|()| "no receiver") });
        (guard, has_run)
    }

    #[tokio::test]
    async fn a_guard_runs_when_a_thread_outside_the_runtime_drops_it() {
        let (guard, has_run) = observed_guard();
        std::thread::spawn(|| drop(guard)).join().unwrap();
        assert!(has_run.await.is_ok());
    }

    #[tokio::test]
    async fn a_disarmed_guard_does_not_run() {
        let (guard, has_run) = observed_guard();
        guard.disarm();
        assert!(has_run.await.is_err());
    }

    #[tokio::test]
    async fn run_waits_for_the_clean_up() {
        let (guard, mut has_run) = observed_guard();
        guard.run().await;
        assert!(has_run.try_recv().is_ok());
    }

    #[test]
    fn blocking_work_runs_in_place_where_there_is_no_runtime() {
        let (sender, has_run) = std::sync::mpsc::channel();
        drop(CleanupGuard::blocking("notify the test", move || sender.send(())));
        assert!(has_run.try_recv().is_ok());
    }
}
