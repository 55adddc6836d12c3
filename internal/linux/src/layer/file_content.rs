//! Reads a regular file as the content of a layer's entry, a chunk at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use rustix::fs::{SeekFrom, Stat, seek};
use rustix::io::Errno;
use sandkit_protocol::layer::content::{EXTENT_ALIGNMENT, EXTENT_HEADER_BYTES, extent_header};
use sandkit_protocol::layer::format::{Kind, padding};
use sandkit_protocol::wire::MAX_DATA;

/// Bounds the memory for one file's extents. The last extent takes the rest of the file, with its holes.
const MAX_EXTENTS: usize = 1 << 16;
/// The unit of `st_blocks`.
const STAT_BLOCK_BYTES: u64 = 512;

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

    /// The data in the `extents` of `file`.
    pub(super) fn sparse(file: File, size: u64, later_extents: VecDeque<Range<u64>>) -> (Kind, Self) {
        let packed_size_of = |extent: &Range<u64>| EXTENT_HEADER_BYTES + extent.end - extent.start;
        let packed_size = later_extents.iter().map(packed_size_of).sum();
        let content = Self {
            unread: file.take(0),
            later_extents,
            padding: padding(packed_size),
        };
        (Kind::SparseFile { size, packed_size }, content)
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

/// Whether fewer blocks are in use than the size needs.
pub(super) fn has_holes(stat: &Stat) -> bool {
    stat.st_blocks.unsigned_abs() * STAT_BLOCK_BYTES < stat.st_size.unsigned_abs()
}

/// At most `limit` ranges that hold all of the file's data. Of the holes, only the largest are left out.
pub(super) fn coarse_extents(file: &File, size: u64, limit: usize) -> io::Result<Vec<Range<u64>>> {
    let extents = Vec::from(data_extents(file, size)?);
    let mut gaps: Vec<_> = extents
        .windows(2)
        .map(|pair| pair[1].start.saturating_sub(pair[0].end))
        .collect();
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    let largest_bridged = gaps.get(limit - 1).copied().unwrap_or(0);
    let neighbours = extents.chunk_by(|a, b| b.start.saturating_sub(a.end) <= largest_bridged);
    Ok(neighbours.map(|run| run[0].start..run[run.len() - 1].end).collect())
}

pub(super) fn data_extents(file: &File, size: u64) -> io::Result<VecDeque<Range<u64>>> {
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
