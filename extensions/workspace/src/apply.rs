//! Plans and commits the move of a workspace's changes to a host folder.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, GuestPath, Result};

use crate::changes::{Changes, Edit, all_edits, is_same_for_git};
use crate::errors::invalid;
use crate::host_folder::{Comparison, HostFolder};
use crate::locks::LockedState;
use crate::node::Node;
use crate::objects::{Digest, Objects};
use crate::patch::Patch;
use crate::paths;
use crate::state::State;
use crate::tree::Tree;

const MAX_LISTED_CONFLICTS: usize = 100;

/// Changes that are ready for a host folder. Show its [`patch`](Self::patch) to a person, and then
/// [`commit`](Self::commit).
#[must_use = "nothing is written until `commit`"]
pub struct Apply {
    workspace: PathBuf,
    folder: PathBuf,
    base: Digest,
    latest: Tree,
    /// Every edit since `base`, including the edits that the host has already.
    all_edits: Vec<Edit>,
    /// The paths at which the user keeps the host's version. Their edits count as applied.
    kept: HashSet<GuestPath>,
    /// The paths that earlier applies kept.
    kept_earlier: BTreeSet<GuestPath>,
    /// The result of [`find_reverted`].
    reverted: BTreeMap<GuestPath, Option<Node>>,
    patch: Patch,
    conflicts: Vec<GuestPath>,
    changes_owner: Vec<GuestPath>,
}

impl Apply {
    /// Plans an apply to `folder`, or else to the folder that the workspace started from. Blocks.
    pub(crate) fn prepare(workspace: PathBuf, folder: Option<PathBuf>) -> Result<Self> {
        let LockedState { state, objects, .. } = &LockedState::acquire(&workspace)?;
        let folder = folder.as_deref().or(state.origin_folder()).ok_or_else(|| {
            invalid("the workspace did not start from a folder").with_fix("name the folder to apply it to")
        })?;
        let folder = crate::seed::canonical_folder(folder)?;
        let base = state.base_for(Some(&folder));
        let latest = objects.tree(state.latest().tree)?;
        let base_tree = objects.tree(base)?;
        let host = HostFolder::open(&folder)?;
        let mut reverted = find_reverted(state, objects, &base_tree, &host)?;
        // Release 0.1.0 did not record `--keep`, so any such path may be one that the user kept.
        let kept_earlier = match state.kept.get(&folder) {
            Some(kept) => kept.clone(),
            None => std::mem::take(&mut reverted).into_keys().collect(),
        };
        let mut candidates = all_edits(&base_tree, &latest);
        candidates.retain(|edit| !reverted.contains_key(&edit.path));
        for (path, on_host) in &reverted {
            candidates.extend(Edit::between(path, on_host.as_ref(), latest.get_file_or_link(path)));
        }
        let Changes {
            edits: all_edits,
            left_out,
        } = Changes::select(candidates, objects, &base_tree, &latest, Some(&folder))?;
        let Comparison {
            pending: edits,
            conflicts,
        } = host.compare(&all_edits)?;
        let changes_owner = host.files_of_other_owners(&edits);
        let patch = Patch::of(objects, &Changes { edits, left_out })?;
        Ok(Self {
            workspace,
            folder,
            base,
            latest,
            all_edits,
            kept: HashSet::new(),
            kept_earlier,
            reverted,
            patch,
            conflicts,
            changes_owner,
        })
    }

    /// The host folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What would change in the host folder. Later saves do not affect the patch.
    pub fn patch(&self) -> &Patch {
        &self.patch
    }

    /// The paths that have changed on the host too, or that lie behind a link there.
    pub fn conflicts(&self) -> &[GuestPath] {
        &self.conflicts
    }

    /// The files that belong to another user, and would belong to this one after the commit.
    pub fn changes_owner(&self) -> &[GuestPath] {
        &self.changes_owner
    }

    /// Keeps the host's files at and under `path`, as when it was merged by hand. The workspace's change
    /// there then counts as applied.
    pub async fn keep(mut self, path: impl Into<GuestPath>) -> Result<Self> {
        let path = path.into();
        let chosen: Vec<_> = self
            .all_edits
            .iter()
            .map(|edit| edit.path.clone())
            .filter(|edited| edited.starts_with(&path))
            .collect();
        if chosen.is_empty() {
            return Err(invalid("the workspace has no change there")
                .with_path(path)
                .with_fix("name it as the patch does"));
        }
        self.kept.extend(chosen);
        self.changes_owner.retain(|changed| !changed.starts_with(&path));
        blocking(move || {
            let Comparison {
                pending: edits,
                conflicts,
            } = HostFolder::open(&self.folder)?.compare(&self.wanted_edits())?;
            let changes = Changes {
                edits,
                left_out: self.patch.left_out().iter().cloned().collect(),
            };
            Ok(Self {
                patch: Patch::of(&Objects::of(&self.workspace), &changes)?,
                conflicts,
                ..self
            })
        })
        .await
    }

    fn wanted_edits(&self) -> Vec<Edit> {
        self.all_edits
            .iter()
            .filter(|edit| !self.kept.contains(&edit.path))
            .cloned()
            .collect()
    }

    /// Fails as [`commit`](Self::commit) would, if there are conflicts.
    pub fn check(&self) -> Result<()> {
        refuse_conflicts(&self.conflicts)
    }

