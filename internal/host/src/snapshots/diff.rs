//! Compares two states of a sandbox's files, each a layer over the same image.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, DifferenceKind, Error, ErrorKind, Result, Streamed};
use sandkit_protocol::layer::format::Kind;
use sandkit_protocol::wire::Raw;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

/// The guest decides how long a layer is, and an index is held in memory.
const MAX_NAME_BYTES: usize = 256 << 20;

#[derive(Clone, PartialEq)]
struct Facts {
    /// A hash of a file's content or of a link's target.
    shape: Shape,
    mode: u32,
    owner: (u32, u32),
}

#[derive(Clone, PartialEq)]
enum Shape {
    Folder,
    File([u8; 32]),
    Symlink([u8; 32]),
}

/// What a layer has at each path, or `None` where it deletes.
#[derive(Default)]
pub(crate) struct Index(BTreeMap<PathBuf, Option<Facts>>);

impl Index {
    /// Blocks.
    pub(crate) fn read(layer: impl Read) -> Result<Self> {
        let (mut index, mut weight, mut buffer) = (BTreeMap::<PathBuf, Option<Facts>>::new(), 0, vec![0; 1 << 16]);
        let read = super::read_layer(layer, |member, content| {
            weight += member.path.len() + 128;
            if weight > MAX_NAME_BYTES {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            let facts = |shape| {
                Some(Facts {
                    shape,
                    mode: member.mode,
                    owner: member.owner,
                })
            };
            let found = match member.kind {
                Kind::Deleted => None,
                Kind::Folder => facts(Shape::Folder),
                Kind::Symlink(target) => facts(Shape::Symlink(Sha256::digest(target).into())),
                Kind::HardLink(first) => index.get(Raw(first).as_path()).cloned().flatten(),
                Kind::File(_) => {
                    let mut hasher = Sha256::new();
                    while let length @ 1.. = content.read(&mut buffer)? {
                        hasher.update(&buffer[..length]);
                    }
                    facts(Shape::File(hasher.finalize().into()))
                }
            };
            index.insert(Raw(member.path).as_path().to_owned(), found);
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

    pub(crate) async fn receive(mut items: Streamed<LayerItem>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel(8);
        let feed = async move {
            while let Some(item) = items.try_next().await? {
                // The reader stops at the end mark, and the stream must still end well.
                if let LayerItem::Data(data) = item
                    && sender.send(data).await.is_err()
                {
                    break;
                }
            }
            Ok(())
        };
        let read = blocking(move || {
            let mut chunks = Chunks(receiver, Bytes::new());
            let index = Self::read(&mut chunks)?;
            io::copy(&mut chunks.take(1 << 20), &mut io::sink()).ok();
            Ok(index)
        });
        let (fed, index): (Result<()>, _) = tokio::join!(feed, read);
        fed.and(index)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    /// What is at `path` when this layer lies over `image`.
    fn over<'a>(&'a self, image: &'a Self, path: &Path) -> Option<&'a Facts> {
        let hides = |above: &Path| self.0.get(above).is_some_and(|found| !is_folder(found.as_ref()));
        match self.0.get(path) {
            Some(found) => found.as_ref(),
            None if path.ancestors().skip(1).any(hides) => None,
            None => image.0.get(path)?.as_ref(),
        }
    }
}

fn is_folder(found: Option<&Facts>) -> bool {
    found.is_some_and(|facts| facts.shape == Shape::Folder)
}

/// `image` must cover the paths of both layers. A folder that leads to one of `given` is no addition.
pub(crate) fn compare(image: &Index, then: &Index, now: &Index, given: &[PathBuf]) -> Vec<Difference> {
    let is_given = |path: &Path, facts| is_folder(facts) && given.iter().any(|given| given.starts_with(path));
    let is_sandkits = |path: &Path| path.as_os_str().as_encoded_bytes().starts_with(b"/tmp/.sandkit-");
    let went_with_its_folder = |path: &Path| {
        let has_gone = |folder: &Path| is_folder(then.over(image, folder)) && !is_folder(now.over(image, folder));
        path.parent().is_some_and(has_gone)
    };
    let paths: BTreeSet<_> = then
        .paths()
        .chain(now.paths())
        .filter(|path| !is_sandkits(path))
        .collect();
    let differ = |path: &PathBuf| {
        let kind = match (then.over(image, path), now.over(image, path)) {
            (before, after) if before == after => return None,
            (None, after) if is_given(path, after) => return None,
            (None, _) => DifferenceKind::Added,
            (_, None) if went_with_its_folder(path) => return None,
            (_, None) => DifferenceKind::Deleted,
            _ => DifferenceKind::Changed,
        };
        Some(Difference::new(kind, Raw::os(path).0.into()))
    };
    paths.into_iter().filter_map(differ).collect()
}

struct Chunks(mpsc::Receiver<Bytes>, Bytes);

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            let Some(next) = self.0.blocking_recv() else {
                return Ok(0);
            };
            self.1 = next;
        }
        (&mut self.1).reader().read(buffer)
    }
}
