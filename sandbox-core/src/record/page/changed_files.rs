//! The page's section on changed files, which says where its list comes from and what the list lacks.

use std::collections::BTreeMap;

use super::html::{MAX_ITEMS, Tone, badge, code, cut_notice, list, notice};
use crate::record::display::kind_name;
use crate::record::sandbox::TORN_DOWN;
use crate::record::{Activity, Entry};
use crate::{Difference, DifferenceKind, Result};

/// For each path, how the path changed.
type Paths = BTreeMap<String, DifferenceKind>;

/// The best list of changed files that there is.
pub(super) struct ChangedFiles {
    paths: Paths,
    source: Source,
    /// Why the list is missing or incomplete.
    gaps: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    PresentDiff,
    FinalDiff,
    DiffsAfterCommands,
    FileCalls,
}

/// What a record has on changed files.
#[derive(Default)]
struct Recorded {
    at_teardown: Paths,
    after_commands: Paths,
    by_file_calls: Paths,
    diff_gaps: Vec<String>,
    gap_after_commands: Option<String>,
    is_torn_down: bool,
}

impl Recorded {
    fn add(&mut self, activity: &Activity) {
        match activity {
            Activity::Changed { kind, path, after } => {
                let paths = match after {
                    Some(_) => &mut self.after_commands,
                    None => &mut self.at_teardown,
                };
                paths.insert(path.clone(), *kind);
            }
            Activity::File {
                call,
                path,
                to,
                error: None,
                ..
            } => self.add_file_call(call, path, to.as_deref()),
            Activity::Missing { part, reason } if part == "diff" => self.diff_gaps.push(reason.clone()),
            Activity::Missing { part, reason } if part == "changes" => self.gap_after_commands = Some(reason.clone()),
            Activity::Ended { cause, .. } => self.is_torn_down |= cause == TORN_DOWN,
            _ => {}
        }
    }

    fn add_file_call(&mut self, call: &str, path: &str, to: Option<&str>) {
        let kind = match call {
            "write" | "upload" | "mkdir" | "set_attribute" => DifferenceKind::Changed,
            "remove" | "rename" => DifferenceKind::Deleted,
            _ => return,
        };
        self.by_file_calls.insert(path.into(), kind);
        self.by_file_calls
            .extend(to.map(|to| (to.into(), DifferenceKind::Changed)));
    }
}

impl ChangedFiles {
    /// `present_diff` is that of a sandbox that still runs.
    pub(super) fn new(entries: &[Entry], present_diff: Option<Result<Vec<Difference>>>) -> Self {
        let mut recorded = Recorded::default();
        for entry in entries {
            recorded.add(&entry.activity);
        }
        let mut gaps = recorded.diff_gaps;
        let has_final_diff = !recorded.at_teardown.is_empty() || (recorded.is_torn_down && gaps.is_empty());
        match present_diff {
            Some(Ok(differences)) => {
                let pair = |change: Difference| (change.path.to_string(), change.kind);
                return Self {
                    paths: differences.into_iter().map(pair).collect(),
                    source: Source::PresentDiff,
                    gaps: Vec::new(),
                };
            }
            Some(Err(error)) if gaps.is_empty() => gaps.push(format!("the sandbox gave no diff: {}", error.message())),
            _ if gaps.is_empty() && !has_final_diff => gaps.push("no client has torn the sandbox down".into()),
            _ => {}
        }
        let (paths, source) = if has_final_diff {
            (recorded.at_teardown, Source::FinalDiff)
        } else if !recorded.after_commands.is_empty() {
            gaps.extend(recorded.gap_after_commands);
            (recorded.after_commands, Source::DiffsAfterCommands)
        } else {
            (recorded.by_file_calls, Source::FileCalls)
        };
        Self { paths, source, gaps }
    }

    /// `None` if what the commands changed is not known.
    pub(super) fn count(&self) -> Option<usize> {
        (self.source != Source::FileCalls).then_some(self.paths.len())
    }

    pub(super) fn render(&self) -> String {
        let mut html = String::from("<section id=\"files\">\n<h2>Files changed</h2>\n");
        let (description, warning) = match self.source {
            Source::PresentDiff => (
                "How the running sandbox differed from its image when this page was made.",
                "",
            ),
            Source::FinalDiff => (
                "How the sandbox differed from its image at the teardown.",
                "This list is incomplete",
            ),
            Source::DiffsAfterCommands => (
                "What the diffs after the commands found.",
                "Any later change is missing from this list",
            ),
            Source::FileCalls => (
                "Only what file calls wrote or removed.",
                "What the commands changed is missing from this list",
            ),
        };
        html += &format!("<p class=\"detail\">{description} Mounted folders are not compared.</p>\n");
        if !self.gaps.is_empty() {
            html += &notice(&format!("{warning}: {}.", self.gaps.join("; ")));
        }
        let shown = self.paths.iter().take(MAX_ITEMS);
        let rows: Vec<_> = shown.map(|(path, kind)| row(*kind, path)).collect();
        html += &cut_notice(self.paths.len() - rows.len(), "path");
        html + &list(&rows) + "</section>\n"
    }
}

fn row(kind: DifferenceKind, path: &str) -> String {
    let tone = match kind {
        DifferenceKind::Added => Tone::Good,
        DifferenceKind::Changed => Tone::Warning,
        DifferenceKind::Deleted => Tone::Bad,
    };
    format!(
        "<li><div>{}</div><div>{}</div></li>",
        badge(tone, kind_name(kind)),
        code(path)
    )
}
