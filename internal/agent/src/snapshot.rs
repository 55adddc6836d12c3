//! The agent's part in files snapshots: packing a layer, and applying one.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::time::SystemTime;

use sandkit_linux::layer::{OpaqueMarks, Packer, find_candidates};
use sandkit_protocol::layer::{Candidate, LayerFolders, RestoreOptions};
use sandkit_protocol::wire::{ByteString, Failure, FailureKind, Item, Message, OverlayPart, Receiver, Sender};

use crate::Reply;
use crate::files::{Purpose, staged_path_in};
use crate::volumes::Volumes;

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
        ENGINE_FILES.map(Path::new).contains(&point.as_path()) && modified().is_ok_and(|time| time < started_at)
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
    let mut candidates = receive_candidates(receiver).await?;
    if !candidates
        .iter()
        .any(|candidate| matches!(candidate, Candidate::Written(path) if *path == probe.0))
    {
        let message = "the engine cannot see what this sandbox writes, as when its runtime keeps an overlay of its own";
        return Err(Failure::new(FailureKind::Unsupported, message));
    }
    drop(probe);
    candidates.extend(volumes.candidates()?);
    send_layer(Packer::new(Path::new("/"), candidates, &mount_points)?, sender).await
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
    let requested = receive_candidates(receiver).await?;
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

async fn receive_candidates(receiver: &mut Receiver) -> Result<Vec<Candidate>, Failure> {
    let mut candidates = Vec::new();
    loop {
        match receiver.next().await? {
            Item::Message(Message::Candidates(more)) => candidates.extend(more),
            Item::End => return Ok(candidates),
            // The client sends `Failed` in place of candidates that do not fit in a frame.
            _ => {
                return Err(Failure::new(
                    FailureKind::InvalidInput,
                    "a changed path is too long to be saved",
                ));
            }
        }
    }
}

async fn send_layer(mut packer: Packer, sender: &Sender) -> Reply {
    while let Some(chunk) = packer.next_chunk()? {
        sender.data(chunk.into()).await?;
        tokio::task::yield_now().await;
    }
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
