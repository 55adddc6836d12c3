//! Opens the snapshot or the layer that a new sandbox is restored from.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use sandkit_core::driver::{Layer, Origin, Section};
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo, SnapshotId, SnapshotKind, Spec};
use sandkit_protocol::layer::format::{Kind, Member};
use sandkit_protocol::layer::{Ownership, RestoreOptions};
use sandkit_protocol::plan::Transport;
use sandkit_protocol::wire::ByteString;

use super::layer_reader::for_each_member;
use super::{LAYER_FILE, MEMORY_FOLDER, SnapshotStore, damaged, unreadable};
use crate::MemorySnapshotConfig;

const MAX_TEXT_FILE_BYTES: u64 = 4 << 20;

/// A saved state, open and ready to apply.
#[derive(Debug)]
pub struct RestoreSource {
    /// The file changes.
    pub layer: Layer,
    /// The saved processes, if they are to be restored too.
    pub memory: Option<SavedMemory>,
}

/// The memory of a snapshot.
#[derive(Debug)]
pub struct SavedMemory {
    /// The sandbox whose memory this is.
    pub source: SandboxInfo,
    /// What a restore of the memory needs.
    pub config: MemorySnapshotConfig,
    /// How the source's keeper reached the agent.
    pub transport: Transport,
    /// The runtime's files and the agent's program, by name.
    pub files: Vec<(String, PathBuf)>,
}

impl SnapshotStore {
    /// Opens what `spec` starts from, if anything.
    pub async fn restore_source(&self, spec: &Spec) -> Result<Option<RestoreSource>> {
        match spec.get_origin().cloned() {
            None => Ok(None),
            Some(Origin::Layer(layer)) => Ok(Some(RestoreSource { layer, memory: None })),
            Some(Origin::Snapshot { id, kind, .. }) => self.open(id, kind).await.map(Some),
            Some(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "this backend cannot start from that kind of state",
            )),
        }
    }

    pub(crate) async fn open(&self, id: SnapshotId, kind: SnapshotKind) -> Result<RestoreSource> {
        self.run_blocking(move |store| {
            let (manifest, folder) = store.read_manifest(&id)?;
            let check_size = |path: PathBuf, size: u64| match path.metadata() {
                Ok(metadata) if metadata.len() == size => Ok(path),
                // If the snapshot has just been deleted, the missing manifest gives the better error.
                _ => store.read_manifest(&id).and(Err(damaged(
                    &id,
                    format_args!("{} is missing or cut short", path.display()),
                ))),
            };
            let file =
                File::open(check_size(folder.join(LAYER_FILE), manifest.layer_size)?).map_err(unreadable(&id))?;
            let source = manifest.info(id.clone()).source;
            let layer = Layer::new(
                Section::new(file.into(), 0, manifest.layer_size),
                source.image.clone(),
                source.image_id.clone(),
            );
            let (Some(memory), SnapshotKind::Memory) = (manifest.memory, kind) else {
                return Ok(RestoreSource { layer, memory: None });
            };
            let files = memory
                .files
                .into_iter()
                .map(|(name, size)| Ok((name.clone(), check_size(folder.join(MEMORY_FOLDER).join(name), size)?)));
            let memory = SavedMemory {
                source,
                config: memory.config,
                transport: memory.transport,
                files: files.collect::<Result<_>>()?,
            };
            Ok(RestoreSource {
                layer,
                memory: Some(memory),
            })
        })
        .await
    }
}

impl RestoreSource {
    /// How to apply the layer for `user`, whose uid and gid are `single_user` on a backend that maps a single user.
    pub fn plan(&self, spec: &Spec, user: &str, single_user: Option<(u32, u32)>) -> RestoreOptions {
        let owners = match (single_user, spec.flattens_owners()) {
            (None, false) => Ownership::Preserve,
            (None, true) => Ownership::AssignTo(user.to_owned()),
            (Some((uid, gid)), false) => Ownership::RequireSingle(uid, gid),
            (Some(_), true) => Ownership::Flatten,
        };
        RestoreOptions {
            offset: self.layer.tar.offset,
            length: self.layer.tar.length,
            owners,
        }
    }

    /// For each `(path, text)`, replaces the text with the layer's version of the file, if the layer has one. Blocks.
    ///
    /// Damage is ignored here, because applying the layer reports it.
    pub(crate) fn override_from_layer(&self, files: &mut [(&str, String)]) {
        let last_wanted = files
            .iter()
            .map(|(path, _)| PathBuf::from(path))
            .max()
            .unwrap_or_default();
        let visit = |member: Member, content: &mut dyn Read| {
            if let Some((_, text)) = files.iter_mut().find(|(path, _)| path.as_bytes() == member.path) {
                text.clear();
                if matches!(member.kind, Kind::File(_)) {
                    content.take(MAX_TEXT_FILE_BYTES).read_to_string(text).ok();
                }
            }
            // A layer is sorted, so the rest need not be read. An error is what stops the reader.
            if ByteString(member.path).as_path() >= last_wanted {
                Err(std::io::ErrorKind::Other.into())
            } else {
                Ok(())
            }
        };
        for_each_member(self.layer.tar.clone(), visit).ok();
    }
}
