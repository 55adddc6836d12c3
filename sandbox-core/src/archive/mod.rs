//! Archives: a sandbox's files in one versioned file, which restores on another backend.

mod container;
mod folders;

use std::path::PathBuf;
use std::time::SystemTime;

use container::Writer;
pub(crate) use folders::restore_folders;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::driver::{LayerItem, LayerRequest, Section};
use crate::internal::blocking;
use crate::restore::Habits;
use crate::{ByteSize, Capability, Error, GuestPath, Result, Sandbox};

const MAX_LEFT_OUT: usize = 2000;

/// What [`Sandbox::export`] wrote.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ArchiveInfo {
    /// The file's size.
    pub size: ByteSize,
    /// What it does not hold: mounts, and the first 1,000 pipes and sockets.
    pub left_out: Vec<GuestPath>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: String,
    version: u32,
    created_at: String,
    backend: String,
    #[serde(flatten)]
    contents: Contents,
    image_id: String,
    #[serde(flatten)]
    habits: Habits,
    left_out: Vec<GuestPath>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "contents", rename_all = "lowercase")]
pub(crate) enum Contents {
    Layer,
    Folders { folders: Vec<GuestPath> },
}

/// An archive that is known to be whole.
pub(crate) struct Archive {
    pub(crate) contents: Contents,
    pub(crate) image_id: String,
    pub(crate) habits: Habits,
    pub(crate) files: Section,
}

pub(crate) enum Destination {
    File(PathBuf),
    /// A file with no name, which goes with its last handle.
    Nowhere,
}

impl Archive {
    pub(crate) async fn open(path: PathBuf) -> Result<Self> {
        let (
            Manifest {
                contents,
                image_id,
                habits,
                ..
            },
            files,
        ) = blocking(move || container::read(&path)).await?;
        Ok(Self {
            contents,
            image_id,
            habits,
            files,
        })
    }

    /// Holds `folders`, or with none every change.
    pub(crate) async fn write(
        sandbox: &Sandbox,
        folders: Vec<GuestPath>,
        destination: Destination,
    ) -> Result<(Self, ArchiveInfo)> {
        let info = sandbox.info().await?;
        let (contents, mut items) = if folders.is_empty() {
            let refusal = sandbox
                .capabilities()
                .require(Capability::LayerArchives, "an archive of every change");
            refusal.map_err(|error| error.with_fix("choose the folders to keep"))?;
            (Contents::Layer, None)
        } else {
            let folders = folders::choose(sandbox, folders)?;
            let items = folders::pack(sandbox, &info, &folders).await?;
            (Contents::Folders { folders }, Some(items))
        };
        let mut writer = blocking(move || Writer::create(destination)).await?;
        let mut items = match items.take() {
            Some(items) => items,
            None => sandbox.driver().layer(LayerRequest::new()).await?.items,
        };
        let (mut left_out, mut batch) = (Vec::new(), Vec::new());
        while let Some(item) = items.try_next().await? {
            match item {
                LayerItem::Data(data) => batch.extend_from_slice(&data),
                LayerItem::LeftOut(path) => left_out.extend((left_out.len() < MAX_LEFT_OUT).then_some(path)),
            }
            if batch.len() >= 1 << 20 {
                let batch = std::mem::take(&mut batch);
                writer = blocking(move || writer.append(&batch).map(|()| writer)).await?;
            }
        }
        let manifest = Manifest {
            format: container::FORMAT.into(),
            version: container::VERSION,
            created_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            backend: sandbox.id().backend().into(),
            contents,
            habits: Habits::of(&info),
            image_id: info.image_id,
            left_out,
        };
        let json = serde_json::to_vec_pretty(&manifest)
            .map_err(|cause| Error::io("cannot encode the manifest", cause.into()))?;
        let (files, size) = blocking(move || writer.append(&batch).and_then(|()| writer.finish(&json))).await?;
        let Manifest {
            contents,
            image_id,
            habits,
            left_out,
            ..
        } = manifest;
        Ok((
            Self {
                contents,
                image_id,
                habits,
                files,
            },
            ArchiveInfo {
                size: ByteSize::bytes(size),
                left_out,
            },
        ))
    }
}
