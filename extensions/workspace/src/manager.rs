//! The rules for using workspaces by name: when to create, save, release and tear down.

use std::fmt;

use sandkit_core::internal::blocking;
use sandkit_core::{Backend, ErrorKind, Result, Sandbox, SandboxId, SnapshotId, Spec};
use sandkit_find::text::count;

use crate::checkout::{is_refresh_requested, save_thoroughly};
use crate::errors::{invalid, recovery_fix, save_failed};
use crate::refresh::{self, Refreshed};
use crate::rollback::{Refreshes, version_before_last_change};
use crate::state::State;
use crate::{Checkout, Saved, Seed, Version, Workspace, Workspaces};

/// What a [`WorkspaceManager`] needs from the program that uses it.
pub trait WorkspaceClient: Send + Sync {
    /// Connects to a detached sandbox, on whichever backend `id` names.
    ///
    /// An error of the kind [`Gone`](ErrorKind::Gone) makes the manager release that sandbox's workspace.
    fn connect(&self, id: &SandboxId) -> impl Future<Output = Result<Sandbox>> + Send;

    /// Tells the user of a step that the manager takes unasked. The default does nothing.
    fn notify(&self, notice: WorkspaceNotice) {
        drop(notice);
    }
}

/// A step that a [`WorkspaceManager`] takes unasked, or a finding of its own. `Display` gives a sentence for the user.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum WorkspaceNotice {
    /// The workspace does not exist, so an empty one is being created.
    #[non_exhaustive]
    Creating {
        /// The workspace's name.
        workspace: String,
    },
    /// The detached sandbox that held the workspace has ended, so the workspace is being released.
    #[non_exhaustive]
    HolderEnded {
        /// The workspace's name.
        workspace: String,
        /// The sandbox that has ended.
        holder: SandboxId,
    },
    /// The folder that the workspace started from has changes that a refresh would bring in.
    #[non_exhaustive]
    HostMovedOn {
        /// The workspace's name.
        workspace: String,
        /// How many files a refresh would write or delete.
        files: usize,
    },
    /// The workspace was refreshed, as was asked while another process had it open.
    #[non_exhaustive]
    Refreshed {
        /// The workspace's name.
        workspace: String,
        /// Why the refresh failed, if it did. The workspace then opens as it was.
        failure: Option<String>,
    },
    /// A rollback has replaced files that no version has.
    #[non_exhaustive]
    KeptInSnapshot {
        /// The snapshot that has those files.
        snapshot: SnapshotId,
    },
}

impl fmt::Display for WorkspaceNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Creating { workspace } => write!(f, "starting a new workspace, `{workspace}`"),
            Self::HolderEnded { workspace, holder } => {
                write!(
                    f,
                    "{holder} has ended, so the workspace `{workspace}` is as it was last saved"
                )
            }
            Self::HostMovedOn { workspace, files } => write!(
                f,
                "the host has moved on, with changes to {}; `sandkit workspaces refresh {workspace}` brings them in",
                count(*files, "file")
            ),
            Self::Refreshed { workspace, failure } => match failure {
                None => write!(f, "refreshed the workspace `{workspace}`, as was asked earlier"),
                Some(cause) => write!(
                    f,
                    "the refresh of `{workspace}` that was asked for earlier failed: {cause}"
                ),
            },
            Self::KeptInSnapshot { snapshot } => {
                write!(
                    f,
                    "the rollback replaced files that no version has, but {}",
                    recovery_fix(snapshot)
                )
            }
        }
    }
}

