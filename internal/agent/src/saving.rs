//! The agent's part in snapshots.

use std::fs;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use super::Reply;
use sandkit_linux::layer::Packer;
use sandkit_linux::layer::survey;
use sandkit_protocol::layer::{Candidate, Disk, Restore};
use sandkit_protocol::wire::{Failure, FailureKind, Item, Message, Part, Raw, Receiver, Sender};

/// An engine mounts these in every container, so leaving them out loses nothing until they are written.
const ENGINES_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// Shows, by turning up among the candidates, that whoever listed them can see this sandbox's writes.
struct Probe(Raw);

impl Drop for Probe {
    fn drop(&mut self) {
        fs::remove_file(self.0.as_path()).ok();
    }
}

/// Takes the candidates, and sends them as a layer.
pub(super) async fn pack(home: Raw, started_at: SystemTime, sender: &Sender, receiver: &mut Receiver) -> Reply {
    let probe = Probe(Raw::os(super::files::scratch_beside(Path::new("/any"), false)?));
    fs::write(probe.0.as_path(), "")?;
    let mounted = mount_points()?;
    let is_untouched = |point: &Raw| {
        let modified = || point.as_path().metadata().and_then(|found| found.modified());
        ENGINES_FILES.map(Path::new).contains(&point.as_path()) && modified().is_ok_and(|time| time < started_at)
    };
    let worth_naming = mounted.iter().filter(|point| !is_untouched(point)).cloned().collect();
    sender
        .message(&Message::Held {
            home,
            mounted: worth_naming,
        })
        .await?;
    let candidates = receive_candidates(receiver).await?;
    if !candidates
        .iter()
        .any(|candidate| matches!(candidate, Candidate::Written(path) if *path == probe.0))
    {
        let message = "the engine cannot see what this sandbox writes, as when its runtime keeps an overlay of its own";
        return Err(Failure::new(FailureKind::Unsupported, message));
    }
    drop(probe);
    send_layer(Packer::new(Path::new("/"), candidates, &mounted)?, sender).await
}

/// The same from `disk`. The candidates are the paths wanted of the image.
pub(super) async fn pack_own(disk: &Disk, part: Part, home: Raw, sender: &Sender, receiver: &mut Receiver) -> Reply {
    sender
        .message(&Message::Held {
            home,
            mounted: disk.mounted.clone(),
        })
        .await?;
    let wanted = receive_candidates(receiver).await?;
    let (root, candidates) = match part {
        Part::Changes => (&disk.written, survey(disk, true)?),
        Part::Image => (&disk.image, wanted),
    };
    send_layer(Packer::new(root.as_path(), candidates, &disk.mounted)?, sender).await
}

async fn receive_candidates(receiver: &mut Receiver) -> Result<Vec<Candidate>, Failure> {
    let mut candidates = Vec::new();
    loop {
        match receiver.next().await? {
            Item::Message(Message::Candidates(more)) => candidates.extend(more),
            Item::End => return Ok(candidates),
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

/// Applies the layer that comes next on `channel`, and reads all of it even if that fails.
pub(super) fn apply_from(channel: &fs::File, restore: &Restore, volumes: &[Raw]) -> Result<(), Failure> {
    let mut layer = io::Read::take(channel, restore.length);
    let applied = mount_points().map_err(Failure::from).and_then(|mut mounted| {
        mounted.retain(|point| !volumes.iter().any(|volume| volume.as_path() == point.as_path()));
        sandkit_linux::layer::apply(&mut layer, &restore.owners, &mounted)
    });
    io::copy(&mut layer, &mut io::sink())?;
    applied
}

/// Every mount point but the root.
pub(super) fn mount_points() -> io::Result<Vec<Raw>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let points = table
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    Ok(points.filter(|point| *point != b"/").map(unescape).collect())
}

/// The kernel writes a space, and a few other bytes, as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> Raw {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        let digits = rest
            .get(..3)
            .filter(|_| *first == b'\\')
            .and_then(|digits| std::str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        text = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    Raw(bytes)
}
