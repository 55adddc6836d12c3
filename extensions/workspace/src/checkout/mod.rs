//! A workspace while a sandbox has it. This file loads it, `saving` saves it, `replacing` rolls it back and
//! refreshes it, and `ending` closes it.

mod ending;
mod replacing;
mod saving;

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use sandkit_core::internal::{Thoroughness, blocking};
use sandkit_core::{Error, ErrorKind, Result, Sandbox, SandboxInfo};
use sandkit_support::{LogFailure, lock};

pub use self::replacing::{is_refresh_requested, refresh_as_requested, undo_own_changes};
pub use self::saving::{Saved, save_thoroughly};
use crate::capture::EarlierSave;
use crate::locks::{FileLock, LockedState};
use crate::objects::Staging;
use crate::state::{Origin, StoredVersion};
use crate::store::TemporaryWorkspace;
use crate::tree::{ChangeCounts, Tree};
use crate::tree_store::LoadedTree;
use crate::work_folder::WorkFolder;
use crate::{Seed, Version, Workspace, Workspaces};

/// A sandbox whose work folder is a [`Workspace`]. Clones refer to the same one.
///
/// End it with [`close`](Self::close). Dropping it saves nothing.
#[derive(Clone)]
pub struct Checkout {
    inner: Arc<Inner>,
    /// What the versions that this handle makes say of their cause.
    call: Option<String>,
}

struct Inner {
    workspace: Workspace,
    sandbox: Sandbox,
    folder: WorkFolder,
    /// When the sandbox was to end when this checkout began. Its lifetime may have been extended since.
    expires_at_start: SystemTime,
    save_right: Mutex<SaveRight>,
    /// The tree of the last save, so that the next need not read it from the store.
    cached_tree: Mutex<Option<LoadedTree>>,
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

impl Checkout {
    async fn new(workspace: Workspace, sandbox: &Sandbox, info: &SandboxInfo, save_right: SaveRight) -> Result<Self> {
        let is_durable = !matches!(save_right, SaveRight::Temporary { .. });
        let inner = Inner {
            workspace,
            sandbox: sandbox.clone(),
            folder: WorkFolder::of(sandbox, info, is_durable).await?,
            expires_at_start: info.expires_at,
            save_right: save_right.into(),
            cached_tree: Mutex::default(),
        };
        Ok(Self {
            inner: Arc::new(inner),
            call: None,
        })
    }

    /// Loads the workspace into a fresh sandbox. If that fails or the future is dropped, no sandbox is left.
    pub(crate) async fn load(workspace: Workspace, writer: FileLock, sandbox: Sandbox) -> Result<Self> {
        let unclaimed = sandkit_core::internal::TeardownGuard::new(sandbox.clone());
        let loaded = async {
            let info = sandbox.info().await?;
            let checkout = Self::new(workspace, &sandbox, &info, SaveRight::Writer { _lock: writer }).await?;
            let mut locked = checkout.fill().await?;
            locked.state.holder = info.detached.then_some(info.id);
            blocking(move || locked.commit()).await?;
            if info.detached {
                *lock(&checkout.inner.save_right) = SaveRight::Holder;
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
    /// The caller commits the state.
    async fn fill(&self) -> Result<LockedState> {
        let folder = &self.inner.folder;
        let mut locked = self.lock_state().await?;
        let mut latest = self.take_latest_tree(&locked).await?;
        let staging = open_staging(&locked).await?;
        let mut current = Tree::default();
        let nothing = EarlierSave::without_cursor(&current);
        let captured = folder.capture(&staging, &nothing, Thoroughness::Content).await?;
        let is_blank =
            locked.state.origin == Origin::Empty && locked.state.latest().number == 0 && latest.tree.len() == 0;
        if is_blank {
            (locked, latest) = blocking(move || {
                let (stored, _) = latest.update(captured.delta, &staging)?;
                locked.state.set_latest(stored, ChangeCounts::default(), None);
                Ok((locked, latest))
            })
            .await?;
        } else {
            current.apply(captured.delta)?;
            folder.restore(&locked.objects, &current, &latest.tree).await?;
            drop(staging);
        }
        self.note_restored(&mut locked, &latest.tree).await?;
        *lock(&self.inner.cached_tree) = Some(latest);
        Ok(locked)
    }

    /// Notes in the state that the work folder now holds `tree`, so that the next save reads only later changes.
    async fn note_restored(&self, locked: &mut LockedState, tree: &Tree) -> Result<()> {
        let staging = open_staging(locked).await?;
        let earlier = self.earlier_save(locked, tree);
        locked.state.scan = self.inner.folder.cursor_after_restore(&staging, &earlier).await?;
        Ok(())
    }

    fn earlier_save<'a>(&self, locked: &'a LockedState, tree: &'a Tree) -> EarlierSave<'a> {
        EarlierSave {
            tree,
            cursor: (locked.state.scan.as_ref()).filter(|cursor| cursor.sandbox == *self.sandbox().id()),
            settled_before: locked.state.settled_before,
        }
    }

    /// The latest version's tree. The caller puts it back in the cache, unless a failure has left it half changed.
    async fn take_latest_tree(&self, locked: &LockedState) -> Result<LoadedTree> {
        let digest = locked.state.latest().tree;
        let cached = lock(&self.inner.cached_tree).take();
        match cached.filter(|cached| cached.digest == digest) {
            Some(cached) => Ok(cached),
            None => {
                let objects = locked.objects.clone();
                blocking(move || objects.load_tree(digest)).await
            }
        }
    }

    /// The sandbox.
    pub fn sandbox(&self) -> &Sandbox {
        &self.inner.sandbox
    }

    /// The workspace, which shows what was last saved.
    pub fn workspace(&self) -> &Workspace {
        &self.inner.workspace
    }

    /// This checkout, for saves that follow `call`. The versions that those saves make name it: see [`Version::call`].
    #[must_use]
    pub fn for_call(&self, call: impl Into<String>) -> Self {
        Self {
            inner: Arc::clone(&self.inner),
            call: Some(call.into()),
        }
    }

    /// Locks the state, and checks that this checkout may still save.
    async fn lock_state(&self) -> Result<LockedState> {
        let locked = self.inner.workspace.lock().await?;
        let may_save = match *lock(&self.inner.save_right) {
            SaveRight::Writer { .. } | SaveRight::Temporary { .. } => true,
            SaveRight::Holder => locked.state.holder.as_ref() == Some(self.inner.sandbox.id()),
            SaveRight::Closed => false,
        };
        if !may_save {
            let message = format!(
                "the sandbox {} does not have the workspace `{}`",
                self.inner.sandbox.id(),
                self.inner.workspace.name()
            );
            return Err(Error::new(ErrorKind::Gone, message).with_fix("open the workspace in a new sandbox"));
        }
        Ok(locked)
    }
}

async fn open_staging(locked: &LockedState) -> Result<Arc<Staging>> {
    let objects = locked.objects.clone();
    let lock = locked.share_lock();
    blocking(move || {
        // Opening deletes any earlier staging area, which must not be that of the lock's next holder.
        let _lock = lock;
        objects.staging()
    })
    .await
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
    let mut locked = checkout.fill().await?;
    blocking(move || locked.commit()).await?;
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
            .field(&self.inner.workspace.name())
            .field(self.inner.sandbox.id())
            .finish()
    }
}
