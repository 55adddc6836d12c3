//! Measures how long an agent waits on a backend: whole tasks, single calls, and many sandboxes at once.
//!
//! ```no_run
//! # async fn example(backend: sandkit_core::Backend) -> sandkit_core::Result<()> {
//! use sandkit_bench::{Bench, Suite};
//! let bench = Bench::new(Suite::Tasks, sandkit_core::Spec::image("python:3.12"));
//! println!("{}", bench.run(&[backend]).await?.table());
//! # Ok(())
//! # }
//! ```

mod calls;
mod report;
mod scale;
mod tasks;
mod workload;

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;
use std::sync::Arc;

pub use report::Report;
use report::{Measured, Series};
use sandkit_core::{Backend, Error, ErrorKind, Result, Spec};
use serde::{Deserialize, Serialize};
pub use tasks::Task;

const MAX_RUNS: usize = 10_000;
const MAX_COUNT: usize = 4096;

/// What is measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Suite {
    /// Real work with a checked result, by phase, cold and warm.
    Tasks,
    /// Single calls, each beside the same done without sandkit.
    Calls,
    /// Many sandboxes at once, and ten times the files or output.
    Scale,
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tasks => "tasks",
            Self::Calls => "calls",
            Self::Scale => "scale",
        })
    }
}

impl FromStr for Suite {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = [Self::Tasks, Self::Calls, Self::Scale]
            .into_iter()
            .find(|suite| suite.to_string() == text);
        named.ok_or_else(|| invalid("the suites are tasks, calls and scale"))
    }
}

/// A benchmark's settings.
#[derive(Clone)]
pub struct Bench {
    suite: Suite,
    spec: Spec,
    runs: Option<NonZero<usize>>,
    tasks: Vec<Task>,
    calls: Vec<String>,
    counts: Vec<NonZero<usize>>,
    progress: Arc<dyn Fn(&Status) + Send + Sync>,
}

impl Bench {
    /// Runs `suite` in sandboxes of `spec`.
    pub fn new(suite: Suite, spec: Spec) -> Self {
        let (runs, tasks, calls, counts) = Default::default();
        Self {
            suite,
            spec,
            runs,
            tasks,
            calls,
            counts,
            progress: Arc::new(|_| ()),
        }
    }

    /// How often each thing is measured: 5 times for a task, at least 3 for a call, and 3 for a count.
    #[must_use]
    pub fn runs(mut self, runs: NonZero<usize>) -> Self {
        self.runs = Some(runs);
        self
    }

    /// Adds a task to [`Suite::Tasks`], which without any has all that are built in.
    #[must_use]
    pub fn task(mut self, task: Task) -> Self {
        self.tasks.push(task);
        self
    }

    /// Adds a call to [`Suite::Calls`], which without any has them all.
    #[must_use]
    pub fn call(mut self, name: impl Into<String>) -> Self {
        self.calls.push(name.into());
        self
    }

    /// Adds a number of sandboxes, up to 4,096, to [`Suite::Scale`], which without any has 1, 10 and 100.
    #[must_use]
    pub fn count(mut self, sandboxes: NonZero<usize>) -> Self {
        self.counts.push(sandboxes);
        self
    }

    /// Has `listener` told what is being measured. It must not block.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(&Status) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(listener);
        self
    }

    /// Measures each backend in turn. It is an error if one cannot start the spec; any later failure is in the report.
    ///
    /// The baselines block their thread, so run nothing else on this runtime.
    pub async fn run(&self, backends: &[Backend]) -> Result<Report> {
        self.validate(backends)?;
        let (mut report, mut ready) = (Report::new(self.suite), Vec::new());
        for backend in backends {
            // So that no run pays for a pull, and a spec that is refused costs no measuring.
            self.tell(backend, "getting the image ready");
            let first = backend.spawn(self.spec.clone()).await?;
            ready.push(Measured::new(backend, &first.info().await?));
            first.teardown().await?;
        }
        for (backend, mut measured) in backends.iter().zip(ready) {
            let finished = match self.suite {
                Suite::Tasks => tasks::measure(self, backend, &mut measured).await,
                Suite::Calls => calls::measure(self, backend, &mut measured).await,
                Suite::Scale => scale::measure(self, backend, &mut measured).await,
            };
            if let Err(error) = finished {
                let mut rest = Series::new("the rest", "not measured");
                rest.fail(error);
                measured.series.push(rest);
            }
            report.add(measured);
        }
        Ok(report)
    }

    fn validate(&self, backends: &[Backend]) -> Result<()> {
        let chosen = [
            ("task", Suite::Tasks, self.tasks.len()),
            ("call", Suite::Calls, self.calls.len()),
            ("count", Suite::Scale, self.counts.len()),
        ];
        if let Some((option, suite, _)) = chosen
            .into_iter()
            .find(|(_, suite, set)| *set > 0 && *suite != self.suite)
        {
            return Err(invalid(format!(
                "`{option}` belongs to the suite `{suite}`, and this is `{}`",
                self.suite
            )));
        }
        if backends.is_empty() || self.spec.is_detached() {
            return Err(invalid(
                "a benchmark needs a backend, and a spec that is not `detached`",
            ));
        }
        if self.runs_or(1) > MAX_RUNS || self.counts.iter().any(|count| count.get() > MAX_COUNT) {
            let message = format!("`runs` is at most {MAX_RUNS}, and a `count` at most {MAX_COUNT}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if self.suite == Suite::Calls {
            backends.iter().try_for_each(calls::check_baseline_is_built)?;
        }
        calls::validate(&self.calls).and_then(|()| tasks::validate(&self.tasks))
    }

    fn runs_or(&self, usual: usize) -> usize {
        self.runs.map_or(usual, NonZero::get)
    }

    fn tell(&self, backend: &Backend, what: impl fmt::Display) {
        (self.progress)(&Status {
            backend: backend.name().into(),
            doing: what.to_string(),
        });
    }
}

/// What a benchmark is busy with.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// The backend's name.
    pub backend: String,
    /// A few words for people.
    pub doing: String,
}

impl fmt::Debug for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bench")
            .field("suite", &self.suite)
            .field("spec", &self.spec)
            .finish_non_exhaustive()
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// A result that is not the expected one.
fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Other, message)
}

fn in_scratch(cause: std::io::Error) -> Error {
    Error::io("cannot use a temporary folder", cause)
}
