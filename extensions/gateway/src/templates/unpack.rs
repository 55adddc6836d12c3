//! Unpacks a client's tar on the host, within limits on its size and on the memory that it takes.

use std::cell::Cell;
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use tar::EntryType;

use super::folder_modes::FolderModes;

const MAX_ENTRIES: usize = 1_000_000;
/// The `tar` crate holds an entry's long name and extended headers in memory, however large they are.
const MAX_HEADER_BYTES: usize = 1 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// A reader that fails once it has read more than `allowance`, which its user keeps setting.
struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(length);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's headers are over 1MiB"))?);
        Ok(length)
    }
}

/// Unpacks a tar, which may be gzipped, and returns its plain size. The `tar` crate writes nothing outside `folder`, and drops setuid bits.
pub(super) fn unpack(archive: impl Read, folder: &Path, max_size: ByteSize) -> Result<u64> {
    let malformed = |cause| Error::new(ErrorKind::InvalidInput, format!("cannot unpack the upload: {cause}"));
    let too_large = |what| {
        Error::new(
            ErrorKind::LimitExceeded,
            format!("the upload is over the limit of {what}"),
        )
    };
    let mut archive = BufReader::new(archive);
    let plain: Box<dyn Read> = if archive.fill_buf().map_err(malformed)?.starts_with(GZIP_MAGIC) {
        Box::new(flate2::bufread::GzDecoder::new(archive))
    } else {
        Box::new(archive)
    };
    let mut limited = plain.take(max_size.as_u64().saturating_add(1));
    let mut modes = FolderModes::default();
    let unpacked = unpack_entries(&mut limited, folder, &mut modes);
    // Reading to the end checks gzip's checksum.
    let unpacked = unpacked.and_then(|is_whole| io::copy(&mut limited, &mut io::sink()).map(|_| is_whole));
    match unpacked {
        _ if limited.limit() == 0 => Err(too_large(max_size.to_string())),
        Ok(true) => {
            modes.apply_under(folder).map_err(malformed)?;
            Ok(max_size.as_u64().saturating_add(1) - limited.limit())
        }
        Ok(false) => Err(too_large(format!("{MAX_ENTRIES} files"))),
        Err(cause) => Err(malformed(cause)),
    }
}

/// Returns `false` if there are too many entries. No error names `folder`, which is the operator's business.
fn unpack_entries(plain: impl Read, folder: &Path, modes: &mut FolderModes) -> io::Result<bool> {
    fs::create_dir(folder)?;
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let rationed = Rationed {
        source: plain,
        allowance: &allowance,
    };
    for (index, entry) in tar::Archive::new(rationed).entries()?.enumerate() {
        if index == MAX_ENTRIES {
            return Ok(false);
        }
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let refusal = |why: &str| io::Error::other(format!("{path:?} {why}"));
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Regular | EntryType::Directory | EntryType::Symlink | EntryType::Link => {}
            _ => return Err(refusal("is not a file, a folder or a link")),
        }
        allowance.set(usize::MAX);
        let unpacked = entry.unpack_in(folder);
        allowance.set(MAX_HEADER_BYTES);
        match unpacked {
            Ok(true) => {}
            Ok(false) => return Err(refusal("leads out of the build's context")),
            Err(cause) => return Err(refusal(&format!("cannot be written: {}", cause.kind()))),
        }
        if entry.header().entry_type().is_dir() {
            let relative = path.strip_prefix("/").unwrap_or(&path);
            modes.defer(&folder.join(relative), entry.header().mode()?)?;
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(unix)]
    #[test]
    fn folders_keep_their_modes_and_can_be_filled_and_removed() {
        use std::os::unix::fs::MetadataExt;

        let folders = [("sealed", 0o555), ("sealed/inner", 0o500), ("shared", 0o1777)];
        let mut archive = tar::Builder::new(Vec::new());
        for (name, mode) in folders {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(EntryType::Directory);
            header.set_size(0);
            header.set_mode(mode);
            archive.append_data(&mut header, name, io::empty()).unwrap();
        }
        let scratch = tempfile::tempdir().unwrap();
        let upload = scratch.path().join("new");
        unpack(&*archive.into_inner().unwrap(), &upload, ByteSize::mib(1)).unwrap();
        for (name, mode) in folders {
            assert_eq!(upload.join(name).metadata().unwrap().mode() & 0o7777, mode, "{name}");
        }
        crate::templates::folder_modes::remove_tree(&upload).unwrap();
        assert!(!upload.exists());
    }

    #[test]
    fn a_large_file_is_unpacked_and_a_large_name_is_refused() {
        let large = 2 * MAX_HEADER_BYTES;
        for (name, size, refusal) in [("a".to_owned(), large, None), ("a".repeat(large), 0, Some("headers"))] {
            let mut archive = tar::Builder::new(Vec::new());
            let mut header = tar::Header::new_gnu();
            header.set_size(size as u64);
            archive.append_data(&mut header, name, &*vec![0; size]).unwrap();
            let folder = tempfile::tempdir().unwrap();
            let unpacked = unpack(
                &*archive.into_inner().unwrap(),
                &folder.path().join("new"),
                ByteSize::mib(8),
            );
            match refusal {
                Some(word) => assert!(unpacked.unwrap_err().message().contains(word)),
                None => assert!(unpacked.unwrap() > size as u64),
            }
        }
    }
}
