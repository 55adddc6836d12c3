//! Copies a disk or a memory image, which is mostly empty.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const CHUNK: usize = 1 << 20;
const HOLE: [u8; 16 * 1024] = [0; _];

/// Shares the blocks where the file system can, and otherwise leaves a hole for each run of zeros.
///
/// The copy is made as the steps are taken, so that a caller can do other work between them.
pub fn copy<'a>(source: &'a File, to: &Path) -> io::Result<impl Iterator<Item = io::Result<()>> + use<'a>> {
    let (target, size) = (File::create_new(to)?, source.metadata()?.len());
    let (mut offset, mut chunk) = (
        if ioctl_ficlone(&target, source).is_ok() {
            size
        } else {
            0
        },
        vec![0; CHUNK],
    );
    target.set_len(size)?;
    let mut step = move || {
        offset = match seek(source, SeekFrom::Data(offset)) {
            Ok(found) if found < size => found,
            Ok(_) | Err(Errno::NXIO) => return Ok(None),
            Err(cause) => return Err(cause.into()),
        };
        let length = source.read_at(&mut chunk, offset)?;
        for part in chunk[..length].chunks(HOLE.len()) {
            if !HOLE.starts_with(part) {
                target.write_all_at(part, offset)?;
            }
            offset += part.len() as u64;
        }
        Ok(Some(()))
    };
    Ok(std::iter::from_fn(move || step().transpose()))
}
