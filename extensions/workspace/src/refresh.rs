//! Merges the newer files of a workspace's origin into the workspace, file by file.
//!
//! The base is what the origin is assumed to hold. A file that only the origin has changed since then is taken. A file
//! that both have changed stays the workspace's, and keeps its old base, so that an apply still sees the conflict.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use sandkit_core::internal::blocking;
use sandkit_core::{Difference, Error, GuestPath, Result};

use crate::changes::{Edit, all_edits, is_same_for_git};
use crate::errors::invalid;
use crate::history::History;
use crate::host_folder::HostFolder;
use crate::import::{self, Contents};
use crate::locks::LockedState;
use crate::node::Node;
use crate::state::Origin;
use crate::tree::Tree;
use crate::{Seed, Version, history, paths};

/// The call that a refresh's version names.
pub(crate) const REFRESH_CALL: &str = "refresh";
/// An empty file in a workspace's folder, which asks the process that has the workspace open for a refresh.
const REQUEST_FILE: &str = "refresh-requested";

/// What a refresh did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Refreshed {
    /// The latest version, which is new if anything was brought in.
    pub version: Version,
    /// The files and links that were brought in or deleted, in order. New git history is the one path `.git`.
    pub updated: Vec<Difference>,
    /// The paths that both the origin and the workspace have changed, in order. They keep the workspace's content.
    /// `.git` here means that the sandbox has moved its own refs, and that git knows the origin's HEAD as `host`.
    pub kept: Vec<GuestPath>,
}

/// The origin's present files, which are in the store, and the trees with which they are compared.
pub(crate) struct Fetched {
    origin: Origin,
    theirs: Tree,
    base: Tree,
    seed: Tree,
    edits: Vec<Edit>,
}

/// A merge that the store and the state do not have yet.
pub(crate) struct Refresh {
    pub(crate) merged: Tree,
    origin: Origin,
    base: Tree,
    seed: Tree,
    updated: Vec<Difference>,
    kept: Vec<GuestPath>,
}

/// The origin's changes, sorted by what becomes of them.
#[derive(Default)]
struct Merge {
    /// The changes that were made to the workspace's tree.
    taken: Vec<Edit>,
    /// The changes that the workspace had made itself.
    shared: Vec<Edit>,
    kept: Vec<GuestPath>,
}

impl Fetched {
    /// Reads the origin. This is the slow part of a refresh, so a checkout saves after it.
    pub(crate) async fn fetch(locked: LockedState) -> Result<(LockedState, Self)> {
        let (mut locked, source, staging) = blocking(move || {
            let LockedState { state, objects, .. } = &locked;
            let missing_history = || History::missing_from(&locked.latest_tree()?, objects);
            let source = Seed::of_origin(&state.origin, state.has_history.then(missing_history).transpose()?)?;
            let staging = objects.staging()?;
            Ok((locked, source, staging))
        })
        .await?;
        let (origin, theirs) = source.import(staging.clone(), &locked.folder).await?;
        blocking(move || {
            let stored = staging.commit_tree(&theirs)?;
            drop(staging);
            locked.pin(stored.digest);
            // No version refers to this tree, and the merge may take little of it.
            locked.state.note_dropped_tree(stored.added_bytes);
            let LockedState { state, objects, .. } = &locked;
            let base = objects.tree(state.base_for(state.origin_folder()))?;
            let folder = state.origin_folder();
            if let Some(folder) = folder.filter(|_| theirs.file_count() == 0 && base.file_count() > 1) {
                let message = format!("{} has no files, so a refresh would delete them all", folder.display());
                return Err(invalid(message).with_fix("put the project back there, or mount its disk"));
            }
            let fetched = Self {
                edits: origin_edits(&base, &theirs, folder)?,
                seed: objects.tree(state.seed_of(state.latest()))?,
                origin,
                theirs,
                base,
            };
            Ok((locked, fetched))
        })
        .await
    }

    /// The `unsaved` paths have content that no version has, so they stay as they are. Blocks.
    pub(crate) fn merge_into(self, mut merged: Tree, unsaved: &BTreeSet<GuestPath>) -> Result<Refresh> {
        let Self {
            origin,
            theirs,
            mut base,
            mut seed,
            edits,
        } = self;
        let Merge {
            taken,
            shared,
            mut kept,
        } = merge(edits, &theirs, &mut merged, unsaved)?;
        let mut updated: Vec<_> = taken.iter().map(Edit::describe).collect();
        let settled = [taken, shared].concat();
        copy_paths(&mut base, &theirs, &settled)?;
        copy_paths(&mut seed, &theirs, &settled)?;
        history::refresh(&mut seed, &theirs, &mut merged, &mut updated, &mut kept)?;
        updated.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        kept.sort_unstable();
        Ok(Refresh {
            merged,
            origin,
            base,
            seed,
            updated,
            kept,
        })
    }
}

