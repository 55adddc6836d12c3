//! A handle on one stored workspace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandkit_core::internal::blocking;
use sandkit_core::{Backend, ByteSize, Error, ErrorKind, GuestPath, Result, Sandbox, SandboxId, Spec};

use crate::changes::Changes;
use crate::locks::{FileLock, LockedState};
use crate::objects::Objects;
use crate::refresh::{Fetched, Refreshed};
use crate::rollback::{Refreshes, Rollback};
use crate::state::{Origin, State, StoredVersion};
use crate::{Apply, Checkout, Patch, Version};

/// Files that outlive sandboxes. The handle holds no lock, and shows what was last saved.
#[derive(Debug, Clone)]
pub struct Workspace {
    folder: PathBuf,
}

/// A workspace as it was last saved.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct WorkspaceInfo {
    /// The workspace's name.
    pub name: String,
    /// The host folder that the workspace started from.
    pub folder: Option<PathBuf>,
    /// The URL of the repository that the workspace started from, without any credential.
    pub repository: Option<String>,
    /// The commit of that repository.
    pub commit: Option<String>,
    /// The versions that are kept, oldest first. The last is its present state.
    pub versions: Vec<Version>,
    /// How many files and symlinks the latest version has.
    pub files: u64,
    /// The total size of those files.
    pub size: ByteSize,
    /// The detached sandbox that holds the workspace. That sandbox may have ended since.
    pub holder: Option<SandboxId>,
}

impl Workspace {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The workspace's name.
    pub fn name(&self) -> &str {
        self.folder
            .file_name()
            .and_then(|name| name.to_str())
            .unwrap_or_default()
    }

    /// Describes the workspace as it was last saved.
    pub async fn info(&self) -> Result<WorkspaceInfo> {
        let folder = self.folder.clone();
        let name = self.name().to_owned();
        blocking(move || {
            let state = State::read(&folder)?;
            let tree = Objects::of(&folder).tree(state.latest().tree)?;
            let (repository, commit) = match &state.origin {
                Origin::Git { url, commit, .. } => (Some(url.clone()), Some(commit.clone())),
                _ => (None, None),
            };
            Ok(WorkspaceInfo {
                name,
                folder: state.origin_folder().map(Path::to_owned),
                repository,
                commit,
                versions: state.versions.iter().map(StoredVersion::describe).collect(),
                files: tree.file_count(),
                size: tree.size(),
                holder: state.holder,
            })
        })
        .await
    }

    /// The detached sandbox that holds the workspace. That sandbox may have ended since.
    pub async fn holder(&self) -> Result<Option<SandboxId>> {
        let folder = self.folder.clone();
        blocking(move || Ok(State::read(&folder)?.holder)).await
    }

    /// Starts a sandbox whose work folder holds these files and nothing else.
    ///
    /// A workspace has one writer at a time. A detached sandbox stays the writer until its checkout is closed, or
    /// until [`release`](Self::release).
    ///
    /// # Errors
    ///
    /// [`InUse`](ErrorKind::InUse) if the workspace has another writer, `InvalidInput` if the work folder is `/` or
    /// lies in a mount, and the errors of [`Backend::spawn`].
    pub async fn spawn(&self, backend: &Backend, spec: Spec) -> Result<Checkout> {
        let workspace = self.clone();
        let (writer, state) = blocking(move || Ok((workspace.lock_writer()?, State::read(&workspace.folder)?))).await?;
        if let Some(holder) = &state.holder {
            match backend.connect(holder).await {
                Err(error) if error.kind() == ErrorKind::Gone => self.release(holder).await?,
                _ => self.ensure_not_held(&state)?,
            }
        }
        Checkout::load(self.clone(), writer, backend.spawn(spec).await?).await
    }

    /// Gives any process a checkout of the detached sandbox that holds the workspace.
    ///
    /// # Errors
    ///
    /// `Gone` if `sandbox` does not hold the workspace.
    pub async fn connect(&self, sandbox: &Sandbox) -> Result<Checkout> {
        Checkout::connect_to_holder(self.clone(), sandbox).await
    }

    /// Frees the workspace from the detached sandbox `holder`, which can then save no more. Use this for a sandbox
    /// that has ended or is out of reach.
    pub async fn release(&self, holder: &SandboxId) -> Result<()> {
        let holder = holder.clone();
        self.locked(move |locked| {
            if locked.state.holder == Some(holder) {
                locked.release()?;
            }
            Ok(())
        })
        .await
    }

