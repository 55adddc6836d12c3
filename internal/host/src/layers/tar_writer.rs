//! Writes changes as a tar, and checks each file against its digest on the way.

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::io::{self, BufWriter, Read, Write};

use sandkit_protocol::layer::content::{EXTENT_HEADER_BYTES, extent_header};
use sandkit_protocol::layer::format::{BLOCK, Kind, Member, padding};
use sandkit_protocol::wire::MAX_DATA;

use super::changes::{Changes, Entry, LayerPath, Node};
use super::file::Content;

/// Who reads the tar.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// sandkit's own program, which takes sparse files.
    Internal,
    /// Any release of sandkit, and plain `tar`.
    Archive,
    /// Whatever unpacks an OCI image.
    Image,
}

impl Changes {
    /// Blocks. After an error, the output must be discarded.
    pub(crate) fn write_tar(&self, dialect: Dialect, output: &mut dyn Write) -> io::Result<()> {
        let mut writer = TarWriter {
            output: BufWriter::with_capacity(MAX_DATA, output),
            dialect,
        };
        let mut first_names = HashMap::new();
        for (path, entry) in &self.0 {
            match &entry.node {
                Node::Deleted => writer.delete(path.to_bytes())?,
                Node::Symlink(target) => writer.header(path, entry, Kind::Symlink(target.0.clone()))?,
                Node::Folder { is_opaque } => writer.folder(path, entry, *is_opaque)?,
                Node::File(file) if file.links.is_none() => writer.file(path, entry, &file.content)?,
                Node::File(file) => match first_names.entry((&file.links, file.stamp, file.content.location())) {
                    MapEntry::Occupied(first) => {
                        writer.header(path, entry, Kind::HardLink(LayerPath::to_bytes(first.get())))?
                    }
                    MapEntry::Vacant(first) => {
                        first.insert(path.clone());
                        writer.file(path, entry, &file.content)?;
                    }
                },
            }
        }
        // Two empty blocks end a tar.
        writer.zeros(2 * BLOCK as u64)?;
        writer.output.flush()
    }
}

struct TarWriter<'a> {
    output: BufWriter<&'a mut dyn Write>,
    dialect: Dialect,
}

impl TarWriter<'_> {
    fn member(&mut self, member: &Member) -> io::Result<()> {
        let mut headers = Vec::new();
        match self.dialect {
            Dialect::Image => member.write_for_image(&mut headers)?,
            Dialect::Internal | Dialect::Archive => member.write(&mut headers)?,
        }
        self.output.write_all(&headers)
    }

    fn header(&mut self, path: &LayerPath, entry: &Entry, kind: Kind) -> io::Result<()> {
        self.member(&Member {
            path: path.to_bytes(),
            kind,
            mode: entry.mode,
            owner: entry.owner,
            modified: entry.modified,
            xattrs: entry
                .xattrs
                .iter()
                .map(|(name, value)| (name.0.clone(), value.0.clone()))
                .collect(),
            stamp: None,
        })
    }

    fn delete(&mut self, path: Vec<u8>) -> io::Result<()> {
        self.member(&Member {
            path,
            ..Member::default()
        })
    }

    fn folder(&mut self, path: &LayerPath, entry: &Entry, is_opaque: bool) -> io::Result<()> {
        if is_opaque && self.dialect != Dialect::Image {
            self.delete(path.to_bytes())?;
        }
        self.header(path, entry, Kind::Folder)?;
        if is_opaque && self.dialect == Dialect::Image {
            // With a deletion's own prefix, this is OCI's opaque whiteout.
            self.delete([&path.to_bytes()[..], b"/.wh..opq"].concat())?;
        }
        Ok(())
    }

    fn file(&mut self, path: &LayerPath, entry: &Entry, content: &Content) -> io::Result<()> {
        let size = content.size;
        let is_sparse = self.dialect == Dialect::Internal && content.stored_size() < size;
        let (kind, length) = if is_sparse {
            let packed_size = content.stored_size() + EXTENT_HEADER_BYTES * content.extents.len() as u64;
            (Kind::SparseFile { size, packed_size }, packed_size)
        } else {
            (Kind::File(size), size)
        };
        self.header(path, entry, kind)?;
        let mut extents = content.extents.iter().peekable();
        let mut end = 0;
        content.read(&mut |offset, chunk| {
            match extents.next_if(|(start, _)| *start == offset) {
                Some(&(start, length)) if is_sparse => self.output.write_all(&extent_header(start, length))?,
                _ => self.zeros(offset - end)?,
            }
            end = offset + chunk.len() as u64;
            self.output.write_all(chunk)
        })?;
        self.zeros(if is_sparse { 0 } else { size - end } + padding(length) as u64)
    }

    fn zeros(&mut self, length: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(length), &mut self.output).map(drop)
    }
}
