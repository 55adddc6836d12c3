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

use crate::errors::corrupt;
use crate::tree::{MAX_BYTES, too_large};

const CHUNK_SIZE: usize = 1 << 20;
/// More than a version may hold, since a scan brings up to 1 GiB of files before it is known which of them fit.
pub(crate) const MAX_STAGED_BYTES: u64 = MAX_BYTES.as_u64() + (1 << 30);
/// For more files than this, one `syncfs` costs less than an `fdatasync` for each.
#[cfg(target_os = "linux")]
const MAX_SINGLE_SYNCS: usize = 64;

/// A file's content in the object store.
#[derive(Clone, Copy)]
pub(crate) struct StoredObject {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Digest([u8; 32]);

impl Digest {
    pub(crate) fn of(content: impl Read) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let hash_buffer = |chunk: &[u8]| {
            hasher.update(chunk);
            Ok(())
        };
        for_each_chunk(content, |cause| cause, hash_buffer)?;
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

pub(crate) fn for_each_chunk<E>(
    mut source: impl Read,
    read_error: impl Fn(io::Error) -> E,
    mut consume: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut chunk = Vec::new();
    loop {
        let length = source
            .by_ref()
            .take(CHUNK_SIZE as u64)
            .read_to_end(&mut chunk)
            .map_err(&read_error)?;
        if length == 0 {
            break;
        }
        consume(&chunk)?;
        chunk.clear();
    }
    Ok(())
}

/// A workspace's object store. Objects arrive by rename, so none is ever partly written. Every method blocks.
#[derive(Debug, Clone)]
pub(crate) struct Objects {
    folder: PathBuf,
}

impl Objects {
    pub(crate) fn of(workspace: &Path) -> Self {
        Self {
            folder: workspace.join("objects"),
        }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(String::from(digest))
    }

    /// Passes an object's content to `consume`, and fails at the end if the content does not match `digest`.
    pub(crate) fn stream(&self, digest: Digest, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let path = self.path(digest);
        let mut hasher = Sha256::new();
        let read_error = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => corrupt(format_args!("{} is missing", path.display())),
            _ => Error::io(format_args!("cannot read {}", path.display()), cause),
        };
        for_each_chunk(File::open(&path).map_err(read_error)?, read_error, |chunk| {
            hasher.update(chunk);
            consume(chunk)
        })?;
        if Digest(hasher.finalize().into()) != digest {
            return Err(corrupt(format_args!("{} does not match its checksum", path.display())));
        }
        Ok(())
    }

    /// Whether the store has the object, undamaged.
    fn has_intact(&self, digest: Digest) -> bool {
        File::open(self.path(digest))
            .and_then(Digest::of)
            .is_ok_and(|found| found == digest)
    }

    pub(crate) fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.stream(digest, |chunk| {
            content.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(content)
    }

    /// Opens a staging area. The caller must hold the state lock, because this deletes any earlier staging area,
    /// such as one left by a crash.
    pub(crate) fn staging(&self) -> Result<Arc<Staging>> {
        let incoming = self.folder.with_file_name("incoming");
        // The folder may not exist, and leftovers do no harm, since each staging area is a fresh folder inside it.
        fs::remove_dir_all(&incoming).ok();
        let made = [&incoming, &self.folder]
            .into_iter()
            .try_for_each(|folder| match fs::create_dir(folder) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                made => made,
            });
        let temp_folder = made
            .and_then(|()| tempfile::tempdir_in(incoming))
            .map_err(self.write_error())?;
        Ok(Arc::new(Staging {
            objects: self.clone(),
            temp_folder,
            staged_bytes: AtomicU64::new(0),
        }))
    }

    /// Deletes every object except `trees` and their files.
    pub(crate) fn collect_garbage(&self, trees: HashSet<Digest>) -> Result<()> {
        let needed = self.needed_by(trees)?;
        for entry in self.folder.read_dir().map_err(self.write_error())? {
            let entry = entry.map_err(self.write_error())?;
            let digest = Digest::try_from(entry.file_name().to_string_lossy().into_owned());
            if digest.is_ok_and(|digest| !needed.contains(&digest)) {
                fs::remove_file(entry.path()).map_err(self.write_error())?;
            }
        }
        Ok(())
    }

    /// Hides every `io::ErrorKind` but `StorageFull`, so that a capture cannot mistake a failure of the store for
    /// a guest's file that has vanished.
    fn write_error(&self) -> impl Fn(io::Error) -> Error + '_ {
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

/// The new objects of one save. They move into the store only after they are synced to disk.
pub(crate) struct Staging {
    objects: Objects,
    temp_folder: TempDir,
    staged_bytes: AtomicU64,
}

impl Staging {
    pub(crate) fn writer(self: &Arc<Self>) -> ObjectWriter {
        ObjectWriter {
            staging: Arc::clone(self),
            hasher: Sha256::new(),
            size: 0,
            buffer: Vec::new(),
            temp_file: None,
            max_staged_bytes: MAX_STAGED_BYTES,
        }
    }

