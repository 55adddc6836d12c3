//! Copies a disk or a memory image, which is mostly empty.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const CHUNK_SIZE: usize = 1 << 20;
/// The smallest run of zeros that becomes a hole.
const ZEROS: [u8; 16 * 1024] = [0; _];

/// Copies `source` to a new file: as a reflink where the file system can, and otherwise with a hole for each run
/// of zeros.
///
/// Each step of the iterator copies one chunk, so that a caller can do other work between the steps.
pub fn copy<'a>(source: &'a File, to: &Path) -> io::Result<impl Iterator<Item = io::Result<()>> + use<'a>> {
    let target = File::create_new(to)?;
    let size = source.metadata()?.len();
    let is_reflinked = ioctl_ficlone(&target, source).is_ok();
    let mut offset = if is_reflinked { size } else { 0 };
    let mut chunk = vec![0; CHUNK_SIZE];
    target.set_len(size)?;
    let mut step = move || {
        offset = match seek(source, SeekFrom::Data(offset)) {
            Ok(next_data) if next_data < size => next_data,
            Ok(_) | Err(Errno::NXIO) => return Ok(None),
            Err(cause) => return Err(cause.into()),
        };
        let length = source.read_at(&mut chunk, offset)?;
        for part in chunk[..length].chunks(ZEROS.len()) {
            if !ZEROS.starts_with(part) {
                target.write_all_at(part, offset)?;
            }
            offset += part.len() as u64;
        }
        Ok(Some(()))
    };
    Ok(std::iter::from_fn(move || step().transpose()))
}
