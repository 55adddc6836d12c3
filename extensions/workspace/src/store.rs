//! The folder that holds every workspace.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, Result, Sandbox, SandboxId};
use sandkit_support::LogFailure;
use tempfile::TempDir;

use crate::errors::{holder_cannot_save, save_failed};
use crate::locks::{FileLock, LockedState};
use crate::markers::Marker;
use crate::node::Timestamp;
use crate::objects::{Objects, sync_folder};
use crate::state::{STATE_FILE, State};
use crate::version::validate_name;
use crate::{Saved, Seed, Workspace};

const FOLDER_IN_HOME: &str = "workspaces";
const TEMP_PREFIX: &str = ".scratch-";
/// A younger temporary folder may be in use although it is not locked, because its process is between two steps.
const MIN_ABANDONED_AGE: Duration = Duration::from_secs(60);

/// Creates, finds and removes workspaces.
#[derive(Debug, Clone)]
pub struct Workspaces {
    location: Location,
}

#[derive(Debug, Clone)]
enum Location {
    Home(Home),
    Folder(PathBuf),
}

impl Workspaces {
    /// The workspaces that the command line uses: under `SANDKIT_HOME`, or else the XDG state folder.
    pub fn from_env() -> Result<Self> {
        Home::from_env().map(|home| Self {
            location: Location::Home(home),
        })
    }

