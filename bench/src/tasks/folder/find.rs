//! Finds the folders that hold a task.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandkit_core::internal::{escaped, find_in_any_case};
use sandkit_core::{Error, ErrorKind, Result};
use walkdir::WalkDir;

/// A data set's folder may have `tasks/NAME`, and Harbor's cache has `HASH/NAME`.
const MAX_DEPTH: usize = 3;
const MAX_TASKS: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Harbor,
    TerminalBench,
}

#[derive(Debug, Clone)]
pub(crate) struct TaskFolder {
    pub(crate) name: String,
    /// The folder's real path.
    pub(super) path: PathBuf,
    pub(super) layout: Layout,
}

impl Layout {
    /// The names that the task's settings file can have.
    pub(super) fn settings_files(self) -> &'static [&'static str] {
        match self {
            Self::Harbor => &["task.toml"],
            Self::TerminalBench => &["task.yaml", "task.yml"],
        }
    }

    /// A task that has lost its settings file is still found by a script, so that a set does not silently shrink.
    fn of(folder: &Path) -> Option<Self> {
        let has_settings = |layout: &Self| find_in_any_case(folder, layout.settings_files()).is_some();
        let scripts = [
            ("solution/solve.sh", Self::Harbor),
            ("run-tests.sh", Self::TerminalBench),
        ];
        let by_script = || scripts.into_iter().find(|(script, _)| folder.join(script).exists());
        let by_settings = [Self::Harbor, Self::TerminalBench].into_iter().find(has_settings);
        by_settings.or_else(|| by_script().map(|(_, layout)| layout))
    }
}

/// The tasks at or below `root`, by name.
pub(crate) fn find(root: &Path) -> Result<Vec<TaskFolder>> {
    let shown_root = escaped(&root.to_string_lossy());
    let unreadable = |cause| Error::io(format_args!("cannot read {shown_root}"), cause);
    // A path such as `.` has no name of its own.
    let root = root.canonicalize().map_err(unreadable)?;
    let mut walk = WalkDir::new(&root).max_depth(MAX_DEPTH).sort_by_file_name().into_iter();
    let mut tasks = Vec::new();
    let mut paths_below_root = Vec::new();
    while let Some(entry) = walk.next() {
        let entry = entry.map_err(|cause| unreadable(cause.into()))?;
        let name = entry.file_name().to_string_lossy();
        let is_hidden = entry.depth() > 0 && (name.starts_with('.') || name == "__MACOSX");
        // A set may be made of links to its tasks.
        let layout = Layout::of(entry.path()).filter(|_| !is_hidden);
        if let Some(layout) = layout {
            let path = entry.path().strip_prefix(&root).unwrap_or(entry.path());
            paths_below_root.push(path.to_string_lossy().into_owned());
            tasks.push(TaskFolder {
                name: name.into_owned(),
                path: entry.path().canonicalize().map_err(unreadable)?,
                layout,
            });
        }
        if entry.file_type().is_dir() && (is_hidden || layout.is_some()) {
            walk.skip_current_dir();
        }
        if tasks.len() > MAX_TASKS {
            let message = format!("{shown_root} has more than {MAX_TASKS} tasks");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    }
    if tasks.is_empty() {
        let error = Error::new(ErrorKind::NotFound, format!("there is no task in {shown_root}"));
        return Err(error.with_fix("name a folder that has a task.toml or a task.yaml, or a folder of such folders"));
    }
    Ok(with_distinct_names(tasks, &paths_below_root))
}

/// Tasks that share a name go by their paths instead.
fn with_distinct_names(mut tasks: Vec<TaskFolder>, paths: &[String]) -> Vec<TaskFolder> {
    let mut counts = BTreeMap::new();
    for task in &tasks {
        *counts.entry(task.name.clone()).or_insert(0) += 1;
    }
    for (task, path) in tasks.iter_mut().zip(paths).filter(|(task, _)| counts[&task.name] > 1) {
        task.name.clone_from(path);
    }
    tasks
}

/// A task may come from a stranger, so each of these refuses a link that leads out of the task's folder.
impl TaskFolder {
    /// The real path of whichever of the files `names` is in the task's subfolder `parent`, in any letter case.
    pub(super) fn find_file(&self, parent: &str, names: &[&str]) -> Result<Option<PathBuf>> {
        let found = find_in_any_case(&self.path.join(parent), names);
        found.map(|file| self.confine(&file)).transpose()
    }

    pub(super) fn require_file(&self, parent: &str, names: &[&str]) -> Result<PathBuf> {
        self.find_file(parent, names)?.ok_or_else(|| {
            let expected = self.path.join(parent).join(names[0]);
            let message = format!("there is no {}", escaped(&expected.to_string_lossy()));
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The real path of the task's subfolder `name`.
    pub(super) fn find_folder(&self, name: &str) -> Result<Option<PathBuf>> {
        let folder = self.path.join(name);
        folder.is_dir().then(|| self.confine(&folder)).transpose()
    }

    pub(super) fn confine(&self, path: &Path) -> Result<PathBuf> {
        let shown = escaped(&path.to_string_lossy());
        let real = path.canonicalize();
        let real = real.map_err(|cause| Error::io(format_args!("cannot read {shown}"), cause))?;
        if !real.starts_with(&self.path) {
            let message = format!("{shown} is a link that leads out of the task's folder");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(real)
    }
}
