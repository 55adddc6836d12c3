//! `list_files` and `search`. They need no program in the sandbox, and so work alike on every image.

use futures_util::{StreamExt, stream};
use globset::{GlobBuilder, GlobMatcher};
use regex::bytes::{Regex, RegexBuilder};
use sandkit_core::internal::blocking;
use sandkit_core::{ByteSize, Entry, FileKind, GuestPath, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::commands::within;
use super::definition::{Effect, Tool};
use super::{Tools, text};
use crate::invalid;
use sandkit_workspace::internal as paths;
use sandkit_workspace::internal::{AT_ONCE, Walk, has_vanished, is_unreadable, read_within};

const MAX_VISITED: usize = 100_000;
/// Only the start of a long line is shown, so one that matches later is shown from near the match.
const FAR_INTO_A_LINE: usize = 1500;
const MAX_DEPTH: u64 = 100;
const MAX_SEARCHED: ByteSize = ByteSize::mib(8);

/// List a folder, with each file's size in bytes. Folders that .gitignore excludes are named but not entered.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListFiles {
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
        let (root, glob) = (root_of(tools, self.path), Glob::new(self.glob)?);
        let depth = within("depth", self.depth, 1..=MAX_DEPTH)?.unwrap_or(if glob.0.is_some() { MAX_DEPTH } else { 2 });
        let walked = walk(&root, depth).run(&tools.files(), &root).await?;
        let marked = walked
            .entries
            .iter()
            .map(|entry| (entry, ""))
            .chain(walked.ignored.iter().map(|entry| (entry, " (ignored)")));
        let mut shown: Vec<_> = marked.filter(|(entry, _)| glob.admits(&root, &entry.path)).collect();
        shown.sort_by(|(a, _), (b, _)| a.path.components().cmp(b.path.components()));
        let mut lines = Lines::new(tools);
        let fitted = shown
            .iter()
            .take_while(|(entry, mark)| lines.push(&(describe(&root, entry) + mark)))
            .count();
        Ok(match shown.len() - fitted {
            0 if shown.is_empty() && glob.0.is_some() => format!("No path in {root} matches the glob."),
            0 if shown.is_empty() => "The folder is empty.".into(),
            0 if !walked.is_cut => lines.text.trim_end().into(),
            _ => lines.text + "[There is more. List a folder inside, lower `depth`, or set `glob`.]",
        })
    }
}

fn describe(root: &GuestPath, Entry { path, metadata, .. }: &Entry) -> String {
    let path = shown(root, path);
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
pub(super) struct Search {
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
        let (root, glob, files) = (root_of(tools, self.path), Glob::new(self.glob)?, tools.files());
        let (mut paths, mut is_cut, mut unread) = (vec![root.clone()], false, 0);
        if files.exists(root.join(".")).await? {
            let walked = walk(&root, MAX_DEPTH).run(&files, &root).await?;
            let chosen = walked
                .entries
                .iter()
                .filter(|entry| entry.metadata.kind == FileKind::File && glob.admits(&root, &entry.path));
            (paths, is_cut, unread) = (
                chosen.map(|entry| shown(&root, &entry.path)).collect(),
                walked.is_cut,
                walked.unreadable.len(),
            );
        }
        let (total, room) = (paths.len(), tools.room());
        let search = |path: GuestPath| {
            let (files, pattern, is_named) = (&files, pattern.clone(), path == root);
            async move {
                match read_within(files, &path, MAX_SEARCHED.as_u64()).await {
                    Err(error) if !is_named && (has_vanished(&error) || is_unreadable(&error)) => Ok(None),
                    read => {
                        let content = read?;
                        blocking(move || Ok(content.map(|content| matches_in(&path, &content, &pattern, room)))).await
                    }
                }
            }
        };
        let (mut results, mut lines) = (stream::iter(paths).map(search).buffered(AT_ONCE), Lines::new(tools));
        while let Some(found) = results.next().await.transpose()? {
            unread += usize::from(found.is_none());
            if !found.iter().flatten().all(|line| lines.push(line)) {
                is_cut = true;
                break;
            }
        }
        let mut said = if lines.text.is_empty() {
            format!("No line matches in {}.\n", text::count(total, "file"))
        } else {
            lines.text
        };
        if is_cut {
            said += "[The search stopped early. Narrow `pattern`, `path` or `glob`.]\n";
        }
        if unread > 0 {
            said += &format!(
                "[Not searched: {} unreadable or over {MAX_SEARCHED}. Use `run` with `grep` there.]",
                text::count(unread, "path")
            );
        }
        Ok(said.trim_end().into())
    }
}

/// Stops once they are more than fit in `room`.
fn matches_in(path: &GuestPath, content: &[u8], pattern: &Regex, mut room: usize) -> Vec<String> {
    let mut found = Vec::new();
    let lines = content
        .split_inclusive(|byte| *byte == b'\n')
        .filter(|_| !text::is_binary(content));
    for (index, line) in lines.enumerate() {
        let bare = line.strip_suffix(b"\n").unwrap_or(line);
        if let Some(place) = pattern.find(bare.strip_suffix(b"\r").unwrap_or(bare)) {
            let (gap, from) = if place.start() > FAR_INTO_A_LINE {
                ("[...] ", place.start() - 200)
            } else {
                ("", 0)
            };
            let shown = format!("{path}:{}:{gap}{}", index + 1, text::line(&line[from..]));
            let left = room.checked_sub(shown.len());
            found.push(shown);
            let Some(left) = left else { break };
            room = left;
        }
    }
    found
}

/// Relative where it can be, so that the work folder's `.gitignore` applies and results are short.
fn root_of(tools: &Tools, path: Option<String>) -> GuestPath {
    let full = tools.sandbox().workdir().join(path.unwrap_or_default());
    let inside = paths::relative(&full, tools.sandbox().workdir());
    inside.map_or(full, |inside| if inside == "" { ".".into() } else { inside })
}

fn shown(root: &GuestPath, path: &GuestPath) -> GuestPath {
    if *root == "." { path.clone() } else { root.join(path) }
}

fn walk(root: &GuestPath, depth: u64) -> Walk {
    // Reading some of the kernel's files never ends.
    let kernels = ["proc", "sys", "dev"]
        .map(GuestPath::from)
        .into_iter()
        .filter(|_| root.is_absolute() && root.components().next().is_none());
    Walk {
        depth: depth.try_into().unwrap_or(1),
        max_entries: MAX_VISITED,
        honours_gitignore: true,
        avoid: kernels.collect(),
    }
}

struct Glob(Option<GlobMatcher>);

impl Glob {
    /// One without a slash matches a name at any depth.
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

    /// It may start at `root`, or where the paths that are shown do.
    fn admits(&self, root: &GuestPath, path: &GuestPath) -> bool {
        let is_match = |glob: &GlobMatcher, path: &GuestPath| glob.is_match(&*String::from_utf8_lossy(path.as_bytes()));
        self.0
            .as_ref()
            .is_none_or(|glob| is_match(glob, path) || is_match(glob, &shown(root, path)))
    }
}

/// As many whole lines as fit in a result.
struct Lines {
    text: String,
    room: usize,
}

impl Lines {
    fn new(tools: &Tools) -> Self {
        Self {
            text: String::new(),
            room: tools.room(),
        }
    }

    fn push(&mut self, line: &str) -> bool {
        let fits = self.text.is_empty() || self.text.len() + line.len() < self.room;
        if fits {
            self.text.extend([line, "\n"]);
        }
        fits
    }
}
