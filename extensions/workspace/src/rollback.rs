//! Makes an earlier version the latest, and finds the version that a bare rollback returns to. Every method blocks.

use sandkit_core::Result;

use crate::Workspace;
use crate::changes::{Edit, all_edits, has_change_that_git_sees, is_same_for_git};
use crate::locks::LockedState;
use crate::objects::Digest;
use crate::refresh::{REFRESH_CALL, copy_paths};
use crate::tree::Tree;
use crate::tree_store::StoredTree;

/// What a rollback does with the files that refreshes have brought in since its version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refreshes {
    /// They go, like every other change.
    Undo,
    /// They stay.
    Keep,
}

pub(crate) struct Rollback {
    pub(crate) tree: Tree,
    digest: Digest,
    seed: Option<Digest>,
    call: String,
}

impl Rollback {
    /// Loads `version`, and keeps its files while the state is locked, even if a save prunes that version.
    pub(crate) fn prepare(locked: &mut LockedState, version: &str, refreshes: Refreshes) -> Result<Self> {
        let LockedState { state, objects, .. } = &*locked;
        let wanted = state.find(version)?;
        let mut rollback = Self {
            tree: objects.tree(wanted.tree)?,
            digest: wanted.tree,
            seed: wanted.seed,
            call: format!("rollback: {version}"),
        };
        let [seed_then, seed_now] = [wanted, state.latest()].map(|version| state.seed_of(version));
        if refreshes == Refreshes::Keep && seed_then != seed_now {
            let refreshed = all_edits(&objects.tree(seed_then)?, &objects.tree(seed_now)?);
            copy_paths(&mut rollback.tree, &locked.latest_tree()?, &refreshed)?;
            rollback.digest = objects.staging()?.commit_tree(&rollback.tree)?.digest;
            rollback.seed = state.latest().seed;
        }
        locked.pin(rollback.digest);
        locked.pin(seed_then);
        Ok(rollback)
    }

    /// Returns whether the rollback made a new version.
    pub(crate) fn commit(self, locked: &mut LockedState) -> Result<bool> {
        // A damaged latest version must not prevent a rollback to an earlier one.
        let counts = self.tree.count_changes(&locked.latest_tree().unwrap_or_default());
        let stored = StoredTree {
            digest: self.digest,
            added_bytes: 0,
            paths: self.tree.len(),
        };
        let old_seed = locked.state.seed_of(locked.state.latest());
        let is_new = locked.state.set_latest(stored, counts, Some(&self.call));
        locked.state.set_seed(self.seed);
        self.take_refreshes_out_of_base(locked, old_seed)?;
        locked.commit().map(|()| is_new)
    }

    /// A rollback past a refresh takes the host's newer files out of the workspace. They must leave the base of the
    /// next apply too, or that apply would undo them on the host.
    fn take_refreshes_out_of_base(&self, locked: &mut LockedState, old_seed: Digest) -> Result<()> {
        let LockedState { state, objects, .. } = locked;
        let new_seed = state.seed_of(state.latest());
        let last_applied = state.applied_before_refreshes;
        let Some(applied) = state.applied_to_origin_mut().filter(|_| new_seed != old_seed) else {
            return Ok(());
        };
        let new_seed = objects.tree(new_seed)?;
        let last_applied = objects.tree(last_applied.unwrap_or(*applied))?;
        // A file that was applied before the host changed it is no change of the workspace's any more.
        let was_applied = |edit: &Edit| {
            is_same_for_git(
                last_applied.get_file_or_link(&edit.path),
                self.tree.get_file_or_link(&edit.path),
            )
        };
        let refreshed = all_edits(&objects.tree(old_seed)?, &new_seed);
        let (applied_earlier, others): (Vec<_>, Vec<_>) = refreshed.into_iter().partition(was_applied);
        let mut base = objects.tree(*applied)?;
        copy_paths(&mut base, &new_seed, &others)?;
        copy_paths(&mut base, &last_applied, &applied_earlier)?;
        *applied = objects.staging()?.commit_tree(&base)?.digest;
        Ok(())
    }
}

/// The version before the last change to a path that git does not ignore, or else before the last change of any kind.
/// A change counts only if `is_candidate` accepts the number of the version before it. A refresh counts only if
/// `refreshes` are to be undone.
pub async fn version_before_last_change(
    workspace: &Workspace,
    refreshes: Refreshes,
    is_candidate: impl Fn(u64) -> bool + Send + 'static,
) -> Result<Option<u64>> {
    workspace
        .locked(move |LockedState { state, objects, .. }| {
            let mut steps = state
                .versions
                .array_windows()
                .rev()
                .filter(|[before, after]| {
                    is_candidate(before.number)
                        && (refreshes == Refreshes::Undo || after.call.as_deref() != Some(REFRESH_CALL))
                })
                .peekable();
            let last = steps.peek().map(|[before, _]| before.number);
            let tracked = objects.tree(state.base_for(state.origin_folder())).unwrap_or_default();
            for [before, after] in steps {
                let is_seen = || {
                    let [old, new] = [objects.tree(before.tree)?, objects.tree(after.tree)?];
                    has_change_that_git_sees(objects, &tracked, &old, &new, state.origin_folder())
                };
                // A damaged version is a change worth undoing.
                if is_seen().unwrap_or(true) {
                    return Ok(Some(before.number));
                }
            }
            Ok(last)
        })
        .await
}
