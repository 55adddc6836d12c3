//! Measures how long an AI agent waits on a backend: whole tasks, single calls, and many sandboxes at once.
//!
//! ```no_run
//! # async fn example(backend: sandkit_core::Backend) -> sandkit_core::Result<()> {
//! use sandkit_bench::{Bench, Suite};
//! let bench = Bench::new(Suite::Tasks, sandkit_core::Spec::image("python:3.12"));
//! println!("{}", bench.run(&[backend]).await?.table());
//! # Ok(())
//! # }
//! ```
//!
//! [`Bench::run`] calls one of the modules `tasks`, `calls`, `scale` and `workspace` for each backend, as the [`Suite`]
//! says. Each adds series of timed runs to a [`Report`], which the module `report` stores, compares and renders.
//! `workload` holds the commands that several suites time.
//!
//! # Cargo features
//!
//! `docker-baseline` and `kubernetes-baseline` are on by default. Without one, [`Suite::Calls`] refuses that backend.

#![forbid(unsafe_code)]

mod calls;
mod report;
mod scale;
mod tasks;
mod workload;
mod workspace;

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

pub use report::Report;
use report::{BackendResults, Series};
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
    /// Single calls, each compared with a baseline that does the same without sandkit.
    Calls,
    /// Many sandboxes at once, and ten times the files or output.
    Scale,
    /// A model's tool calls in a large workspace, each compared with the same in a workspace of one file.
    Workspace,
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tasks => "tasks",
            Self::Calls => "calls",
            Self::Scale => "scale",
            Self::Workspace => "workspace",
        })
    }
}

impl FromStr for Suite {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = [Self::Tasks, Self::Calls, Self::Scale, Self::Workspace]
            .into_iter()
            .find(|suite| suite.to_string() == text);
        named.ok_or_else(|| invalid_input("the suites are tasks, calls, scale and workspace"))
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
    project: Option<PathBuf>,
    progress: Arc<dyn Fn(&Status) + Send + Sync>,
}

impl Bench {
    /// Runs `suite` in sandboxes of `spec`.
    pub fn new(suite: Suite, spec: Spec) -> Self {
        Self {
            suite,
            spec,
            runs: None,
            tasks: Vec::new(),
            calls: Vec::new(),
            counts: Vec::new(),
            project: None,
            progress: Arc::new(|_| ()),
        }
    }

    /// Sets the number of runs. The default is 5 for a task, at least 3 for a call, 3 for a count, and 20 for a tool call.
    #[must_use]
    pub fn runs(mut self, runs: NonZero<usize>) -> Self {
        self.runs = Some(runs);
        self
    }

    /// Adds a task to [`Suite::Tasks`]. If none is added, every built-in task runs.
    #[must_use]
    pub fn task(mut self, task: Task) -> Self {
        self.tasks.push(task);
        self
    }

    /// Adds a call to [`Suite::Calls`]. If none is added, every call is measured.
    #[must_use]
    pub fn call(mut self, name: impl Into<String>) -> Self {
        self.calls.push(name.into());
        self
    }

    /// Adds a number of sandboxes, up to 4,096, to [`Suite::Scale`]. If none is added, it uses 1, 10 and 100.
    #[must_use]
    pub fn count(mut self, sandboxes: NonZero<usize>) -> Self {
        self.counts.push(sandboxes);
        self
    }

    /// Gives [`Suite::Workspace`] all the files in this host folder. Without one, it makes up a project of Django's size.
    #[must_use]
    pub fn project(mut self, folder: impl Into<PathBuf>) -> Self {
        self.project = Some(folder.into());
        self
    }

    /// Calls `listener` as each measurement starts. The listener must not block.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(&Status) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(listener);
        self
    }

    /// Measures each backend in turn.
    ///
    /// The baselines block their thread, so run nothing else on this runtime.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or [`LimitExceeded`](ErrorKind::LimitExceeded) for bad settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if this build leaves out a baseline that the suite needs.
    /// - The backend's own error if it cannot spawn the spec. Any later failure is in the report instead.
    pub async fn run(&self, backends: &[Backend]) -> Result<Report> {
        self.validate(backends)?;
        let mut report = Report::new(self.suite);
        // One spawn on each backend comes first, so that no run pays for a pull and a refused spec costs no measuring.
        let mut empty_results = Vec::new();
        for backend in backends {
            self.report_status(backend, "getting the image ready");
            let sandbox = backend.spawn(self.spec.clone()).await?;
            empty_results.push(BackendResults::new(backend, &sandbox.info().await?));
            sandbox.teardown().await?;
        }
        for (backend, mut results) in backends.iter().zip(empty_results) {
            let finished = match self.suite {
                Suite::Tasks => tasks::measure(self, backend, &mut results).await,
                Suite::Calls => calls::measure(self, backend, &mut results).await,
                Suite::Scale => scale::measure(self, backend, &mut results).await,
                Suite::Workspace => workspace::measure(self, backend, &mut results).await,
            };
            if let Err(error) = finished {
                let mut unmeasured = Series::new("the rest", "not measured");
                unmeasured.fail(error);
                results.series.push(unmeasured);
            }
            report.add(results);
        }
        Ok(report)
    }

    fn validate(&self, backends: &[Backend]) -> Result<()> {
        let suite_options = [
            ("task", Suite::Tasks, !self.tasks.is_empty()),
            ("call", Suite::Calls, !self.calls.is_empty()),
            ("count", Suite::Scale, !self.counts.is_empty()),
            ("project", Suite::Workspace, self.project.is_some()),
        ];
        for (option, suite, is_set) in suite_options {
            if is_set && suite != self.suite {
                let message = format!(
                    "`{option}` belongs to the suite `{suite}`, and this is `{}`",
                    self.suite
                );
                return Err(invalid_input(message));
            }
        }
        if backends.is_empty() || self.spec.is_detached() {
            return Err(invalid_input(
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
        if let Some(folder) = &self.project {
            let listed = folder.read_dir();
            listed.map_err(|cause| Error::io(format_args!("cannot read {}", folder.display()), cause))?;
        }
        calls::validate(&self.calls)?;
        tasks::validate(&self.tasks)
    }

    fn runs_or(&self, default_runs: usize) -> usize {
        self.runs.map_or(default_runs, NonZero::get)
    }

    fn report_status(&self, backend: &Backend, activity: impl fmt::Display) {
        (self.progress)(&Status {
            backend: backend.name().into(),
            doing: activity.to_string(),
        });
    }
}

/// What a benchmark is busy with.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// The backend's name.
    pub backend: String,
    /// A short description of the present step, such as `repair, cold, 1 of 5`.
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

fn invalid_input(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The error for a run that did not give the expected result.
fn check_failed(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Other, message)
}

fn temp_folder_error(cause: std::io::Error) -> Error {
    Error::io("cannot use a temporary folder", cause)
}
