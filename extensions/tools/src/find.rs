//! The tools `list_files` and `search`. They need no program in the sandbox, and so work alike on every image.
//!
//! The crate sandkit-find does the work: in the sandbox's agent where there is one, and otherwise here.

use futures_util::{StreamExt, TryStreamExt};
use sandkit_core::internal::{blocking, bookkeeping_files, find};
use sandkit_core::{Entry, Error, ErrorKind, FileKind, Files, GuestPath, Result, Streamed};
use sandkit_find::{Child, ChildKind, Detail, FileSource, Finder, Query, SourceError, Task};
use sandkit_workspace::internal::{MAX_CONCURRENT_CALLS, has_vanished, invalid, is_unreadable, read_within, relative};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;

use crate::Tools;
use crate::commands::check_range;
use crate::definition::{Effect, Tool};

const DEFAULT_DEPTH: u64 = 2;
const MAX_DEPTH: u64 = sandkit_find::MAX_DEPTH as u64;
const MAX_CONTEXT: u64 = 50;

/// List a folder, with each file's size in bytes. Folders that .gitignore excludes are named but not entered.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListFiles {
    /// The folder. Default: the work folder.
    path: Option<String>,
    /// How many levels to show. Default: 2, or all with `glob`.
    #[schemars(range(min = 1, max = MAX_DEPTH))]
    depth: Option<u64>,
    /// Show only paths like this, such as `*.py` or `src/**/test_*`.
    glob: Option<String>,
}

impl Tool for ListFiles {
    const NAME: &str = "list_files";
    const EFFECT: Effect = Effect::Reads;
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let has_glob = self.glob.as_ref().is_some_and(|glob| !glob.is_empty());
        let default_depth = if has_glob { MAX_DEPTH } else { DEFAULT_DEPTH };
        let depth = check_range("depth", self.depth, 1..=MAX_DEPTH)?.unwrap_or(default_depth);
        let depth = depth.try_into().unwrap_or(1);
        run_query(tools, self.path, self.glob, Task::List { depth }).await
    }
}

/// Search text files for lines that match a regular expression, and give each as path:line:text. What .gitignore
/// excludes is passed over, unless `path` names it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Search {
    /// The regular expression, with no look-around and no back-references.
    pattern: String,
    /// A folder or a file. Default: the work folder.
    path: Option<String>,
    /// Search only files like this, such as `*.py` or `src/**/test_*`.
    glob: Option<String>,
    /// Match either case. Default: false.
    ignore_case: Option<bool>,
    /// Also show this many lines before and after each match, as path-line-text. Default: 0.
    #[schemars(range(max = MAX_CONTEXT))]
    context: Option<u64>,
}

impl Tool for Search {
    const NAME: &str = "search";
    const EFFECT: Effect = Effect::Reads;
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let context = check_range("context", self.context, 0..=MAX_CONTEXT)?.unwrap_or(0);
        let task = Task::Search {
            pattern: self.pattern,
            ignore_case: self.ignore_case == Some(true),
            context: context.try_into().unwrap_or(0),
        };
        run_query(tools, self.path, self.glob, task).await
    }
}

async fn run_query(tools: &Tools, path: Option<String>, glob: Option<String>, task: Task) -> Result<String> {
    let root = resolve_root(tools, path);
    let query = Query {
        root: String::from_utf8_lossy(root.as_bytes()).into(),
        glob: glob.filter(|glob| !glob.is_empty()),
        max_bytes: tools.max_body_bytes(),
        task,
    };
    let json = serde_json::to_string(&query).map_err(|cause| Error::io("cannot encode a query", cause.into()))?;
    let compile = move || Finder::new(&query).map_err(|cause| invalid(cause.message).with_fix(cause.fix));
    let finder = blocking(compile).await?;
    match find(&tools.files(), &root, json).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            run_here(finder, bookkeeping_files(tools.sandbox())).await
        }
        chunks => collect_answer(chunks?, tools.max_body_bytes() * 2).await,
    }
}

/// Where to start. The path is relative where it can be, so that the work folder's `.gitignore` applies and results
/// are short.
fn resolve_root(tools: &Tools, path: Option<String>) -> GuestPath {
    let full = tools.sandbox().workdir().join(path.unwrap_or_default());
    let inside = relative(&full, tools.sandbox().workdir());
    inside.map_or(full, |inside| if inside == "" { ".".into() } else { inside })
}

/// The guest decides how much it sends, so the reading stops after `limit` bytes.
async fn collect_answer(mut chunks: Streamed<sandkit_core::Bytes>, limit: usize) -> Result<String> {
    let mut answer = Vec::new();
    while answer.len() < limit
        && let Some(chunk) = chunks.try_next().await?
    {
        answer.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&answer).into())
}

/// Runs the query over file calls. Matching takes CPU time, so the query has a thread of its own.
async fn run_here(finder: Finder, files: Files) -> Result<String> {
    let runtime = tokio::runtime::Handle::current();
    let (_caller_waits, caller_has_left) = oneshot::channel::<()>();
    blocking(move || {
        let source = FileCalls(files);
        runtime.block_on(async {
            tokio::select! {
                answer = finder.run(&source) => answer,
                _ = caller_has_left => Err(Error::new(ErrorKind::Other, "the call was cancelled")),
            }
        })
    })
    .await
}

struct FileCalls(Files);

impl FileSource for FileCalls {
    type Error = Error;

    const CONCURRENT_CALLS: usize = MAX_CONCURRENT_CALLS;

    async fn list(&self, folder: &[u8], _: Detail, limit: usize) -> Result<Vec<Child>, SourceError<Error>> {
        let entries = self.0.list_stream(folder).await.map_err(classify)?;
        entries
            .take(limit)
            .map_ok(child_of)
            .try_collect()
            .await
            .map_err(classify)
    }

    async fn read(&self, file: &[u8], limit: u64) -> Result<Option<Vec<u8>>, SourceError<Error>> {
        read_within(&self.0, &file.into(), limit).await.map_err(classify)
    }
}

fn classify(error: Error) -> SourceError<Error> {
    if has_vanished(&error) {
        SourceError::Absent(error)
    } else if is_unreadable(&error) {
        SourceError::Unreadable(error)
    } else {
        SourceError::Fatal(error)
    }
}

fn child_of(Entry { path, metadata, .. }: Entry) -> Child {
    let kind = match (metadata.kind, metadata.link_target) {
        (_, Some(target)) => ChildKind::Link(target.as_bytes().to_vec()),
        (FileKind::Folder, _) => ChildKind::Folder,
        (FileKind::File, _) => ChildKind::File(metadata.size),
        _ => ChildKind::Special,
    };
    Child {
        name: path.as_bytes().to_vec(),
        kind,
    }
}
