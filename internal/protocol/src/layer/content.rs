//! A regular file's content in a layer.
//!
//! A plain file's content is its bytes. A sparse file's is a series of extents in rising order. Each extent is an
//! offset and a length, as little-endian 64-bit numbers, and then that many bytes.

use std::io::{self, Read};

use super::format::{Kind, invalid};
use crate::wire::MAX_DATA;

/// Each extent starts at a multiple of this, and ends at one or at the file's end.
pub const EXTENT_ALIGNMENT: u64 = 4096;
/// The length of an [`extent_header`].
pub const EXTENT_HEADER_BYTES: u64 = 16;

/// What precedes an extent's bytes.
pub fn extent_header(offset: u64, length: u64) -> Vec<u8> {
    [offset.to_le_bytes(), length.to_le_bytes()].concat()
}

/// Calls `visit` with the offset and the bytes of each chunk of a file's data, and returns the file's size.
///
/// Chunks are aligned as extents are. `buffer` only saves an allocation for each file.
pub fn for_each_chunk(
    kind: &Kind,
    mut content: impl Read,
    buffer: &mut Vec<u8>,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    let mut read_extent = |content: &mut dyn Read, mut offset: u64, end: u64| {
        while offset < end {
            let wanted = (end - offset).min(MAX_DATA as u64);
            buffer.clear();
            if content.take(wanted).read_to_end(buffer)? as u64 != wanted {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the layer is cut short"));
            }
            visit(offset, buffer)?;
            offset += wanted;
        }
        Ok(())
    };
    let (size, mut unread) = match *kind {
        Kind::File(size) => return read_extent(&mut content, 0, size).map(|()| size),
        Kind::SparseFile { size, packed_size } => (size, packed_size),
        _ => return Err(invalid("the type of an entry")),
    };
    let mut previous_end = 0;
    while unread > 0 {
        let [offset, length] = [read_number(&mut content)?, read_number(&mut content)?];
        let end = offset.saturating_add(length);
        let is_aligned = offset % EXTENT_ALIGNMENT == 0 && (end % EXTENT_ALIGNMENT == 0 || end == size);
        if !is_aligned || offset < previous_end || end > size {
            return Err(invalid("an extent"));
        }
        read_extent(&mut content, offset, end)?;
        unread = unread.saturating_sub(EXTENT_HEADER_BYTES + length);
        previous_end = end;
    }
    Ok(size)
}

fn read_number(content: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    content.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(size: u64, extents: &[(u64, u64)]) -> io::Result<Vec<(u64, usize)>> {
        let mut content = Vec::new();
        for &(offset, length) in extents {
            content.extend(extent_header(offset, length));
            content.extend((0..length).map(|_| 7));
        }
        let packed_size = content.len() as u64;
        let mut chunks = Vec::new();
        let kind = Kind::SparseFile { size, packed_size };
        for_each_chunk(&kind, &content[..], &mut Vec::new(), |offset, data| {
            chunks.push((offset, data.len()));
            Ok(())
        })?;
        Ok(chunks)
    }

    #[test]
    fn extents_must_be_aligned_ordered_and_inside_the_file() {
        assert_eq!(read(9000, &[(0, 4096), (8192, 808)]).unwrap(), [(0, 4096), (8192, 808)]);
        for extents in [&[(1, 4095)][..], &[(0, 5)], &[(4096, 4096), (0, 4096)], &[(8192, 4096)]] {
            assert!(read(9000, extents).is_err(), "{extents:?}");
        }
    }
}
