//! A workspace while a sandbox has it: loading, saving and rolling back. `ending` closes it.

mod ending;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, GuestPath, Result, Sandbox, SandboxInfo, SnapshotId};
use sandkit_support::{LogFailure, lock};

use crate::capture::{Captured, EarlierSave};
use crate::locks::{FileLock, LockedState};
use crate::objects::{Objects, Staging, StoredTree};
use crate::state::{Origin, StoredVersion};
use crate::store::TemporaryWorkspace;
use crate::tree::{Timestamp, Tree};
use crate::work_folder::WorkFolder;
use crate::{Seed, Version, Workspace, Workspaces};

/// A sandbox whose work folder is a [`Workspace`]. Clones refer to the same one.
///
/// End it with [`close`](Self::close). Dropping it saves nothing.
#[derive(Clone)]
pub struct Checkout(Arc<Inner>);

struct Inner {
    workspace: Workspace,
    sandbox: Sandbox,
    folder: WorkFolder,
    save_right: Mutex<SaveRight>,
}

/// What gives a checkout the right to save.
enum SaveRight {
    /// This process holds the writer lock.
    Writer { _lock: FileLock },
    /// The workspace's state names this checkout's detached sandbox as its holder.
    Holder,
    /// The workspace exists only for this checkout.
    Temporary { _workspace: TemporaryWorkspace },
    /// The checkout is closed, and may save no more.
    Closed,
}

/// Which files a save reads.
#[derive(Debug, Clone, Copy)]
enum SaveMode {
    Full,
    /// Only the files whose size or mtime has changed.
    Quick,
}

/// A finished save, with the state still locked so that the caller can make further changes.
struct LockedSave {
    locked: LockedState,
    saved: Saved,
    captured: Captured,
}

/// What a save found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Saved {
    /// The version that has these files.
    pub version: Version,
    /// Whether the save made a new version, which it does only if something changed.
    pub is_new: bool,
    /// The first 1,000 pipes and sockets, paths that the sandbox's user may not read, and files that are too
    /// large, or else the work folder itself if that is gone at the end. Such a path keeps the content that an earlier save gave it.
    pub left_out: Vec<GuestPath>,
    /// Whether the version has the content of every file. Pipes and sockets have no content.
    pub is_complete: bool,
    /// Whether the save found no file at all, where the version before had some. The work folder may have been moved.
    pub is_emptied: bool,
    /// A snapshot of the whole sandbox, which [`Checkout::close`] takes when the version is not complete.
    pub recovery_snapshot: Option<SnapshotId>,
}

impl Saved {
    fn of(locked: &LockedState, is_new: bool, captured: &Captured) -> Self {
        Self {
            version: locked.state.latest().describe(),
            is_new,
            left_out: captured.left_out(),
            is_complete: captured.unreadable.is_empty(),
            is_emptied: false,
            recovery_snapshot: None,
        }
    }
}

impl Checkout {
    async fn new(workspace: Workspace, sandbox: &Sandbox, info: &SandboxInfo, save_right: SaveRight) -> Result<Self> {
        let folder = WorkFolder::of(sandbox, info).await?;
        Ok(Self(Arc::new(Inner {
            workspace,
            sandbox: sandbox.clone(),
            folder,
            save_right: save_right.into(),
        })))
    }

    /// Loads the workspace into a fresh sandbox. If that fails or the future is dropped, no sandbox is left.
    pub(crate) async fn load(workspace: Workspace, writer: FileLock, sandbox: Sandbox) -> Result<Self> {
        let unclaimed = sandkit_core::internal::TeardownGuard::new(sandbox.clone());
        let loaded = async {
            let info = sandbox.info().await?;
            let checkout = Self::new(workspace, &sandbox, &info, SaveRight::Writer { _lock: writer }).await?;
            let mut locked = checkout.fill().await?;
            if info.detached {
                locked.state.holder = Some(info.id);
                blocking(move || locked.commit()).await?;
                *lock(&checkout.0.save_right) = SaveRight::Holder;
            }
            Ok(checkout)
        };
        let loaded = loaded.await;
        if loaded.is_err() {
            sandbox
                .teardown()
                .await
                .log_failure("tear down the sandbox whose workspace did not load");
        }
        unclaimed.keep();
        loaded
    }

