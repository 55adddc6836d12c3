//! File contents and trees, each stored once under its SHA-256.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempDir};

use super::corrupt;
use super::tree::{MAX_BYTES, Node, Tree, too_large};

const CHUNK: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Digest([u8; 32]);

impl Digest {
    pub(super) fn of(content: impl Read) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let hash = |chunk: &[u8]| {
            hasher.update(chunk);
            Ok(())
        };
        for_each_chunk(content, |cause| cause, hash)?;
        Ok(Self(hasher.finalize().into()))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        hex::encode(digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

pub(super) fn for_each_chunk<E>(
    mut source: impl Read,
    unreadable: impl Fn(io::Error) -> E,
    mut take: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut chunk = Vec::new();
    while source
        .by_ref()
        .take(CHUNK as u64)
        .read_to_end(&mut chunk)
        .map_err(&unreadable)?
        > 0
    {
        take(&chunk)?;
        chunk.clear();
    }
    Ok(())
}

/// A file in this folder is always whole. Every call blocks.
#[derive(Debug, Clone)]
pub(super) struct Objects {
    folder: PathBuf,
}

impl Objects {
    pub(super) fn of(workspace: &Path) -> Self {
        Self {
            folder: workspace.join("objects"),
        }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(String::from(digest))
    }

    /// Passes on an object's content, and fails at the end if that was not what was stored.
    pub(super) fn stream(&self, digest: Digest, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (path, mut hasher) = (self.path(digest), Sha256::new());
        let unreadable = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => corrupt(format_args!("{} is missing", path.display())),
            _ => Error::io(format_args!("cannot read {}", path.display()), cause),
        };
        for_each_chunk(File::open(&path).map_err(unreadable)?, unreadable, |chunk| {
            hasher.update(chunk);
            take(chunk)
        })?;
        if Digest(hasher.finalize().into()) != digest {
            return Err(corrupt(format_args!("{} does not match its checksum", path.display())));
        }
        Ok(())
    }

    pub(super) fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.stream(digest, |chunk| {
            content.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(content)
    }

    pub(super) fn tree(&self, digest: Digest) -> Result<Tree> {
        Tree::decode(&self.read(digest)?)
    }

    /// Only for the holder of the state's lock: it clears what a crashed one left.
    pub(super) fn intake(&self) -> Result<Arc<Intake>> {
        let incoming = self.folder.with_file_name("incoming");
        fs::remove_dir_all(&incoming).ok();
        let made = [&incoming, &self.folder]
            .into_iter()
            .try_for_each(|folder| match fs::create_dir(folder) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                made => made,
            });
        let staging = made
            .and_then(|()| tempfile::tempdir_in(incoming))
            .map_err(self.unwritable())?;
        Ok(Arc::new(Intake {
            objects: self.clone(),
            staging,
            staged_bytes: AtomicU64::new(0),
        }))
    }

    /// Deletes all that `trees` do not need.
    pub(super) fn keep_only(&self, trees: HashSet<Digest>) -> Result<()> {
        let mut needed = trees.clone();
        for tree in trees {
            needed.extend(self.tree(tree)?.iter().filter_map(|(_, node)| match node {
                Node::File { sha256, .. } => Some(*sha256),
                _ => None,
            }));
        }
        for entry in self.folder.read_dir().map_err(self.unwritable())? {
            let entry = entry.map_err(self.unwritable())?;
            let digest = Digest::try_from(entry.file_name().to_string_lossy().into_owned());
            if digest.is_ok_and(|digest| !needed.contains(&digest)) {
                fs::remove_file(entry.path()).map_err(self.unwritable())?;
            }
        }
        Ok(())
    }

    /// Never of a kind that could pass for a guest's file that has gone.
    fn unwritable(&self) -> impl Fn(io::Error) -> Error + '_ {
        |cause| {
            let cause = if cause.kind() == io::ErrorKind::StorageFull {
                cause
            } else {
                io::Error::other(cause)
            };
            Error::io(format_args!("cannot write in {}", self.folder.display()), cause)
        }
    }
}

/// The new objects of one save. They join the others only once they are on the disk.
pub(super) struct Intake {
    objects: Objects,
    staging: TempDir,
    staged_bytes: AtomicU64,
}

