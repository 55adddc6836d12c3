//! Snapshots, layers and differences, from whatever can read a sandbox's files.

use std::path::PathBuf;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::{LayerItem, SnapshotRequest, async_trait};
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, Error, ErrorKind, Result, SnapshotId, SnapshotInfo, SnapshotKind, Streamed};
use sandkit_protocol::layer::{Candidate, RUNTIME_FOLDERS};
use sandkit_protocol::plan::Transport;
use sandkit_protocol::wire::{Item, Message, Part, Raw, Request};

use super::{AgentSandbox, Call};
use crate::snapshots::{Index, compare};
use crate::{MemoryTerms, Snapshots};

/// A backend's way to a sandbox's files and memory.
#[async_trait]
pub trait Saver: Send + Sync {
    /// Where its snapshots go.
    fn snapshots(&self) -> &Snapshots;

    /// Its changes, with the workload held until they have been read.
    async fn changes(&self, agent: &AgentSandbox) -> Result<Changes>;

    /// What its image has at `paths`, as a layer.
    async fn originals(&self, agent: &AgentSandbox, paths: Vec<Raw>) -> Result<Streamed<LayerItem>>;

    /// Stops it with its memory saved.
    async fn checkpoint(&self, _agent: &AgentSandbox) -> Result<Checkpoint> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this sandbox's memory cannot be saved",
        ))
    }
}

/// A sandbox's file changes.
pub struct Changes {
    pub(crate) items: Streamed<LayerItem>,
    /// Folders that were made for the sandbox, and not by it.
    pub(crate) given: Vec<Raw>,
}

/// A sandbox that is stopped, until `restored` is awaited or dropped.
pub struct Checkpoint {
    pub(crate) files: Streamed<LayerItem>,
    pub(crate) folder: PathBuf,
    pub(crate) agent: Option<PathBuf>,
    pub(crate) terms: MemoryTerms,
    pub(crate) transport: Transport,
    pub(crate) restored: BoxFuture<'static, Result<()>>,
}

/// Keeps a workload stopped until it is dropped.
pub struct Held {
    call: Call,
    pub(crate) home: Raw,
    mounted: Vec<Raw>,
}

impl Held {
    /// Has the agent of [`AgentSandbox::hold_to_pack`] make a layer.
    pub async fn pack(self, candidates: Vec<Candidate>) -> Result<Changes> {
        let Self {
            call,
            home,
            mut mounted,
        } = self;
        // At JSON's worst, each batch of the longest paths still fits a frame.
        call.send_all(candidates.chunks(8).map(|batch| Message::Candidates(batch.to_vec())))
            .await;
        mounted.retain(|point| !RUNTIME_FOLDERS.iter().any(|folder| point.as_path().starts_with(folder)));
        let left_out: Vec<_> = mounted
            .iter()
            .map(|point| Ok(LayerItem::LeftOut(point.0.clone().into())))
            .collect();
        let layer = call.listing(|item| match item {
            Item::Data(data) => Some(LayerItem::Data(data)),
            Item::Message(Message::LeftOut(path)) => Some(LayerItem::LeftOut(path.0.into())),
            _ => None,
        });
        mounted.push(home);
        Ok(Changes {
            items: stream::iter(left_out).chain(layer.items).boxed(),
            given: mounted,
        })
    }
}

impl AgentSandbox {
    /// Holds the workload, for a backend that learns what has changed and leaves the reading to the agent.
    pub async fn hold_to_pack(&self) -> Result<Held> {
        self.hold(&Request::Pack).await
    }

    /// Has an agent pack its changes, or these paths of its image, from a disk that only it can read.
    pub(crate) async fn pack_own(&self, part: Part, paths: Vec<Raw>) -> Result<Changes> {
        self.hold(&Request::PackOwn(part))
            .await?
            .pack(paths.into_iter().map(Candidate::Written).collect())
            .await
    }

    pub(crate) async fn hold(&self, request: &Request) -> Result<Held> {
        let mut call = self.call(request).await?;
        let pick = |message| {
            if let Message::Held { home, mounted } = message {
                Some((home, mounted))
            } else {
                None
            }
        };
        let (home, mounted) = call.expect(pick).await?;
        Ok(Held { call, home, mounted })
    }

    pub(super) fn saver(&self) -> Result<&dyn Saver> {
        self.0
            .launched
            .saver()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this sandbox's files cannot be saved"))
    }

    pub(super) async fn take_snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let saver = self.saver()?;
        let draft = saver
            .snapshots()
            .begin(self.0.launched.info().await?, request.temporary)
            .await?;
        if request.kind == SnapshotKind::Files {
            return draft.with_layer(saver.changes(self).await?.items).await?.finish().await;
        }
        let Checkpoint {
            files,
            folder,
            agent,
            terms,
            transport,
            restored,
        } = saver.checkpoint(self).await?;
        let draft = async {
            draft
                .with_layer(files)
                .await?
                .with_memory(folder, agent, terms, transport)
                .await
        }
        .await;
        restored.await?;
        draft?.finish().await
    }

    pub(super) async fn differences(&self, since: Option<SnapshotId>) -> Result<Vec<Difference>> {
        let (saver, info) = (self.saver()?, self.0.launched.info().await?);
        let then = match since {
            Some(id) => {
                let layer = saver.snapshots().open(id.clone(), SnapshotKind::Files).await?.layer;
                if layer.image_id != info.image_id {
                    let message = format!("{id} is of the image `{}`, which is not this sandbox's", layer.image);
                    return Err(Error::new(ErrorKind::ImageMismatch, message));
                }
                blocking(|| Index::read(layer.tar)).await?
            }
            None => Index::default(),
        };
        let Changes { items, given } = saver.changes(self).await?;
        let now = Index::receive(items).await?;
        let image = Index::receive(
            saver
                .originals(self, then.paths().chain(now.paths()).map(Raw::os).collect())
                .await?,
        )
        .await?;
        let always = [Raw(info.workdir.as_bytes().to_vec()), Raw::os("/tmp"), Raw::os("/etc")];
        let given: Vec<_> = given
            .iter()
            .chain(&always)
            .map(|folder| folder.as_path().to_owned())
            .collect();
        blocking(move || Ok(compare(&image, &then, &now, &given))).await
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

opaque_debug!(Changes, Checkpoint, Held);
