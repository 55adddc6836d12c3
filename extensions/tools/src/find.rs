//! The tools `list_files` and `search`. They need no program in the sandbox, and so work alike on every image.

use futures_util::{StreamExt, stream};
use globset::{GlobBuilder, GlobMatcher};
use regex::bytes::{Regex, RegexBuilder};
use sandkit_core::internal::blocking;
use sandkit_core::{ByteSize, Entry, FileKind, GuestPath, Result};
use schemars::JsonSchema;

use serde::Deserialize;

use crate::commands::check_range;
use crate::definition::{Effect, Tool};
use crate::{Tools, text};

use sandkit_workspace::internal::{
    MAX_CONCURRENT_CALLS, Walk, has_vanished, invalid, is_unreadable, read_within, relative,
};

const MAX_VISITED: usize = 100_000;
/// Only the start of a long line is shown, so one that matches later is shown from near the match.
const MAX_MATCH_COLUMN: usize = 1500;
const CONTEXT_BEFORE_MATCH: usize = 200;
const DEFAULT_DEPTH: u64 = 2;
const MAX_DEPTH: u64 = 100;
const MAX_SEARCHED: ByteSize = ByteSize::mib(8);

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

    async fn run(self, tools: &Tools) -> Result<String> {
        let root = resolve_root(tools, self.path);
        let glob = Glob::new(self.glob)?;
        let default_depth = if glob.0.is_some() { MAX_DEPTH } else { DEFAULT_DEPTH };
        let depth = check_range("depth", self.depth, 1..=MAX_DEPTH)?.unwrap_or(default_depth);
        let listing = walk(&root, depth).run(&tools.files(), &root).await?;
        let marked = listing
            .entries
            .iter()
            .map(|entry| (entry, ""))
            .chain(listing.ignored.iter().map(|entry| (entry, " (ignored)")));
        let mut shown: Vec<_> = marked.filter(|(entry, _)| glob.matches(&root, &entry.path)).collect();
        shown.sort_by(|(a, _), (b, _)| a.path.components().cmp(b.path.components()));
        let mut lines = LineBuffer::new(tools);
        let fitted = shown
            .iter()
            .take_while(|(entry, mark)| lines.push(&(describe(&root, entry) + mark)))
            .count();
        Ok(match shown.len() - fitted {
            0 if shown.is_empty() && glob.0.is_some() => format!("No path in {root} matches the glob."),
            0 if shown.is_empty() => "The folder is empty.".into(),
            0 if !listing.is_truncated => lines.text.trim_end().into(),
            _ => lines.text + "[There is more. List a folder inside, lower `depth`, or set `glob`.]",
        })
    }
}

