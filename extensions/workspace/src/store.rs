//! The folder that holds every workspace.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use tempfile::TempDir;

use super::objects::{Objects, flush_folder};
use super::state::{FILE, FileLock, Locked, State};
use super::tree::Time;
use super::{Seed, Workspace, validate_name};

const IN_HOME: &str = "workspaces";
const SCRATCH: &str = ".scratch-";

/// Creates, finds and removes workspaces.
#[derive(Debug, Clone)]
pub struct Workspaces {
    place: Place,
}

#[derive(Debug, Clone)]
enum Place {
    Home(Home),
    Folder(PathBuf),
}

impl Workspaces {
    /// Those that the command line uses: under `SANDKIT_HOME`, or else the XDG state folder.
    pub fn from_env() -> Result<Self> {
        Home::from_env().map(|home| Self {
            place: Place::Home(home),
        })
    }

    /// Those in `folder`, which is made when it is needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self {
            place: Place::Folder(std::path::absolute(&folder).unwrap_or(folder)),
        }
    }

    /// Makes a workspace whole, or not at all. A name that is taken is [`AlreadyExists`](ErrorKind::AlreadyExists).
    pub async fn create(&self, name: &str, seed: Seed) -> Result<Workspace> {
        let folder = self.folder_of(name)?;
        let taken = Error::new(
            ErrorKind::AlreadyExists,
            format!("there is a workspace `{name}` already"),
        )
        .with_fix("open it, remove it, or pick another name");
        if self.open(name).await.is_ok() {
            return Err(taken);
        }
        let Scratch { folder: scratch, lock } = self.scratch(seed).await?;
        blocking(move || {
            // Unlocked before it has its name, so that nobody finds it in use.
            drop(lock);
            fs::rename(&scratch, &folder).map_err(|cause| {
                if folder.exists() {
                    taken
                } else {
                    unwritable(&folder)(cause)
                }
            })?;
            folder
                .parent()
                .map_or(Ok(()), flush_folder)
                .map_err(unwritable(&folder))?;
            Ok(Workspace::new(folder))
        })
        .await
    }

    /// One that does not exist is [`NotFound`](ErrorKind::NotFound).
    pub async fn open(&self, name: &str) -> Result<Workspace> {
        let folder = self.folder_of(name)?;
        blocking(move || State::read(&folder).map(|_| Workspace::new(folder))).await
    }

    /// Opens the workspace that was made from `seed`, or creates it. The seed's later changes are not taken in.
    pub async fn open_or_create(&self, name: &str, seed: Seed) -> Result<Workspace> {
        match self.create(name, seed.clone()).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let (folder, name) = (self.folder_of(name)?, name.to_owned());
        blocking(move || {
            if !seed.led_to(&State::read(&folder)?.origin) {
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
        let this = self.clone();
        blocking(move || Ok(this.folders()?.into_iter().map(Workspace::new).collect())).await
    }

    /// The workspace that the detached sandbox `id` has.
    pub async fn held_by(&self, id: &SandboxId) -> Result<Option<Workspace>> {
        let (this, id) = (self.clone(), Some(id.clone()));
        let is_held = move |folder: &PathBuf| State::read(folder).is_ok_and(|state| state.holder == id);
        blocking(move || Ok(this.folders()?.into_iter().find(is_held).map(Workspace::new))).await
    }

    /// Deletes a workspace with all its versions, unless it is [`InUse`](ErrorKind::InUse).
    pub async fn remove(&self, name: &str) -> Result<()> {
        let (folder, this) = (self.folder_of(name)?, self.clone());
        blocking(move || {
            let _writer = Workspace::new(folder.clone()).lock_writer()?;
            match Locked::acquire(&folder) {
                Ok(locked) => Workspace::new(folder.clone()).refuse_holder(&locked.state)?,
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => return Err(error),
            }
            // Moved first, so that a crash leaves no half of it under its name.
            let bin = scratch_in(&this.root()?)?;
            fs::rename(&folder, bin.path().join("removed"))
                .and_then(|()| bin.close())
                .map_err(unwritable(&folder))
        })
        .await
    }

    /// A workspace with no name, which goes when it is dropped, or is swept if its process dies.
    pub(super) async fn scratch(&self, seed: Seed) -> Result<Scratch> {
        let this = self.clone();
        let (scratch, intake) = blocking(move || {
            let root = this.root()?;
            sweep(&root);
            let folder = scratch_in(&root)?;
            let (lock, intake) = (FileLock::writer(folder.path())?, Objects::of(folder.path()).intake()?);
            Ok((Scratch { folder, lock }, intake))
        })
        .await?;
        let settled_before = Time::settled();
        let (origin, tree) = seed.import(intake.clone(), scratch.folder.path()).await?;
        blocking(move || {
            let mut state = State::new(origin, intake.commit(&tree)?);
            state.settled_before = settled_before;
            state.write(scratch.folder.path()).map(|()| scratch)
        })
        .await
    }

    fn folder_of(&self, name: &str) -> Result<PathBuf> {
        validate_name("a workspace", name).map(|()| self.path().join(name))
    }

    /// Makes the folder, if need be.
    fn root(&self) -> Result<PathBuf> {
        match &self.place {
            Place::Home(home) => home.state_folder(IN_HOME),
            Place::Folder(folder) => fs::create_dir_all(folder)
                .map(|()| folder.clone())
                .map_err(unwritable(folder)),
        }
    }

    fn path(&self) -> PathBuf {
        match &self.place {
            Place::Home(home) => home.state_path(IN_HOME),
            Place::Folder(folder) => folder.clone(),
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
            .filter(|entry| !is_scratch(entry))
            .map(|entry| entry.path())
            .filter(|folder| folder.join(FILE).exists())
            .collect();
        folders.sort();
        Ok(folders)
    }
}

pub(super) struct Scratch {
    pub(super) folder: TempDir,
    lock: Option<FileLock>,
}

fn scratch_in(root: &Path) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder.prefix(SCRATCH).tempdir_in(root).map_err(unwritable(root))
}

fn is_scratch(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(SCRATCH.as_bytes())
}

/// Removes what dead processes left. A fresh one may be between two steps, with no lock.
fn sweep(root: &Path) {
    let is_old = |entry: &fs::DirEntry| {
        let age = entry
            .metadata()
            .and_then(|found| found.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > Duration::from_secs(60))
    };
    for entry in root
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_scratch)
        .filter(is_old)
    {
        if let Ok(Some(_unowned)) = FileLock::writer(&entry.path()) {
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot write {}", path.display()), cause)
}