    pub(crate) async fn connect_to_holder(workspace: Workspace, sandbox: &Sandbox) -> Result<Self> {
        let checkout = Self::new(workspace, sandbox, &sandbox.info().await?, SaveRight::Holder).await?;
        checkout.lock_state().await.map(|_| checkout)
    }

    /// Gives the work folder the latest files. A workspace that never had any takes the folder's files as its start.
    async fn fill(&self) -> Result<LockedState> {
        let locked = self.lock_state().await?;
        let (mut locked, latest) = blocking(move || locked.latest_tree().map(|tree| (locked, tree))).await?;
        let staging = open_staging(&locked.objects).await?;
        let nothing = Tree::default();
        let current = self
            .0
            .folder
            .capture(&staging, &EarlierSave::untrusted(&nothing))
            .await?
            .tree;
        let is_blank =
            locked.state.origin == Origin::Empty && locked.state.latest().number == 0 && latest.iter().next().is_none();
        if !is_blank {
            self.0.folder.restore(&locked.objects, &current, &latest).await?;
            return Ok(locked);
        }
        blocking(move || {
            locked.state.replace_latest_tree(staging.commit(&current)?.digest);
            locked.commit()?;
            Ok(locked)
        })
        .await
    }

    /// The sandbox.
    pub fn sandbox(&self) -> &Sandbox {
        &self.0.sandbox
    }

    /// The workspace, which shows what was last saved.
    pub fn workspace(&self) -> &Workspace {
        &self.0.workspace
    }

    /// Reads every file of the work folder and stores them all at once, or none.
    ///
    /// Running processes are not stopped, so files that they write meanwhile may be inconsistent with each other.
    ///
    /// # Errors
    ///
    /// `Gone` if the sandbox has ended or no longer has the workspace, and `LimitExceeded` if the folder has too
    /// many paths.
    pub async fn save(&self) -> Result<Saved> {
        Ok(self.lock_and_save(SaveMode::Full).await?.saved)
    }

    /// Like [`save`](Self::save), but takes a file whose size and time are as saved to be unchanged.
    pub async fn save_quickly(&self) -> Result<Saved> {
        Ok(self.lock_and_save(SaveMode::Quick).await?.saved)
    }

    /// Saves, and keeps that version under `name`. A name that is in use moves to this version.
    pub async fn snapshot(&self, name: &str) -> Result<Saved> {
        let LockedSave {
            mut locked, mut saved, ..
        } = self.lock_and_save(SaveMode::Full).await?;
        locked.state.name_latest(name)?;
        saved.version = locked.state.latest().describe();
        blocking(move || locked.commit()).await?;
        Ok(saved)
    }

    /// Saves, and then gives the work folder the files of an earlier version, as a new version.
    /// Processes keep running, and nothing outside the work folder changes. A file that the save leaves out stays,
    /// unless that version has a file in its place or lacks its folder.
    pub async fn rollback(&self, version: &str) -> Result<Saved> {
        let mut locked = self.lock_state().await?;
        let objects = locked.objects.clone();
        let digest = locked.state.find(version)?.tree;
        let wanted = blocking(move || objects.tree(digest)).await?;
        locked.pin(digest);
        let LockedSave {
            mut locked,
            mut captured,
            ..
        } = self.save_locked(locked, SaveMode::Full).await?;
        self.0.folder.restore(&locked.objects, &captured.tree, &wanted).await?;
        if !captured.unreadable.is_empty() {
            // The restore gave unreadable folders their old modes, which may reveal more files to remove.
            captured = self
                .0
                .folder
                .capture(&open_staging(&locked.objects).await?, &EarlierSave::untrusted(&wanted))
                .await?;
            let current = captured.with_unreadable_from(&wanted)?;
            self.0.folder.restore(&locked.objects, &current, &wanted).await?;
        }
        blocking(move || {
            let counts = wanted.count_changes(&locked.latest_tree()?);
            let is_new = locked.state.set_latest(StoredTree::existing(digest), counts);
            locked.commit()?;
            Ok(Saved::of(&locked, is_new, &captured))
        })
        .await
    }