fn describe(root: &GuestPath, Entry { path, metadata, .. }: &Entry) -> String {
    let path = display_path(root, path);
    match (metadata.kind, &metadata.link_target) {
        (_, Some(target)) => format!("{path} -> {target}"),
        (FileKind::Folder, _) => format!("{path}/"),
        (FileKind::File, _) => format!("{path} ({})", metadata.size),
        _ => format!("{path} (a pipe, a socket or a device)"),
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
}

impl Tool for Search {
    const NAME: &str = "search";
    const EFFECT: Effect = Effect::Reads;

    async fn run(self, tools: &Tools) -> Result<String> {
        let pattern = RegexBuilder::new(&self.pattern)
            .case_insensitive(self.ignore_case == Some(true))
            .build();
        let pattern = pattern.map_err(|cause| {
            invalid(cause.to_string()).with_fix("put a backslash before each of ()[]{}.*+?^$| that you mean literally")
        })?;
        let root = resolve_root(tools, self.path);
        let glob = Glob::new(self.glob)?;
        let files = tools.files();
        let mut paths = vec![root.clone()];
        let mut is_truncated = false;
        let mut unread = 0;
        // `root/.` exists only if `root` is a folder, or a symlink to one.
        if files.exists(root.join(".")).await? {
            let listing = walk(&root, MAX_DEPTH).run(&files, &root).await?;
            let chosen = listing
                .entries
                .iter()
                .filter(|entry| entry.metadata.kind == FileKind::File && glob.matches(&root, &entry.path));
            paths = chosen.map(|entry| display_path(&root, &entry.path)).collect();
            is_truncated = listing.is_truncated;
            unread = listing.unreadable.len();
        }
        let total = paths.len();
        let max_body_bytes = tools.max_body_bytes();
        let search = |path: GuestPath| {
            let files = &files;
            let pattern = pattern.clone();
            let is_named = path == root;
            async move {
                match read_within(files, &path, MAX_SEARCHED.as_u64()).await {
                    Err(error) if !is_named && (has_vanished(&error) || is_unreadable(&error)) => Ok(None),
                    read => {
                        let content = read?;
                        blocking(move || {
                            Ok(content.map(|content| matches_in(&path, &content, &pattern, max_body_bytes)))
                        })
                        .await
                    }
                }
            }
        };
        let mut results = stream::iter(paths).map(search).buffered(MAX_CONCURRENT_CALLS);
        let mut lines = LineBuffer::new(tools);
        while let Some(found) = results.next().await.transpose()? {
            unread += usize::from(found.is_none());
            if !found.iter().flatten().all(|line| lines.push(line)) {
                is_truncated = true;
                break;
            }
        }
        let mut report = if lines.text.is_empty() {
            format!("No line matches in {}.\n", text::count(total, "file"))
        } else {
            lines.text
        };
        if is_truncated {
            report += "[The search stopped early. Narrow `pattern`, `path` or `glob`.]\n";
        }
        if unread > 0 {
            report += &format!(
                "[Not searched: {} unreadable or over {MAX_SEARCHED}. Use `run` with `grep` there.]",
                text::count(unread, "path")
            );
        }
        Ok(report.trim_end().into())
    }
}

/// The matching lines of a text file, as `path:line:text`. Stops after the line that exceeds `remaining_bytes`.
fn matches_in(path: &GuestPath, content: &[u8], pattern: &Regex, mut remaining_bytes: usize) -> Vec<String> {
    let mut matches = Vec::new();
    if text::is_binary(content) {
        return matches;
    }
    for (index, line) in content.split_inclusive(|byte| *byte == b'\n').enumerate() {
        let bare = line.strip_suffix(b"\n").unwrap_or(line);
        let Some(found) = pattern.find(bare.strip_suffix(b"\r").unwrap_or(bare)) else {
            continue;
        };
        let (gap, from) = if found.start() > MAX_MATCH_COLUMN {
            ("[...] ", found.start() - CONTEXT_BEFORE_MATCH)
        } else {
            ("", 0)
        };
        let shown = format!("{path}:{}:{gap}{}", index + 1, text::line(&line[from..]));
        let length = shown.len();
        matches.push(shown);
        if length > remaining_bytes {
            break;
        }
        remaining_bytes -= length;
    }
    matches
}

/// The folder to walk. The path is relative where it can be, so that the work folder's `.gitignore` applies and
/// results are short.
fn resolve_root(tools: &Tools, path: Option<String>) -> GuestPath {
    let full = tools.sandbox().workdir().join(path.unwrap_or_default());
    let inside = relative(&full, tools.sandbox().workdir());
    inside.map_or(full, |inside| if inside == "" { ".".into() } else { inside })
}

fn display_path(root: &GuestPath, path: &GuestPath) -> GuestPath {
    if *root == "." { path.clone() } else { root.join(path) }
}

fn walk(root: &GuestPath, depth: u64) -> Walk {
    let is_file_system_root = root.is_absolute() && root.components().next().is_none();
    // Reading some of the kernel's files never ends.
    let skipped_paths = if is_file_system_root {
        ["proc", "sys", "dev"].map(GuestPath::from).into()
    } else {
        Vec::new()
    };
    Walk {
        depth: depth.try_into().unwrap_or(1),
        max_entries: MAX_VISITED,
        honours_gitignore: true,
        skipped_paths,
    }
}

struct Glob(Option<GlobMatcher>);

impl Glob {
    /// A glob without a slash matches a name at any depth.
    fn new(glob: Option<String>) -> Result<Self> {
        let compile = |glob: String| {
            let anchored = if glob.contains('/') {
                glob.trim_start_matches("./").to_owned()
            } else {
                format!("**/{glob}")
            };
            let built = GlobBuilder::new(&anchored).literal_separator(true).build();
            built.map(|glob| glob.compile_matcher()).map_err(|cause| {
                invalid(format!("the glob is malformed: {}", cause.kind())).with_fix("write it like `*.py`")
            })
        };
        glob.filter(|glob| !glob.is_empty()).map(compile).transpose().map(Self)
    }

    /// Whether the glob matches `path`, either relative to `root` or as the result displays it.
    fn matches(&self, root: &GuestPath, path: &GuestPath) -> bool {
        let is_match = |glob: &GlobMatcher, path: &GuestPath| glob.is_match(&*String::from_utf8_lossy(path.as_bytes()));
        self.0
            .as_ref()
            .is_none_or(|glob| is_match(glob, path) || is_match(glob, &display_path(root, path)))
    }
}

/// As many whole lines as fit in a result.
struct LineBuffer {
    text: String,
    max_body_bytes: usize,
}

impl LineBuffer {
    fn new(tools: &Tools) -> Self {
        Self {
            text: String::new(),
            max_body_bytes: tools.max_body_bytes(),
        }
    }

    fn push(&mut self, line: &str) -> bool {
        let fits = self.text.is_empty() || self.text.len() + line.len() < self.max_body_bytes;
        if fits {
            self.text.extend([line, "\n"]);
        }
        fits
    }
}
