//! Makes an earlier version the latest, and finds the version that a bare rollback returns to. Every method blocks.

use sandkit_core::Result;

use crate::Workspace;
use crate::changes::{all_edits, has_change_that_git_sees};
use crate::locks::LockedState;
use crate::objects::Digest;
use crate::refresh::copy_paths;
use crate::tree::Tree;
use crate::tree_store::StoredTree;

pub(crate) struct Rollback {
    pub(crate) tree: Tree,
    digest: Digest,
    seed: Option<Digest>,
    call: String,
}

impl Rollback {
    /// Loads `version`, and keeps its files while the state is locked, even if a save prunes that version.
    pub(crate) fn prepare(locked: &mut LockedState, version: &str) -> Result<Self> {
        let wanted = locked.state.find(version)?.clone();
        locked.pin(wanted.tree);
        locked.pin(locked.state.seed_of(&wanted));
        Ok(Self {
            tree: locked.objects.tree(wanted.tree)?,
            digest: wanted.tree,
            seed: wanted.seed,
            call: format!("rollback: {version}"),
        })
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
        follow_seed(locked, old_seed)?;
        locked.commit().map(|()| is_new)
    }
}

/// A rollback past a refresh takes the host's newer files out of the workspace. They must leave the base of the next
/// apply too, or that apply would undo them on the host.
fn follow_seed(LockedState { state, objects, .. }: &mut LockedState, old_seed: Digest) -> Result<()> {
    let new_seed = state.seed_of(state.latest());
    let origin = state.origin_folder().map(ToOwned::to_owned);
    let Some(applied) = origin.and_then(|origin| state.applied.get_mut(&origin)) else {
        return Ok(());
    };
    if new_seed == old_seed {
        return Ok(());
    }
    let new_seed = objects.tree(new_seed)?;
    let mut base = objects.tree(*applied)?;
    copy_paths(&mut base, &new_seed, &all_edits(&objects.tree(old_seed)?, &new_seed))?;
    *applied = objects.staging()?.commit_tree(&base)?.digest;
    Ok(())
}

/// The version before the last change to a path that git does not ignore, or else before the last change of any kind.
/// Only the versions that `is_candidate` accepts count. `None` if none of those has a successor.
pub async fn version_before_last_change(
    workspace: &Workspace,
    is_candidate: impl Fn(u64) -> bool + Send + 'static,
) -> Result<Option<u64>> {
    workspace
        .locked(move |LockedState { state, objects, .. }| {
            let mut steps = state
                .versions
                .array_windows()
                .rev()
                .filter(|[before, _]| is_candidate(before.number))
                .peekable();
            let last = steps.peek().map(|[before, _]| before.number);
            for [before, after] in steps {
                let is_seen = || {
                    let tracked = objects.tree(state.base_for(state.origin_folder()))?;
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