impl Intake {
    pub(super) fn begin(self: &Arc<Self>) -> Incoming {
        Incoming {
            intake: Arc::clone(self),
            hasher: Sha256::new(),
            size: 0,
            unhashed: Vec::new(),
            spilled: None,
        }
    }

    /// Stores `tree` with all that came in. Returns its digest and how many bytes are new. Blocks.
    pub(super) fn commit(self: &Arc<Self>, tree: &Tree) -> Result<(Digest, u64)> {
        let mut listing = self.begin();
        listing.unhashed = tree.encode()?;
        let (digest, _) = listing.finish()?;
        let publish = || {
            let staged = self
                .staging
                .path()
                .read_dir()?
                .map(|entry| entry.map(|entry| entry.path()));
            let staged = staged.collect::<io::Result<Vec<_>>>()?;
            flush(&staged)?;
            for path in &staged {
                fs::rename(path, self.objects.folder.join(path.file_name().unwrap_or_default()))?;
            }
            if staged.is_empty() {
                Ok(())
            } else {
                flush_folder(&self.objects.folder)
            }
        };
        publish().map_err(self.objects.unwritable())?;
        Ok((digest, self.staged_bytes.load(Ordering::Relaxed)))
    }
}

fn flush(files: &[PathBuf]) -> io::Result<()> {
    // One flush of the whole file system then costs less than one for each file.
    #[cfg(target_os = "linux")]
    if files.len() > 64 {
        return Ok(rustix::fs::syncfs(File::open(&files[0])?)?);
    }
    files
        .iter()
        .try_for_each(|path| File::options().write(true).open(path)?.sync_data())
}

/// Makes the renames in `folder` last through a power cut.
pub(super) fn flush_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(folder)?.sync_all()
    } else {
        Ok(())
    }
}

/// One object on its way in. A small one that is stored already never touches the disk.
pub(super) struct Incoming {
    intake: Arc<Intake>,
    hasher: Sha256,
    size: u64,
    unhashed: Vec<u8>,
    spilled: Option<NamedTempFile>,
}

impl Incoming {
    /// Blocks.
    pub(super) fn write(&mut self, data: &[u8]) -> Result<()> {
        self.unhashed.extend_from_slice(data);
        if self.unhashed.len() < CHUNK {
            return Ok(());
        }
        self.hash();
        self.spill()
    }

    pub(super) async fn written(mut self, data: sandkit_core::Bytes) -> Result<Self> {
        if self.unhashed.len() + data.len() < CHUNK {
            return self.write(&data).map(|()| self);
        }
        blocking(move || self.write(&data).map(|()| self)).await
    }

    fn hash(&mut self) {
        self.hasher.update(&self.unhashed);
        self.size += self.unhashed.len() as u64;
    }

    fn spill(&mut self) -> Result<()> {
        let Intake {
            objects,
            staging,
            staged_bytes,
        } = &*self.intake;
        let length = self.unhashed.len() as u64;
        if staged_bytes.fetch_add(length, Ordering::Relaxed) + length > MAX_BYTES.as_u64() {
            return Err(too_large());
        }
        let file = self.spilled.take().map_or_else(|| NamedTempFile::new_in(staging), Ok);
        let file = self.spilled.insert(file.map_err(objects.unwritable())?);
        file.write_all(&std::mem::take(&mut self.unhashed))
            .map_err(objects.unwritable())
    }

    /// Its digest and size. Blocks.
    pub(super) fn finish(mut self) -> Result<(Digest, u64)> {
        self.hash();
        let digest = Digest(std::mem::take(&mut self.hasher).finalize().into());
        let staged = self.intake.staging.path().join(String::from(digest));
        if self.intake.objects.path(digest).exists() || staged.exists() {
            self.intake
                .staged_bytes
                .fetch_sub(self.size - self.unhashed.len() as u64, Ordering::Relaxed);
        } else {
            self.spill()?;
            let kept = self.spilled.take().map(|file| file.persist(staged)).transpose();
            kept.map_err(|failure| self.intake.objects.unwritable()(failure.error))?;
        }
        Ok((digest, self.size))
    }

    pub(super) async fn finished(self) -> Result<(Digest, u64)> {
        blocking(move || self.finish()).await
    }
}
