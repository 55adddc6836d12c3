//! Reads the present state of a sandbox's files, at the cost of what has changed since its latest snapshot.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{GuestPath, Result, SandboxInfo, Streamed};
use sandkit_protocol::layer::Cursor;

use super::{AgentDriver, FileChanges, SnapshotSource, tar_stream};
use crate::layers::{Capture, CaptureOptions, Changes, LayerPath, LayerWriter, Stack, is_unknown_stamp, layer_error};
use crate::snapshots::{Baseline, SnapshotStore};

/// What becomes of the contents of the files that are read.
#[derive(Clone)]
pub(super) enum Contents {
    /// They are only hashed.
    Hashed,
    /// They go to a file with no name in this folder.
    InScratch(PathBuf),
    /// They go to a new layer in this folder.
    InLayer(PathBuf),
}

impl Contents {
    /// Blocks.
    pub(super) fn writer(&self) -> io::Result<LayerWriter> {
        match self {
            Self::Hashed => Ok(LayerWriter::default()),
            Self::InScratch(folder) => LayerWriter::scratch(folder),
            Self::InLayer(folder) => LayerWriter::create(folder),
        }
    }

    /// Reads a whole layer that refers to no other.
    pub(super) async fn receive(self, items: Streamed<LayerItem>) -> Result<(Changes, LayerWriter)> {
        let read = move |tar: &mut dyn io::Read| {
            let mut writer = self.writer()?;
            Ok((
                Capture::read(tar, &mut writer, &CaptureOptions::default())?.changes,
                writer,
            ))
        };
        Ok(tar_stream::receive(items, read).await?.0)
    }
}

/// Reads one sandbox's files.
pub(super) struct FileReader<'a> {
    agent: &'a AgentDriver,
    pub(super) source: &'a dyn SnapshotSource,
    pub(super) info: SandboxInfo,
    baseline: Arc<Baseline>,
    /// A folder whose changes are of no interest.
    pub(super) skipped: Option<LayerPath>,
    pub(super) is_at_checkpoint: bool,
}

/// A sandbox's files at one moment.
pub(super) struct CurrentFiles {
    /// The changes since the image.
    pub(super) changes: Changes,
    pub(super) cursor: Option<Cursor>,
    pub(super) left_out: Vec<GuestPath>,
    /// The folders that sandkit made for the sandbox, or would if the image lacked them.
    pub(super) provided_folders: Vec<LayerPath>,
    writer: LayerWriter,
    baseline: Arc<Baseline>,
    can_build_on_parent: bool,
}

impl<'a> FileReader<'a> {
    /// Reads what the store has of the sandbox. That comes first, to keep the time for which the workload is frozen short.
    pub(super) async fn new(agent: &'a AgentDriver) -> Result<Self> {
        let source = agent.snapshot_source()?;
        let info = agent.0.instance.info().await?;
        let (id, base) = (info.id.clone(), source.base_layers());
        let read = move |store: &SnapshotStore| store.baseline(&id, &base).map_err(layer_error);
        Ok(Self {
            agent,
            source,
            info,
            baseline: source.snapshot_store().run_blocking(read).await?.into(),
            skipped: None,
            is_at_checkpoint: false,
        })
    }

    pub(super) async fn scratch(&self) -> Result<Contents> {
        let folder = self
            .source
            .snapshot_store()
            .run_blocking(|store| store.folder())
            .await?;
        Ok(Contents::InScratch(folder))
    }

    pub(super) async fn read(&self, contents: Contents) -> Result<CurrentFiles> {
        match self.read_since(self.baseline.cursor(), contents.clone()).await {
            Err(error) if is_unknown_stamp(&error) => {
                tracing::debug!(sandbox = %self.info.id, "reading every changed file, since an old one is in no snapshot");
                self.read_since(None, contents).await
            }
            outcome => outcome,
        }
    }

    async fn read_since(&self, since: Option<Cursor>, contents: Contents) -> Result<CurrentFiles> {
        let FileChanges {
            items,
            provided_folders,
            mapped_files,
        } = if self.is_at_checkpoint {
            self.source.changes_at_checkpoint(self.agent, since).await?
        } else {
            self.source.changes(self.agent, since).await?
        };
        let provided_folders = provided_folders.iter().map(|folder| &folder.0[..]);
        let provided_folders = provided_folders
            .chain([self.info.workdir.as_bytes(), b"/tmp", b"/etc"])
            .map(LayerPath::new)
            .collect();
        let baseline = Arc::clone(&self.baseline);
        let skipped = self.skipped.clone();
        let read = move |tar: &mut dyn io::Read| {
            let mut writer = contents.writer()?;
            let known = Some(&baseline.parent().changes);
            Ok((
                Capture::read(tar, &mut writer, &CaptureOptions { known, skipped })?,
                writer,
            ))
        };
        let ((capture, writer), left_out) = tar_stream::receive(items, read).await?;

        let baseline = Arc::clone(&self.baseline);
        blocking(move || {
            Ok(CurrentFiles {
                cursor: capture.cursor(mapped_files.as_deref()),
                can_build_on_parent: !capture.reverts_part_of(&baseline.parent().changes, &baseline.base.changes),
                changes: capture.over(&baseline.base.changes),
                left_out,
                provided_folders,
                writer,
                baseline,
            })
        })
        .await
    }
}

impl CurrentFiles {
    /// Makes the files a stack in `folder`, where their contents are [`InLayer`](Contents::InLayer). Blocks.
    pub(super) fn into_stack(self, folder: &Path) -> io::Result<Stack> {
        let parent = if self.can_build_on_parent {
            self.baseline.parent()
        } else {
            &self.baseline.base
        };
        parent.extend_to(&self.changes, self.writer, folder)
    }
}
