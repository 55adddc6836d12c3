//! Reads a capture, or any other layer's tar, as changes. The files' contents go to a [`LayerWriter`].

use std::collections::HashMap;
use std::io::{self, Read};
use std::{fmt, mem};

use sandkit_core::Error;
use sandkit_protocol::layer::content::for_each_chunk;
use sandkit_protocol::layer::format::{Kind, Member};
use sandkit_protocol::layer::{Cursor, Stamp, Time};
use sandkit_protocol::wire::ByteString;

use super::changes::{Changes, Entry, FileNode, LayerPath, Node};
use super::file::LayerWriter;
use super::tar_reader::for_each_member;

/// The guest decides how long a capture is, and its entries are held in memory.
const MAX_INDEX_BYTES: usize = 1 << 30;
/// What an entry takes in memory besides its path, its link's target, its attributes and its extents.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// Says that a capture left out a file which no known layer has.
#[derive(Debug)]
struct UnknownStamp;

impl fmt::Display for UnknownStamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it leaves out a file that no snapshot has")
    }
}

impl std::error::Error for UnknownStamp {}

/// Whether a capture with no cursor would succeed where `error` came.
pub(crate) fn is_unknown_stamp(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|source| source.downcast_ref::<io::Error>());
    cause
        .and_then(io::Error::get_ref)
        .is_some_and(|inner| inner.is::<UnknownStamp>())
}

#[derive(Default)]
pub(crate) struct CaptureOptions<'a> {
    /// The changes whose files the capture may refer to.
    pub(crate) known: Option<&'a Changes>,
    /// A folder to leave out.
    pub(crate) skipped: Option<LayerPath>,
}

#[derive(Default)]
pub(crate) struct Capture {
    pub(crate) changes: Changes,
    /// The paths that were written, and still count as the image's.
    as_in_image: Changes,
    clock: Option<Time>,
}

impl Capture {
    /// Blocks.
    pub(crate) fn read(tar: impl Read, writer: &mut LayerWriter, options: &CaptureOptions) -> io::Result<Self> {
        let known_entries = options.known.into_iter().flat_map(|known| known.0.values());
        let mut reader = Reader {
            capture: Self::default(),
            options,
            by_stamp: known_entries
                .filter_map(|entry| Some((entry.file()?.stamp?, entry)))
                .collect(),
            links: HashMap::new(),
            writer,
            buffer: Vec::new(),
            index_bytes: 0,
        };
        for_each_member(tar, |member, content| reader.add(member, content))?;
        Ok(reader.finish())
    }

    /// The cursor for the next capture. `None` unless the files that were mapped during this one are known.
    pub(crate) fn cursor(&self, mapped_files: Option<&[ByteString]>) -> Option<Cursor> {
        let inode_of = |path: &ByteString| Some(self.changes.get(&LayerPath::new(&path.0))?.file()?.stamp?.inode);
        Some(Cursor {
            time: self.clock?,
            mapped_inodes: mapped_files?.iter().filter_map(inode_of).collect(),
        })
    }

    /// Whether a path that `parent` changed is the image's again, which no layer on top of `parent` can express.
    pub(crate) fn reverts_part_of(&self, parent: &Changes, base: &Changes) -> bool {
        self.as_in_image
            .0
            .keys()
            .any(|path| parent.get(path).is_some() && base.get(path).is_none())
    }

    /// The changes since the image, for a sandbox that started from `base`.
    pub(crate) fn over(self, base: &Changes) -> Changes {
        let mut state = base.clone();
        for (path, written) in self.as_in_image.0 {
            // A single user cannot have changed the folder's owner, and has left its mode.
            if let Some(folder) = state.0.get_mut(&path).filter(|entry| entry.is_folder()) {
                folder.modified = written.modified;
                folder.xattrs = written.xattrs;
            }
        }
        state.overlay(self.changes);
        state
    }
}

struct Reader<'a> {
    capture: Capture,
    options: &'a CaptureOptions<'a>,
    by_stamp: HashMap<Stamp, &'a Entry>,
    /// The further names of each file that has several, by its first name.
    links: HashMap<LayerPath, Vec<LayerPath>>,
    writer: &'a mut LayerWriter,
    buffer: Vec<u8>,
    index_bytes: usize,
}

