//! A workspace while a sandbox has it.

use std::sync::{Arc, Mutex};

use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, GuestPath, Result, Sandbox, SandboxInfo};

use super::capture::{Captured, Known};
use super::state::{FileLock, Locked, Origin, StoredVersion};
use super::store::Scratch;
use super::tree::{Time, Tree};
use super::work_folder::WorkFolder;
use super::{Seed, Version, Workspace, Workspaces};
use sandkit_support::lock;

/// A sandbox whose work folder is a [`Workspace`]. Clones refer to the same one.
///
/// End it with [`close`](Self::close). Dropping it saves nothing.
#[derive(Clone)]
pub struct Checkout(Arc<Inner>);

struct Inner {
    workspace: Workspace,
    sandbox: Sandbox,
    folder: WorkFolder,
    tenure: Mutex<Tenure>,
}

/// What gives a checkout the right to save.
enum Tenure {
    Writer {
        _lock: FileLock,
    },
    /// The state names its sandbox.
    Holder,
    Unnamed {
        _scratch: Scratch,
    },
    Over,
}

/// What a save found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Saved {
    /// The version that has these files.
    pub version: Version,
    /// Whether that is a new one. It is not if nothing changed.
    pub is_new: bool,
    /// The first 1,000 pipes and sockets, paths that the sandbox's user may not read, and files that are too
    /// large. Those that were saved before keep that content.
    pub left_out: Vec<GuestPath>,
}

impl Checkout {
    async fn new(workspace: Workspace, sandbox: &Sandbox, info: &SandboxInfo, tenure: Tenure) -> Result<Self> {
        let folder = WorkFolder::of(sandbox, info).await?;
        Ok(Self(Arc::new(Inner {
            workspace,
            sandbox: sandbox.clone(),
            folder,
            tenure: tenure.into(),
        })))
    }

    /// Fills a fresh sandbox. If that fails or is dropped, no sandbox is left.
    pub(super) async fn load(workspace: Workspace, writer: FileLock, sandbox: Sandbox) -> Result<Self> {
        let unclaimed = sandkit_core::internal::Unclaimed::new(sandbox.clone());
        let loaded = async {
            let info = sandbox.info().await?;
            let checkout = Self::new(workspace, &sandbox, &info, Tenure::Writer { _lock: writer }).await?;
            let mut locked = checkout.fill().await?;
            if info.detached {
                locked.state.holder = Some(info.id);
                blocking(move || locked.commit()).await?;
                *lock(&checkout.0.tenure) = Tenure::Holder;
            }
            Ok(checkout)
        };
        let loaded = loaded.await;
        if loaded.is_err() {
            sandbox.teardown().await.ok();
        }
        unclaimed.claim();
        loaded
    }

    pub(super) async fn rejoin(workspace: Workspace, sandbox: &Sandbox) -> Result<Self> {
        let checkout = Self::new(workspace, sandbox, &sandbox.info().await?, Tenure::Holder).await?;
        checkout.turn().await.map(|_| checkout)
    }

    /// Keeps versions of any sandbox's work folder for as long as the checkout lives.
    #[doc(hidden)]
    pub async fn unnamed(sandbox: &Sandbox) -> Result<Self> {
        let (info, scratch) = (
            sandbox.info().await?,
            Workspaces::from_env()?.scratch(Seed::empty()).await?,
        );
        let workspace = Workspace::new(scratch.folder.path().to_owned());
        let checkout = Self::new(workspace, sandbox, &info, Tenure::Unnamed { _scratch: scratch }).await?;
        checkout.fill().await.map(|_| checkout)
    }

