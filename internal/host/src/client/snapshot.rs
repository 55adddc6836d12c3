//! Takes snapshots, exports, compares and rolls back, from whatever can read a sandbox's files.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{DiffRequest, LayerItem, SnapshotRequest};
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, Error, ErrorKind, Result, SnapshotId, SnapshotInfo, SnapshotKind, Streamed};
use sandkit_protocol::layer::{Candidate, Ownership};
use sandkit_protocol::wire::Request;

use super::current_files::{Contents, FileReader};
use super::{AgentDriver, MemoryCheckpoint, SnapshotSource, tar_stream};
use crate::layers::{Changes, Comparison, Dialect, LayerPath, layer_error};
use crate::snapshots::{Draft, SnapshotStore};

impl AgentDriver {
    pub(super) fn snapshot_source(&self) -> Result<&dyn SnapshotSource> {
        self.0
            .instance
            .snapshot_source()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this sandbox's files cannot be saved"))
    }

    pub(super) async fn take_snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let started = Instant::now();
        let mut reader = FileReader::new(self).await?;
        let source = reader.source;
        let (kind, is_for_fork, is_lazy) = (request.kind, request.temporary, request.is_lazy);
        let draft = source.snapshot_store().begin(reader.info.clone(), request).await?;
        let draft = if kind == SnapshotKind::Files {
            add_files(draft, &reader).await?
        } else {
            let MemoryCheckpoint {
                memory,
                agent_files,
                resume,
            } = source.checkpoint(self).await?;
            tracing::debug!(sandbox = %reader.info.id, elapsed = ?started.elapsed(), "the runtime has saved its memory");
            reader.is_at_checkpoint = true;
            let written = async {
                let (agent_files, writer) = Contents::InLayer(draft.folder().into()).receive(agent_files).await?;
                add_files(draft, &reader)
                    .await?
                    .with_memory(memory, agent_files, writer)
                    .await
            };
            let written = written.await;
            // The sandbox must run again even if the snapshot could not be written.
            resume.await?;
            written?
        };
        tracing::debug!(sandbox = %reader.info.id, elapsed = ?started.elapsed(), "stored the snapshot's layers");
        // The first start from the snapshot tries again, and can copy the files instead.
        let prepared = if is_lazy {
            Ok(())
        } else {
            source.prepare(draft.stack(), is_for_fork).await
        };
        match prepared {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let (id, base) = (reader.info.id.clone(), source.base_layers());
                let forget = move |store: &SnapshotStore| store.forget_lineage(&id, &base).map_err(layer_error);
                source.snapshot_store().run_blocking(forget).await?;
                return Err(error.with_fix("an earlier snapshot has the damage: take this one again"));
            }
            Err(error) => tracing::debug!(cause = ?error.message(), "cannot get the snapshot ready to be mounted"),
            Ok(()) => {}
        }
        let snapshot = draft.finish(source.base_layers().folder).await?;
        tracing::debug!(sandbox = %reader.info.id, snapshot = %snapshot.id, elapsed = ?started.elapsed(), "stored a snapshot");
        Ok(snapshot)
    }

    /// Every change since the image. The files are read first, so that a slow consumer does not keep the workload frozen.
    pub(super) async fn export_layer(&self) -> Result<Streamed<LayerItem>> {
        let reader = FileReader::new(self).await?;
        let files = reader.read(reader.scratch().await?).await?;
        let left_out = stream::iter(files.left_out).map(LayerItem::LeftOut).map(Ok);
        let tar = tar_stream::send(files.changes, Dialect::Archive).map_ok(LayerItem::Data);
        Ok(left_out.chain(tar).boxed())
    }

    /// How the sandbox's files differ from the request's snapshot, or else from the image.
    pub(super) async fn differences(&self, request: DiffRequest) -> Result<Vec<Difference>> {
        let mut reader = FileReader::new(self).await?;
        reader.skipped = request.unwanted.map(|folder| LayerPath::new(folder.as_bytes()));
        let old = match request.since {
            Some(id) => changes_of(id, &reader, Contents::Hashed).await?,
            None => Changes::default(),
        };
        let comparison = compare(old, &reader).await?;
        let image = self
            .image_files(comparison.image_paths_for_diff(), Contents::Hashed)
            .await?;
        blocking(move || Ok(comparison.differences(&image))).await
    }

    /// Kills the workload, and makes the files as the snapshot `id` has them.
    pub(super) async fn roll_back(&self, id: SnapshotId) -> Result<()> {
        let reader = FileReader::new(self).await?;
        let scratch = reader.scratch().await?;
        let old = changes_of(id, &reader, scratch.clone()).await?;
        let ownership = match reader.source.single_user() {
            Some((uid, gid)) => Ownership::RequireSingle(uid, gid),
            None => Ownership::Preserve,
        };
        if let Ownership::RequireSingle(uid, gid) = ownership
            && let Some((path, _)) = old
                .0
                .iter()
                .find(|(_, entry)| entry.file().is_some() && entry.owner != (uid, gid))
        {
            let message = "it belongs to another user, and the sandbox has just one";
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_path(path.to_bytes())
                .with_fix("start a sandbox from the snapshot, with `flatten_owners`"));
        }
        let frozen = self.freeze(&Request::Rollback(ownership)).await?;
        let comparison = compare(old, &reader).await?;
        let image = self.image_files(comparison.image_paths_for_rollback(), scratch).await?;
        let layer = blocking(move || Ok(comparison.layer_back_to_old(&image))).await?;
        frozen.finish(tar_stream::send(layer, Dialect::Internal)).await
    }

    pub(super) async fn image_files(&self, candidates: Vec<Candidate>, contents: Contents) -> Result<Changes> {
        if candidates.is_empty() {
            return Ok(Changes::default());
        }
        let items = self.snapshot_source()?.image_files(self, candidates).await?;
        Ok(contents.receive(items).await?.0)
    }
}

async fn add_files(draft: Draft, reader: &FileReader<'_>) -> Result<Draft> {
    let mut files = reader.read(Contents::InLayer(draft.folder().into())).await?;
    let (cursor, left_out) = (files.cursor.take(), std::mem::take(&mut files.left_out));
    draft
        .with_files(|folder| files.into_stack(folder), cursor, left_out)
        .await
}

async fn changes_of(id: SnapshotId, reader: &FileReader<'_>, contents: Contents) -> Result<Changes> {
    let image_id = reader.info.image_id.clone();
    let store = reader.source.snapshot_store();
    store
        .run_blocking(move |store| store.changes_of(&id, &image_id, &mut contents.writer().map_err(layer_error)?))
        .await
}

async fn compare(old: Changes, reader: &FileReader<'_>) -> Result<Comparison> {
    let files = reader.read(Contents::Hashed).await?;
    Ok(Comparison {
        old,
        new: files.changes,
        provided_folders: files.provided_folders,
        left_out: files
            .left_out
            .iter()
            .map(|path| LayerPath::new(path.as_bytes()))
            .collect(),
    })
}
