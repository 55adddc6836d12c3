//! The tools `diff`, `snapshot` and `rollback`, and the save that follows each change.

use std::collections::BTreeSet;
use std::sync::Mutex;

use sandkit_core::{DifferenceKind, Error, ErrorKind, GuestPath, Result};
use sandkit_support::lock;
use sandkit_workspace::internal::{
    diff_under, invalid, is_normalized, list_versions, previous_version_number, relative,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::definition::{Effect, Requirement, Tool};
use crate::{Checkout, Saved, Version};
use crate::{Tools, text};

const MAX_LISTED_PATHS: usize = 10;
const MAX_LISTED_VERSIONS: usize = 5;

pub(crate) struct Versions {
    checkout: Checkout,
    /// The version before each of the model's changes. Versions made by background processes are not undone.
    undo_stack: Mutex<BTreeSet<u64>>,
    /// Where undoing ends: before the last change that an earlier client made.
    oldest_undo_target: u64,
    /// The unsaved paths about which the model has already been told.
    reported_paths: Mutex<Vec<GuestPath>>,
}

impl Versions {
    pub(crate) async fn new(checkout: Checkout) -> Result<Self> {
        let oldest_undo_target = previous_version_number(&list_versions(&checkout).await?);
        Ok(Self {
            oldest_undo_target,
            checkout,
            undo_stack: Mutex::default(),
            reported_paths: Mutex::default(),
        })
    }

    fn report(&self, saved: Saved) -> String {
        let reported_paths = std::mem::replace(&mut *lock(&self.reported_paths), saved.left_out.clone());
        let mut report = String::new();
        if saved.is_new {
            report = format!(
                "\n[Saved as version {}: {}.]",
                saved.version.number,
                describe_counts(&saved.version)
            );
        }
        let newly_left_out = saved.left_out.iter().filter(|path| !reported_paths.contains(path));
        report + &describe_left_out(newly_left_out)
    }
}

impl Tools {
    /// Runs `work`, which may change files, between two saves, and adds the second save's outcome to its result.
    pub(crate) async fn with_saves(&self, work: impl Future<Output = Result<String>>) -> Result<String> {
        let Ok(
            versions @ Versions {
                checkout, undo_stack, ..
            },
        ) = &self.shared.versions
        else {
            return work.await;
        };
        // What a background process has written must be in a version before this call can delete it.
        let before = save_quickly(checkout).await.map(|saved| saved.version.number).ok();
        // The undo step is pushed first, so that a cancelled call can be undone too.
        let is_new_step = before.is_some_and(|before| lock(undo_stack).insert(before));
        let report = work.await;
        let saved = save_quickly(checkout).await;
        match (before, &saved) {
            // Pushed again, since a concurrent call that changed nothing may have removed the same step.
            (Some(before), Ok(saved)) if saved.version.number != before => drop(lock(undo_stack).insert(before)),
            (Some(before), Ok(_)) if is_new_step => drop(lock(undo_stack).remove(&before)),
            _ => {}
        }
        report.map(|report| match saved {
            Ok(saved) => report + &versions.report(saved),
            Err(error) => {
                format!(
                    "{report}\n[The work folder was NOT saved. {}]",
                    text::explain_error(&error).replace('\n', ". ")
                )
            }
        })
    }

    fn versions(&self) -> Result<&Versions> {
        self.shared
            .versions
            .as_ref()
            .map_err(|reason| Error::new(ErrorKind::Unsupported, reason))
    }
}

/// Saves, and logs a failure, because otherwise only the model would be told of it.
async fn save_quickly(checkout: &Checkout) -> Result<Saved> {
    checkout.save_quickly().await.inspect_err(|error| {
        tracing::warn!(sandbox = %checkout.sandbox().id(), error = ?error.to_string(), "cannot save the work folder");
    })
}

fn describe_left_out<'a>(paths: impl Iterator<Item = &'a GuestPath>) -> String {
    let paths: Vec<_> = paths.take(MAX_LISTED_PATHS).map(GuestPath::to_string).collect();
    let reason = "No version holds what is unreadable, too large, a pipe or a socket";
    if paths.is_empty() {
        String::new()
    } else {
        format!("\n[{reason}: {}.]", paths.join(", "))
    }
}

fn describe_counts(version: &Version) -> String {
    let counts = [
        (version.added, "added"),
        (version.changed, "changed"),
        (version.deleted, "deleted"),
    ];
    let words: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, verb)| format!("{} {verb}", text::count(*count, "path")))
        .collect();
    if words.is_empty() {
        "nothing changed".into()
    } else {
        words.join(", ")
    }
}

/// Show the changes in the work folder as a unified diff. New files that .gitignore excludes are left out. Only the
/// user can apply it to their own files.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Diff {
    /// A snapshot's name or a version's number to compare with. Default: the start, or what the user last applied.
    #[schemars(with = "Option<String>")]
    since: Option<VersionName>,
    /// Show only this file or folder.
    path: Option<String>,
}

