//! Reads a regular file as the content of a layer's entry, a chunk at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sandkit_protocol::layer::content::{EXTENT_ALIGNMENT, EXTENT_HEADER_BYTES, extent_header};
use sandkit_protocol::layer::format::{Kind, padding};
use sandkit_protocol::wire::MAX_DATA;

/// Bounds the memory for one file's extents. The last extent takes the rest of the file, with its holes.
const MAX_EXTENTS: usize = 1 << 16;

/// A file whose header is in the layer, and whose content is not yet all there.
#[derive(Debug)]
pub(super) struct FileContent {
    /// The limit is what is left of the current extent.
    unread: io::Take<File>,
    later_extents: VecDeque<Range<u64>>,
    padding: usize,
}

impl FileContent {
    /// The next `size` bytes of `file`.
    pub(super) fn plain(file: File, size: u64) -> (Kind, Self) {
        let content = Self {
            unread: file.take(size),
            later_extents: VecDeque::new(),
            padding: padding(size),
        };
        (Kind::File(size), content)
    }

    /// The data of `file`, without its holes.
    pub(super) fn sparse(file: File, size: u64) -> io::Result<(Kind, Self)> {
        let later_extents = data_extents(&file, size)?;
        let packed_size_of = |extent: &Range<u64>| EXTENT_HEADER_BYTES + extent.end - extent.start;
        let packed_size = later_extents.iter().map(packed_size_of).sum();
        let content = Self {
            unread: file.take(0),
            later_extents,
            padding: padding(packed_size),
        };
        Ok((Kind::SparseFile { size, packed_size }, content))
    }

    /// Appends to `chunk` until it is full. Returns whether any content is left.
    pub(super) fn fill_chunk(&mut self, chunk: &mut Vec<u8>) -> io::Result<bool> {
        while chunk.len() < MAX_DATA {
            if self.unread.limit() > 0 {
                let room = (MAX_DATA - chunk.len()) as u64;
                if (&mut self.unread).take(room).read_to_end(chunk)? == 0 {
                    return Err(changed_meanwhile());
                }
            } else if let Some(extent) = self.later_extents.pop_front() {
                chunk.extend(extent_header(extent.start, extent.end - extent.start));
                self.unread.get_mut().seek(io::SeekFrom::Start(extent.start))?;
                self.unread.set_limit(extent.end - extent.start);
            } else {
                chunk.resize(chunk.len() + self.padding, 0);
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn data_extents(file: &File, size: u64) -> io::Result<VecDeque<Range<u64>>> {
    let mut extents = VecDeque::new();
    let mut end = 0;
    while end < size {
        let data = match seek(file, SeekFrom::Data(end)) {
            Ok(data) if data < size => data,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(cause) => return Err(cause.into()),
        };
        end = match extents.len() {
            MAX_EXTENTS => size,
            _ => seek(file, SeekFrom::Hole(data))?.max(data + 1),
        };
        end = end.next_multiple_of(EXTENT_ALIGNMENT).min(size);
        extents.push_back(data - data % EXTENT_ALIGNMENT..end);
    }
    Ok(extents)
}

pub(super) fn changed_meanwhile() -> io::Error {
    io::Error::other("it changed while it was being saved")
}