impl Refresh {
    /// Blocks.
    pub(crate) fn commit(self, locked: &mut LockedState) -> Result<Refreshed> {
        let counts = self.merged.count_changes(&locked.latest_tree()?);
        let staging = locked.objects.staging()?;
        let state = &mut locked.state;
        state.set_latest(staging.commit_tree(&self.merged)?, counts, Some(REFRESH_CALL));
        let seed = staging.commit_tree(&self.seed)?.digest;
        if state.seed_of(state.latest()) != seed {
            state.set_seed(Some(seed));
        }
        if let Some(applied) = state.applied_to_origin_mut() {
            let earlier = std::mem::replace(applied, staging.commit_tree(&self.base)?.digest);
            state.applied_before_refreshes.get_or_insert(earlier);
        }
        state.origin = self.origin;
        locked.commit()?;
        forget_request(&locked.folder);
        Ok(Refreshed {
            version: locked.state.latest().describe(),
            updated: self.updated,
            kept: self.kept,
        })
    }
}

/// How many files a refresh would bring in from the host's folder. Only files with a new size or mtime are read. Blocks.
pub(crate) fn count_newer_files(locked: &LockedState) -> Result<usize> {
    let Some(folder) = locked.state.origin_folder() else {
        return Ok(0);
    };
    let mut base = locked.objects.tree(locked.state.base_for(Some(folder)))?;
    let theirs = import::read_user_folder(folder, &locked.folder, Contents::SubtractFrom(&mut base))?;
    let edits = origin_edits(&base, &theirs, Some(folder))?;
    drop(base);
    if edits.is_empty() {
        return Ok(0);
    }
    Ok(merge(edits, &theirs, &mut locked.latest_tree()?, &BTreeSet::new())?
        .taken
        .len())
}

/// What has changed in the origin, whose files are now `theirs`.
fn origin_edits(base: &Tree, theirs: &Tree, folder: Option<&Path>) -> Result<Vec<Edit>> {
    let host = folder.map(HostFolder::open).transpose()?;
    let mut edits = Vec::new();
    for edit in all_edits(base, theirs)
        .into_iter()
        .filter(|edit| !paths::is_in_git(&edit.path))
    {
        // A file that git has come to ignore is not among `theirs`, but nobody has deleted it.
        let is_only_ignored = match &host {
            Some(host) if edit.new.is_none() => host.file_or_link(&edit.path)?.is_some(),
            _ => false,
        };
        if !is_only_ignored {
            edits.push(edit);
        }
    }
    Ok(edits)
}

fn merge(mut edits: Vec<Edit>, theirs: &Tree, ours: &mut Tree, unsaved: &BTreeSet<GuestPath>) -> Result<Merge> {
    // Deletions come first, since they may make room for a file or a folder of the same name.
    edits.sort_by_key(|edit| edit.new.is_some());
    let folders_with_unsaved: BTreeMap<_, _> = (unsaved.iter())
        .flat_map(|path| paths::ancestors(path).chain([path.clone()]))
        .filter_map(|folder| {
            Some((
                folder.clone(),
                ours.get(&folder).filter(|node| node.is_folder())?.clone(),
            ))
        })
        .collect();
    let mut merge = Merge::default();
    for edit in edits {
        let path = &edit.path;
        let own = ours.get_file_or_link(path);
        let meets_unsaved = folders_with_unsaved.contains_key(path)
            || paths::ancestors(path)
                .chain([path.clone()])
                .any(|path| unsaved.contains(&path));
        if !meets_unsaved && is_same_for_git(own, edit.new.as_ref()) {
            merge.shared.push(edit);
        } else if !meets_unsaved && is_same_for_git(own, edit.old.as_ref()) && ours.copy_from(theirs, path)? {
            // As after `git pull`, build tools must see the file as newer than what was built from its old content.
            if let Some(&Node::File { mode, size, sha256, .. }) = edit.new.as_ref() {
                let modified = SystemTime::now().into();
                ours.apply(
                    [(
                        path.clone(),
                        Some(Node::File {
                            mode,
                            modified,
                            size,
                            sha256,
                        }),
                    )]
                    .into(),
                )?;
            }
            merge.taken.push(edit);
        } else {
            merge.kept.push(edit.path);
        }
    }
    // The deletion of its last saved file must not take a folder that also holds something unsaved.
    for (folder, node) in folders_with_unsaved {
        if ours.get(&folder).is_none() {
            ours.insert(folder, node)?;
        }
    }
    Ok(merge)
}

/// Gives `tree` what `source` has at the path of each edit, deletions first.
pub(crate) fn copy_paths(tree: &mut Tree, source: &Tree, edits: &[Edit]) -> Result<()> {
    let (deletions, others): (Vec<_>, Vec<_>) = edits
        .iter()
        .partition(|edit| source.get_file_or_link(&edit.path).is_none());
    for edit in deletions.into_iter().chain(others) {
        tree.copy_from(source, &edit.path)?;
    }
    Ok(())
}

/// Asks the process that has the workspace in `folder` open for a refresh. Blocks.
pub(crate) fn request(folder: &Path) -> Result<()> {
    let created = File::create(folder.join(REQUEST_FILE));
    created
        .map(drop)
        .map_err(|cause| Error::io(format_args!("cannot write in {}", folder.display()), cause))
}

/// Blocks.
pub(crate) fn is_requested(folder: &Path) -> bool {
    folder.join(REQUEST_FILE).exists()
}

/// For a refresh that has succeeded or failed. One that was cancelled is still owed. Blocks.
pub(crate) fn forget_request(folder: &Path) {
    fs::remove_file(folder.join(REQUEST_FILE)).ok();
}
