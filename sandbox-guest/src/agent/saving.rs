//! The agent's part in snapshots.

use std::fs;
use std::io;
use std::path::Path;

use super::Reply;
use crate::layer::{Candidate, Packer};
use crate::os::descendants;
use crate::wire::{Failure, FailureKind, Item, Message, Raw, Receiver, Sender};

/// Shows, by turning up among the candidates, that whoever listed them can see this sandbox's writes.
struct Probe(Raw);

impl Drop for Probe {
    fn drop(&mut self) {
        fs::remove_file(self.0.as_path()).ok();
    }
}

/// Takes the candidates, and sends them as a layer.
pub(super) async fn pack(home: Raw, sender: &Sender, receiver: &mut Receiver) -> Reply {
    let probe = Probe(Raw::os(super::files::scratch_beside(Path::new("/any"), false)?));
    fs::write(probe.0.as_path(), "")?;
    let mounted = mount_points()?;
    sender.message(&Message::Held { home, mounted: mounted.clone() }).await?;
    let mut candidates = Vec::new();
    loop {
        match receiver.next().await? {
            Item::Message(Message::Candidates(more)) => candidates.extend(more),
            Item::End => break,
            _ => return Err(Failure::new(FailureKind::InvalidInput, "a changed path is too long to be saved")),
        }
    }
    if !candidates.iter().any(|candidate| matches!(candidate, Candidate::Written(path) if *path == probe.0)) {
        let message = "the engine cannot see what this sandbox writes, as when its runtime keeps an overlay of its own";
        return Err(Failure::new(FailureKind::Unsupported, message));
    }
    drop(probe);
    let mut packer = Packer::new(Path::new("/"), candidates, &mounted)?;
    while let Some(chunk) = packer.next_chunk()? {
        sender.data(chunk.into()).await?;
        tokio::task::yield_now().await;
    }
    for path in packer.left_out {
        sender.message(&Message::LeftOut(path)).await?;
    }
    Ok(Message::Done)
}

/// Every mount point but the root.
pub(super) fn mount_points() -> io::Result<Vec<Raw>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let points = table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    Ok(points.filter(|point| *point != b"/").map(unescape).collect())
}

/// The kernel writes a space, and a few other bytes, as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> Raw {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        let digits = rest.get(..3).filter(|_| *first == b'\\').and_then(|digits| std::str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        text = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    Raw(bytes)
}

/// Fails if a process uses a deleted file or folder that is on disk.
pub(super) fn refuse_deleted_files() -> Result<(), Failure> {
    let on_disk = |path: &str| {
        let path = path.strip_suffix(" (deleted)").filter(|path| path.starts_with('/'))?;
        (!["/dev/", "/memfd:", "/SYSV", "/proc/"].iter().any(|in_memory| path.starts_with(in_memory)))
            .then(|| path.to_owned())
    };
    for pid in descendants::numbered("/proc") {
        let folder = Path::new("/proc").join(pid.to_string());
        let descriptors = fs::read_dir(folder.join("fd")).into_iter().flatten().flatten().map(|entry| entry.path());
        let opened =
            descriptors.chain(["cwd", "exe"].map(|name| folder.join(name))).filter_map(|link| link.read_link().ok());
        let maps = String::from_utf8_lossy(&fs::read(folder.join("maps")).unwrap_or_default()).into_owned();
        let mapped = maps.lines().filter_map(|line| on_disk(&line[line.find('/')?..]));
        if let Some(path) = opened.filter_map(|path| on_disk(&path.to_string_lossy())).chain(mapped).next() {
            let name = fs::read_to_string(folder.join("comm")).unwrap_or_default();
            let message = format!(
                "it is deleted, and `{}` (pid {pid}) still uses it, which this runtime cannot save",
                name.trim()
            );
            return Err(Failure { path: Some(Raw::os(path)), ..Failure::new(FailureKind::Unsupported, message) });
        }
    }
    Ok(())
}
