//! Gives a checkout's work folder other files: those of an earlier version, or the host's newer ones.

use sandkit_core::internal::{Thoroughness, blocking};
use sandkit_core::{Error, ErrorKind, GuestPath, Result, SnapshotId};

use super::{Checkout, Saved, open_staging};
use crate::capture::EarlierSave;
use crate::left_out::LeftOut;
use crate::locks::LockedState;
use crate::node::Node;
use crate::refresh::{self, Fetched, Refreshed};
use crate::rollback::{Refreshes, Rollback};
use crate::tree::Tree;
use crate::{Workspace, paths};

/// What is left after the work folder was given another tree.
struct Replaced {
    left_out: LeftOut,
    recovery_snapshot: Option<SnapshotId>,
}

impl Checkout {
    /// Saves, and then gives the work folder the files of an earlier version, as a new version.
    /// Processes keep running, and nothing outside the work folder changes.
    ///
    /// A file that the save leaves out stays, unless that version has a file in its place or lacks its folder. A
    /// [snapshot](Saved::recovery_snapshot) then keeps the file. Where none can be taken, the call fails.
    pub async fn rollback(&self, version: &str) -> Result<Saved> {
        self.roll_back(version, Refreshes::Undo).await
    }

    async fn roll_back(&self, version: &str, refreshes: Refreshes) -> Result<Saved> {
        let mut locked = self.lock_state().await?;
        let version = version.to_owned();
        let (locked, rollback) =
            blocking(move || Rollback::prepare(&mut locked, &version, refreshes).map(|plan| (locked, plan))).await?;
        let (mut locked, saved) = self.save_locked_thoroughly(locked).await?;
        let replaced = self.replace_files(&mut locked, &rollback.tree, saved.reasons).await?;
        blocking(move || {
            let is_new = rollback.commit(&mut locked)?;
            Ok(Saved {
                recovery_snapshot: replaced.recovery_snapshot,
                ..Saved::of(&locked, is_new, replaced.left_out)
            })
        })
        .await
    }

    /// Saves, and then does what [`Workspace::refresh`](crate::Workspace::refresh) does, in the work folder too.
    pub async fn refresh(&self) -> Result<Refreshed> {
        // The save comes after the slow fetch, so that running processes have little time to write unsaved changes.
        let (locked, fetched) = Fetched::fetch(self.lock_state().await?).await?;
        let (mut locked, saved) = self.save_locked_thoroughly(locked).await?;
        let unsaved = saved.reasons.paths().cloned().collect();
        let current = self.take_latest_tree(&locked).await?.tree;
        let (refresh, current) =
            blocking(move || Ok((fetched.merge_into(current.clone(), &unsaved)?, current))).await?;
        // The refresh keeps clear of what is not saved, so the latest version can stand for the folder.
        self.inner
            .folder
            .restore(&locked.objects, &current, &refresh.merged)
            .await?;
        self.note_restored(&mut locked, &refresh.merged).await?;
        blocking(move || refresh.commit(&mut locked)).await
    }

    /// Changes the work folder, which was just saved but for `left_out`, to hold `wanted`.
    async fn replace_files(&self, locked: &mut LockedState, wanted: &Tree, mut left_out: LeftOut) -> Result<Replaced> {
        let folder = &self.inner.folder;
        let recovery_snapshot = self.keep_what_would_be_lost(wanted, &left_out).await?;
        let mut current = self.take_latest_tree(locked).await?.tree;
        for path in left_out.with_content() {
            match current.get(path) {
                Some(Node::Folder { .. }) => current.empty_folder(path),
                _ => current.remove_all(path),
            }
        }
        folder.restore(&locked.objects, &current, wanted).await?;
        if left_out.with_content().next().is_some() {
            // The restore gave unreadable folders their old modes, which may reveal more files to remove.
            let staging = open_staging(locked).await?;
            let earlier = EarlierSave::without_cursor(wanted);
            let captured = folder.capture(&staging, &earlier, Thoroughness::Content).await?;
            current = wanted.clone();
            current.apply(captured.delta)?;
            folder.restore(&locked.objects, &current, wanted).await?;
            left_out = captured.left_out;
            // A scan from the old cursor would pass over the paths that are left out only now.
            locked.state.scan = None;
        }
        self.note_restored(locked, wanted).await?;
        Ok(Replaced {
            left_out,
            recovery_snapshot,
        })
    }

    async fn keep_what_would_be_lost(&self, wanted: &Tree, left_out: &LeftOut) -> Result<Option<SnapshotId>> {
        let would_be_lost = |path: &&GuestPath| {
            let folder = paths::parent(path);
            wanted.get(path).is_some() || (folder != "" && !wanted.get(&folder).is_some_and(Node::is_folder))
        };
        let Some(path) = left_out.with_content().find(would_be_lost) else {
            return Ok(None);
        };
        self.take_recovery_snapshot().await.map(Some).map_err(|cause| {
            let message = format!(
                "nothing was rolled back, since no version has {path} and no snapshot can keep it: {}",
                cause.message()
            );
            Error::new(ErrorKind::Other, message)
                .with_fix("make it readable, move it out of the work folder, or delete it")
        })
    }
}

/// Like [`Checkout::rollback`], but keeps the files that refreshes have brought in since `version`.
pub async fn undo_own_changes(checkout: &Checkout, version: &str) -> Result<Saved> {
    checkout.roll_back(version, Refreshes::Keep).await
}

/// Whether another process has asked for a refresh.
pub async fn is_refresh_requested(workspace: &Workspace) -> bool {
    let folder = workspace.folder().to_owned();
    blocking(move || Ok(refresh::is_requested(&folder)))
        .await
        .unwrap_or(false)
}

/// Makes the refresh that was asked for. One that fails is not tried again.
pub async fn refresh_as_requested(checkout: &Checkout) -> Result<Refreshed> {
    let refreshed = checkout.refresh().await;
    let folder = checkout.workspace().folder().to_owned();
    blocking(move || {
        refresh::forget_request(&folder);
        refreshed
    })
    .await
}
