//! `diff`, `snapshot` and `rollback`, and the save that follows each change.

use std::collections::BTreeSet;
use std::sync::Mutex;

use sandkit_core::{DifferenceKind, Error, ErrorKind, GuestPath, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::definition::{Effect, Need, Tool};
use super::{Tools, text};
use crate::{Checkout, Saved, Version, lock};

pub(super) struct Versions {
    checkout: Checkout,
    /// The version before each of the model's changes. Background processes make others, which are no steps to undo.
    steps: Mutex<BTreeSet<u64>>,
    /// Where undoing ends: before the last change that an earlier client made.
    first: u64,
    /// The paths that the model knows not to be saved.
    told_of: Mutex<Vec<GuestPath>>,
}

impl Versions {
    pub(super) async fn new(checkout: Checkout) -> Result<Self> {
        let first = checkout
            .versions()
            .await?
            .iter()
            .rev()
            .nth(1)
            .map_or(0, |version| version.number);
        Ok(Self {
            first,
            checkout,
            steps: Mutex::default(),
            told_of: Mutex::default(),
        })
    }

    fn report(&self, saved: Saved) -> String {
        let told_of = std::mem::replace(&mut *lock(&self.told_of), saved.left_out.clone());
        let version = saved.is_new.then(|| {
            format!(
                "\n[Saved as version {}: {}.]",
                saved.version.number,
                tally(&saved.version)
            )
        });
        version.unwrap_or_default() + &lacks(saved.left_out.iter().filter(|path| !told_of.contains(path)))
    }
}

impl Tools {
    /// Does work that may change files, and saves what it did.
    pub(super) async fn changing(&self, work: impl Future<Output = Result<String>>) -> Result<String> {
        let Ok(versions @ Versions { checkout, steps, .. }) = &self.shared.versions else {
            return work.await;
        };
        // What a background process has written must be in a version before this call can delete it.
        let before = checkout.save_quickly().await.map(|saved| saved.version.number).ok();
        // Noted first, so that a cancelled call can be undone too.
        let is_new_step = before.is_some_and(|before| lock(steps).insert(before));
        let said = work.await;
        let saved = checkout.save_quickly().await;
        match (before, &saved) {
            // Again, since a call beside this one may have found nothing changed.
            (Some(before), Ok(saved)) if saved.version.number != before => drop(lock(steps).insert(before)),
            (Some(before), Ok(_)) if is_new_step => drop(lock(steps).remove(&before)),
            _ => {}
        }
        said.map(|said| match saved {
            Ok(saved) => said + &versions.report(saved),
            Err(error) => {
                format!(
                    "{said}\n[The work folder was NOT saved. {}]",
                    text::explain(&error).replace('\n', ". ")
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

fn lacks<'a>(paths: impl Iterator<Item = &'a GuestPath>) -> String {
    let paths: Vec<_> = paths.take(10).map(GuestPath::to_string).collect();
    let reason = "No version holds what is unreadable, too large, a pipe or a socket";
    if paths.is_empty() {
        String::new()
    } else {
        format!("\n[{reason}: {}.]", paths.join(", "))
    }
}

fn tally(version: &Version) -> String {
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

/// Show the changes in the work folder as a unified diff. New files that .gitignore excludes are left out. Only the user
/// can apply it to their own files.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Diff {
    /// A snapshot's name or a version's number to compare with. Default: the start, or what the user last applied.
    #[schemars(with = "Option<String>")]
    since: Option<VersionName>,
    /// Show only this file or folder.
    path: Option<String>,
}

impl Tool for Diff {
    const NAME: &str = "diff";
    const EFFECT: Effect = Effect::Reads;
    const NEED: Need = Need::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let checkout = &tools.versions()?.checkout;
        let (workdir, asked) = (tools.sandbox().workdir(), self.path.unwrap_or_default());
        let only: GuestPath = sandkit_workspace::internal::relative(&workdir.join(&asked), workdir)
            .filter(|only| *only == "" || sandkit_workspace::internal::is_plain(only))
            .ok_or_else(|| {
                crate::invalid("it is outside the work folder")
                    .with_path(asked)
                    .with_fix("leave `path` out")
            })?;
        checkout.save().await?;
        let patch = checkout.workspace().patch(self.since.map(String::from), only).await?;
        if patch.is_empty() {
            return Ok("There are no changes.".into());
        }
        let (heading, shown) = (
            format!("{} changed", text::count(patch.changes().len(), "file")),
            String::from_utf8_lossy(patch.as_bytes()),
        );
        if shown.len() <= tools.room() {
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
        let (listed, shown) = (
            text::capped(listed, tools.room() / 2),
            text::capped(shown.into(), tools.room() / 2),
        );
        Ok(format!(
            "{heading}. The diff is too long to show whole, so set `path` to see a part.\n{listed}\n{shown}"
        ))
    }
}

/// Save the work folder under a name, to which `rollback` can return and with which `diff` can compare.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Snapshot {
    /// A name such as `tests-pass`. One that is in use moves.
    name: String,
}

impl Tool for Snapshot {
    const NAME: &str = "snapshot";
    const EFFECT: Effect = Effect::Adds;
    const NEED: Need = Need::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let Saved { version, left_out, .. } = tools.versions()?.checkout.snapshot(&self.name).await?;
        Ok(format!(
            "The snapshot {:?} is version {}.{}",
            self.name,
            version.number,
            lacks(left_out.iter())
        ))
    }
}

/// Put the work folder's files back as they were. With no argument, undo your last call that changed files; call it
/// again to go further back. Running processes and files elsewhere stay as they are.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rollback {
    /// A snapshot's name, a version's number, or `start`.
    #[schemars(with = "Option<String>")]
    to: Option<VersionName>,
}

impl Tool for Rollback {
    const NAME: &str = "rollback";
    const EFFECT: Effect = Effect::Replaces;
    const NEED: Need = Need::Versions;

    async fn run(self, tools: &Tools) -> Result<String> {
        let Versions {
            checkout, steps, first, ..
        } = tools.versions()?;
        let _turn = tools.shared.editing.lock().await;
        let (step, is_undo) = (lock(steps).last().unwrap_or(first).to_owned(), self.to.is_none());
        let target = self.to.map_or_else(|| step.to_string(), String::from);
        let saved = checkout.rollback(&target).await?;
        let replaced = saved.version.number.saturating_sub(1);
        if is_undo {
            lock(steps).remove(&step);
        } else if saved.is_new {
            lock(steps).insert(replaced);
        }
        let outcome = if saved.is_new {
            format!(
                "Rolled back to `{target}`: {}. What was there is kept as version {replaced}.",
                tally(&saved.version)
            )
        } else {
            format!("The files were as in `{target}` already.")
        };
        let describe = |version: &Version| format!("\n{version}: {}", tally(version));
        let earlier = checkout
            .versions()
            .await?
            .into_iter()
            .rev()
            .skip(1)
            .filter(|version| version.number > 0);
        let earlier: String = earlier.take(5).map(|version| describe(&version)).collect();
        let more = if earlier.is_empty() {
            ""
        } else {
            "\nFor another state, set `to`. The versions before this one:"
        };
        Ok(format!("{outcome}{}{more}{earlier}", lacks(saved.left_out.iter())))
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
