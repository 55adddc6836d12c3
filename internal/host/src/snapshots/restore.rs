//! Opens the snapshot or the archive's layer that a sandbox is restored from.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use sandkit_core::driver::{Origin, Section};
use sandkit_core::{Error, ErrorKind, Result, SnapshotId, SnapshotKind, Spec};
use sandkit_image::BaseImage;
use sandkit_protocol::config::AGENT_FILES;
use sandkit_protocol::layer::format::{Kind, Member};
use sandkit_protocol::layer::{Ownership, RestoreOptions};

use super::manifest::{damaged, unreadable};
use super::memory::require_size;
use super::{MEMORY_FOLDER, SavedMemory, SnapshotStore};
use crate::layers::{
    Capture, CaptureOptions, Changes, Dialect, LayerPath, LayerWriter, Stack, for_each_member, layer_error,
};

/// Has all of the file changes of a snapshot of version 1.
const FIRST_LAYER_FILE: &str = "layer.tar";
const MAX_TEXT_FILE_BYTES: u64 = 4 << 20;

/// A saved state, open and ready to restore.
#[derive(Debug)]
pub struct RestoreSource {
    /// The image that the files were saved on.
    pub image: BaseImage,
    /// The layers to mount over the image.
    pub stack: Stack,
    /// The layers that lie over `stack`, and are always copied into the sandbox.
    agent_layers: Stack,
    /// The changes to copy into the sandbox.
    pub tar: Option<Section>,
    /// The saved processes, if they are to be restored too.
    pub memory: Option<SavedMemory>,
}

impl SnapshotStore {
    /// Opens what `spec` starts from, if anything.
    pub async fn restore_source(&self, spec: &Spec) -> Result<Option<RestoreSource>> {
        match spec.get_origin().cloned() {
            None => Ok(None),
            Some(Origin::Layer(layer)) => {
                let image = BaseImage {
                    name: layer.image,
                    identity: layer.image_id,
                };
                let tar = Some(layer.tar);
                Ok(Some(RestoreSource {
                    tar,
                    ..RestoreSource::new(image, Stack::default(), None)
                }))
            }
            Some(Origin::Snapshot { id, kind, .. }) => {
                self.run_blocking(move |store| store.open(&id, kind)).await.map(Some)
            }
            Some(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "this backend cannot start from that kind of state",
            )),
        }
    }

    /// Replaces the error of a failed spawn, if the snapshot of `spec` has been deleted meanwhile.
    pub async fn explain_failed_restore(&self, spec: &Spec, error: Error) -> Error {
        let Some(Origin::Snapshot { id, .. }) = spec.get_origin() else {
            return error;
        };
        let missing = self.find(id.clone()).await.err();
        missing
            .filter(|missing| missing.kind() == ErrorKind::NotFound)
            .unwrap_or(error)
    }

    /// Blocks.
    fn open(&self, id: &SnapshotId, kind: SnapshotKind) -> Result<RestoreSource> {
        let (manifest, folder) = self.read_manifest(id)?;
        // If the snapshot has just been deleted, the missing manifest gives the better error.
        let as_damage = |reason: String| self.read_manifest(id).err().unwrap_or_else(|| damaged(id, reason));
        let info = manifest.info(id.clone()).source;
        let mut source = RestoreSource::new(BaseImage::of(&info), manifest.stack(folder.clone()), None);
        source
            .stack
            .check_sizes()
            .map_err(|cause| as_damage(cause.to_string()))?;
        if let Some(size) = manifest.layer_size {
            let path = require_size(folder.join(FIRST_LAYER_FILE), size).map_err(as_damage)?;
            source.tar = Some(Section::new(File::open(path).map_err(unreadable(id))?.into(), 0, size));
        }
        if let (Some(memory), SnapshotKind::Memory) = (manifest.memory, kind) {
            source.memory = Some(memory.open(&folder.join(MEMORY_FOLDER), info).map_err(as_damage)?);
            source.agent_layers = Stack::new(folder, manifest.agent_layers);
        }
        Ok(source)
    }

    /// The workload's changes in the snapshot `id`, which must be of the image `image_id`. Blocks.
    ///
    /// The contents of a snapshot of version 1 go to `writer`.
    pub(crate) fn changes_of(&self, id: &SnapshotId, image_id: &str, writer: &mut LayerWriter) -> Result<Changes> {
        let source = self.open(id, SnapshotKind::Files)?;
        if source.image.identity != image_id {
            let message = format!(
                "{id} is of the image `{}`, which is not this sandbox's",
                source.image.name
            );
            return Err(Error::new(ErrorKind::ImageMismatch, message));
        }
        let Some(tar) = source.tar else {
            return Ok(source.stack.open().map_err(layer_error)?.changes);
        };
        let read = Capture::read(tar, writer, &CaptureOptions::default());
        let mut changes = read.map_err(|cause| damaged(id, cause))?.changes;
        // With its memory, version 1 saved the agent's own files among the workload's.
        for (path, text) in AGENT_FILES {
            let path = LayerPath::new(path.as_bytes());
            let agents = LayerWriter::default().append(|visit| visit(0, text.as_bytes()).map(|()| text.len() as u64));
            if let (Some(file), Ok(agents)) = (changes.get(&path).and_then(|entry| entry.file()), agents)
                && file.content.equals(&agents)
            {
                changes.0.remove(&path);
            }
        }
        Ok(changes)
    }
}

