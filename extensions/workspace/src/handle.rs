//! A handle on one stored workspace.

use std::path::{Path, PathBuf};

use sandkit_core::internal::blocking;
use sandkit_core::{Backend, ByteSize, Error, ErrorKind, GuestPath, Result, Sandbox, SandboxId, Spec};

use super::objects::Objects;
use super::patch::Changes;
use super::state::{FileLock, Locked, Origin, State, StoredVersion};
use super::{Apply, Checkout, Patch, Version};

/// Files that outlive sandboxes. It holds no lock, and shows what was last saved.
#[derive(Debug, Clone)]
pub struct Workspace {
    folder: PathBuf,
}

/// A workspace as it was last saved.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct WorkspaceInfo {
    /// Its name.
    pub name: String,
    /// The host folder that it started from.
    pub folder: Option<PathBuf>,
    /// The repository that it started from, without any login.
    pub repository: Option<String>,
    /// The commit that it started from there.
    pub commit: Option<String>,
    /// The versions that are kept, oldest first. The last is its present state.
    pub versions: Vec<Version>,
    /// How many files and links it has.
    pub files: u64,
    /// Their size.
    pub size: ByteSize,
    /// The detached sandbox that has it. That may have ended since.
    pub holder: Option<SandboxId>,
}

impl Workspace {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.folder
            .file_name()
            .and_then(|name| name.to_str())
            .unwrap_or_default()
    }

    /// Describes it.
    pub async fn info(&self) -> Result<WorkspaceInfo> {
        let (folder, name) = (self.folder.clone(), self.name().to_owned());
        blocking(move || {
            let state = State::read(&folder)?;
            let tree = Objects::of(&folder).tree(state.latest().tree)?;
            let (repository, commit) = match &state.origin {
                Origin::Git { url, commit, .. } => Some((url.clone(), commit.clone())).unzip(),
                _ => (None, None),
            };
            Ok(WorkspaceInfo {
                name,
                folder: state.origin_folder().map(Path::to_owned),
                repository,
                commit,
                versions: state.versions.iter().map(StoredVersion::describe).collect(),
                files: tree.files(),
                size: tree.size(),
                holder: state.holder,
            })
        })
        .await
    }

    /// The detached sandbox that has it. That may have ended since.
    pub async fn holder(&self) -> Result<Option<SandboxId>> {
        let folder = self.folder.clone();
        blocking(move || Ok(State::read(&folder)?.holder)).await
    }

    /// Starts a sandbox whose work folder holds these files and nothing else.
    ///
    /// It has one writer at a time, and any other is [`InUse`](ErrorKind::InUse). A detached sandbox
    /// stays the writer until a checkout of it is closed, or until [`release`](Self::release).
    pub async fn spawn(&self, backend: &Backend, spec: Spec) -> Result<Checkout> {
        let this = self.clone();
        let (writer, state) = blocking(move || Ok((this.lock_writer()?, State::read(&this.folder)?))).await?;
        if let Some(holder) = &state.holder {
            match backend.connect(holder).await {
                Err(error) if error.kind() == ErrorKind::Gone => self.release(holder).await?,
                _ => self.refuse_holder(&state)?,
            }
        }
        Checkout::load(self.clone(), writer, backend.spawn(spec).await?).await
    }

    /// A checkout of the detached sandbox that has it, from any process.
    pub async fn connect(&self, sandbox: &Sandbox) -> Result<Checkout> {
        Checkout::rejoin(self.clone(), sandbox).await
    }

    /// Frees it from the detached sandbox `holder`, which can then save no more. For one that has
    /// ended, or is out of reach.
    pub async fn release(&self, holder: &SandboxId) -> Result<()> {
        let holder = holder.clone();
        self.locked(move |locked| {
            locked
                .state
                .holder
                .take_if(|id| *id == holder)
                .map_or(Ok(()), |_| locked.commit())
        })
        .await
    }

    /// Its changes since it started, or since it was last applied to the folder that it started from.
    pub async fn diff(&self) -> Result<Patch> {
        self.patch(None, "".into()).await
    }

    /// Its changes since a version.
    pub async fn diff_since(&self, version: &str) -> Result<Patch> {
        self.patch(Some(version.to_owned()), "".into()).await
    }

    #[doc(hidden)]
    pub async fn patch(&self, since: Option<String>, under: GuestPath) -> Result<Patch> {
        self.locked(move |Locked { state, objects, .. }| {
            let old = since.map_or(Ok(state.base_for(state.origin_folder())), |since| {
                state.find(&since).map(|found| found.tree)
            })?;
            let (old, new) = (objects.tree(old)?, objects.tree(state.latest().tree)?);
            let mut changes = Changes::between(objects, &old, &new, state.origin_folder())?;
            changes.edits.retain(|edit| edit.path.starts_with(&under));
            Patch::of(objects, &changes)
        })
        .await
    }

    /// Gives it the files of an earlier version, as a new version. While a sandbox has it, use
    /// [`Checkout::rollback`].
    pub async fn rollback(&self, version: &str) -> Result<Version> {
        let (this, version) = (self.clone(), version.to_owned());
        self.locked(move |locked| {
            let _writer = this.lock_writer()?;
            this.refuse_holder(&locked.state)?;
            let (wanted, latest) = (locked.state.find(&version)?.tree, locked.state.latest().tree);
            // A damaged latest version must not bar the way back from it.
            let counts = locked
                .objects
                .tree(wanted)?
                .count_changes(&locked.objects.tree(latest).unwrap_or_default());
            locked.state.record((wanted, 0), counts);
            locked.commit().map(|()| locked.state.latest().describe())
        })
        .await
    }

    /// Works out what would change in the folder that it started from. Nothing is written yet.
    pub async fn prepare_apply(&self) -> Result<Apply> {
        let workspace = self.folder.clone();
        blocking(move || Apply::prepare(workspace, None)).await
    }

    /// The same for another copy of its first files, such as a clone of its repository.
    pub async fn prepare_apply_to(&self, folder: impl Into<PathBuf>) -> Result<Apply> {
        let (workspace, folder) = (self.folder.clone(), folder.into());
        blocking(move || Apply::prepare(workspace, Some(folder))).await
    }

    pub(super) async fn lock(&self) -> Result<Locked> {
        let folder = self.folder.clone();
        blocking(move || Locked::acquire(&folder)).await
    }

    pub(super) async fn locked<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Locked) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut locked = self.lock().await?;
        blocking(move || work(&mut locked)).await
    }

    /// Blocks.
    pub(super) fn lock_writer(&self) -> Result<FileLock> {
        FileLock::writer(&self.folder)?.ok_or_else(|| {
            Error::new(
                ErrorKind::InUse,
                format!("the workspace `{}` has another writer", self.name()),
            )
            .with_fix("end the command or the MCP server that has it open, or use another workspace")
            .with_retry_safe(true)
        })
    }

    pub(super) fn refuse_holder(&self, state: &State) -> Result<()> {
        state.holder.as_ref().map_or(Ok(()), |id| {
            Err(Error::new(
                ErrorKind::InUse,
                format!("the workspace `{}` is open in the sandbox {id}", self.name()),
            )
            .with_fix(format!("`sandkit rm {id}` saves and frees it"))
            .with_retry_safe(true))
        })
    }
}
