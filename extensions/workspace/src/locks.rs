//! A workspace's two file locks: `writer.lock`, held while a process has the workspace in a sandbox, and
//! `state.lock`, held during each change to the state.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandkit_core::{ErrorKind, Result};
use sandkit_support::LogFailure;

use crate::markers::Marker;
use crate::objects::{Digest, Objects};
use crate::state::{State, open_error};
use crate::tree::Tree;

pub(crate) const WRITER_LOCK_FILE: &str = "writer.lock";

/// An advisory file lock, which the kernel releases when the process dies.
#[derive(Debug)]
pub(crate) struct FileLock(File);

impl FileLock {
    fn open(folder: &Path, name: &str) -> Result<File> {
        File::options()
            .append(true)
            .read(true)
            .create(true)
            .open(folder.join(name))
            .map_err(open_error(folder))
    }

    /// Takes the writer lock, or returns `None` if another checkout holds it. Blocks.
    pub(crate) fn writer(folder: &Path) -> Result<Option<Self>> {
        let file = Self::open(folder, WRITER_LOCK_FILE)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(open_error(folder)(cause)),
        }
    }
}

/// Unlocks explicitly: a forked child shares the file description until its exec, so closing is not enough.
impl Drop for FileLock {
    fn drop(&mut self) {
        self.0.unlock().log_failure("unlock the workspace");
    }
}

/// A workspace's state, with the lock that keeps other processes from changing it. Every method blocks.
pub(crate) struct LockedState {
    pub(crate) state: State,
    pub(crate) objects: Objects,
    pub(crate) folder: PathBuf,
    pinned: Vec<Digest>,
    lock: Arc<FileLock>,
}

impl LockedState {
    /// Waits for the state lock, and reads the state.
    pub(crate) fn acquire(folder: &Path) -> Result<Self> {
        let file = FileLock::open(folder, "state.lock")?;
        file.lock().map_err(open_error(folder))?;
        let lock = FileLock(file);
        let state = State::read(folder)?;
        Ok(Self {
            state,
            objects: Objects::of(folder),
            folder: folder.to_owned(),
            pinned: Vec::new(),
            lock: Arc::new(lock),
        })
    }

    /// Keeps the state locked for a blocking step, which goes on if its caller is cancelled.
    pub(crate) fn share_lock(&self) -> Arc<FileLock> {
        Arc::clone(&self.lock)
    }

    pub(crate) fn latest_tree(&self) -> Result<Tree> {
        self.objects.tree(self.state.latest().tree)
    }

    /// Keeps a tree's files while this lock is held, even if its version is pruned.
    pub(crate) fn pin(&mut self, tree: Digest) {
        self.pinned.push(tree);
    }

    /// Frees the workspace from its holder, even on a full disk, where removing that sandbox may be the way to space.
    pub(crate) fn release(&mut self) -> Result<()> {
        let Some(holder) = self.state.holder.take() else {
            return Ok(());
        };
        match self.commit() {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                Marker::Released.create(&self.folder, &holder).map_err(|_| error)
            }
            committed => committed,
        }
    }

    /// Writes `state` durably, and only then deletes the objects that no version needs any more.
    pub(crate) fn commit(&mut self) -> Result<()> {
        let should_collect_garbage = self.state.prepare_to_commit();
        self.state.write(&self.folder)?;
        if should_collect_garbage {
            let mut live_trees = self.state.trees();
            live_trees.extend(&self.pinned);
            // The save is complete even if this fails, and the next garbage collection tries again.
            self.objects
                .collect_garbage(live_trees)
                .log_failure("delete the workspace's unused objects");
        }
        Ok(())
    }
}