impl RestoreSource {
    pub(crate) fn new(image: BaseImage, stack: Stack, memory: Option<SavedMemory>) -> Self {
        Self {
            image,
            stack,
            agent_layers: Stack::default(),
            tar: None,
            memory,
        }
    }

    /// Makes `tar` of all that is not mounted, in a file with no name in `scratch`. Blocks.
    pub fn pack_unmounted(&mut self, is_stack_mounted: bool, scratch: &Path) -> Result<()> {
        let mut copied = if is_stack_mounted {
            Stack::default()
        } else {
            std::mem::take(&mut self.stack)
        };
        if !self.agent_layers.layers.is_empty() {
            copied.folder = self.agent_layers.folder.clone();
            copied.layers.append(&mut self.agent_layers.layers);
        }
        if copied.layers.is_empty() {
            return Ok(());
        }
        let pack = || {
            let mut file = tempfile::tempfile_in(scratch)?;
            copied.open()?.changes.write_tar(Dialect::Internal, &mut file)?;
            let length = file.stream_position()?;
            Ok(Section::new(file.into(), 0, length))
        };
        self.tar = Some(pack().map_err(layer_error)?);
        Ok(())
    }

    /// How to apply any `tar` for `user`, whose uid and gid are `single_user` on a backend that maps a single user.
    pub fn plan(&self, spec: &Spec, user: &str, single_user: Option<(u32, u32)>) -> Option<RestoreOptions> {
        let owners = match (single_user, spec.flattens_owners()) {
            (None, false) => Ownership::Preserve,
            (None, true) => Ownership::AssignTo(user.to_owned()),
            (Some((uid, gid)), false) => Ownership::RequireSingle(uid, gid),
            (Some(_), true) => Ownership::Flatten,
        };
        self.tar.as_ref().map(|tar| RestoreOptions {
            offset: tar.offset,
            length: tar.length,
            owners,
        })
    }

    /// For each `(path, text)` of the account files, replaces the text with the saved version, if there is one. Blocks.
    ///
    /// Damage is ignored here, because the restore reports it.
    pub(crate) fn override_account_files(&self, files: &mut [(&str, String)]) {
        let changes = self.stack.account_changes().unwrap_or_default();
        for (path, text) in files.iter_mut() {
            let Some(entry) = changes.get(&LayerPath::new(path.as_bytes())) else {
                continue;
            };
            text.clear();
            if let Some(file) = entry.file().filter(|file| file.content.size <= MAX_TEXT_FILE_BYTES) {
                let mut append = |_, chunk: &[u8]| {
                    *text += &String::from_utf8_lossy(chunk);
                    Ok(())
                };
                file.content.read(&mut append).ok();
            }
        }
        if let Some(tar) = self.tar.clone() {
            override_from_tar(tar, files).ok();
        }
    }
}

fn override_from_tar(tar: Section, files: &mut [(&str, String)]) -> io::Result<()> {
    let last_wanted = files.iter().map(|(path, _)| LayerPath::new(path.as_bytes())).max();
    for_each_member(tar, |member: Member, content: &mut dyn Read| {
        if let Some((_, text)) = files.iter_mut().find(|(path, _)| path.as_bytes() == member.path) {
            text.clear();
            if matches!(member.kind, Kind::File(_)) {
                content.take(MAX_TEXT_FILE_BYTES).read_to_string(text).ok();
            }
        }
        // A layer is sorted, so the rest need not be read. An error is what stops the reader.
        if Some(LayerPath::new(&member.path)) >= last_wanted {
            return Err(io::ErrorKind::Other.into());
        }
        Ok(())
    })
}
