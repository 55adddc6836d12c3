//! Gives a workspace a `.git` with its repository's history.
//!
//! That `.git` is a fresh clone. The user's own has hooks, settings and remotes' URLs, which may hold credentials, and
//! objects that no branch reaches.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use sandkit_core::internal::blocking;
use sandkit_core::{Difference, DifferenceKind, Error, GuestPath, Result};

use crate::changes::{Edit, all_edits};
use crate::errors::invalid;
use crate::git;
use crate::ignores::{is_repository, repository_of};
use crate::import::{self, Contents};
use crate::node::Node;
use crate::objects::{Objects, Staging};
use crate::refresh::copy_paths;
use crate::tree::Tree;

const GIT_FOLDER: &str = ".git";
const OBJECTS: &str = ".git/objects";
/// The ref that has the origin's HEAD, which git commands know as `host`.
const HOST_REF: &str = ".git/refs/host";
const SHALLOW: &str = ".git/shallow";
const CONFIG: &str = ".git/config";
/// Where a repository keeps its refs, and those of a merge or a rebase that is under way.
const REFS: [&str; 9] = [
    SHALLOW,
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

/// How much of the history a workspace needs.
#[derive(Clone, Default)]
pub(crate) struct History {
    /// The workspace has this commit, and all that it reaches.
    known_commit: Option<String>,
}

impl History {
    /// What a workspace with the files `latest` lacks. Blocks.
    pub(crate) fn missing_from(latest: &Tree, objects: &Objects) -> Result<Self> {
        const MAX_REF_BYTES: u64 = 100;
        let host_ref = latest.get(&HOST_REF.into()).filter(|node| node.size() <= MAX_REF_BYTES);
        let Some(digest) = host_ref
            .and_then(Node::content)
            .filter(|_| latest.get(&SHALLOW.into()).is_none())
        else {
            return Ok(Self::default());
        };
        let commit = String::from_utf8_lossy(&objects.read(digest)?).trim().to_owned();
        // The sandbox can write this file, and the text goes to the host's git.
        let is_hash = matches!(commit.len(), 40 | 64) && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(Self {
            known_commit: is_hash.then_some(commit),
        })
    }
}

/// Adds a `.git` to `tree`, with the branches, tags and HEAD of `repository`.
pub(crate) async fn add_to(
    mut tree: Tree,
    repository: &Path,
    history: &History,
    staging: Arc<Staging>,
) -> Result<Tree> {
    let scratch = staging.scratch_folder("history");
    let cloned = clone_without_settings(repository, &scratch, history).await;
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
async fn clone_without_settings(repository: &Path, scratch: &Path, history: &History) -> std::io::Result<()> {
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
        in_clone(&["update-ref", "refs/host", "HEAD"]).await?;
    }
    if let Some(commit) = &history.known_commit
        && in_clone(&["cat-file", "-e", &format!("{commit}^{{commit}}")])
            .await
            .is_ok()
    {
        keep_only_objects_after(commit, &clone, scratch).await?;
    }
    in_clone(&["config", "core.ignorecase", "false"]).await?;
    in_clone(&["config", "core.bare", "false"]).await.map(drop)
}

/// Replaces the clone's objects by one pack of those that `commit` does not reach, so that a refresh adds little.
async fn keep_only_objects_after(commit: &str, clone: &Path, scratch: &Path) -> std::io::Result<()> {
    let new_objects = scratch.join("objects");
    let revisions = scratch.join("revisions");
    tokio::fs::create_dir_all(new_objects.join("pack")).await?;
    tokio::fs::write(&revisions, format!("^{commit}\n")).await?;
    let mut pack = git::command(clone);
    pack.args([
        "--git-dir=.",
        "pack-objects",
        "--quiet",
        "--revs",
        "--all",
        "--non-empty",
    ])
    .arg(new_objects.join("pack/pack"))
    .stdin(tokio::fs::File::open(&revisions).await?.into_std().await);
    git::output_of(pack).await?;
    tokio::fs::remove_dir_all(clone.join("objects")).await?;
    tokio::fs::rename(new_objects, clone.join("objects")).await
}

/// Gives `ours` the objects of `theirs`, and the ref `host`. The other refs and the index follow too, unless the
/// sandbox has moved a ref since `seed`. What the sandbox has added always stays, such as hooks and staged objects.
pub(crate) fn refresh(
    seed: &mut Tree,
    theirs: &Tree,
    ours: &mut Tree,
    updated: &mut Vec<Difference>,
    kept: &mut Vec<GuestPath>,
) -> Result<()> {
    let has_repository = |tree: &Tree| tree.get(&GIT_FOLDER.into()).is_some();
    if !has_repository(theirs) || (has_repository(ours) && has_same_refs(seed, theirs)) {
        return Ok(());
    }
    let follows_origin = !has_repository(ours) || has_same_refs(seed, ours);
    let is_wanted = |Edit { path, new, .. }: &Edit| {
        if path.starts_with(&OBJECTS.into()) {
            new.is_some()
        } else {
            *path == HOST_REF || (follows_origin && path.starts_with(&GIT_FOLDER.into()) && *path != CONFIG)
        }
    };
    let mut edits = all_edits(seed, theirs);
    edits.retain(is_wanted);
    let has_news = follows_origin || edits.iter().any(|edit| edit.path == HOST_REF);
    if !has_news {
        return Ok(());
    }
    copy_paths(seed, theirs, &edits)?;
    if has_repository(ours) {
        copy_paths(ours, theirs, &edits)?;
    } else {
        for (path, node) in theirs.at_and_under(&GIT_FOLDER.into()) {
            ours.insert(path.clone(), node.clone())?;
        }
    }
    if follows_origin {
        updated.push(Difference::new(DifferenceKind::Changed, GIT_FOLDER.into()));
    } else {
        kept.push(GIT_FOLDER.into());
    }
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