    /// Looks at the host again and writes the changes, or fails as [`Conflict`](ErrorKind::Conflict) and writes none.
    ///
    /// Each file is replaced at once. If the commit is interrupted, applying again finishes it.
    pub async fn commit(self) -> Result<()> {
        blocking(move || {
            let started = Instant::now();
            let mut locked = LockedState::acquire(&self.workspace)?;
            let host = HostFolder::open(&self.folder)?;
            let Comparison {
                pending: edits,
                mut conflicts,
            } = host.compare(&self.wanted_edits())?;
            // An edit that the patch did not show means that the host has changed since the patch was made.
            let shown: HashSet<_> = self.patch.changes().iter().map(|change| &change.path).collect();
            conflicts.extend(
                edits
                    .iter()
                    .map(|edit| &edit.path)
                    .filter(|path| !shown.contains(path))
                    .cloned(),
            );
            refuse_conflicts(&conflicts)?;
            if locked.state.base_for(Some(&self.folder)) != self.base {
                return Err(
                    Error::new(ErrorKind::Conflict, "the workspace was applied meanwhile").with_fix("apply again")
                );
            }
            let applied = self.tree_after_apply(&locked.objects.tree(self.base)?)?;
            host.write(&locked.objects, &edits, &self.latest)?;
            let applied = locked.objects.staging()?.commit_tree(&applied)?;
            let mut kept = self.kept_earlier;
            for edit in &self.all_edits {
                kept.remove(&edit.path);
            }
            kept.extend(self.kept);
            locked.state.kept.insert(self.folder.clone(), kept);
            if locked.state.origin_folder() == Some(&self.folder) {
                locked.state.applied_before_refreshes = None;
            }
            locked.state.applied.insert(self.folder, applied.digest);
            locked.commit()?;
            tracing::debug!(changes = edits.len(), elapsed = ?started.elapsed(), "applied the workspace");
            Ok(())
        })
        .await
    }

    /// The tree that the host has after this apply: the latest tree, without the files that the patch left out.
    fn tree_after_apply(&self, base: &Tree) -> Result<Tree> {
        let edited: HashSet<_> = self.all_edits.iter().map(|edit| &edit.path).collect();
        let mut tree = Tree::default();
        let was_on_host = |path| match self.reverted.get(path) {
            Some(on_host) => on_host.is_some(),
            None => base.get_file_or_link(path).is_some(),
        };
        let is_kept = |path, node: &Node| node.is_folder() || edited.contains(path) || was_on_host(path);
        for (path, node) in self.latest.iter().filter(|(path, node)| is_kept(*path, node)) {
            tree.insert(path.clone(), node.clone())?;
        }
        Ok(tree)
    }
}

/// The applied paths at which the host folder is back at one of the workspace's versions, as in a fresh copy or after
/// `git checkout`. Each comes with what the host has. Any other difference from `applied` is the user's own edit. Blocks.
fn find_reverted(
    state: &State,
    objects: &Objects,
    applied: &Tree,
    host: &HostFolder<'_>,
) -> Result<BTreeMap<GuestPath, Option<Node>>> {
    let mut reverted = BTreeMap::new();
    if !state.applied.contains_key(host.path()) {
        return Ok(reverted);
    }
    let is_kept = |path: &GuestPath| state.kept.get(host.path()).is_some_and(|kept| kept.contains(path));
    let mut differing = Vec::new();
    let seed = state.seed_of(state.latest());
    let first_files = objects.tree(seed)?;
    for Edit { path, new, .. } in all_edits(&first_files, applied) {
        if !is_kept(&path) && !paths::is_in_git(&path) {
            let on_host = host.file_or_link(&path)?;
            if !is_same_for_git(on_host.as_ref(), new.as_ref()) {
                differing.push((path, on_host));
            }
        }
    }
    reverted.extend(differing.extract_if(.., |(path, on_host)| {
        is_same_for_git(on_host.as_ref(), first_files.get_file_or_link(path))
    }));
    // A version with another seed has files from a refresh that was rolled back, and those are the user's own edits.
    for version in state.versions.iter().filter(|version| state.seed_of(version) == seed) {
        if differing.is_empty() {
            break;
        }
        // A damaged version of long ago must not prevent an apply.
        let Ok(tree) = objects.tree(version.tree) else { continue };
        let matches_version = |(path, on_host): &mut (GuestPath, Option<Node>)| {
            is_same_for_git(on_host.as_ref(), tree.get_file_or_link(path))
        };
        reverted.extend(differing.extract_if(.., matches_version));
    }
    Ok(reverted)
}

impl std::fmt::Debug for Apply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Apply")
            .field("folder", &self.folder)
            .field("conflicts", &self.conflicts)
            .finish_non_exhaustive()
    }
}

fn refuse_conflicts(conflicts: &[GuestPath]) -> Result<()> {
    if conflicts.is_empty() {
        return Ok(());
    }
    let listed: String = conflicts
        .iter()
        .take(MAX_LISTED_CONFLICTS)
        .map(|path| format!("\n  {path}"))
        .collect();
    let rest = match conflicts.len().saturating_sub(MAX_LISTED_CONFLICTS) {
        0 => String::new(),
        unlisted => format!("\n  and {unlisted} more"),
    };
    Err(Error::new(
        ErrorKind::Conflict,
        format!("nothing was applied, since these conflict with the host's folder:{listed}{rest}"),
    )
    .with_fix("undo the host's change, or merge by hand and apply with `--keep PATH`"))
}
