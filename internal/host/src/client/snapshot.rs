//! Takes snapshots and computes diffs, from whatever can read a sandbox's files.

use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::{DiffRequest, LayerItem, SnapshotRequest, async_trait};
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, Error, ErrorKind, Result, SnapshotInfo, SnapshotKind, Streamed};
use sandkit_protocol::layer::{Candidate, RUNTIME_FOLDERS};
use sandkit_protocol::wire::{ByteString, Item, Message, OverlayPart, Request};

use super::{AgentDriver, Call};
use crate::SnapshotStore;
use crate::snapshots::{LayerIndex, MemoryFiles, compare};

/// This many of the longest paths still fit one frame, even if JSON escapes every byte.
const CANDIDATES_PER_MESSAGE: usize = 8;

/// A backend's access to a sandbox's files and memory.
#[async_trait]
pub trait SnapshotSource: Send + Sync {
    /// Where the sandbox's snapshots are stored.
    fn snapshot_store(&self) -> &SnapshotStore;

    /// The sandbox's file changes. The workload stays frozen until they have been read.
    async fn changes(&self, agent: &AgentDriver) -> Result<FileChanges>;

    /// What the sandbox's image has at `paths`, as a layer.
    async fn image_files(&self, agent: &AgentDriver, paths: Vec<ByteString>) -> Result<Streamed<LayerItem>>;

    /// Freezes the sandbox, and saves its memory.
    async fn checkpoint(&self, _agent: &AgentDriver) -> Result<MemoryCheckpoint> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this sandbox's memory cannot be saved",
        ))
    }
}

/// A sandbox's file changes.
pub struct FileChanges {
    pub(crate) items: Streamed<LayerItem>,
    /// The folders that sandkit made for the sandbox, such as mount points. A diff does not show them as added.
    pub(crate) provided_folders: Vec<ByteString>,
}

/// A sandbox's saved state. The sandbox stays frozen until `resume` is awaited or dropped.
pub struct MemoryCheckpoint {
    pub(crate) files: Streamed<LayerItem>,
    pub(crate) memory: MemoryFiles,
    pub(crate) resume: BoxFuture<'static, Result<()>>,
}

/// Keeps a sandbox's workload frozen until this value is dropped.
pub struct FrozenWorkload {
    call: Call,
    /// The home folder of the sandbox's user.
    pub(crate) home: ByteString,
    mount_points: Vec<ByteString>,
}

impl FrozenWorkload {
    /// Has the agent pack `candidates` into a layer. Only for the result of [`AgentDriver::freeze_for_packing`].
    pub fn pack(self, candidates: Vec<Candidate>) -> FileChanges {
        let Self {
            call,
            home,
            mut mount_points,
        } = self;
        // The agent answers each batch before it reads the next, so the sending must go on while the layer is read.
        let sending = stream::once(call.send_all(sorted_batches(candidates))).flat_map(|()| stream::empty());
        mount_points.retain(|point| !RUNTIME_FOLDERS.iter().any(|folder| point.as_path().starts_with(folder)));
        let left_out: Vec<_> = mount_points
            .iter()
            .map(|point| Ok(LayerItem::LeftOut(point.0.clone().into())))
            .collect();
        let layer = call.into_reply_stream(|item| match item {
            Item::Data(data) => Some(LayerItem::Data(data)),
            Item::Message(Message::LeftOut(path)) => Some(LayerItem::LeftOut(path.0.into())),
            _ => None,
        });
        mount_points.push(home);
        FileChanges {
            items: stream::iter(left_out)
                .chain(stream::select(layer.items, sending))
                .boxed(),
            provided_folders: mount_points,
        }
    }
}

/// The messages that carry `candidates` in a layer's order. The first is empty, and tells the agent of that order.
fn sorted_batches(mut candidates: Vec<Candidate>) -> Vec<Message> {
    candidates.sort_by(|a, b| a.path().cmp(b.path()));
    candidates.dedup();
    let by_path: Vec<_> = candidates.chunk_by(|a, b| a.path() == b.path()).collect();
    // A path can be both written and inherited, and those two candidates must be in one batch.
    let batches = by_path.chunks(CANDIDATES_PER_MESSAGE / 2).map(<[_]>::concat);
    std::iter::once(Vec::new())
        .chain(batches)
        .map(Message::Candidates)
        .collect()
}

