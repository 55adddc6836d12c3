//! The agent's part in files snapshots: holding the workload still, packing its files, and applying a layer.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use sandkit_linux::descendants;
use sandkit_linux::layer::{Format, OpaqueMarks, Packer, Walk, walk_candidates, walk_subtrees};
use sandkit_protocol::config::ENGINE_FILES;
use sandkit_protocol::layer::{Candidate, LayerFolders, RestoreOptions};
use sandkit_protocol::wire::{
    ByteString, CaptureSource, Failure, FailureKind, Item, MAX_CLIENT_SILENCE, Message, OverlayPart, Receiver, Sender,
    TransportError,
};

use crate::agent::Agent;
use crate::files::{Purpose, staged_path_in};
use crate::volumes::Volumes;
use crate::{Reply, mappings, resolver_file};

/// A temporary file. If the container engine lists it as a change, the engine can see this sandbox's writes.
struct Probe(ByteString);

impl Drop for Probe {
    fn drop(&mut self) {
        fs::remove_file(self.0.as_path()).ok();
    }
}

/// Freezes the workload for as long as the client reads, or the agent sends, the sandbox's files.
pub(crate) async fn capture(
    agent: &Agent,
    source: CaptureSource,
    format: Format,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Reply {
    let _frozen = agent.freeze.freeze().await;
    let is_capture = matches!(format, Format::Capture(_));
    let mut exchange = Exchange {
        agent,
        sender,
        receiver,
        // A client of release 0.1.0 gives no sign of life while it is busy.
        max_silence: if is_capture { MAX_CLIENT_SILENCE } else { Duration::MAX },
    };
    match (source, &agent.layer_folders) {
        (CaptureSource::Host, _) => {
            exchange.announce(Vec::new()).await?;
            while exchange.receive_batch().await?.is_some() {}
            Ok(Message::Done)
        }
        (CaptureSource::Root, _) => exchange.pack_root(format).await,
        (CaptureSource::Disk(part), Some(layer_folders)) => exchange.pack_disk(layer_folders, part, format).await,
        (CaptureSource::Disk(_), None) => Err(Failure::new(
            FailureKind::Unsupported,
            "this agent has no disk of its own",
        )),
    }
}

/// Waits for a client that has the workload frozen, and fails if the client has stalled.
pub(crate) async fn await_client<T>(
    max_silence: Duration,
    step: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, Failure> {
    let Ok(outcome) = tokio::time::timeout(max_silence, step).await else {
        let message = format!(
            "the client stalled for {} s, so the sandbox has gone on",
            max_silence.as_secs()
        );
        return Err(Failure::new(FailureKind::Other, message));
    };
    Ok(outcome?)
}

/// Returns whether the root is fuse-overlayfs. If so, its upper folder now has all that the workload wrote.
fn flush_if_on_fuse() -> std::io::Result<bool> {
    if rustix::fs::statfs("/")?.f_type != libc::FUSE_SUPER_MAGIC {
        return Ok(false);
    }
    rustix::fs::syncfs(fs::File::open("/")?)?;
    // The writes are only queued, and this request waits behind them.
    rustix::fs::statfs("/")?;
    Ok(true)
}

/// The stream of one capture.
struct Exchange<'a> {
    agent: &'a Agent,
    sender: &'a Sender,
    receiver: &'a mut Receiver,
    max_silence: Duration,
}

impl Exchange<'_> {
    async fn announce(&self, mount_points: Vec<ByteString>) -> Result<(), Failure> {
        let processes = descendants::list_below(&self.agent.processes.workload_roots());
        let frozen = Message::Frozen {
            home: self.agent.environment()?.home(),
            mount_points,
            mapped_files: mappings::writable_files_of(processes),
        };
        Ok(self.sender.message(&frozen).await?)
    }

    /// Receives the paths that the container engine says have changed, and sends them as a layer.
    ///
    /// The agent's memory counts against the sandbox's limit, so each batch of paths is packed before the next is read.
    async fn pack_root(&mut self, format: Format) -> Reply {
        let volumes = &self.agent.volumes;
        let probe_path = staged_path_in(Path::new("/"), Purpose::Create)?;
        let probe = Probe(ByteString::from_os_str(probe_path));
        fs::write(probe.0.as_path(), "")?;
        let is_on_fuse = flush_if_on_fuse()?;
        let mount_points = volumes.other_mount_points()?;
        let mut reported = mount_points.clone();
        reported.retain(|point| !is_untouched_engine_file(point.as_path(), self.agent.started_at));
        self.announce(reported).await?;

        let mut volume_candidates = volumes.candidates()?;
        volume_candidates.sort_by(|a, b| a.path().cmp(b.path()));
        let mut volume_candidates = volume_candidates.into_iter().peekable();
        let mut packer = Packer::in_batches(Path::new("/"), &mount_points, format)?;
        let mut engine_sees_writes = false;
        let mut is_sorted = false;
        while let Some(mut batch) = self.receive_batch().await? {
            // An older client neither sorts its candidates nor reads while it sends them.
            is_sorted |= batch.is_empty();
            engine_sees_writes |= batch.contains(&Candidate::Written(probe.0.clone()));
            // The kernel's overlay shows holes itself, and its upper folder may have only a file's metadata.
            batch.retain(|candidate| is_on_fuse || !matches!(candidate, Candidate::Extents(..)));
            if let Some(last) = batch.last().cloned() {
                let next_earlier = || volume_candidates.next_if(|candidate| candidate.path() <= last.path());
                batch.splice(..0, std::iter::from_fn(next_earlier));
            }
            packer.add_batch(batch)?;
            if is_sorted {
                self.send_chunks(&mut packer).await?;
            }
        }
        if !engine_sees_writes {
            let message =
                "the engine cannot see what this sandbox writes, as when its runtime keeps an overlay of its own";
            return Err(Failure::new(FailureKind::Unsupported, message));
        }
        packer.add_batch(volume_candidates.collect())?;
        packer.end_batches();
        self.send_layer(packer).await
    }

    /// Sends one side of an overlay as a layer. For [`OverlayPart::Image`], the client sends the paths that it wants.
    async fn pack_disk(&mut self, layer_folders: &LayerFolders, part: OverlayPart, format: Format) -> Reply {
        let mount_points = &layer_folders.mount_points;
        self.announce(mount_points.clone()).await?;
        let mut requested = Vec::new();
        while let Some(batch) = self.receive_batch().await? {
            requested.extend(batch);
        }
        let image = layer_folders.image.as_path();
        let (root, candidates) = match part {
            OverlayPart::Changes => (
                layer_folders.written.as_path(),
                finish_in_steps(walk_candidates(layer_folders, &[image], OpaqueMarks::Reliable)?).await?,
            ),
            OverlayPart::Image => (
                image,
                finish_in_steps(walk_subtrees(image, requested, mount_points)?).await?,
            ),
        };
        self.send_layer(Packer::new(root, candidates, mount_points, format)?)
            .await
    }

    /// The next candidates, or `None` after the last.
    async fn receive_batch(&mut self) -> Result<Option<Vec<Candidate>>, Failure> {
        match await_client(self.max_silence, self.receiver.next()).await? {
            Item::Message(Message::Candidates(batch)) => Ok(Some(batch)),
            Item::End => Ok(None),
            // The client sends `Failed` in place of candidates that do not fit in a frame.
            _ => Err(Failure::new(
                FailureKind::InvalidInput,
                "a changed path is too long to be saved",
            )),
        }
    }

    async fn send_chunks(&self, packer: &mut Packer) -> Result<(), Failure> {
        while let Some(chunk) = packer.next_chunk()? {
            await_client(self.max_silence, self.sender.data(chunk.into())).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn send_layer(&self, mut packer: Packer) -> Reply {
        self.send_chunks(&mut packer).await?;
        for path in packer.left_out {
            await_client(self.max_silence, self.sender.message(&Message::LeftOut(path))).await?;
        }
        Ok(Message::Done)
    }
}

/// Lets the agent's one thread answer pings meanwhile. A large tree on a cold disk takes longer than a client waits for those.
async fn finish_in_steps(mut walk: impl Walk) -> Result<Vec<Candidate>, Failure> {
    while walk.step()? {
        tokio::task::coop::consume_budget().await;
    }
    walk.finish()
}

/// Leaving out such a file loses nothing.
fn is_untouched_engine_file(path: &Path, started_at: SystemTime) -> bool {
    let modified = || path.metadata().and_then(|metadata| metadata.modified());
    ENGINE_FILES.map(Path::new).contains(&path)
        && (modified().is_ok_and(|time| time < started_at) || resolver_file::is_as_written(path))
}

/// Applies the layer that comes next on `channel`, and reads all of the layer even if applying fails.
///
/// The layer may write into `volumes`, and into no other mount.
pub(crate) fn apply_layer(channel: &fs::File, restore: &RestoreOptions, volumes: &Volumes) -> Result<(), Failure> {
    let mut layer = channel.take(restore.length);
    let applied = volumes
        .other_mount_points()
        .map_err(Failure::from)
        .and_then(|mount_points| sandkit_linux::layer::apply(&mut layer, &restore.owners, &mount_points));
    io::copy(&mut layer, &mut io::sink())?;
    applied
}
