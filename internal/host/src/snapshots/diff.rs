//! Compares two states of a sandbox's files, each a layer over the same image.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, DifferenceKind, Error, ErrorKind, GuestPath, Result, Streamed};
use sandkit_protocol::layer::format::Kind;
use sandkit_protocol::wire::ByteString;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::layer_reader::for_each_member;

/// The guest decides how long a layer is, and an index is held in memory.
const MAX_INDEX_BYTES: usize = 256 << 20;
/// What an entry takes in memory besides its path.
const ENTRY_OVERHEAD_BYTES: usize = 128;
const HASH_BUFFER_BYTES: usize = 64 << 10;
/// How much may follow a tar file's end mark.
const MAX_PADDING_BYTES: u64 = 1 << 20;
const QUEUED_CHUNKS: usize = 8;

/// What a diff compares at one path.
#[derive(Clone, PartialEq)]
struct FileState {
    content: Content,
    mode: u32,
    owner: (u32, u32),
}

/// A file's kind, with the SHA-256 of a regular file's bytes or of a symbolic link's target.
#[derive(Clone, PartialEq)]
enum Content {
    Folder,
    File([u8; 32]),
    Symlink([u8; 32]),
}

/// What a layer has at each path, or `None` where it deletes.
#[derive(Default)]
pub(crate) struct LayerIndex(BTreeMap<PathBuf, Option<FileState>>);

impl LayerIndex {
    /// Indexes a layer, without what is under the folder `skipped`. Blocks.
    pub(crate) fn read(layer: impl Read, skipped: Option<&GuestPath>) -> Result<Self> {
        let mut index = BTreeMap::<PathBuf, Option<FileState>>::new();
        let mut index_bytes = 0;
        let mut buffer = vec![0; HASH_BUFFER_BYTES];
        let read = for_each_member(layer, |member, bytes| {
            if skipped.is_some_and(|folder| GuestPath::from("/").join(&member.path[..]).starts_with(folder)) {
                return Ok(());
            }
            index_bytes += member.path.len() + ENTRY_OVERHEAD_BYTES;
            if index_bytes > MAX_INDEX_BYTES {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            let state = |content| {
                Some(FileState {
                    content,
                    mode: member.mode,
                    owner: member.owner,
                })
            };
            let entry = match member.kind {
                Kind::Deleted => None,
                Kind::Folder => state(Content::Folder),
                Kind::Symlink(target) => state(Content::Symlink(Sha256::digest(target).into())),
                Kind::HardLink(first) => match index.get(ByteString(first).as_path()) {
                    // The file's first name was skipped, so its content is unknown.
                    None if skipped.is_some() => state(Content::File([0; 32])),
                    found => found.cloned().flatten(),
                },
                Kind::File(_) => {
                    let mut hasher = Sha256::new();
                    while let length @ 1.. = bytes.read(&mut buffer)? {
                        hasher.update(&buffer[..length]);
                    }
                    state(Content::File(hasher.finalize().into()))
                }
            };
            index.insert(ByteString(member.path).as_path().to_owned(), entry);
            Ok(())
        });
        read.map(|()| Self(index)).map_err(|cause| match cause.kind() {
            io::ErrorKind::OutOfMemory => {
                Error::new(ErrorKind::LimitExceeded, "too many paths have changed to compare them")
            }
            _ => Error::new(
                ErrorKind::Protocol,
                format!(
                    "the layer is damaged: {}",
                    cause.to_string().replace(char::is_control, "")
                ),
            ),
        })
    }

    /// Indexes a layer as it arrives.
    pub(crate) async fn receive(mut items: Streamed<LayerItem>, skipped: Option<GuestPath>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel(QUEUED_CHUNKS);
        let forward = async move {
            while let Some(item) = items.try_next().await? {
                // Sending fails once the reader has stopped, and then the reader's result is what counts.
                if let LayerItem::Data(data) = item
                    && sender.send(data).await.is_err()
                {
                    break;
                }
            }
            Ok(())
        };
        let read = blocking(move || {
            let mut chunks = ChannelReader {
                receiver,
                current: Bytes::new(),
            };
            let index = Self::read(&mut chunks, skipped.as_ref())?;
            // The stream is read to its end, because an error after the end mark must still fail the diff.
            io::copy(&mut chunks.take(MAX_PADDING_BYTES), &mut io::sink()).ok();
            Ok(index)
        });
        let (forwarded, index): (Result<()>, _) = tokio::join!(forward, read);
        forwarded.and(index)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    /// What is at `path` when this layer lies over `image`.
    fn lookup<'a>(&'a self, image: &'a Self, path: &Path) -> Option<&'a FileState> {
        let hides_children = |above: &Path| self.0.get(above).is_some_and(|entry| !is_folder(entry.as_ref()));
        match self.0.get(path) {
            Some(entry) => entry.as_ref(),
            None if path.ancestors().skip(1).any(hides_children) => None,
            None => image.0.get(path)?.as_ref(),
        }
    }
}

fn is_folder(entry: Option<&FileState>) -> bool {
    entry.is_some_and(|state| state.content == Content::Folder)
}

/// The differences from the layer `old` to the layer `new`. `image` must cover the paths of both.
///
/// A folder that leads to one of `provided_folders` was made by sandkit, and does not count as added.
pub(crate) fn compare(
    image: &LayerIndex,
    old: &LayerIndex,
    new: &LayerIndex,
    provided_folders: &[PathBuf],
) -> Vec<Difference> {
    let is_provided =
        |path: &Path, state| is_folder(state) && provided_folders.iter().any(|folder| folder.starts_with(path));
    let is_agents_own = |path: &Path| path.as_os_str().as_encoded_bytes().starts_with(b"/tmp/.sandkit-");
    let parent_was_deleted = |path: &Path| {
        let has_gone = |folder: &Path| is_folder(old.lookup(image, folder)) && !is_folder(new.lookup(image, folder));
        path.parent().is_some_and(has_gone)
    };
    let paths: BTreeSet<_> = old
        .paths()
        .chain(new.paths())
        .filter(|path| !is_agents_own(path))
        .collect();
    let difference_at = |path: &PathBuf| {
        let kind = match (old.lookup(image, path), new.lookup(image, path)) {
            (before, after) if before == after => return None,
            (None, after) if is_provided(path, after) => return None,
            (None, _) => DifferenceKind::Added,
            (_, None) if parent_was_deleted(path) => return None,
            (_, None) => DifferenceKind::Deleted,
            _ => DifferenceKind::Changed,
        };
        Some(Difference::new(kind, ByteString::from_os_str(path).0.into()))
    };
    paths.into_iter().filter_map(difference_at).collect()
}

/// Lets a blocking thread read the chunks that an async task sends.
struct ChannelReader {
    receiver: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for ChannelReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.receiver.blocking_recv() else {
                return Ok(0);
            };
            self.current = next;
        }
        (&mut self.current).reader().read(buffer)
    }
}
