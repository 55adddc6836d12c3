//! The tools `diff`, `snapshot` and `rollback`, and the save that follows each change.

use std::collections::BTreeSet;
use std::sync::Mutex;

use sandkit_core::{Difference, DifferenceKind, Error, ErrorKind, GuestPath, Result};
use sandkit_support::lock;
use sandkit_workspace::internal::{
    Refreshes, diff_under, invalid, is_normalized, is_refresh_requested, list_versions, refresh_as_requested, relative,
    save_thoroughly, undo_own_changes, version_before_last_change,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::definition::{Effect, Requirement, Tool};
use crate::{Checkout, Saved, Version};
use crate::{Tools, text};

const MAX_LISTED_PATHS: usize = 10;
const MAX_LISTED_VERSIONS: usize = 5;
/// What a version names as its call when its changes were made between two calls.
pub const OTHER_PROCESS: &str = "a background process, or a cancelled call";

pub(crate) struct Versions {
    checkout: Checkout,
    /// The version before each of the model's changes. Versions made by background processes are not undone.
    undo_stack: Mutex<BTreeSet<u64>>,
    /// The latest version when these tools were made. Undoing ends before the last change that led to it.
    first_version: u64,
    /// The unsaved paths about which the model has already been told.
    reported_paths: Mutex<Vec<GuestPath>>,
}

impl Versions {
    pub(crate) async fn new(checkout: Checkout) -> Result<Self> {
        let first_version = list_versions(&checkout)
            .await?
            .last()
            .map_or(0, |version| version.number);
        Ok(Self {
            first_version,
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
        report + &describe_left_out(&saved, newly_left_out)
    }

    /// The version that a bare rollback returns to. A call that changed only ignored files, as a test run does, is
    /// undone together with the call before it.
    async fn undo_target(&self) -> Result<u64> {
        // A cancelled call's changes are in no version yet.
        save_quickly(&self.checkout.for_call(OTHER_PROCESS)).await?;
        let steps = lock(&self.undo_stack).clone();
        let first_version = self.first_version;
        let is_candidate = move |version| steps.contains(&version) || version < first_version;
        let target = version_before_last_change(self.checkout.workspace(), Refreshes::Keep, is_candidate).await?;
        Ok(target.unwrap_or(0))
    }

    /// Makes a refresh that the user has asked for, and says what the model must know of it.
    pub(crate) async fn refresh_if_requested(&self, edit_lock: &tokio::sync::Mutex<()>) -> RefreshNotice {
        let workspace = self.checkout.workspace();
        if !is_refresh_requested(workspace).await {
            return RefreshNotice::default();
        }
        let _edit_guard = edit_lock.lock().await;
        // A parallel call may have made the refresh meanwhile.
        if !is_refresh_requested(workspace).await {
            return RefreshNotice::default();
        }
        let refreshed = match refresh_as_requested(&self.checkout.for_call(OTHER_PROCESS)).await {
            Ok(refreshed) => refreshed,
            Err(error) => {
                tracing::warn!(error = ?error.to_string(), "cannot refresh the workspace");
                let text = format!(
                    "\n[The user's newer files could NOT be brought in: {}. Tell the user.]",
                    error.message()
                );
                return RefreshNotice {
                    text,
                    has_changed_files: false,
                };
            }
        };
        let updated = refreshed
            .updated
            .iter()
            .map(|Difference { kind, path, .. }| match kind {
                DifferenceKind::Deleted => format!("{path} (deleted)"),
                _ => path.to_string(),
            });
        let kept = refreshed.kept.iter().map(|path| match path.to_str() {
            Some(".git") => ".git (git knows the user's latest commit as `host`)".into(),
            _ => path.to_string(),
        });
        RefreshNotice {
            text: list_in_brackets("Before this call, the user brought in their newer files", updated)
                + &list_in_brackets("The user has changed these too, and your content was kept", kept),
            has_changed_files: !refreshed.updated.is_empty(),
        }
    }
}

/// What a refresh before a call means for that call.
#[derive(Default)]
pub(crate) struct RefreshNotice {
    /// Lines for the end of the call's result.
    pub(crate) text: String,
    pub(crate) has_changed_files: bool,
}

impl Tools {
    /// Runs `work`, which may change files, between two saves, and adds the second save's outcome to its result.
    /// The second save's version names `call`.
    pub(crate) async fn with_saves(&self, call: String, work: impl Future<Output = Result<String>>) -> Result<String> {
        let Ok(
            versions @ Versions {
                checkout, undo_stack, ..
            },
        ) = &self.shared.versions
        else {
            return work.await;
        };
        // What a background process has written must be in a version before this call can delete it.
        let before = save_quickly(&checkout.for_call(OTHER_PROCESS))
            .await
            .map(|saved| saved.version.number)
            .ok();
        // The undo step is pushed first, so that a cancelled call can be undone too.
        let is_new_step = before.is_some_and(|before| lock(undo_stack).insert(before));
        let report = work.await;
        let saved = save_quickly(&checkout.for_call(call)).await;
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

fn describe_left_out<'a>(saved: &Saved, paths: impl Iterator<Item = &'a GuestPath>) -> String {
    let with_reason = |path| Some(format!("{path} ({})", saved.why_left_out(path)?));
    list_in_brackets("No version holds these", paths.filter_map(with_reason))
}

/// A line that names the first few `items` after `heading`, or nothing if there are none.
fn list_in_brackets(heading: &str, mut items: impl Iterator<Item = String>) -> String {
    let listed = items.by_ref().take(MAX_LISTED_PATHS).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 if listed.is_empty() => String::new(),
        0 => format!("\n[{heading}: {listed}.]"),
        unlisted => format!("\n[{heading}: {listed} and {unlisted} more.]"),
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
    type Output = String;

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
        save_thoroughly(&checkout.for_call(OTHER_PROCESS)).await?;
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
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let saved = tools
            .versions()?
            .checkout
            .for_call(OTHER_PROCESS)
            .snapshot(&self.name)
            .await?;
        Ok(format!(
            "The snapshot {:?} is version {}.{}",
            self.name,
            saved.version.number,
            describe_left_out(&saved, saved.left_out.iter())
        ))
    }
}

/// Put the work folder's files back as they were. With no argument, undo your last call that changed a file which
/// .gitignore does not exclude, and all that came later; call it again to go further back. Running processes and
/// files elsewhere stay as they are.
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
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let versions @ Versions {
            checkout, undo_stack, ..
        } = tools.versions()?;
        let _edit_guard = tools.shared.edit_lock.lock().await;
        let (undone_step, target) = match self.to {
            Some(version) => (None, String::from(version)),
            None => versions
                .undo_target()
                .await
                .map(|step| (Some(step), step.to_string()))?,
        };
        let saving = checkout.for_call(OTHER_PROCESS);
        let saved = match undone_step {
            Some(_) => undo_own_changes(&saving, &target).await?,
            None => saving.rollback(&target).await?,
        };
        let replaced = saved.version.number.saturating_sub(1);
        match undone_step {
            Some(undone_step) => lock(undo_stack).retain(|step| *step < undone_step),
            None if saved.is_new => drop(lock(undo_stack).insert(replaced)),
            None => {}
        }
        let outcome = if saved.is_new {
            format!(
                "Rolled back to `{target}`: {}. What was there is kept as version {replaced}.",
                describe_counts(&saved.version)
            )
        } else {
            format!("The files were as in `{target}` already.")
        };
        let snapshot = (saved.recovery_snapshot.iter()).map(|id| {
            format!("\n[Files that no version held were replaced. The user can get them from the snapshot {id}.]")
        });
        let outcome = outcome + &String::from_iter(snapshot);
        let describe = |version: &Version| match &version.call {
            Some(call) => format!("\n{version}: {}, by {call}", describe_counts(version)),
            None => format!("\n{version}: {}", describe_counts(version)),
        };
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
            describe_left_out(&saved, saved.left_out.iter())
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
