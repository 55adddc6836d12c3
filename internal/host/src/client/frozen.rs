//! Holds a sandbox's workload still, and has the agent pack its files meanwhile.

use std::time::Duration;

use futures_util::{StreamExt, TryFutureExt, stream};
use sandkit_core::driver::LayerItem;
use sandkit_core::{Bytes, Error, ErrorKind, Result, Streamed, TreeItem};
use sandkit_protocol::layer::{Candidate, Cursor, RUNTIME_FOLDERS};
use sandkit_protocol::wire::{ByteString, CaptureSource, Item, MAX_CLIENT_SILENCE, MAX_DATA, Message, Request};
use tokio_util::task::AbortOnDropHandle;

use super::{AgentDriver, Call};
use crate::layers::LayerPath;

/// Half a frame, so that the candidates of one more path always fit.
const BATCH_BYTES: usize = MAX_DATA / 2 - 1024;
const SIGN_OF_LIFE_INTERVAL: Duration = Duration::from_secs(MAX_CLIENT_SILENCE.as_secs() / 6);

/// A sandbox's file changes, or some files of its image, as a capture.
pub struct FileChanges {
    pub(crate) items: Streamed<LayerItem>,
    /// The folders that sandkit made for the sandbox, such as mount points. A diff does not show them as added.
    pub(crate) provided_folders: Vec<ByteString>,
    /// The files that had a shared, writable mapping, if they are known.
    pub(crate) mapped_files: Option<Vec<ByteString>>,
}

/// Keeps a sandbox's workload frozen until this value is dropped.
pub struct FrozenWorkload {
    call: Call,
    /// The home folder of the sandbox's user.
    pub(crate) home: ByteString,
    mount_points: Vec<ByteString>,
    mapped_files: Option<Vec<ByteString>>,
    /// Tells the agent that this client has not stalled. `None` for a request that needs no such sign.
    sign_of_life: Option<AbortOnDropHandle<()>>,
}

impl FrozenWorkload {
    /// Has the agent pack `candidates`. Only for a source that the agent reads.
    pub fn pack(self, mut candidates: Vec<Candidate>) -> FileChanges {
        if self.sign_of_life.is_none() {
            // An agent of release 0.1.0 knows no extents.
            candidates.retain(|candidate| !matches!(candidate, Candidate::Extents(..)));
        }
        let Self {
            call,
            home,
            mut mount_points,
            mapped_files,
            ..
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
            mapped_files,
        }
    }

    /// Like [`pack`](Self::pack), for paths of a VM's image.
    pub(crate) fn pack_image(self, candidates: Vec<Candidate>) -> Result<Streamed<LayerItem>> {
        if self.sign_of_life.is_none()
            && candidates
                .iter()
                .any(|candidate| matches!(candidate, Candidate::Subtree(_)))
        {
            let message = "an earlier sandkit started this sandbox, whose agent cannot read whole folders of its image";
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("fork it with the kind `files`"));
        }
        Ok(self.pack(candidates).items)
    }

    /// Keeps the workload frozen while the host reads `items`. The stream fails if the agent let go before its end.
    pub(crate) fn hold_during(
        mut self,
        items: Streamed<LayerItem>,
        mut provided_folders: Vec<ByteString>,
    ) -> FileChanges {
        provided_folders.push(self.home.clone());
        let mapped_files = self.mapped_files.take();
        let release = self.finish(stream::empty().boxed()).map_ok(|()| stream::empty());
        FileChanges {
            items: items.chain(release.try_flatten_stream()).boxed(),
            provided_folders,
            mapped_files,
        }
    }

    /// Sends `data` and the end mark, and awaits the agent's answer.
    pub(crate) async fn finish(self, data: Streamed<Bytes>) -> Result<()> {
        let Self { call, sign_of_life, .. } = self;
        drop(sign_of_life);
        call.submit(data.map(|chunk| chunk.map(TreeItem::Data)).boxed())
            .await
            .map(drop)
    }
}

/// The messages that carry `candidates` in a layer's order. The first is empty, and tells the agent of that order.
fn sorted_batches(mut candidates: Vec<Candidate>) -> Vec<Message> {
    candidates.sort_by_cached_key(|candidate| LayerPath::new(candidate.path().as_os_str().as_encoded_bytes()));
    candidates.dedup();
    let mut batches = vec![Message::Candidates(Vec::new())];
    let (mut batch, mut size) = (Vec::new(), 0);
    // A path can be both written and inherited, and all of its candidates must be in one batch.
    for of_one_path in candidates.chunk_by(|a, b| a.path().as_os_str() == b.path().as_os_str()) {
        batch.extend_from_slice(of_one_path);
        size += serde_json::to_vec(of_one_path).map_or(BATCH_BYTES, |json| json.len());
        if size >= BATCH_BYTES {
            batches.push(Message::Candidates(std::mem::take(&mut batch)));
            size = 0;
        }
    }
    batches.extend((!batch.is_empty()).then_some(Message::Candidates(batch)));
    batches
}

impl AgentDriver {
    /// Freezes the workload for a capture. An agent of release 0.1.0 ignores `since`, and sends every file.
    pub async fn freeze_for_capture(&self, source: CaptureSource, since: Option<Cursor>) -> Result<FrozenWorkload> {
        match self.freeze(&Request::Capture { source, since }).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let request = match source {
                    CaptureSource::Host => Request::Freeze { checkpoint: None },
                    CaptureSource::Root => Request::Pack,
                    CaptureSource::Disk(part) => Request::PackDisk(part),
                };
                self.freeze(&request).await
            }
            frozen => frozen,
        }
    }

    /// Makes one of the requests that freeze the workload.
    pub(crate) async fn freeze(&self, request: &Request) -> Result<FrozenWorkload> {
        let mut call = self.call(request).await?;
        let (home, mount_points, mapped_files) = call
            .expect(|message| match message {
                Message::Frozen {
                    home,
                    mount_points,
                    mapped_files,
                } => Some((home, mount_points, mapped_files)),
                _ => None,
            })
            .await?;
        let needs_sign_of_life = matches!(request, Request::Capture { .. } | Request::Rollback(_));
        let sign_of_life = needs_sign_of_life.then(|| {
            let signs = call.send_repeatedly(Message::Candidates(Vec::new()), SIGN_OF_LIFE_INTERVAL);
            AbortOnDropHandle::new(tokio::spawn(signs))
        });
        Ok(FrozenWorkload {
            call,
            home,
            mount_points,
            mapped_files,
            sign_of_life,
        })
    }
}

opaque_debug!(FileChanges, FrozenWorkload);
