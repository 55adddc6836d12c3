//! Archives: a sandbox's files in one versioned file, which restores on another backend.
//!
//! `format` describes the file, `writer` writes it and `reader` verifies it. The files inside are either the driver's
//! OCI layer or chosen `folders`, which `pack` turns into a tar and `unpack` reads back.

mod folders;
mod format;
mod pack;
mod reader;
mod unpack;
mod writer;

use std::path::PathBuf;
use std::time::{Instant, SystemTime};

pub(crate) use folders::restore_folders;
pub(crate) use format::Contents;
use format::Manifest;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
pub(crate) use writer::ArchiveTarget;
use writer::ArchiveWriter;

use crate::driver::{LayerItem, LayerRequest, Section};
use crate::internal::blocking;
use crate::spec::ExecDefaults;
use crate::{ByteSize, Capability, Error, GuestPath, Result, Sandbox, Streamed};

const MAX_LEFT_OUT_PATHS: usize = 2000;
/// How much data is gathered for each write on a blocking thread.
const WRITE_BATCH_BYTES: usize = 1 << 20;

/// What [`Sandbox::export`] wrote.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ArchiveInfo {
    /// The file's size.
    pub size: ByteSize,
    /// The paths that the archive lacks: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

/// An open archive that has just been written or verified.
pub(crate) struct Archive {
    pub(crate) contents: Contents,
    pub(crate) image_id: String,
    pub(crate) exec_defaults: ExecDefaults,
    /// The member `files.tar`.
    pub(crate) files: Section,
}

impl Archive {
    fn new(manifest: Manifest, files: Section) -> Self {
        Self {
            contents: manifest.contents,
            image_id: manifest.image_id,
            exec_defaults: manifest.exec_defaults,
            files,
        }
    }

    pub(crate) async fn open(path: PathBuf) -> Result<Self> {
        let (manifest, files) = blocking(move || reader::read_verified(&path)).await?;
        Ok(Self::new(manifest, files))
    }

    /// Archives `folders`, or every change since the image if `folders` is empty.
    pub(crate) async fn write(
        sandbox: &Sandbox,
        folders: Vec<GuestPath>,
        target: ArchiveTarget,
    ) -> Result<(Self, ArchiveInfo)> {
        let started = Instant::now();
        let info = sandbox.info().await?;
        let (contents, packed_folders) = if folders.is_empty() {
            sandbox
                .capabilities()
                .require(Capability::LayerArchives, "an archive of every change")
                .map_err(|error| error.with_fix("choose the folders to keep"))?;
            (Contents::Layer, None)
        } else {
            let folders = folders::resolve_folders(sandbox, folders)?;
            let items = pack::pack_folders(sandbox, &info, &folders).await?;
            (Contents::Folders { folders }, Some(items))
        };
        // The file is created before the layer is requested, so that a bad target fails before any costly work.
        let writer = blocking(move || ArchiveWriter::create(target)).await?;
        let items = match packed_folders {
            Some(items) => items,
            None => sandbox.driver().layer(LayerRequest::new()).await?.items,
        };
        let (writer, left_out) = write_items(writer, items).await?;

        let manifest = Manifest {
            format: format::FORMAT_NAME.into(),
            version: format::VERSION,
            created_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            backend: sandbox.id().backend().into(),
            contents,
            exec_defaults: ExecDefaults::of(&info),
            image_id: info.image_id,
            left_out: left_out.clone(),
        };
        let json = serde_json::to_vec_pretty(&manifest)
            .map_err(|cause| Error::io("cannot encode the manifest", cause.into()))?;
        let (files, size) = blocking(move || writer.finish(&json)).await?;
        tracing::debug!(sandbox = %sandbox.id(), %size, elapsed = ?started.elapsed(), "wrote an archive");
        Ok((Self::new(manifest, files), ArchiveInfo { size, left_out }))
    }
}

/// Appends the data of `items` to `writer`. Returns the writer, and the paths that were left out.
async fn write_items(
    mut writer: ArchiveWriter,
    mut items: Streamed<LayerItem>,
) -> Result<(ArchiveWriter, Vec<GuestPath>)> {
    let append = |mut writer: ArchiveWriter, batch: Vec<u8>| {
        blocking(move || {
            writer.append(&batch)?;
            Ok(writer)
        })
    };
    let mut left_out = Vec::new();
    let mut batch = Vec::new();
    while let Some(item) = items.try_next().await? {
        match item {
            LayerItem::Data(data) => batch.extend_from_slice(&data),
            LayerItem::LeftOut(path) if left_out.len() < MAX_LEFT_OUT_PATHS => left_out.push(path),
            LayerItem::LeftOut(_) => {}
        }
        if batch.len() >= WRITE_BATCH_BYTES {
            writer = append(writer, std::mem::take(&mut batch)).await?;
        }
    }
    Ok((append(writer, batch).await?, left_out))
}
