//! A short run on one sandbox, which tries what sandkit assumes of a service and cannot check without an account.
//!
//! `assumptions` has the steps that use only the one sandbox, and `lifecycle` those that change or end it.

mod assumptions;
mod lifecycle;

use std::time::Duration;

use futures_util::future::BoxFuture;
use sandkit_core::{Backend, ByteSize, Capability, Sandbox};
use sandkit_support::CleanupGuard;

use crate::Suite;
use crate::context::{Checked, Context, Stop};
use crate::report::{CheckResult, Report};

/// The sandbox's lifetime, beyond the one lease for which a step waits.
const LIFETIME: Duration = Duration::from_secs(600);
const STEP_TIMEOUT: Duration = Duration::from_secs(300);

/// Tries sandkit's assumptions about a backend on one short sandbox, which fits a service's free plan.
///
/// The image needs `sh`, coreutils, `grep` and `perl`. The sandbox gets no variable and no secret of yours, so the
/// report holds none.
///
/// ```no_run
/// # async fn example(backend: sandkit_core::Backend) {
/// let report = sandkit_conformance::Live::new(backend).run(|_| ()).await;
/// assert_eq!(report.failed, 0, "{report:#?}");
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Live {
    suite: Suite,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    url: Option<String>,
    takes_snapshot: bool,
}

/// What each step receives.
struct Trial {
    cx: Context,
    options: Live,
    sandbox: Sandbox,
}

/// One assumption, which is skipped unless the backend has all that it `needs`.
struct Step {
    name: &'static str,
    needs: &'static [Capability],
    run: for<'a> fn(&'a Trial) -> BoxFuture<'a, Checked>,
}

/// Lists steps, each as its function's name followed by the capabilities that it needs.
macro_rules! steps {
    ($($function:ident $([$($needed:ident),+])?,)+) => {
        &[$(super::Step {
            name: stringify!($function),
            needs: &[$($(sandkit_core::Capability::$needed),+)?],
            run: |trial| Box::pin($function(trial)),
        }),+]
    };
}
use steps;

impl Live {
    /// A run on the backend's default image and size.
    pub fn new(backend: Backend) -> Self {
        Self {
            suite: Suite::new(backend),
            memory: None,
            cpus: None,
            url: None,
            takes_snapshot: false,
        }
    }

    /// Uses this image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.suite = self.suite.image(image);
        self
    }

    /// Asks for this much memory, and checks that the sandbox has it.
    #[must_use]
    pub fn memory(mut self, memory: ByteSize) -> Self {
        self.memory = Some(memory);
        self
    }

    /// Asks for this many CPUs, and checks that the sandbox has them.
    #[must_use]
    pub fn cpus(mut self, cpus: f64) -> Self {
        self.cpus = Some(cpus);
        self
    }

    /// Checks that `curl` in the sandbox reaches `url` only while its host is allowed. Otherwise no host is contacted.
    #[must_use]
    pub fn reach(mut self, url: impl Into<String>) -> Self {
        self.url = Some(url.into());
        self
    }

    /// Also takes a snapshot and starts from it, which costs up to two more sandboxes.
    #[must_use]
    pub fn snapshot(mut self) -> Self {
        self.takes_snapshot = true;
        self
    }

    /// Tries each assumption in turn, and tells `progress` of each as it ends. Leaves no sandbox, and deletes its snapshot,
    /// even if the future is dropped.
    pub async fn run(&self, mut progress: impl FnMut(&CheckResult)) -> Report {
        let mut results = Vec::new();
        let mut record = |name: &str, outcome: Checked| {
            let result = CheckResult::new(name.into(), outcome);
            progress(&result);
            results.push(result);
        };
        match self.start().await {
            Err(stop) => record("a_sandbox_starts", Err(stop)),
            Ok(trial) => {
                record("a_sandbox_starts", Ok(()));
                let cx = trial.cx.clone();
                let clean_up = async move { cx.clean_up().await.map_err(|stop| format!("{stop:?}")) };
                let clean_up_if_cancelled = CleanupGuard::new("remove the sandbox and its snapshot", clean_up);
                // This step only waits, for longer than all of the others take.
                let waiting = trial.attempt(&lifecycle::OUTLASTS_ITS_LEASE);
                let meanwhile = async {
                    for step in assumptions::STEPS {
                        record(step.name, trial.attempt(step).await);
                    }
                };
                let (waited, ()) = tokio::join!(waiting, meanwhile);
                record(lifecycle::OUTLASTS_ITS_LEASE.name, waited);
                for step in lifecycle::STEPS {
                    record(step.name, trial.attempt(step).await);
                }
                record("nothing_is_left", trial.cx.clean_up().await);
                clean_up_if_cancelled.disarm();
            }
        }
        Report::new(self.suite.backend.name(), results)
    }

    /// Zero on a backend that has no leases.
    fn lease(&self) -> Duration {
        self.suite.backend.driver().describe().lease.unwrap_or_default()
    }

    async fn start(&self) -> Checked<Trial> {
        let cx = Context::new(self.suite.clone())?;
        let mut spec = cx.spec();
        if cx.supports(Capability::Lifetime) {
            spec = spec.lifetime(LIFETIME + self.lease());
        }
        if let Some(memory) = self.memory {
            spec = spec.memory(memory);
        }
        if let Some(cpus) = self.cpus {
            spec = spec.cpus(cpus);
        }
        Ok(Trial {
            sandbox: cx.spawn(spec).await?,
            cx,
            options: self.clone(),
        })
    }
}

impl Trial {
    async fn attempt(&self, step: &Step) -> Checked {
        if let Some(absent) = step.needs.iter().find(|needed| !self.cx.supports(**needed)) {
            return Err(Stop::Skipped(format!("the backend does not declare `{absent}` here")));
        }
        let limit = STEP_TIMEOUT + self.options.lease();
        let outcome = tokio::time::timeout(limit, (step.run)(self)).await;
        outcome.unwrap_or_else(|_| Err(Stop::Failed(format!("it hung for {limit:?}"))))
    }
}