    /// The workspaces in `folder`, which is made when it is needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self {
            location: Location::Folder(std::path::absolute(&folder).unwrap_or(folder)),
        }
    }

    /// Creates a workspace from `seed`, atomically.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the name is taken, `InvalidInput` if it is malformed, `LimitExceeded` if the seed is too
    /// large, and `Unavailable` if the seed needs `git` and the host has none.
    pub async fn create(&self, name: &str, seed: Seed) -> Result<Workspace> {
        let folder = self.folder_of(name)?;
        let name_taken = Error::new(
            ErrorKind::AlreadyExists,
            format!("there is a workspace `{name}` already"),
        )
        .with_fix("open it, remove it, or pick another name");
        if self.open(name).await.is_ok() {
            return Err(name_taken);
        }
        let TemporaryWorkspace {
            folder: temporary,
            lock,
        } = self.create_temporary(seed).await?;
        blocking(move || {
            // Unlock before the rename, so that nobody finds the new workspace in use.
            drop(lock);
            fs::rename(&temporary, &folder).map_err(|cause| {
                if folder.exists() {
                    name_taken
                } else {
                    write_error(&folder)(cause)
                }
            })?;
            folder
                .parent()
                .map_or(Ok(()), sync_folder)
                .map_err(write_error(&folder))?;
            Ok(Workspace::new(folder))
        })
        .await
    }

    /// Opens the workspace `name`.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such workspace, and `InvalidData` if its state is damaged or from a newer sandkit.
    pub async fn open(&self, name: &str) -> Result<Workspace> {
        let folder = self.folder_of(name)?;
        blocking(move || State::read(&folder).map(|_| Workspace::new(folder))).await
    }

    /// Opens the workspace that was made from `seed`, or creates it. The seed's later changes come in only by a
    /// [refresh](Workspace::refresh).
    pub async fn open_or_create(&self, name: &str, seed: Seed) -> Result<Workspace> {
        match self.create(name, seed.clone()).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let folder = self.folder_of(name)?;
        let name = name.to_owned();
        blocking(move || {
            let state = State::read(&folder)?;
            if seed.history.is_some() && !state.has_history {
                let message = format!("the workspace `{name}` started without its git history");
                return Err(
                    Error::new(ErrorKind::AlreadyExists, message).with_fix("open it without, or pick another name")
                );
            }
            if !seed.matches_origin(&state.origin) {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("the workspace `{name}` started from something else"),
                )
                .with_fix("`sandkit workspaces` says from what; pick another name"));
            }
            Ok(Workspace::new(folder))
        })
        .await
    }

    /// Every workspace, by name.
    pub async fn list(&self) -> Result<Vec<Workspace>> {
        let workspaces = self.clone();
        blocking(move || {
            let folders = workspaces.folders()?.into_iter();
            let with_state = folders.filter(|folder| folder.join(STATE_FILE).exists());
            Ok(with_state.map(Workspace::new).collect())
        })
        .await
    }

    /// The workspace that the detached sandbox `id` has.
    ///
    /// # Errors
    ///
    /// `InvalidData` if the sandbox has a workspace whose state cannot be read.
    pub async fn held_by(&self, id: &SandboxId) -> Result<Option<Workspace>> {
        let workspaces = self.clone();
        let id = id.clone();
        blocking(move || {
            for folder in workspaces.folders()? {
                match State::read(&folder) {
                    Ok(state) if state.holder.as_ref() == Some(&id) => return Ok(Some(Workspace::new(folder))),
                    Err(cause) if Marker::Held.exists(&folder, &id) => {
                        return Err(holder_cannot_save(&id, Workspace::new(folder).name(), &cause));
                    }
                    _ => {}
                }
            }
            Ok(None)
        })
        .await
    }

    /// If the detached `sandbox` holds a workspace, [saves it quickly](crate::Checkout::save_quickly).
    ///
    /// # Errors
    ///
    /// `Other` if the save fails. The workspace is then as it was last saved.
    pub async fn save_if_held(&self, sandbox: &Sandbox) -> Result<Option<Saved>> {
        self.save_if_held_for(sandbox, None).await
    }

    /// Like [`save_if_held`](Self::save_if_held). A new version names `call`: see [`Version::call`](crate::Version::call).
    pub async fn save_if_held_after(&self, sandbox: &Sandbox, call: &str) -> Result<Option<Saved>> {
        self.save_if_held_for(sandbox, Some(call)).await
    }

    async fn save_if_held_for(&self, sandbox: &Sandbox, call: Option<&str>) -> Result<Option<Saved>> {
        let Some(workspace) = self.held_by(sandbox.id()).await? else {
            return Ok(None);
        };
        let saved = async {
            let checkout = workspace.connect(sandbox).await?;
            call.map(|call| checkout.for_call(call))
                .unwrap_or(checkout)
                .save_quickly()
                .await
        };
        saved.await.map(Some).map_err(|error| save_failed(&error))
    }

    /// Deletes a workspace with all its versions, unless it is [`InUse`](ErrorKind::InUse).
    pub async fn remove(&self, name: &str) -> Result<()> {
        let folder = self.folder_of(name)?;
        let workspaces = self.clone();
        blocking(move || {
            let _writer = Workspace::new(folder.clone()).lock_writer()?;
            match LockedState::acquire(&folder) {
                Ok(locked) => Workspace::new(folder.clone()).ensure_not_held(&locked.state)?,
                Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound) => {}
                Err(error) => return Err(error),
            }
            // Rename first, so that a crash cannot leave a half-deleted workspace under its name.
            let trash = temp_folder_in(&workspaces.ensure_root()?)?;
            fs::rename(&folder, trash.path().join("removed"))
                .and_then(|()| trash.close())
                .map_err(write_error(&folder))
        })
        .await
    }

    /// Creates a workspace with no name. Dropping it deletes it, and so does a later call if its process has died.
    pub(crate) async fn create_temporary(&self, seed: Seed) -> Result<TemporaryWorkspace> {
        let started = Instant::now();
        let workspaces = self.clone();
        let (temporary, staging) = blocking(move || {
            let root = workspaces.ensure_root()?;
            remove_abandoned_folders(&root);
            let folder = temp_folder_in(&root)?;
            let lock = FileLock::writer(folder.path())?;
            let staging = Objects::of(folder.path()).staging()?;
            Ok((TemporaryWorkspace { folder, lock }, staging))
        })
        .await?;
        let settled_before = Timestamp::settled();
        let has_history = seed.history.is_some();
        let (origin, tree) = seed.import(staging.clone(), temporary.folder.path()).await?;
        blocking(move || {
            let mut state = State::new(origin, staging.commit_tree(&tree)?);
            state.has_history = has_history;
            state.settled_before = settled_before;
            state.write(temporary.folder.path())?;
            tracing::debug!(
                files = tree.file_count(),
                size = %tree.size(),
                elapsed = ?started.elapsed(),
                "seeded a workspace"
            );
            Ok(temporary)
        })
        .await
    }

    fn folder_of(&self, name: &str) -> Result<PathBuf> {
        validate_name("a workspace", name).map(|()| self.path().join(name))
    }

    /// The folder of all workspaces, which is created if it is missing.
    fn ensure_root(&self) -> Result<PathBuf> {
        match &self.location {
            Location::Home(home) => home.state_folder(FOLDER_IN_HOME),
            Location::Folder(folder) => fs::create_dir_all(folder)
                .map(|()| folder.clone())
                .map_err(write_error(folder)),
        }
    }

    fn path(&self) -> PathBuf {
        match &self.location {
            Location::Home(home) => home.state_path(FOLDER_IN_HOME),
            Location::Folder(folder) => folder.clone(),
        }
    }

    fn folders(&self) -> Result<Vec<PathBuf>> {
        let root = self.path();
        if !root.is_dir() {
            return Ok(Vec::new());
        }
        let entries = root
            .read_dir()
            .map_err(|cause| Error::io(format_args!("cannot read {}", root.display()), cause))?;
        let mut folders: Vec<_> = entries
            .flatten()
            .filter(|entry| !is_temporary(entry))
            .map(|entry| entry.path())
            .collect();
        folders.sort();
        Ok(folders)
    }
}

pub(crate) struct TemporaryWorkspace {
    pub(crate) folder: TempDir,
    lock: Option<FileLock>,
}

fn temp_folder_in(root: &Path) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder.prefix(TEMP_PREFIX).tempdir_in(root).map_err(write_error(root))
}

fn is_temporary(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(TEMP_PREFIX.as_bytes())
}

/// Removes the temporary workspaces that dead processes left.
fn remove_abandoned_folders(root: &Path) {
    let is_old = |entry: &fs::DirEntry| {
        let age = entry
            .metadata()
            .and_then(|found| found.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > MIN_ABANDONED_AGE)
    };
    let Ok(entries) = root.read_dir() else {
        return;
    };
    for entry in entries.flatten().filter(is_temporary).filter(is_old) {
        if let Ok(Some(_lock)) = FileLock::writer(&entry.path()) {
            fs::remove_dir_all(entry.path()).log_failure("remove an abandoned temporary workspace");
        }
    }
}

fn write_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot write {}", path.display()), cause)
}