    /// A writer that the limit on files' contents does not stop.
    pub(crate) fn tree_writer(self: &Arc<Self>) -> ObjectWriter {
        ObjectWriter {
            max_staged_bytes: u64::MAX,
            ..self.writer()
        }
    }

    /// A path for a clone. If the caller does not remove it, the next staging area does.
    pub(crate) fn scratch_folder(&self, name: &str) -> PathBuf {
        self.temp_folder.path().with_file_name(name)
    }

    /// Discards every staged object. Blocks.
    pub(crate) fn clear(&self) -> Result<()> {
        self.staged_bytes.store(0, Ordering::Relaxed);
        fs::remove_dir_all(&self.temp_folder)
            .and_then(|()| fs::create_dir(&self.temp_folder))
            .map_err(self.objects.write_error())
    }

    /// Moves every staged object into the store, and returns their size. Blocks.
    pub(crate) fn publish(&self) -> Result<u64> {
        let publish = || {
            let staged = self.temp_folder.path();
            if sync_files_in(staged)? == 0 {
                return Ok(());
            }
            // Some file systems skip entries when a folder changes while it is read.
            while staged.read_dir()?.next().is_some() {
                for entry in staged.read_dir()? {
                    let entry = entry?;
                    fs::rename(entry.path(), self.objects.folder.join(entry.file_name()))?;
                }
            }
            sync_folder(&self.objects.folder)
        };
        publish().map_err(self.objects.write_error())?;
        Ok(self.staged_bytes.swap(0, Ordering::Relaxed))
    }
}

/// Returns how many files `folder` has.
fn sync_files_in(folder: &Path) -> io::Result<usize> {
    let count = folder.read_dir()?.count();
    #[cfg(target_os = "linux")]
    if count > MAX_SINGLE_SYNCS {
        rustix::fs::syncfs(File::open(folder)?)?;
        return Ok(count);
    }
    for entry in folder.read_dir()? {
        File::options().write(true).open(entry?.path())?.sync_data()?;
    }
    Ok(count)
}

/// Makes the renames in `folder` last through a power cut.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(folder)?.sync_all()
    } else {
        Ok(())
    }
}

/// Writes one object to the staging area. An object under `CHUNK_SIZE` that is stored already is not written.
pub(crate) struct ObjectWriter {
    staging: Arc<Staging>,
    hasher: Sha256,
    size: u64,
    buffer: Vec<u8>,
    temp_file: Option<NamedTempFile>,
    max_staged_bytes: u64,
}

impl ObjectWriter {
    /// Appends `data`. Blocks once a whole chunk is buffered.
    pub(crate) fn write(&mut self, data: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(data);
        if self.buffer.len() < CHUNK_SIZE {
            return Ok(());
        }
        self.hash_buffer();
        self.flush_buffer()
    }

    pub(crate) async fn write_async(mut self, data: sandkit_core::Bytes) -> Result<Self> {
        if self.buffer.len() + data.len() < CHUNK_SIZE {
            return self.write(&data).map(|()| self);
        }
        blocking(move || self.write(&data).map(|()| self)).await
    }

    fn hash_buffer(&mut self) {
        self.hasher.update(&self.buffer);
        self.size += self.buffer.len() as u64;
    }

    fn flush_buffer(&mut self) -> Result<()> {
        let Staging {
            objects,
            temp_folder,
            staged_bytes,
        } = &*self.staging;
        let length = self.buffer.len() as u64;
        if staged_bytes.fetch_add(length, Ordering::Relaxed) + length > self.max_staged_bytes {
            return Err(too_large());
        }
        let file = self
            .temp_file
            .take()
            .map_or_else(|| NamedTempFile::new_in(temp_folder), Ok);
        let file = self.temp_file.insert(file.map_err(objects.write_error())?);
        file.write_all(&std::mem::take(&mut self.buffer))
            .map_err(objects.write_error())
    }

    /// Stages the object, unless the store or the staging area has it already. A damaged copy in the store is so
    /// replaced. Blocks.
    pub(crate) fn finish(mut self) -> Result<StoredObject> {
        self.hash_buffer();
        let digest = Digest(std::mem::take(&mut self.hasher).finalize().into());
        let staged = self.staging.temp_folder.path().join(String::from(digest));
        if staged.exists() || self.staging.objects.has_intact(digest) {
            self.staging
                .staged_bytes
                .fetch_sub(self.size - self.buffer.len() as u64, Ordering::Relaxed);
        } else {
            self.flush_buffer()?;
            let kept = self.temp_file.take().map(|file| file.persist(staged)).transpose();
            kept.map_err(|failure| self.staging.objects.write_error()(failure.error))?;
        }
        Ok(StoredObject {
            digest,
            size: self.size,
        })
    }

    pub(crate) async fn finish_async(self) -> Result<StoredObject> {
        blocking(move || self.finish()).await
    }
}
