//! Gives a workspace a `.git` with its repository's history.
//!
//! That `.git` is a fresh clone. The user's own has hooks, settings and remotes' URLs, which may hold credentials, and
//! objects that no branch reaches.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use sandkit_core::internal::blocking;
use sandkit_core::{Difference, DifferenceKind, Error, GuestPath, Result};

use crate::changes::all_edits;
use crate::errors::invalid;
use crate::git;
use crate::ignores::{is_repository, repository_of};
use crate::import::{self, Contents};
use crate::objects::Staging;
use crate::refresh::copy_paths;
use crate::tree::Tree;

const GIT_FOLDER: &str = ".git";
const CONFIG: &str = ".git/config";
/// Where a repository keeps its refs, and those of a merge or a rebase that is under way.
const REFS: [&str; 8] = [
    ".git/HEAD",
    ".git/packed-refs",
    ".git/refs",
    ".git/reftable",
    ".git/MERGE_HEAD",
    ".git/CHERRY_PICK_HEAD",
    ".git/rebase-merge",
    ".git/rebase-apply",
];

/// Refuses a `folder` that is not the root of a repository. Blocks.
pub(crate) fn require_repository(folder: &Path) -> Result<()> {
    if is_repository(folder) {
        return Ok(());
    }
    Err(match repository_of(folder) {
        Some(root) => invalid(format!(
            "the git history of {} has files from outside that folder",
            folder.display()
        ))
        .with_fix(format!("start from {}, or without the history", root.display())),
        None => invalid(format!("{} has no git history", folder.display())).with_fix("start without the history"),
    })
}

/// Adds a `.git` to `tree`, with the branches, tags and HEAD of `repository`.
pub(crate) async fn add_to(mut tree: Tree, repository: &Path, staging: Arc<Staging>) -> Result<Tree> {
    let scratch = staging.scratch_folder("history");
    let cloned = clone_without_settings(repository, &scratch).await;
    cloned.map_err(|cause| {
        let error = git::explain(
            format_args!("cannot copy the history of {}", repository.display()),
            &cause,
        );
        match error.fix() {
            Some(_) => error,
            None => error.with_fix("if it is a partial clone, start from its URL instead, or without the history"),
        }
    })?;
    blocking(move || {
        for (path, node) in import::read_plain_folder(&scratch.join("copy"), Contents::Store(&staging))?.iter() {
            // The import skips any `.git`, so the clone has the name `git` until here.
            tree.insert([b".", path.as_bytes()].concat().into(), node.clone())?;
        }
        std::fs::remove_dir_all(&scratch).map_err(|cause| Error::io("cannot remove a clone", cause))?;
        Ok(tree)
    })
    .await
}

/// Makes `scratch/copy/git` a repository whose index is that of its HEAD.
async fn clone_without_settings(repository: &Path, scratch: &Path) -> std::io::Result<()> {
    let clone = scratch.join("copy/git");
    // `--no-local` copies only what the refs reach, and the empty template keeps the user's hooks out.
    let flags = [
        "-c",
        "clone.defaultRemoteName=origin",
        "clone",
        "--quiet",
        "--bare",
        "--no-local",
        "--template=",
        "--",
    ];
    let places = [repository.as_os_str(), clone.as_os_str()];
    git::run(repository, flags.map(OsStr::new).into_iter().chain(places)).await?;
    let in_clone = async |args: &[&str]| git::run(&clone, ["--git-dir=."].iter().chain(args)).await;
    in_clone(&[
        "fetch",
        "--quiet",
        "--no-write-fetch-head",
        "--no-auto-gc",
        "origin",
        "refs/remotes/*:refs/remotes/*",
    ])
    .await?;
    in_clone(&["config", "--remove-section", "remote.origin"]).await?;
    // A repository with no commit has no index.
    if in_clone(&["rev-parse", "--verify", "--quiet", "HEAD"]).await.is_ok() {
        in_clone(&["read-tree", "HEAD"]).await?;
    }
    in_clone(&["config", "core.ignorecase", "false"]).await?;
    in_clone(&["config", "core.bare", "false"]).await.map(drop)
}

/// Gives `ours` the history that `theirs` has, if only the origin's refs have moved since `seed`. Two
/// repositories cannot be merged file by file.
pub(crate) fn refresh(
    seed: &mut Tree,
    theirs: &Tree,
    ours: &mut Tree,
    updated: &mut Vec<Difference>,
    kept: &mut Vec<GuestPath>,
) -> Result<()> {
    if theirs.get(&GIT_FOLDER.into()).is_none() || has_same_refs(seed, theirs) {
        return Ok(());
    }
    if !has_same_refs(seed, ours) {
        kept.push(GIT_FOLDER.into());
        return Ok(());
    }
    // What the sandbox has added stays, such as hooks and the objects of staged files, and so do its settings.
    let mut edits = all_edits(seed, theirs);
    edits.retain(|edit| edit.path.starts_with(&GIT_FOLDER.into()) && edit.path != CONFIG);
    copy_paths(seed, theirs, &edits)?;
    copy_paths(ours, theirs, &edits)?;
    updated.push(Difference::new(DifferenceKind::Changed, GIT_FOLDER.into()));
    Ok(())
}

fn has_same_refs(one: &Tree, other: &Tree) -> bool {
    let refs_of = |tree: &Tree| -> Vec<_> {
        REFS.into_iter()
            .flat_map(|path| tree.at_and_under(&path.into()))
            .filter_map(|(path, node)| Some((path.clone(), node.content()?)))
            .collect()
    };
    refs_of(one) == refs_of(other)
}