/// Works on workspaces by name, whether or not a detached sandbox holds them.
///
/// Each call first releases the workspace if its holder has ended. After [`spawn`](Self::spawn), end an owned
/// sandbox with [`Checkout::finish`]. For a detached sandbox, call [`Workspaces::save_if_held`] after each change
/// and [`teardown_sandbox`](Self::teardown_sandbox) at the end.
///
/// ```no_run
/// use sandkit_core::{Backend, Command, Result, Sandbox, SandboxId, Spec};
/// use sandkit_workspace::{WorkspaceClient, WorkspaceManager, Workspaces};
///
/// struct Client(Backend);
///
/// impl WorkspaceClient for Client {
///     async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
///         self.0.connect(id).await
///     }
/// }
///
/// # async fn work(backend: Backend) -> Result<()> {
/// let manager = WorkspaceManager::new(Workspaces::from_env()?, Client(backend.clone()));
/// let checkout = manager.spawn("notes", None, &backend, Spec::new()).await?;
/// checkout.sandbox().exec(Command::shell("date >> visits")).await?;
/// checkout.finish().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct WorkspaceManager<C> {
    workspaces: Workspaces,
    client: C,
}

impl<C: WorkspaceClient> WorkspaceManager<C> {
    /// A manager of `workspaces`, which reaches their sandboxes and the user through `client`.
    pub fn new(workspaces: Workspaces, client: C) -> Self {
        Self { workspaces, client }
    }

    /// Starts a sandbox in the workspace `name`. A missing workspace is created from `seed`, or else empty.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the workspace started from another seed, `InUse` if another sandbox has the
    /// workspace, and the errors of [`Backend::spawn`].
    pub async fn spawn(&self, name: &str, seed: Option<Seed>, backend: &Backend, spec: Spec) -> Result<Checkout> {
        let workspace = match seed {
            Some(seed) => self.workspaces.open_or_create(name, seed).await?,
            None => self.open_or_create_empty(name).await?,
        };
        self.release_if_holder_ended(&workspace).await?;
        self.look_at_origin(&workspace).await;
        workspace.spawn(backend, spec).await
    }

    /// Makes a refresh that is still owed, or else tells the user if the host has newer files.
    async fn look_at_origin(&self, workspace: &Workspace) {
        let name = workspace.name().to_owned();
        if is_refresh_requested(workspace).await {
            let notice = match workspace.refresh().await {
                // The spawn is about to fail in the same way.
                Err(error) if error.kind() == ErrorKind::InUse => return,
                refreshed => WorkspaceNotice::Refreshed {
                    workspace: name,
                    failure: refreshed.err().map(|error| error.to_string()),
                },
            };
            let folder = workspace.folder().to_owned();
            tokio::task::spawn_blocking(move || refresh::forget_request(&folder))
                .await
                .ok();
            return self.client.notify(notice);
        }
        // The workspace works without its origin, which may be gone or unreadable.
        match workspace.locked(|locked| refresh::count_newer_files(locked)).await {
            Ok(0) => {}
            Ok(files) => self
                .client
                .notify(WorkspaceNotice::HostMovedOn { workspace: name, files }),
            Err(error) => tracing::debug!(error = ?error.message(), "cannot look for newer files on the host"),
        }
    }

    /// [Refreshes](Workspace::refresh) the workspace `name`, and the detached sandbox that holds it.
    ///
    /// If another process has the workspace open, this leaves a request and returns `None`. An MCP server then
    /// refreshes before its next tool call, and otherwise the next [`spawn`](Self::spawn) does.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such workspace, and `InvalidInput` if it started empty.
    pub async fn refresh(&self, name: &str) -> Result<Option<Refreshed>> {
        let workspace = self.open(name).await?;
        if let Some(checkout) = self.connect_to_holder(&workspace).await? {
            return checkout.refresh().await.map(Some);
        }
        match workspace.refresh().await {
            Err(error) if error.kind() == ErrorKind::InUse => {
                blocking(move || {
                    Seed::of_origin(&State::read(workspace.folder())?.origin, None)?;
                    refresh::request(workspace.folder()).map(|()| None)
                })
                .await
            }
            refreshed => refreshed.map(Some),
        }
    }

    /// Saves the workspace `name` from the detached sandbox that holds it, reading every file.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such workspace, and `InvalidInput` if no detached sandbox holds it.
    pub async fn save(&self, name: &str) -> Result<Saved> {
        let workspace = self.open(name).await?;
        let Some(checkout) = self.connect_to_holder(&workspace).await? else {
            return Err(invalid(format!("no detached sandbox has the workspace `{name}`"))
                .with_fix("`run` and `mcp` save by themselves"));
        };
        checkout.save().await
    }

