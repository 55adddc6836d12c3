//! The snapshots of every launched backend. Each is there whole or not at all.
//!
//! ```text
//! snapshots-v1/ID/snapshot.json   what it is
//!              ID/layer.tar       the file changes
//!              ID/memory/         the runtime's own files, and the agent that was running
//! ```
//!
//! Until `snapshot.json` exists, and for as long as a fork's own snapshot does, its maker holds a
//! lock on the folder. One that can be locked then is garbage.

mod diff;
mod draft;
mod restoring;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

pub(crate) use diff::{Index, compare};
pub use restoring::{Restoring, SavedMemory};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Result, SnapshotId, SnapshotInfo, SnapshotKind};
use sandkit_protocol::layer::format::Member;
use sandkit_protocol::plan::Transport;
use serde::{Deserialize, Serialize};

use crate::MemoryTerms;
use crate::record::Facts;

const VERSION: u32 = 1;
const DESCRIPTION: &str = "snapshot.json";
const LAYER: &str = "layer.tar";
const MEMORY: &str = "memory";

#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
    source: Facts,
    source_expires_at: SystemTime,
    created_at: SystemTime,
    temporary: bool,
    layer_size: u64,
    left_out: Vec<GuestPath>,
    memory: Option<Memory>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Memory {
    #[serde(flatten)]
    terms: MemoryTerms,
    transport: Transport,
    /// Each file's name and size.
    files: Vec<(String, u64)>,
    /// What they take on disk.
    room: u64,
}

impl Description {
    fn info(&self, id: SnapshotId) -> SnapshotInfo {
        let kind = if self.memory.is_some() {
            SnapshotKind::Memory
        } else {
            SnapshotKind::Files
        };
        let mut info = SnapshotInfo::new(id, kind, self.source.info(self.source_expires_at, false));
        let memory = self.memory.as_ref().map_or(0, |memory| memory.room);
        (info.created_at, info.size, info.left_out) = (
            self.created_at,
            ByteSize::bytes(self.layer_size + memory),
            self.left_out.clone(),
        );
        info
    }
}

/// The snapshots in one home.
#[derive(Debug, Clone)]
pub struct Snapshots {
    home: Home,
    /// The locks on this process's temporary ones.
    held: Arc<Mutex<HashMap<SnapshotId, File>>>,
}

impl Snapshots {
    /// Those in `home`. Nothing is made yet.
    pub fn new(home: Home) -> Self {
        Self {
            home,
            held: Arc::default(),
        }
    }

