//! Takes snapshots, exports, compares, rolls back and commits, from whatever can read a sandbox's files.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{DiffRequest, LayerItem, SnapshotRequest};
use sandkit_core::internal::blocking;
use sandkit_core::{
    ByteSize, Difference, Error, ErrorKind, ImageInfo, Result, SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind,
    Streamed,
};
use sandkit_image::{CommittedImages, Config};
use sandkit_protocol::layer::{Candidate, Ownership};
use sandkit_protocol::wire::{ByteString, Request};

use super::current_files::{Contents, FileReader};
use super::{AgentDriver, MemoryCheckpoint, SnapshotSource, tar_stream};
use crate::layers::{Changes, Comparison, Dialect, LayerPath, layer_error};
use crate::snapshots::Draft;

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
        let (kind, is_for_fork) = (request.kind, request.temporary);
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
        if let Err(error) = source.prepare(draft.stack(), is_for_fork).await {
            tracing::debug!(cause = ?error.message(), "cannot get the snapshot ready to be mounted");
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

    /// Makes the image `name`: the sandbox's image as one layer, or as an earlier commit has it, and the changes on top.
    pub(super) async fn commit_image(&self, name: String) -> Result<ImageInfo> {
        CommittedImages::check_name(&name)?;
        let reader = FileReader::new(self).await?;
        let config = committed_config(reader.source.image_config().await?, &reader.info);
        let scratch = reader.scratch().await?;
        let changes = reader.read(scratch.clone()).await?.changes;
        if let Some(path) = changes.find_whiteout_name() {
            let error = Error::new(
                ErrorKind::Unsupported,
                "an image cannot hold a name that starts with `.wh.`",
            );
            return Err(error
                .with_path(path.to_bytes())
                .with_fix("rename it, or take a snapshot instead"));
        }
        let images = CommittedImages::new(reader.source.snapshot_store().home().clone());
        let identity = reader.info.image_id.clone();
        let (has_base, images, identity) = blocking(move || Ok((images.has_base(&identity), images, identity))).await?;
        let whole_image = if has_base {
            Vec::new()
        } else {
            vec![Candidate::Subtree(ByteString::from_os_str("/"))]
        };
        let mut base = self.image_files(whole_image, scratch).await?;
        base.add_runtime_folders();
        let backend = reader.info.id.backend().to_owned();
        blocking(move || {
            let write_base = |output: &mut dyn Write| base.write_tar(Dialect::Image, output);
            let write_changes = |output: &mut dyn Write| changes.write_tar(Dialect::Image, output);
            let size = images.add(
                &name,
                &config,
                &identity,
                (!has_base).then_some(&write_base),
                &write_changes,
            );
            Ok(ImageInfo::new(
                backend,
                name,
                ByteSize::bytes(size.map_err(layer_error)?),
            ))
        })
        .await
    }

    async fn image_files(&self, candidates: Vec<Candidate>, contents: Contents) -> Result<Changes> {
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
    })
}

/// The image's configuration, with the sandbox's own variables, user and work folder.
fn committed_config(mut config: Config, info: &SandboxInfo) -> Config {
    let image_env = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let own_env = info.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let env: BTreeMap<_, _> = image_env.chain(own_env).collect();
    config.env = Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect());
    config.user = Some(info.user.clone());
    config.working_dir = Some(String::from_utf8_lossy(info.workdir.as_bytes()).into_owned());
    config
}