    /// Gives the workspace `name`, and the detached sandbox that holds it, the files of an earlier version.
    ///
    /// Without a `version`, undoes the last change to a file that git does not ignore, and all that came later. If
    /// only ignored files have ever changed, undoes the last change. The holder's unsaved changes count too.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such workspace or version, and `InUse` if another process has the workspace open.
    pub async fn rollback(&self, name: &str, version: Option<&str>) -> Result<Version> {
        let workspace = self.open(name).await?;
        let checkout = self.connect_to_holder(&workspace).await?;
        let version = match version {
            Some(version) => version.to_owned(),
            None => {
                if let Some(checkout) = &checkout {
                    save_thoroughly(checkout).await?;
                }
                version_before_last_change(&workspace, Refreshes::Undo, |_| true)
                    .await?
                    .unwrap_or(0)
                    .to_string()
            }
        };
        let Some(checkout) = checkout else {
            return workspace.rollback(&version).await;
        };
        let saved = checkout.rollback(&version).await?;
        if let Some(snapshot) = saved.recovery_snapshot {
            self.client.notify(WorkspaceNotice::KeptInSnapshot { snapshot });
        }
        Ok(saved.version)
    }

    /// Deletes the workspace `name` with all its versions.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such workspace, and `InUse` if a running sandbox has it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        // A workspace that is too damaged to open can still be removed.
        self.open(name).await.ok();
        self.workspaces.remove(name).await
    }

    /// Tears down the detached sandbox `id`. If the sandbox holds a workspace, saves and releases the workspace
    /// first, and returns that save.
    ///
    /// # Errors
    ///
    /// `Gone` if the sandbox has ended already. `Other` if the save fails, in which case the sandbox is left
    /// running so that its changes are not lost.
    pub async fn teardown_sandbox(&self, id: &SandboxId) -> Result<Option<Saved>> {
        let Some(workspace) = self.workspaces.held_by(id).await? else {
            self.client.connect(id).await?.teardown().await?;
            return Ok(None);
        };
        self.release_if_holder_ended(&workspace).await?;
        let sandbox = self.client.connect(id).await?;
        if sandbox.info().await?.paused {
            sandbox.resume().await?;
        }
        let checkout = workspace.connect(&sandbox).await?;
        checkout.close().await.map(Some).map_err(|error| {
            let name = workspace.name();
            save_failed(&error).with_fix(format!(
                "mend that, or give its changes up with `sandkit workspaces release {name}`"
            ))
        })
    }

    async fn open(&self, name: &str) -> Result<Workspace> {
        let workspace = self.workspaces.open(name).await?;
        self.release_if_holder_ended(&workspace).await?;
        Ok(workspace)
    }

    async fn open_or_create_empty(&self, name: &str) -> Result<Workspace> {
        match self.workspaces.open(name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.client.notify(WorkspaceNotice::Creating {
                    workspace: name.to_owned(),
                });
                self.workspaces.open_or_create(name, Seed::empty()).await
            }
            opened => opened,
        }
    }

    /// A holder that is merely unreachable keeps the workspace, because it may have unsaved changes.
    async fn release_if_holder_ended(&self, workspace: &Workspace) -> Result<()> {
        let Some(holder) = workspace.holder().await? else {
            return Ok(());
        };
        let has_ended = self
            .client
            .connect(&holder)
            .await
            .is_err_and(|error| error.kind() == ErrorKind::Gone);
        if has_ended {
            self.client.notify(WorkspaceNotice::HolderEnded {
                workspace: workspace.name().to_owned(),
                holder: holder.clone(),
            });
            workspace.release(&holder).await?;
        }
        Ok(())
    }

    async fn connect_to_holder(&self, workspace: &Workspace) -> Result<Option<Checkout>> {
        let Some(holder) = workspace.holder().await? else {
            return Ok(None);
        };
        let sandbox = self.client.connect(&holder).await?;
        workspace.connect(&sandbox).await.map(Some)
    }
}
