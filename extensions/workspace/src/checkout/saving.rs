//! Saves a checkout's work folder as a version.

use std::time::Instant;

use sandkit_core::internal::{Thoroughness, blocking};
use sandkit_core::{ErrorKind, GuestPath, Result, SnapshotId};
use sandkit_support::lock;

use super::{Checkout, open_staging};
use crate::Version;
use crate::left_out::{LeftOut, LeftOutReason};
use crate::locks::LockedState;
use crate::node::Timestamp;
use crate::tree_store::LoadedTree;

const MAX_REPORTED_PATHS: usize = 1000;

/// What a save found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Saved {
    /// The version that has these files.
    pub version: Version,
    /// Whether the save made a new version, which it does only if something changed.
    pub is_new: bool,
    /// The first 1,000 paths that the version lacks, each for a [reason](Self::why_left_out). Such a path keeps the
    /// content that an earlier save gave it.
    pub left_out: Vec<GuestPath>,
    /// Whether the version has the content of every file. Pipes and sockets have no content.
    pub is_complete: bool,
    /// Whether the save found no file at all, where the version before had some. The work folder may have been moved.
    pub is_emptied: bool,
    /// A snapshot of the whole sandbox. [`Checkout::close`] takes one when the version is not complete, and a rollback
    /// before it replaces a file that no version has.
    pub recovery_snapshot: Option<SnapshotId>,
    pub(super) reasons: LeftOut,
}

impl Saved {
    pub(super) fn of(locked: &LockedState, is_new: bool, left_out: LeftOut) -> Self {
        let is_complete = left_out.with_content().next().is_none();
        Self {
            version: locked.state.latest().describe(),
            is_new,
            left_out: left_out.paths().take(MAX_REPORTED_PATHS).cloned().collect(),
            is_complete,
            is_emptied: false,
            recovery_snapshot: None,
            reasons: left_out,
        }
    }

    /// Why the save left `path` out, if it did.
    pub fn why_left_out(&self, path: &GuestPath) -> Option<LeftOutReason> {
        self.reasons.reason(path)
    }
}

impl Checkout {
    /// Reads every file of the work folder and stores them all at once, or none.
    ///
    /// Running processes are not stopped, so files that they write meanwhile may be inconsistent with each other.
    ///
    /// # Errors
    ///
    /// `Gone` if the sandbox has ended or no longer has the workspace, and `LimitExceeded` if the folder has too
    /// many paths.
    pub async fn save(&self) -> Result<Saved> {
        self.lock_and_save(Thoroughness::Content).await
    }

    /// Like [`save`](Self::save), but reads only the files that the kernel's events or their times show to have changed.
    pub async fn save_quickly(&self) -> Result<Saved> {
        self.lock_and_save(Thoroughness::Events).await
    }

    /// Saves, and keeps that version under `name`. A name that is in use moves to this version.
    pub async fn snapshot(&self, name: &str) -> Result<Saved> {
        let (mut locked, mut saved) = self.save_locked_thoroughly(self.lock_state().await?).await?;
        locked.state.name_latest(name)?;
        saved.version = locked.state.latest().describe();
        blocking(move || locked.commit()).await?;
        Ok(saved)
    }

    pub(super) async fn lock_and_save(&self, thoroughness: Thoroughness) -> Result<Saved> {
        Ok(self.save_locked(self.lock_state().await?, thoroughness).await?.1)
    }

    /// Whether the sandbox has been told of every change in the work folder since the last save.
    pub(super) fn is_watched(&self, locked: &LockedState) -> bool {
        (locked.state.scan.as_ref()).is_some_and(|cursor| cursor.sandbox == *self.sandbox().id() && cursor.is_watched)
    }

    /// Reads every file, unless the folder is watched. There the events and the mapped files tell what has changed.
    pub(super) async fn save_locked_thoroughly(&self, locked: LockedState) -> Result<(LockedState, Saved)> {
        let thoroughness = if self.is_watched(&locked) {
            Thoroughness::Mappings
        } else {
            Thoroughness::Content
        };
        self.save_locked(locked, thoroughness).await
    }

    /// Returns the state still locked, so that the caller can make further changes.
    async fn save_locked(
        &self,
        mut locked: LockedState,
        mut thoroughness: Thoroughness,
    ) -> Result<(LockedState, Saved)> {
        let started = Instant::now();
        if thoroughness == Thoroughness::Content {
            // A full save mends damage, so it must see the tree that is on the disk.
            lock(&self.inner.cached_tree).take();
        }
        let mut latest = match self.take_latest_tree(&locked).await {
            // The sandbox has the files, so this save replaces the damaged list of them.
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::warn!(error = ?error.message(), "saving every file again");
                thoroughness = Thoroughness::Content;
                LoadedTree::empty_in_place_of(locked.state.latest().tree)
            }
            latest => latest?,
        };
        let staging = open_staging(&locked).await?;
        let settled_before = Timestamp::settled();
        let earlier = self.earlier_save(&locked, &latest.tree);
        let captured = self.inner.folder.capture(&staging, &earlier, thoroughness).await?;
        let changed_paths = captured.delta.len();
        let checkout = self.clone();
        let (locked, saved) = blocking(move || {
            let had_files = latest.tree.file_count() > 0;
            let (stored, counts) = latest.update(captured.delta, &staging)?;
            let must_commit = stored.digest != locked.state.latest().tree || captured.has_advanced;
            let is_new = locked.state.set_latest(stored, counts, checkout.call.as_deref());
            if must_commit {
                locked.state.settled_before = settled_before;
                locked.state.scan = captured.cursor;
                locked.commit()?;
            }
            let saved = Saved {
                is_emptied: had_files && latest.tree.file_count() == 0,
                ..Saved::of(&locked, is_new, captured.left_out)
            };
            *lock(&checkout.inner.cached_tree) = Some(latest);
            drop(staging);
            Ok((locked, saved))
        })
        .await?;
        tracing::debug!(
            sandbox = %self.sandbox().id(),
            ?thoroughness,
            version = saved.version.number,
            is_new = saved.is_new,
            changed_paths,
            left_out = saved.left_out.len(),
            elapsed = ?started.elapsed(),
            "saved the workspace"
        );
        Ok((locked, saved))
    }
}

/// Like [`Checkout::save`], but in a watched work folder reads only the changed and the mapped files.
pub async fn save_thoroughly(checkout: &Checkout) -> Result<Saved> {
    Ok(checkout.save_locked_thoroughly(checkout.lock_state().await?).await?.1)
}