impl Reader<'_> {
    fn add(&mut self, member: Member, content: &mut dyn Read) -> io::Result<()> {
        let path = LayerPath::new(&member.path);
        if self
            .options
            .skipped
            .as_ref()
            .is_some_and(|folder| path.starts_with(folder))
            && member.kind != Kind::Clock
        {
            return Ok(());
        }
        let xattrs = member
            .xattrs
            .into_iter()
            .map(|(name, value)| (ByteString(name), ByteString(value)));
        let mut entry = Entry {
            node: Node::Deleted,
            mode: member.mode,
            owner: member.owner,
            modified: member.modified,
            xattrs: xattrs.collect(),
        };
        match member.kind {
            Kind::Deleted => entry = Entry::default(),
            Kind::Folder => {
                // An archive deletes a folder, and then adds it again, to hide what the image has there.
                let is_opaque = self.capture.changes.get(&path).is_some();
                entry.node = Node::Folder { is_opaque };
            }
            Kind::Symlink(target) => entry.node = Node::Symlink(ByteString(target)),
            Kind::HardLink(first) => entry = self.link(&path, LayerPath::new(&first), entry)?,
            Kind::File(_) | Kind::SparseFile { .. } => {
                entry.node = Node::File(self.store(&path, &member.kind, member.stamp, content)?);
            }
            Kind::Unchanged(stamp) => {
                entry = (*self
                    .by_stamp
                    .get(&stamp)
                    .ok_or_else(|| io::Error::other(UnknownStamp))?)
                .clone();
            }
            Kind::AsInImage => {
                self.count(&path, &entry)?;
                self.capture.as_in_image.0.insert(path, entry);
                return Ok(());
            }
            Kind::Clock => {
                self.capture.clock = Some(member.modified);
                return Ok(());
            }
        }
        if let Node::File(file) = &mut entry.node {
            file.links = None;
        }
        self.count(&path, &entry)?;
        self.capture.changes.0.insert(path, entry);
        Ok(())
    }

    fn count(&mut self, path: &LayerPath, entry: &Entry) -> io::Result<()> {
        let xattr_bytes: usize = entry
            .xattrs
            .iter()
            .map(|(name, value)| name.0.len() + value.0.len())
            .sum();
        let node_bytes = match &entry.node {
            Node::Symlink(target) => target.0.len(),
            Node::File(file) => size_of_val(&file.content.extents[..]),
            _ => 0,
        };
        self.index_bytes += path.len() + xattr_bytes + node_bytes + ENTRY_OVERHEAD_BYTES;
        if self.index_bytes > MAX_INDEX_BYTES {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(())
    }

    /// A file that was read only to be safe, and is as a known layer has it, is not stored again.
    fn store(
        &mut self,
        path: &LayerPath,
        kind: &Kind,
        stamp: Option<Stamp>,
        data: &mut dyn Read,
    ) -> io::Result<FileNode> {
        let mut content = self
            .writer
            .append(|visit| for_each_chunk(kind, data, &mut self.buffer, visit))?;
        if let Some(known) = self.options.known.and_then(|known| known.get(path)?.file())
            && known.stamp == stamp
            && known.content.equals(&content)
        {
            self.writer.discard(mem::replace(&mut content, known.content.clone()));
        }
        Ok(FileNode {
            content,
            stamp,
            links: None,
        })
    }

    fn link(&mut self, path: &LayerPath, first: LayerPath, mut own_entry: Entry) -> io::Result<Entry> {
        match self.capture.changes.get(&first) {
            Some(entry) if entry.file().is_some() => {
                let entry = entry.clone();
                self.links.entry(first).or_default().push(path.clone());
                Ok(entry)
            }
            // The file's first name was skipped, so its content is unknown.
            None if self.options.skipped.is_some() => {
                own_entry.node = Node::File(self.store(path, &Kind::File(0), None, &mut io::empty())?);
                Ok(own_entry)
            }
            _ => Err(io::Error::other("a hard link leads to no file")),
        }
    }

    fn finish(mut self) -> Capture {
        for (first, others) in &self.links {
            for name in others.iter().chain([first]) {
                if let Some(Entry {
                    node: Node::File(file), ..
                }) = self.capture.changes.0.get_mut(name)
                {
                    file.links = Some((first.clone(), others.len() + 1));
                }
            }
        }
        self.capture
    }
}
