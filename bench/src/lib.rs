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
//! [`Bench::run`], in the module `run`, calls one of the modules `tasks`, `calls`, `scale` and `workspace`, as the
//! [`Suite`] says. Each adds series of timed runs to a [`Report`], which the module `report` stores, compares and
//! renders. `workload` holds the commands that several suites time.
//!
//! # Cargo features
//!
//! `docker-baseline` and `kubernetes-baseline` are on by default. Without one, [`Suite::Calls`] refuses that backend.

#![forbid(unsafe_code)]

mod calls;
mod report;
mod run;
mod scale;
mod tasks;
mod workload;
mod workspace;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

pub use report::Report;
use run::{Contender, TurnLog};
use sandkit_core::{Error, ErrorKind, Result, Spec};
use serde::{Deserialize, Serialize};
pub use tasks::{Baseline, Case, Task};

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
    cases: Vec<Case>,
    baseline: Option<Baseline>,
    log_folder: Option<PathBuf>,
    /// The images and the prices are by the backend's name in the report.
    images: BTreeMap<String, String>,
    prices: BTreeMap<String, f64>,
    /// Each backend that could not be opened, with the reason.
    unavailable: Vec<(String, String)>,
    calls: Vec<String>,
    counts: Vec<NonZero<usize>>,
    project: Option<PathBuf>,
    progress: Arc<dyn Fn(&Status) + Send + Sync>,
    /// Each call of `run` has its own.
    turns: Arc<TurnLog>,
}

impl Bench {
    /// Runs `suite` in sandboxes of `spec`.
    pub fn new(suite: Suite, spec: Spec) -> Self {
        Self {
            suite,
            spec,
            runs: None,
            tasks: Vec::new(),
            cases: Vec::new(),
            baseline: None,
            log_folder: None,
            images: BTreeMap::new(),
            prices: BTreeMap::new(),
            unavailable: Vec::new(),
            calls: Vec::new(),
            counts: Vec::new(),
            project: None,
            progress: Arc::new(|_| ()),
            turns: Arc::default(),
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

    /// Adds a case to [`Suite::Tasks`]. If none is added, every case is measured.
    #[must_use]
    pub fn case(mut self, case: Case) -> Self {
        self.cases.push(case);
        self
    }

    /// Sets what the backends are compared with, for the tasks that are folders. The default is [`Baseline::Docker`].
    #[must_use]
    pub fn baseline(mut self, baseline: Baseline) -> Self {
        self.baseline = Some(baseline);
        self
    }

    /// Saves the output of each task folder's solution and tests, as `TASK/BACKEND-CASE-RUN.log` in `folder`.
    #[must_use]
    pub fn logs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.log_folder = Some(folder.into());
        self
    }

    /// Gives one backend an image of its own. `backend` is its name in the report, such as `docker` or `docker#2`.
    ///
    /// For a task that is a folder, the image takes the place of the main service's, and `{task}` in it is the task's name.
    #[must_use]
    pub fn image_for(mut self, backend: impl Into<String>, image: impl Into<String>) -> Self {
        self.images.insert(backend.into(), image.into());
        self
    }

    /// Sets what one second on `backend` costs, in any currency, so that the report shows the cost of each task.
    #[must_use]
    pub fn price(mut self, backend: impl Into<String>, per_second: f64) -> Self {
        self.prices.insert(backend.into(), per_second);
        self
    }

    /// Lists a backend that could not be opened in the report, as refused with `error`.
    #[must_use]
    pub fn unavailable(mut self, backend: impl Into<String>, error: &Error) -> Self {
        self.unavailable.push((backend.into(), error.to_string()));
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