    fn folder(&self) -> Result<PathBuf> {
        self.home.state_folder("snapshots-v1")
    }

    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        let snapshots = self.clone();
        blocking(move || work(&snapshots)).await
    }

    fn ids(&self) -> Result<Vec<SnapshotId>> {
        let folder = self.folder()?;
        let entries = folder.read_dir().map_err(failed_in(&folder))?;
        Ok(entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect())
    }

    fn describe(&self, id: &SnapshotId) -> Result<(Description, PathBuf)> {
        #[derive(Deserialize)]
        struct Label {
            version: u64,
        }

        let folder = self.folder()?.join(id.as_str());
        let json = fs::read(folder.join(DESCRIPTION)).map_err(unreadable(id))?;
        if let Ok(Label { version }) = serde_json::from_slice(&json)
            && version > VERSION.into()
        {
            let message =
                format!("the snapshot {id} is of a newer version, {version}, and this sandkit reads up to {VERSION}");
            return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
        }
        Ok((
            serde_json::from_slice(&json).map_err(|cause| damaged(id, cause))?,
            folder,
        ))
    }

    /// Describes one, of whichever backend.
    pub async fn find(&self, id: SnapshotId) -> Result<SnapshotInfo> {
        self.with(|snapshots| Ok(snapshots.describe(&id)?.0.info(id))).await
    }

    fn readable(&self) -> Result<Vec<(SnapshotId, Description)>> {
        let read = |id: SnapshotId| match self.describe(&id) {
            // One that is damaged must not hide the others. Using it says what is wrong.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => None,
            described => Some(described.map(|(description, _)| (id, description))),
        };
        self.ids()?.into_iter().filter_map(read).collect()
    }

    /// Those that `backend` took.
    pub async fn list(&self, backend: &'static str) -> Result<Vec<SnapshotInfo>> {
        let all = self.with(Self::readable).await?.into_iter();
        Ok(all
            .filter(|(id, found)| id.backend() == backend && !found.temporary)
            .map(|(id, found)| found.info(id))
            .collect())
    }

    /// The ids of the images that they rest on.
    pub async fn images(&self) -> Result<Vec<String>> {
        Ok(self
            .with(Self::readable)
            .await?
            .into_iter()
            .map(|(id, found)| found.info(id).source.image_id)
            .collect())
    }

    /// Deletes one, even a damaged one.
    pub async fn delete(&self, id: SnapshotId) -> Result<()> {
        self.with(move |snapshots| {
            let folder = snapshots.folder()?.join(id.as_str());
            let _lock = snapshots
                .held
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .remove(&id);
            // First, so that what an interruption leaves is garbage.
            fs::remove_file(folder.join(DESCRIPTION)).map_err(unreadable(&id))?;
            remove(&folder).map_err(failed_in(&folder))
        })
        .await
    }

    /// Removes what dead processes were making or using.
    pub async fn gc(&self) -> Result<()> {
        self.with(|snapshots| {
            let parent = snapshots.folder()?;
            for id in snapshots.ids()? {
                let is_garbage = || match snapshots.describe(&id) {
                    Ok((found, _)) => found.temporary,
                    Err(error) => error.kind() == ErrorKind::NotFound,
                };
                let sweep = |folder: &Path| {
                    // Once this has been held, its maker is not between making the folder and locking it.
                    File::open(&parent)?.lock()?;
                    let Ok(lock) = File::open(folder) else { return Ok(()) };
                    if lock.try_lock().is_ok() && is_garbage() {
                        remove(folder)
                    } else {
                        Ok(())
                    }
                };
                if is_garbage() {
                    sweep(&parent.join(id.as_str())).map_err(failed_in(&parent))?;
                }
            }
            Ok(())
        })
        .await
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|cause| {
        if cause.kind() == io::ErrorKind::NotFound {
            Ok(())
        } else {
            Err(cause)
        }
    })
}

fn failed_in(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot use {}", folder.display()), cause)
}

fn unreadable(id: &SnapshotId) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}"))
            .with_fix("`sandkit snapshots` lists them"),
        _ => Error::io(format_args!("cannot read the snapshot {id}"), cause),
    }
}

fn damaged(id: &SnapshotId, reason: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidData,
        format!("the snapshot {id} is damaged: {reason}"),
    )
    .with_fix(format!("delete it: sandkit snapshots rm {id}"))
}

/// Visits each member of a layer that may be hostile, with its content.
fn read_layer(layer: impl Read, mut visit: impl FnMut(Member, &mut dyn Read) -> io::Result<()>) -> io::Result<()> {
    /// The tar reader holds names and attributes in memory, however long they claim to be.
    const MAX_DESCRIPTION: u64 = 4 << 20;
    struct Rationed<'a, R>(R, &'a std::cell::Cell<u64>);
    impl<R: Read> Read for Rationed<'_, R> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = self.0.read(buffer)?;
            let left = self
                .1
                .get()
                .checked_sub(length as u64)
                .ok_or_else(|| io::Error::other("an entry's description is too long"))?;
            self.1.set(left);
            Ok(length)
        }
    }

    let ration = std::cell::Cell::new(MAX_DESCRIPTION);
    let mut archive = tar::Archive::new(Rationed(io::BufReader::with_capacity(1 << 18, layer), &ration));
    for entry in archive.entries()? {
        let mut entry = entry?;
        ration.set(entry.size().saturating_add(MAX_DESCRIPTION));
        visit(Member::read(&mut entry)?, &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        ration.set(MAX_DESCRIPTION);
    }
    Ok(())
}