    /// Locks the state, and checks that this checkout may still save.
    async fn lock_state(&self) -> Result<LockedState> {
        let locked = self.0.workspace.lock().await?;
        let may_save = match *lock(&self.0.save_right) {
            SaveRight::Writer { .. } | SaveRight::Temporary { .. } => true,
            SaveRight::Holder => locked.state.holder.as_ref() == Some(self.0.sandbox.id()),
            SaveRight::Closed => false,
        };
        if !may_save {
            let message = format!(
                "the sandbox {} does not have the workspace `{}`",
                self.0.sandbox.id(),
                self.0.workspace.name()
            );
            return Err(Error::new(ErrorKind::Gone, message).with_fix("open the workspace in a new sandbox"));
        }
        Ok(locked)
    }

    async fn lock_and_save(&self, mode: SaveMode) -> Result<LockedSave> {
        self.save_locked(self.lock_state().await?, mode).await
    }

    async fn save_locked(&self, locked: LockedState, mode: SaveMode) -> Result<LockedSave> {
        let started = Instant::now();
        let (mut locked, latest) = blocking(move || match locked.latest_tree() {
            // The sandbox has the files, so this save replaces the damaged list of them.
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::warn!(error = ?error.message(), "saving every file again");
                Ok((locked, Tree::default()))
            }
            latest => Ok((locked, latest?)),
        })
        .await?;
        let staging = open_staging(&locked.objects).await?;
        let earlier = EarlierSave {
            tree: &latest,
            settled_before: matches!(mode, SaveMode::Quick).then_some(locked.state.settled_before),
        };
        let settled_before = Timestamp::settled();
        let captured = self.0.folder.capture(&staging, &earlier).await?;
        let save = blocking(move || {
            let tree = captured.with_unreadable_from(&latest)?;
            let stored = staging.commit(&tree)?;
            // Even with an unchanged tree, a later `settled_before` lets the next quick save skip the recent files.
            let must_commit =
                stored.digest != locked.state.latest().tree || tree.has_files_since(locked.state.settled_before);
            let is_new = locked.state.set_latest(stored, tree.count_changes(&latest));
            if must_commit {
                locked.state.settled_before = settled_before;
                locked.commit()?;
            }
            let saved = Saved {
                is_emptied: tree.file_count() == 0 && latest.file_count() > 0,
                ..Saved::of(&locked, is_new, &captured)
            };
            drop(tree);
            Ok(LockedSave {
                locked,
                saved,
                captured,
            })
        })
        .await?;
        tracing::debug!(
            sandbox = %self.0.sandbox.id(),
            ?mode,
            version = save.saved.version.number,
            is_new = save.saved.is_new,
            files = save.captured.tree.file_count(),
            left_out = save.saved.left_out.len(),
            elapsed = ?started.elapsed(),
            "saved the workspace"
        );
        Ok(save)
    }
}

async fn open_staging(objects: &Objects) -> Result<Arc<Staging>> {
    let objects = objects.clone();
    blocking(move || objects.staging()).await
}

/// Keeps versions of any sandbox's work folder, in a workspace that lasts as long as the checkout.
pub async fn temporary_checkout(sandbox: &Sandbox) -> Result<Checkout> {
    let info = sandbox.info().await?;
    let temporary = Workspaces::from_env()?.create_temporary(Seed::empty()).await?;
    let workspace = Workspace::new(temporary.folder.path().to_owned());
    let checkout = Checkout::new(
        workspace,
        sandbox,
        &info,
        SaveRight::Temporary { _workspace: temporary },
    )
    .await?;
    checkout.fill().await?;
    Ok(checkout)
}

/// The versions of a checkout's workspace, oldest first. Unlike [`Workspace::info`], this reads no tree.
pub async fn list_versions(checkout: &Checkout) -> Result<Vec<Version>> {
    let locked = checkout.workspace().lock().await?;
    Ok(locked.state.versions.iter().map(StoredVersion::describe).collect())
}

impl std::fmt::Debug for Checkout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Checkout")
            .field(&self.0.workspace.name())
            .field(self.0.sandbox.id())
            .finish()
    }
}
