//! The agent's part in files snapshots: packing a layer, and applying one.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::time::SystemTime;

use sandkit_linux::layer::{OpaqueMarks, Packer, find_candidates};
use sandkit_protocol::layer::{Candidate, LayerFolders, RestoreOptions};
use sandkit_protocol::wire::{ByteString, Failure, FailureKind, Item, Message, OverlayPart, Receiver, Sender};

use crate::files::{Purpose, staged_path_in};
use crate::volumes::Volumes;
use crate::{Reply, resolver_file};

/// A container engine mounts these in every container, so leaving them out loses nothing unless they were written.
const ENGINE_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// A temporary file. If the container engine lists it as a change, the engine can see this sandbox's writes.
struct Probe(ByteString);

impl Drop for Probe {
    fn drop(&mut self) {
        fs::remove_file(self.0.as_path()).ok();
    }
}

/// Receives the paths that the container engine says have changed, and sends them as a layer.
///
/// The agent's memory counts against the sandbox's limit, so each batch of paths is packed before the next is read.
pub(crate) async fn pack_root(
    home: ByteString,
    started_at: SystemTime,
    volumes: &Volumes,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Reply {
    let probe_path = staged_path_in(Path::new("/"), Purpose::Create)?;
    let probe = Probe(ByteString::from_os_str(probe_path));
    fs::write(probe.0.as_path(), "")?;
    let mount_points = volumes.other_mount_points()?;
    let is_untouched_engine_file = |point: &ByteString| {
        let modified = || point.as_path().metadata().and_then(|metadata| metadata.modified());
        ENGINE_FILES.map(Path::new).contains(&point.as_path())
            && (modified().is_ok_and(|time| time < started_at) || resolver_file::is_as_written(point.as_path()))
    };
    let mounts_to_report = mount_points
        .iter()
        .filter(|point| !is_untouched_engine_file(point))
        .cloned()
        .collect();
    sender
        .message(&Message::Frozen {
            home,
            mount_points: mounts_to_report,
        })
        .await?;

    let mut volume_candidates = volumes.candidates()?;
    volume_candidates.sort_by(|a, b| a.path().cmp(b.path()));
    let mut volume_candidates = volume_candidates.into_iter().peekable();
    let mut packer = Packer::in_batches(Path::new("/"), &mount_points)?;
    let mut engine_sees_writes = false;
    let mut is_sorted = false;
    while let Some(mut batch) = receive_batch(receiver).await? {
        // An older client neither sorts its candidates nor reads while it sends them.
        is_sorted |= batch.is_empty();
        engine_sees_writes |= batch.contains(&Candidate::Written(probe.0.clone()));
        if let Some(last) = batch.last().cloned() {
            let next_earlier = || volume_candidates.next_if(|candidate| candidate.path() <= last.path());
            batch.splice(..0, std::iter::from_fn(next_earlier));
        }
        packer.add_batch(batch)?;
        if is_sorted {
            send_chunks(&mut packer, sender).await?;
        }
    }
    if !engine_sees_writes {
        let message = "the engine cannot see what this sandbox writes, as when its runtime keeps an overlay of its own";
        return Err(Failure::new(FailureKind::Unsupported, message));
    }
    packer.add_batch(volume_candidates.collect())?;
    packer.end_batches();
    send_layer(packer, sender).await
}

/// Sends one side of an overlay as a layer. For [`OverlayPart::Image`], the client sends the paths that it wants.
pub(crate) async fn pack_disk(
    layer_folders: &LayerFolders,
    part: OverlayPart,
    home: ByteString,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Reply {
    sender
        .message(&Message::Frozen {
            home,
            mount_points: layer_folders.mount_points.clone(),
        })
        .await?;
    let mut requested = Vec::new();
    while let Some(batch) = receive_batch(receiver).await? {
        requested.extend(batch);
    }
    let (root, candidates) = match part {
        OverlayPart::Changes => (
            &layer_folders.written,
            find_candidates(layer_folders, OpaqueMarks::Reliable)?,
        ),
        OverlayPart::Image => (&layer_folders.image, requested),
    };
    send_layer(
        Packer::new(root.as_path(), candidates, &layer_folders.mount_points)?,
        sender,
    )
    .await
}

/// The next candidates, or `None` after the last.
async fn receive_batch(receiver: &mut Receiver) -> Result<Option<Vec<Candidate>>, Failure> {
    match receiver.next().await? {
        Item::Message(Message::Candidates(batch)) => Ok(Some(batch)),
        Item::End => Ok(None),
        // The client sends `Failed` in place of candidates that do not fit in a frame.
        _ => Err(Failure::new(
            FailureKind::InvalidInput,
            "a changed path is too long to be saved",
        )),
    }
}

async fn send_chunks(packer: &mut Packer, sender: &Sender) -> Result<(), Failure> {
    while let Some(chunk) = packer.next_chunk()? {
        sender.data(chunk.into()).await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn send_layer(mut packer: Packer, sender: &Sender) -> Reply {
    send_chunks(&mut packer, sender).await?;
    for path in packer.left_out {
        sender.message(&Message::LeftOut(path)).await?;
    }
    Ok(Message::Done)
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
