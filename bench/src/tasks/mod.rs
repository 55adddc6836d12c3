//! The suite `tasks`: whole tasks, timed by phase. The backends take turns at each run of each task.
//!
//! A task is a list of `steps` in a TOML file, or a `folder` in the layout of Harbor or Terminal-Bench.

mod clock;
mod folder;
mod steps;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use clock::PhaseClock;
pub use folder::Baseline;
use folder::{FolderSuite, TaskFolder};
use sandkit_core::{Error, Result};
use steps::StepTask;

use crate::report::BackendResults;
use crate::{Bench, Contender, invalid_input};

const DEFAULT_RUNS: usize = 5;

/// Work in a sandbox, and the results that it must give.
#[derive(Debug, Clone)]
pub struct Task(Kind);

#[derive(Debug, Clone)]
enum Kind {
    Steps(StepTask),
    Folder(TaskFolder),
}

impl Task {
    /// Loads the built-in task `name`: one of `repair`, `web_app`, `data_job`, `rollouts`,
    /// `hung_command`, `missing_dependency` and `dead_preview`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput) for any other name.
    pub fn built_in(name: &str) -> Result<Self> {
        Ok(Self(Kind::Steps(StepTask::built_in(name)?)))
    }

    /// Reads a task's TOML file. The paths of its uploads are relative to that file's folder.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput), with the line, if the task is malformed. An I/O error
    /// if the file cannot be read.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Kind::Steps(StepTask::from_file(file.as_ref())?)))
    }

    /// Finds the tasks in Harbor's or Terminal-Bench's layout: `folder` itself, or else those up to three levels below.
    ///
    /// Their files are read when the benchmark runs.
    ///
    /// # Errors
    ///
    /// [`NotFound`](sandkit_core::ErrorKind::NotFound) if there is none. An I/O error if a folder cannot be read.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Vec<Self>> {
        let found = folder::find(folder.as_ref())?;
        Ok(found.into_iter().map(|task| Self(Kind::Folder(task))).collect())
    }

    /// The task's name in reports.
    pub fn name(&self) -> &str {
        match &self.0 {
            Kind::Steps(task) => &task.name,
            Kind::Folder(task) => &task.name,
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self.0, Kind::Folder(_))
    }
}

/// One way to run a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Case {
    /// From nothing but the image. A task folder's environment is built with no cache.
    Cold,
    /// From a pool that has done the task's setup. A task folder's environment is built from the cache.
    Warm,
    /// A task folder's tests without its solution, which must fail.
    Unsolved,
}

impl Case {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Warm => "warm",
            Self::Unsolved => "unsolved",
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = [Self::Cold, Self::Warm, Self::Unsolved]
            .into_iter()
            .find(|case| case.name() == text);
        named.ok_or_else(|| invalid_input("the cases are cold, warm and unsolved"))
    }
}

pub(crate) fn validate(bench: &Bench) -> Result<()> {
    let mut names = BTreeSet::new();
    for task in &bench.tasks {
        if !names.insert(task.name()) {
            return Err(invalid_input(format!("two tasks have the name {:?}", task.name())));
        }
    }
    if !bench.measures(Case::Cold) && !bench.measures(Case::Warm) {
        return Err(invalid_input("the case `unsolved` needs `cold` or `warm` beside it"));
    }
    folder::validate(bench)
}

/// Adds each task's series to each contender's results. Returns the baseline's, if a task has a baseline.
pub(crate) async fn measure(bench: &Bench, contenders: &mut [Contender]) -> Result<Option<BackendResults>> {
    let tasks = if bench.tasks.is_empty() {
        steps::built_in_names().map(Task::built_in).collect::<Result<_>>()?
    } else {
        bench.tasks.clone()
    };
    let mut folders = Vec::new();
    let mut step_tasks = Vec::new();
    for task in tasks {
        match task.0 {
            Kind::Folder(folder) => folders.push(folder),
            Kind::Steps(task) => step_tasks.push(task),
        }
    }
    // A mistake in a folder is found before the minutes of measuring.
    let folder_suite = FolderSuite::load(bench, folders).await?;
    for task in &step_tasks {
        steps::measure(bench, task, contenders).await;
    }
    Ok(folder_suite.measure(bench, contenders).await)
}