    /// The workspace's changes since it started, or since it was last applied to the folder that it started from.
    pub async fn diff(&self) -> Result<Patch> {
        diff_under(self, None, "".into()).await
    }

    /// The workspace's changes since a version. An unknown version is [`NotFound`](ErrorKind::NotFound).
    pub async fn diff_since(&self, version: &str) -> Result<Patch> {
        diff_under(self, Some(version.to_owned()), "".into()).await
    }

    /// Gives the workspace the files of an earlier version, as a new version. While a sandbox has it, use
    /// [`Checkout::rollback`].
    pub async fn rollback(&self, version: &str) -> Result<Version> {
        let workspace = self.clone();
        let version = version.to_owned();
        self.locked(move |locked| {
            let _writer = workspace.lock_writer()?;
            workspace.ensure_not_held(&locked.state)?;
            Rollback::prepare(locked, &version, Refreshes::Undo)?.commit(locked)?;
            Ok(locked.state.latest().describe())
        })
        .await
    }

    /// Brings in what has changed in the folder or the repository that the workspace started from, as a new version.
    /// A file that the workspace has changed too stays as it is. While a sandbox has it, use [`Checkout::refresh`].
    ///
    /// # Errors
    ///
    /// [`InUse`](ErrorKind::InUse) if a sandbox has the workspace, `InvalidInput` if it started empty, and the errors
    /// of [`Workspaces::create`](crate::Workspaces::create).
    pub async fn refresh(&self) -> Result<Refreshed> {
        let workspace = self.clone();
        let _writer = blocking(move || workspace.lock_writer()).await?;
        let locked = self.lock().await?;
        self.ensure_not_held(&locked.state)?;
        let (mut locked, fetched) = Fetched::fetch(locked).await?;
        blocking(move || {
            fetched
                .merge_into(locked.latest_tree()?, &BTreeSet::new())?
                .commit(&mut locked)
        })
        .await
    }

    /// Works out what would change in the folder that the workspace started from. Nothing is written yet.
    pub async fn prepare_apply(&self) -> Result<Apply> {
        let workspace = self.folder.clone();
        blocking(move || Apply::prepare(workspace, None)).await
    }

    /// Like [`prepare_apply`](Self::prepare_apply), for another copy of the workspace's first files, such as a clone
    /// of its repository.
    pub async fn prepare_apply_to(&self, folder: impl Into<PathBuf>) -> Result<Apply> {
        let workspace = self.folder.clone();
        let folder = folder.into();
        blocking(move || Apply::prepare(workspace, Some(folder))).await
    }

    pub(crate) async fn lock(&self) -> Result<LockedState> {
        let folder = self.folder.clone();
        blocking(move || LockedState::acquire(&folder)).await
    }

    /// Runs `work` on a blocking thread, with the state locked.
    pub(crate) async fn locked<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut LockedState) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut locked = self.lock().await?;
        blocking(move || work(&mut locked)).await
    }

    /// Takes the writer lock, or fails as `InUse`. Blocks.
    pub(crate) fn lock_writer(&self) -> Result<FileLock> {
        FileLock::writer(&self.folder)?.ok_or_else(|| {
            Error::new(
                ErrorKind::InUse,
                format!("the workspace `{}` has another writer", self.name()),
            )
            .with_fix("end the command or the MCP server that has it open, or use another workspace")
            .with_retry_safe(true)
        })
    }

    /// Fails as `InUse` if a detached sandbox holds the workspace.
    pub(crate) fn ensure_not_held(&self, state: &State) -> Result<()> {
        let Some(id) = &state.holder else {
            return Ok(());
        };
        let message = format!("the workspace `{}` is open in the sandbox {id}", self.name());
        Err(Error::new(ErrorKind::InUse, message)
            .with_fix(format!("`sandkit rm {id}` saves and frees it"))
            .with_retry_safe(true))
    }
}

/// The changes at and under `path`, since the version `since` or else as for [`Workspace::diff`].
pub async fn diff_under(workspace: &Workspace, since: Option<String>, path: GuestPath) -> Result<Patch> {
    workspace
        .locked(move |LockedState { state, objects, .. }| {
            let base = match since {
                Some(version) => state.find(&version)?.tree,
                None => state.base_for(state.origin_folder()),
            };
            let old = objects.tree(base)?;
            let new = objects.tree(state.latest().tree)?;
            let mut changes = Changes::between(objects, &old, &new, state.origin_folder())?;
            changes.edits.retain(|edit| edit.path.starts_with(&path));
            Patch::of(objects, &changes)
        })
        .await
}