impl Tool for Diff {
    const NAME: &str = "diff";
    const EFFECT: Effect = Effect::Reads;
    const REQUIREMENT: Requirement = Requirement::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let checkout = &tools.versions()?.checkout;
        let workdir = tools.sandbox().workdir();
        let requested_path = self.path.unwrap_or_default();
        let only: GuestPath = relative(&workdir.join(&requested_path), workdir)
            .filter(|only| *only == "" || is_normalized(only))
            .ok_or_else(|| {
                invalid("it is outside the work folder")
                    .with_path(requested_path)
                    .with_fix("leave `path` out")
            })?;
        checkout.save().await?;
        let patch = diff_under(checkout.workspace(), self.since.map(String::from), only).await?;
        if patch.is_empty() {
            return Ok("There are no changes.".into());
        }
        let heading = format!("{} changed", text::count(patch.changes().len(), "file"));
        let shown = String::from_utf8_lossy(patch.as_bytes());
        if shown.len() <= tools.max_body_bytes() {
            return Ok(format!("{heading}.\n{shown}"));
        }
        let letter = |kind| match kind {
            DifferenceKind::Added => 'A',
            DifferenceKind::Deleted => 'D',
            _ => 'C',
        };
        let listed: String = patch
            .changes()
            .iter()
            .map(|change| format!("{} {}\n", letter(change.kind), change.path))
            .collect();
        let listed = text::truncate_middle(listed, tools.max_body_bytes() / 2);
        let shown = text::truncate_middle(shown.into(), tools.max_body_bytes() / 2);
        Ok(format!(
            "{heading}. The diff is too long to show whole, so set `path` to see a part.\n{listed}\n{shown}"
        ))
    }
}

/// Save the work folder under a name, to which `rollback` can return and with which `diff` can compare.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Snapshot {
    /// A name such as `tests-pass`. One that is in use moves.
    name: String,
}

impl Tool for Snapshot {
    const NAME: &str = "snapshot";
    const EFFECT: Effect = Effect::Adds;
    const REQUIREMENT: Requirement = Requirement::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let Saved { version, left_out, .. } = tools.versions()?.checkout.snapshot(&self.name).await?;
        Ok(format!(
            "The snapshot {:?} is version {}.{}",
            self.name,
            version.number,
            describe_left_out(left_out.iter())
        ))
    }
}

/// Put the work folder's files back as they were. With no argument, undo your last call that changed files; call it
/// again to go further back. Running processes and files elsewhere stay as they are.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rollback {
    /// A snapshot's name, a version's number, or `start`.
    #[schemars(with = "Option<String>")]
    to: Option<VersionName>,
}

impl Tool for Rollback {
    const NAME: &str = "rollback";
    const EFFECT: Effect = Effect::Replaces;
    const REQUIREMENT: Requirement = Requirement::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let Versions {
            checkout,
            undo_stack,
            oldest_undo_target,
            ..
        } = tools.versions()?;
        let _edit_guard = tools.shared.edit_lock.lock().await;
        let step = *lock(undo_stack).last().unwrap_or(oldest_undo_target);
        let is_undo = self.to.is_none();
        let target = self.to.map_or_else(|| step.to_string(), String::from);
        let saved = checkout.rollback(&target).await?;
        let replaced = saved.version.number.saturating_sub(1);
        if is_undo {
            lock(undo_stack).remove(&step);
        } else if saved.is_new {
            lock(undo_stack).insert(replaced);
        }
        let outcome = if saved.is_new {
            format!(
                "Rolled back to `{target}`: {}. What was there is kept as version {replaced}.",
                describe_counts(&saved.version)
            )
        } else {
            format!("The files were as in `{target}` already.")
        };
        let describe = |version: &Version| format!("\n{version}: {}", describe_counts(version));
        let earlier = list_versions(checkout)
            .await?
            .into_iter()
            .rev()
            .skip(1)
            .filter(|version| version.number > 0);
        let earlier: String = earlier
            .take(MAX_LISTED_VERSIONS)
            .map(|version| describe(&version))
            .collect();
        let more = if earlier.is_empty() {
            ""
        } else {
            "\nFor another state, set `to`. The versions before this one:"
        };
        Ok(format!(
            "{outcome}{}{more}{earlier}",
            describe_left_out(saved.left_out.iter())
        ))
    }
}

/// Models give a number as a number, whatever the schema says.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a snapshot's name or a version's number")]
enum VersionName {
    Name(String),
    Number(u64),
}

impl From<VersionName> for String {
    fn from(version: VersionName) -> Self {
        match version {
            VersionName::Name(name) => name,
            VersionName::Number(number) => number.to_string(),
        }
    }
}
