//! Reads one folder out of an archive's tar. The archive may come from anyone.

use std::collections::HashSet;
use std::io::{self, Read};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, stream};
use tar::EntryType;
use tokio::sync::mpsc;

use crate::driver::{Section, TreeItem};
use crate::files::PERMISSION_BITS;
use crate::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Streamed};

const CHUNK_BYTES: u64 = 256 * 1024;
const READ_BUFFER_BYTES: usize = 64 * 1024;
/// How many items the blocking thread may read ahead of the upload.
const CHANNEL_CAPACITY: usize = 32;

/// Streams the entries of `tar` at and under `folder`, with absolute paths.
pub(super) fn unpack_folder(tar: Section, folder: GuestPath) -> Streamed<TreeItem> {
    let (sender, mut receiver) = mpsc::channel(CHANNEL_CAPACITY);
    tokio::task::spawn_blocking(move || {
        let send = |item| {
            sender
                .blocking_send(Ok(item))
                .map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
        };
        if let Err(cause) = read_folder(tar, &folder, send) {
            let message = format!(
                "the archive is corrupt: {}",
                cause.to_string().replace(char::is_control, "")
            );
            // The send fails only if the upload has stopped already.
            sender
                .blocking_send(Err(Error::new(ErrorKind::InvalidData, message)))
                .ok();
        }
    });
    stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed()
}

fn read_folder(tar: Section, folder: &GuestPath, send: impl Fn(TreeItem) -> io::Result<()>) -> io::Result<()> {
    let mut known_folders = HashSet::from([folder.split_last().0]);
    let mut seen_paths = HashSet::new();
    for member in tar::Archive::new(io::BufReader::with_capacity(READ_BUFFER_BYTES, tar)).entries()? {
        let mut member = member?;
        let entry = parse_entry(&mut member)?;
        if !entry.path.starts_with(folder) {
            continue;
        }
        // Each path must appear once, in a folder that came before it, so that nothing is written through a link.
        let is_folder = entry.metadata.kind == FileKind::Folder;
        let has_known_parent = known_folders.contains(&entry.path.split_last().0);
        let is_new = seen_paths.insert(entry.path.clone());
        if !has_known_parent || !is_new || (entry.path == *folder && !is_folder) {
            return Err(io::Error::other(format!("the entry {} is out of place", entry.path)));
        }
        if is_folder {
            known_folders.insert(entry.path.clone());
        }
        let mut unread = entry.metadata.size;
        send(TreeItem::Entry(entry))?;
        while unread > 0 {
            let mut chunk = vec![0; usize::try_from(unread.min(CHUNK_BYTES)).unwrap_or(0)];
            member.read_exact(&mut chunk)?;
            unread -= chunk.len() as u64;
            send(TreeItem::Data(chunk.into()))?;
        }
    }
    Ok(())
}

fn parse_entry(member: &mut tar::Entry<impl Read>) -> io::Result<Entry> {
    let path = GuestPath::from(&*member.path_bytes()).normalized();
    let invalid_entry = || io::Error::other(format!("the entry {path} is not valid"));
    let nanoseconds = member.pax_extensions()?.and_then(modified_nanoseconds).unwrap_or(0);
    if path.components().any(|name| name == b"..") {
        return Err(invalid_entry());
    }
    let header = member.header();
    let kind = match header.entry_type() {
        EntryType::Regular => FileKind::File,
        EntryType::Directory => FileKind::Folder,
        EntryType::Symlink => FileKind::Symlink,
        _ => return Err(invalid_entry()),
    };
    let mut metadata = Metadata::new(kind, header.mode()? & PERMISSION_BITS);
    metadata.size = if kind == FileKind::File { member.size() } else { 0 };
    metadata.uid = header.uid()?.try_into().map_err(|_| invalid_entry())?;
    metadata.gid = header.gid()?.try_into().map_err(|_| invalid_entry())?;
    metadata.modified = UNIX_EPOCH
        .checked_add(Duration::new(header.mtime()?, nanoseconds))
        .ok_or_else(invalid_entry)?;
    metadata.link_target = member.link_name_bytes().map(|target| GuestPath::from(&*target));
    Ok(Entry::new(path, metadata))
}

/// The fractional part of the PAX extension `mtime`, which has the form `SECONDS.FRACTION`.
fn modified_nanoseconds(extensions: tar::PaxExtensions<'_>) -> Option<u32> {
    let mtime = extensions.flatten().find(|extension| extension.key() == Ok("mtime"))?;
    let (_, fraction) = mtime.value().ok()?.split_once('.')?;
    // Pads or cuts the fraction to nine digits.
    format!("{fraction:0<9.9}").parse().ok()
}