    /// Gives the work folder the latest files. A workspace that never had any takes the folder's as its start.
    async fn fill(&self) -> Result<Locked> {
        let (mut locked, latest) = self.turn().await?;
        let objects = locked.objects.clone();
        let intake = blocking(move || objects.intake()).await?;
        let found = self.0.folder.capture(&intake, None).await?.tree;
        let is_blank =
            locked.state.origin == Origin::Empty && locked.state.latest().number == 0 && latest.iter().next().is_none();
        if !is_blank {
            return self
                .0
                .folder
                .restore(&locked.objects, &found, &latest)
                .await
                .map(|()| locked);
        }
        blocking(move || {
            locked.state.retime(intake.commit(&found)?.0);
            locked.commit().map(|()| locked)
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
    /// Running processes are not stopped, so files that they write meanwhile may be of different moments.
    pub async fn save(&self) -> Result<Saved> {
        Ok(self.save_with(self.turn().await?, false).await?.1)
    }

    /// Like [`save`](Self::save), but takes a file whose size and time are as saved to be unchanged.
    pub async fn save_quickly(&self) -> Result<Saved> {
        Ok(self.save_with(self.turn().await?, true).await?.1)
    }

    /// Saves, and keeps that version under `name`. A name that is in use moves.
    pub async fn snapshot(&self, name: &str) -> Result<Saved> {
        let (mut locked, mut saved, _) = self.save_with(self.turn().await?, false).await?;
        locked.state.name_latest(name)?;
        saved.version = locked.state.latest().describe();
        blocking(move || locked.commit()).await.map(|()| saved)
    }

    /// Saves, and then gives the work folder the files of an earlier version, as a new version.
    /// Processes go on, and nothing outside the work folder changes. What no save could hold stays too.
    pub async fn rollback(&self, version: &str) -> Result<Saved> {
        let (mut locked, latest) = self.turn().await?;
        let (objects, digest) = (locked.objects.clone(), locked.state.find(version)?.tree);
        let wanted = blocking(move || objects.tree(digest)).await?;
        locked.pin(digest);
        let (mut locked, _, mut found) = self.save_with((locked, latest), false).await?;
        self.0.folder.restore(&locked.objects, &found.tree, &wanted).await?;
        if !found.unreadable.is_empty() {
            // Their folders have their old modes again, and may show more to remove.
            let objects = locked.objects.clone();
            found = self
                .0
                .folder
                .capture(&blocking(move || objects.intake()).await?, None)
                .await?;
            self.0
                .folder
                .restore(&locked.objects, &found.completed_from(&wanted)?, &wanted)
                .await?;
        }
        blocking(move || {
            let counts = wanted.count_changes(&locked.objects.tree(locked.state.latest().tree)?);
            let is_new = locked.state.record((digest, 0), counts);
            locked.commit()?;
            Ok(Saved {
                version: locked.state.latest().describe(),
                is_new,
                left_out: found.left_out(),
            })
        })
        .await
    }

    /// Saves, frees the workspace and tears the sandbox down. If the save fails, the sandbox is left running.
    pub async fn close(&self) -> Result<Saved> {
        // The caller may be killed soon, as an MCP server is once its client has left.
        let is_new = self.save_quickly().await?.is_new;
        let (mut locked, mut saved, _) = self.save_with(self.turn().await?, false).await?;
        saved.is_new |= is_new;
        let tenure = std::mem::replace(&mut *lock(&self.0.tenure), Tenure::Over);
        blocking(move || {
            drop(tenure);
            locked.state.holder.take().map_or(Ok(()), |_| locked.commit())
        })
        .await?;
        self.0.sandbox.teardown().await.map(|()| saved)
    }

    #[doc(hidden)]
    pub async fn versions(&self) -> Result<Vec<Version>> {
        Ok(self
            .0
            .workspace
            .lock()
            .await?
            .state
            .versions
            .iter()
            .map(StoredVersion::describe)
            .collect())
    }

    /// The state's lock, and the latest files.
    async fn turn(&self) -> Result<(Locked, Tree)> {
        let locked = self.0.workspace.lock().await?;
        let has_it = match *lock(&self.0.tenure) {
            Tenure::Writer { .. } | Tenure::Unnamed { .. } => true,
            Tenure::Holder => locked.state.holder.as_ref() == Some(self.0.sandbox.id()),
            Tenure::Over => false,
        };
        if !has_it {
            let message = format!(
                "the sandbox {} does not have the workspace `{}`",
                self.0.sandbox.id(),
                self.0.workspace.name()
            );
            return Err(Error::new(ErrorKind::Gone, message).with_fix("open the workspace in a new sandbox"));
        }
        blocking(move || {
            locked
                .objects
                .tree(locked.state.latest().tree)
                .map(|tree| (locked, tree))
        })
        .await
    }

    async fn save_with(
        &self,
        (mut locked, latest): (Locked, Tree),
        is_quick: bool,
    ) -> Result<(Locked, Saved, Captured)> {
        let objects = locked.objects.clone();
        let intake = blocking(move || objects.intake()).await?;
        let (known, settled_before) = (
            Known {
                tree: &latest,
                settled_before: locked.state.settled_before,
            },
            Time::settled(),
        );
        let found = self.0.folder.capture(&intake, is_quick.then_some(known)).await?;
        blocking(move || {
            let tree = found.completed_from(&latest)?;
            let stored = intake.commit(&tree)?;
            let has_news = stored.0 != locked.state.latest().tree || tree.has_files_since(locked.state.settled_before);
            let is_new = locked.state.record(stored, tree.count_changes(&latest));
            if has_news {
                locked.state.settled_before = settled_before;
                locked.commit()?;
            }
            let saved = Saved {
                version: locked.state.latest().describe(),
                is_new,
                left_out: found.left_out(),
            };
            Ok((locked, saved, found))
        })
        .await
    }
}

impl std::fmt::Debug for Checkout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Checkout")
            .field(&self.0.workspace.name())
            .field(self.0.sandbox.id())
            .finish()
    }
}