impl AgentDriver {
    /// Freezes the workload, for a backend that learns what has changed and leaves the reading to the agent.
    pub async fn freeze_for_packing(&self) -> Result<FrozenWorkload> {
        self.freeze(&Request::Pack).await
    }

    /// Has a VM's agent pack the file changes, or `paths` of the image.
    ///
    /// The host never parses a disk that a guest wrote.
    pub(crate) async fn pack_from_guest_disk(&self, part: OverlayPart, paths: Vec<ByteString>) -> Result<FileChanges> {
        let frozen = self.freeze(&Request::PackDisk(part)).await?;
        Ok(frozen.pack(paths.into_iter().map(Candidate::Written).collect()))
    }

    /// Makes one of the requests that freeze the workload.
    pub(crate) async fn freeze(&self, request: &Request) -> Result<FrozenWorkload> {
        let mut call = self.call(request).await?;
        let (home, mount_points) = call
            .expect(|message| match message {
                Message::Frozen { home, mount_points } => Some((home, mount_points)),
                _ => None,
            })
            .await?;
        Ok(FrozenWorkload {
            call,
            home,
            mount_points,
        })
    }

    pub(super) fn snapshot_source(&self) -> Result<&dyn SnapshotSource> {
        self.0
            .instance
            .snapshot_source()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this sandbox's files cannot be saved"))
    }

    pub(super) async fn take_snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let started = Instant::now();
        let source = self.snapshot_source()?;
        let info = self.0.instance.info().await?;
        let id = info.id.clone();
        let draft = source.snapshot_store().begin(info, request.temporary).await?;
        let draft = if request.kind == SnapshotKind::Files {
            draft.with_layer(source.changes(self).await?.items).await?
        } else {
            let MemoryCheckpoint { files, memory, resume } = source.checkpoint(self).await?;
            tracing::debug!(sandbox = %id, elapsed = ?started.elapsed(), "the runtime has saved its memory");
            let written = async { draft.with_layer(files).await?.with_memory(memory).await }.await;
            // The sandbox must run again even if the snapshot could not be written.
            resume.await?;
            written?
        };
        let snapshot = draft.finish().await?;
        tracing::debug!(sandbox = %id, snapshot = %snapshot.id, elapsed = ?started.elapsed(), "stored a snapshot");
        Ok(snapshot)
    }

    /// How the sandbox's files differ from the request's snapshot, or else from the image.
    pub(super) async fn differences(&self, request: DiffRequest) -> Result<Vec<Difference>> {
        let source = self.snapshot_source()?;
        let info = self.0.instance.info().await?;
        let old = match request.since {
            Some(id) => {
                let layer = source
                    .snapshot_store()
                    .open(id.clone(), SnapshotKind::Files)
                    .await?
                    .layer;
                if layer.image_id != info.image_id {
                    let message = format!("{id} is of the image `{}`, which is not this sandbox's", layer.image);
                    return Err(Error::new(ErrorKind::ImageMismatch, message));
                }
                blocking(|| LayerIndex::read(layer.tar, None)).await?
            }
            None => LayerIndex::default(),
        };
        let FileChanges {
            items,
            mut provided_folders,
        } = source.changes(self).await?;
        let new = LayerIndex::receive(items, request.unwanted).await?;
        let changed_paths = old.paths().chain(new.paths()).map(ByteString::from_os_str).collect();
        let image = LayerIndex::receive(source.image_files(self, changed_paths).await?, None).await?;

        // The agent creates these folders if the image lacks them.
        provided_folders.extend([
            ByteString(info.workdir.as_bytes().to_vec()),
            ByteString::from_os_str("/tmp"),
            ByteString::from_os_str("/etc"),
        ]);
        let provided_folders: Vec<_> = provided_folders
            .iter()
            .map(|folder| folder.as_path().to_owned())
            .collect();
        blocking(move || Ok(compare(&image, &old, &new, &provided_folders))).await
    }
}

macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

opaque_debug!(FileChanges, MemoryCheckpoint, FrozenWorkload);
