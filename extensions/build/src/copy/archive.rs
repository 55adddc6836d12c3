//! Unpacks a tar for `ADD`. Every function blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use sandkit_core::driver::TreeItem;
use sandkit_core::{Entry, FileKind, GuestPath, Metadata, Result};
use tar::EntryType;

use super::from_context::Sink;
use crate::context::{Context, read_error};

const CHUNK_BYTES: u64 = 256 << 10;

/// A tar in the context, and what a first pass over it has found.
pub(super) struct Archive {
    path: PathBuf,
    /// The folders that hold an entry before any entry lists them.
    pub(super) implied_folders: Vec<GuestPath>,
    /// The entries that have other names through hard links.
    link_targets: BTreeSet<GuestPath>,
}

/// The content of the hard links' targets, since each link is written as a copy.
struct Spool {
    file: File,
    /// Each target's metadata, and the offset of its content.
    originals: BTreeMap<GuestPath, (Metadata, u64)>,
}

impl Archive {
    /// `None` if the file is no tar. As in Docker, the content decides, and not the name.
    pub(super) fn survey(context: &Context, path: &Path) -> Result<Option<Self>> {
        let mut tar = open(context.open_file(path)?).map_err(read_error(path))?;
        let mut entries = tar.entries().map_err(read_error(path))?.peekable();
        if !matches!(entries.peek(), Some(Ok(_))) {
            return Ok(None);
        }
        let mut archive = Self {
            path: path.to_owned(),
            implied_folders: Vec::new(),
            link_targets: BTreeSet::new(),
        };
        let mut known_folders = BTreeSet::from([GuestPath::from("")]);
        let note = |entry: io::Result<tar::Entry<_>>| {
            let entry = entry?;
            let name = relative_name(&entry.path_bytes())?;
            let names: Vec<_> = name.components().collect();
            let parent = GuestPath::from(names[..names.len().saturating_sub(1)].join(&b'/'));
            if known_folders.insert(parent.clone()) {
                archive.implied_folders.push(parent);
            }
            match entry.header().entry_type() {
                EntryType::Directory => drop(known_folders.insert(name)),
                EntryType::Link => drop(archive.link_targets.insert(link_name(&entry)?)),
                _ => {}
            }
            Ok(())
        };
        entries.try_for_each(note).map_err(read_error(path))?;
        Ok(Some(archive))
    }

    pub(super) fn unpack(&self, context: &Context, sink: Sink) -> Result<()> {
        let file = context.open_file(&self.path)?;
        let send = |item| sink(item).map_err(io::Error::other);
        self.send_entries(file, &send).map_err(read_error(&self.path))
    }

    fn send_entries(&self, file: File, send: &dyn Fn(TreeItem) -> io::Result<()>) -> io::Result<()> {
        let mut spool = Spool {
            file: tempfile::tempfile()?,
            originals: BTreeMap::new(),
        };
        for entry in open(file)?.entries()? {
            let mut entry = entry?;
            let name = relative_name(&entry.path_bytes())?;
            let entry_type = entry.header().entry_type();
            if name.as_bytes().is_empty() || entry_type.is_pax_global_extensions() {
                continue;
            }
            let original = match entry_type {
                EntryType::Link => link_name(&entry)?,
                _ if self.link_targets.contains(&name) => {
                    let offset = spool.file.seek(SeekFrom::End(0))?;
                    io::copy(&mut entry, &mut spool.file)?;
                    spool.originals.insert(name.clone(), (metadata_of(&entry)?, offset));
                    name.clone()
                }
                _ => {
                    send_entry(Entry::new(name, metadata_of(&entry)?), &mut entry, send)?;
                    continue;
                }
            };
            let (metadata, offset) = spool
                .originals
                .get(&original)
                .ok_or_else(|| damaged("a hard link comes before its target"))?;
            spool.file.seek(SeekFrom::Start(*offset))?;
            send_entry(Entry::new(name, metadata.clone()), &spool.file, send)?;
        }
        Ok(())
    }
}

fn send_entry(entry: Entry, mut content: impl Read, send: &dyn Fn(TreeItem) -> io::Result<()>) -> io::Result<()> {
    let mut remaining = entry.metadata.size;
    send(TreeItem::Entry(entry))?;
    while remaining > 0 {
        let mut chunk = Vec::new();
        if content
            .by_ref()
            .take(remaining.min(CHUNK_BYTES))
            .read_to_end(&mut chunk)?
            == 0
        {
            return Err(damaged("the archive is cut short"));
        }
        remaining -= chunk.len() as u64;
        send(TreeItem::Data(chunk.into()))?;
    }
    Ok(())
}

fn open(file: File) -> io::Result<tar::Archive<Box<dyn Read>>> {
    let mut file = BufReader::new(file);
    let stream: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    };
    Ok(tar::Archive::new(stream))
}

fn metadata_of(entry: &tar::Entry<impl Read>) -> io::Result<Metadata> {
    let header = entry.header();
    let kind = match header.entry_type() {
        EntryType::Directory => FileKind::Folder,
        EntryType::Symlink => FileKind::Symlink,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => FileKind::File,
        _ => FileKind::Special,
    };
    // Some tools leave the field blank for root.
    let id =
        |field: io::Result<u64>| u32::try_from(field.unwrap_or(0)).map_err(|_| damaged("an owner is out of range"));
    let mut metadata = Metadata::new(kind, header.mode()? & 0o7777);
    (metadata.uid, metadata.gid) = (id(header.uid())?, id(header.gid())?);
    metadata.size = if kind == FileKind::File { entry.size() } else { 0 };
    metadata.modified = UNIX_EPOCH
        .checked_add(Duration::from_secs(header.mtime().unwrap_or(0)))
        .unwrap_or(UNIX_EPOCH);
    metadata.link_target = entry.link_name_bytes().map(|target| target.into_owned().into());
    Ok(metadata)
}

fn link_name(entry: &tar::Entry<impl Read>) -> io::Result<GuestPath> {
    relative_name(&entry.link_name_bytes().unwrap_or_default())
}

fn relative_name(name: &[u8]) -> io::Result<GuestPath> {
    let name = GuestPath::from(name);
    let names: Vec<_> = name.components().collect();
    if names.contains(&&b".."[..]) {
        return Err(damaged(format!("the name {name} leads out of the destination")));
    }
    Ok(names.join(&b'/').into())
}

fn damaged(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}
