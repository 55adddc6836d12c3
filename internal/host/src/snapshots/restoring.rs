//! What a new sandbox is restored from.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use sandkit_core::driver::{Layer, Origin, Section};
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo, SnapshotId, SnapshotKind, Spec};
use sandkit_protocol::layer::format::Kind;
use sandkit_protocol::layer::{Owners, Restore};
use sandkit_protocol::plan::Transport;

use super::{LAYER, MEMORY, Snapshots, damaged, read_layer, unreadable};
use crate::MemoryTerms;

/// A saved state, open and ready to apply.
#[derive(Debug)]
pub struct Restoring {
    /// The file changes.
    pub layer: Layer,
    /// The processes.
    pub memory: Option<SavedMemory>,
}

/// The memory of a snapshot.
#[derive(Debug)]
pub struct SavedMemory {
    /// The sandbox that it is of.
    pub source: SandboxInfo,
    /// What restoring it needs.
    pub terms: MemoryTerms,
    /// How that sandbox's keeper reached the agent.
    pub transport: Transport,
    /// The runtime's files and the agent's program, by name.
    pub files: Vec<(String, PathBuf)>,
}

impl Snapshots {
    /// What `spec` starts from, if anything.
    pub async fn restoring(&self, spec: &Spec) -> Result<Option<Restoring>> {
        match spec.get_origin().cloned() {
            None => Ok(None),
            Some(Origin::Layer(layer)) => Ok(Some(Restoring { layer, memory: None })),
            Some(Origin::Snapshot { id, kind, .. }) => self.open(id, kind).await.map(Some),
            Some(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "this backend cannot start from that kind of state",
            )),
        }
    }

    pub(crate) async fn open(&self, id: SnapshotId, kind: SnapshotKind) -> Result<Restoring> {
        self.with(move |snapshots| {
            let (description, folder) = snapshots.describe(&id)?;
            let whole = |path: PathBuf, size: u64| match path.metadata() {
                Ok(found) if found.len() == size => Ok(path),
                // It may have been deleted this moment.
                _ => snapshots.describe(&id).and(Err(damaged(
                    &id,
                    format_args!("{} is missing or cut short", path.display()),
                ))),
            };
            let file = File::open(whole(folder.join(LAYER), description.layer_size)?).map_err(unreadable(&id))?;
            let source = description.info(id.clone()).source;
            let layer = Layer::new(
                Section::new(file.into(), 0, description.layer_size),
                source.image.clone(),
                source.image_id.clone(),
            );
            let Some(memory) = description.memory.filter(|_| kind == SnapshotKind::Memory) else {
                return Ok(Restoring { layer, memory: None });
            };
            let files = memory
                .files
                .into_iter()
                .map(|(name, size)| Ok((name.clone(), whole(folder.join(MEMORY).join(name), size)?)));
            let memory = SavedMemory {
                source,
                terms: memory.terms,
                transport: memory.transport,
                files: files.collect::<Result<_>>()?,
            };
            Ok(Restoring {
                layer,
                memory: Some(memory),
            })
        })
        .await
    }
}

impl Restoring {
    /// How to apply the layer for `user`, whose ids are `sole_owner` on a backend with one user.
    pub fn plan(&self, spec: &Spec, user: &str, sole_owner: Option<(u32, u32)>) -> Restore {
        let owners = match (sole_owner, spec.flattens_owners()) {
            (None, false) => Owners::Kept,
            (None, true) => Owners::GivenTo(user.to_owned()),
            (Some((uid, gid)), false) => Owners::Only(uid, gid),
            (Some(_), true) => Owners::Flattened,
        };
        Restore {
            offset: self.layer.tar.offset,
            length: self.layer.tar.length,
            owners,
        }
    }

    /// Replaces each text with the layer's file at that path, if it has one. Blocks.
    ///
    /// Applying the layer reports any damage.
    pub(crate) fn read_over(&self, files: &mut [(&str, String)]) {
        let last = files
            .iter()
            .map(|(path, _)| std::path::PathBuf::from(path))
            .max()
            .unwrap_or_default();
        let visit = |member: sandkit_protocol::layer::format::Member, content: &mut dyn Read| {
            if let Some((_, text)) = files.iter_mut().find(|(path, _)| path.as_bytes() == member.path) {
                text.clear();
                if matches!(member.kind, Kind::File(_)) {
                    content.take(4 << 20).read_to_string(text).ok();
                }
            }
            // A layer is sorted, so the rest need not be read.
            if sandkit_protocol::wire::Raw(member.path).as_path() >= last {
                Err(std::io::ErrorKind::Other.into())
            } else {
                Ok(())
            }
        };
        read_layer(self.layer.tar.clone(), visit).ok();
    }
}
