//! The work behind the tools `list_files` and `search`.
//!
//! The agent runs a [`Query`] on the sandbox's own files. On a backend with no agent, the client runs the same code
//! over file calls. Each side supplies a [`FileSource`], so the answer is the same on every backend.
//!
//! `walk` finds the paths, by the rules in [`ignores`] and `glob`. `list` and `search` turn those paths into the text
//! that a model reads. This crate is internal to sandkit: any release may change it.

#![forbid(unsafe_code)]

mod glob;
mod ignore_rules;
pub mod ignores;
mod list;
mod search;
mod source;
pub mod text;
mod walk;

use serde::{Deserialize, Serialize};
pub use source::{Child, ChildKind, Detail, FileSource, SourceError};

use crate::glob::Glob;
use crate::search::Pattern;

/// The most levels that a query enters.
pub const MAX_DEPTH: usize = 100;

/// What to list or to search. An agent refuses a field that it does not know, and the client then runs the query.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    /// Where to start: `.` for the work folder, a path relative to that, or an absolute path.
    pub root: String,
    /// Only the paths that match count.
    pub glob: Option<String>,
    /// The most bytes of lines in the answer.
    pub max_bytes: usize,
    /// What to do with the paths.
    pub task: Task,
}

/// What a [`Query`] does with the paths that it finds.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Task {
    /// Describes each path.
    List {
        /// How many levels to show.
        depth: usize,
    },
    /// Shows the lines that match.
    Search {
        /// A regular expression.
        pattern: String,
        /// Whether either case matches.
        ignore_case: bool,
        /// How many lines to show before and after each match.
        context: usize,
    },
}

/// Why a [`Query`] is malformed.
#[derive(Debug)]
pub struct InvalidQuery {
    /// What is wrong.
    pub message: String,
    /// What the model should do.
    pub fix: &'static str,
}

/// A [`Query`] that is ready to run.
#[derive(Debug)]
pub struct Finder {
    root: Vec<u8>,
    glob: Glob,
    max_bytes: usize,
    task: CompiledTask,
}

#[derive(Debug)]
enum CompiledTask {
    List { depth: usize },
    Search(Pattern),
}

impl Finder {
    /// Compiles the query's glob and pattern.
    pub fn new(query: &Query) -> Result<Self, InvalidQuery> {
        let task = match &query.task {
            Task::List { depth } => CompiledTask::List { depth: *depth },
            Task::Search {
                pattern,
                ignore_case,
                context,
            } => CompiledTask::Search(Pattern::new(pattern, *ignore_case, *context)?),
        };
        Ok(Self {
            root: query.root.clone().into_bytes(),
            glob: Glob::new(query.glob.as_deref())?,
            max_bytes: query.max_bytes,
            task,
        })
    }

    /// Runs the query, and returns the answer for a model.
    pub async fn run<S: FileSource>(&self, source: &S) -> Result<String, S::Error> {
        match &self.task {
            CompiledTask::List { depth } => self.list(source, *depth).await,
            CompiledTask::Search(pattern) => self.search(source, pattern).await,
        }
    }

    /// The path from the work folder to `path`, which is relative to the query's root.
    fn full_path(&self, path: &[u8]) -> Vec<u8> {
        if self.root == b"." {
            path.to_vec()
        } else {
            join(&self.root, path)
        }
    }

    /// Whether the glob matches `path`, either relative to the query's root or as the answer shows it.
    fn is_chosen(&self, path: &[u8]) -> bool {
        self.glob.matches(path) || self.glob.matches(&self.full_path(path))
    }
}

fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    let needs_slash = !(folder.is_empty() || name.is_empty() || folder.ends_with(b"/"));
    [folder, if needs_slash { b"/" } else { b"" }, name].concat()
}
