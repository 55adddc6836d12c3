//! Reads one layer of an image as a tar stream, however the layer is stored.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest as _, Sha256};

use crate::digest::Digest;
use crate::error::{invalid, with_path};
use crate::folder;

const READ_BUFFER_BYTES: usize = 128 * 1024;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

#[derive(Debug, Clone)]
pub(crate) enum ImageLayer {
    /// A tar file: plain, gzip or zstd.
    Tar {
        path: PathBuf,
        /// The digest of the uncompressed tar, if the image states one.
        digest: Option<Digest>,
    },
    /// A folder, which is read as if it were a tar file.
    Folder(PathBuf),
}

impl ImageLayer {
    /// Opens the uncompressed tar stream. The first bytes tell the compression, because extensions are often wrong.
    pub(crate) fn open(&self) -> io::Result<Box<dyn Read>> {
        let mut file = match self {
            Self::Tar { path, .. } => BufReader::with_capacity(READ_BUFFER_BYTES, File::open(path)?),
            Self::Folder(path) => return Ok(Box::new(folder::as_tar(path.clone())?)),
        };
        let first_bytes = file.fill_buf()?;
        if first_bytes.starts_with(GZIP_MAGIC) {
            Ok(Box::new(flate2::bufread::MultiGzDecoder::new(file)))
        } else if first_bytes.starts_with(ZSTD_MAGIC) {
            Ok(Box::new(zstd::Decoder::with_buffer(file)?))
        } else {
            Ok(Box::new(file))
        }
    }

    /// Calls `visit` for each entry, while the uncompressed stream is also written to `copy`.
    ///
    /// Returns the stream's digest. Fails if the layer is truncated or does not have the stated digest.
    pub(crate) fn read_entries<W: Write>(
        &self,
        copy: W,
        mut visit: impl FnMut(&Path, &mut tar::Entry<HashingTee<W>>) -> io::Result<()>,
    ) -> io::Result<Digest> {
        let mut archive = tar::Archive::new(HashingTee {
            source: self.open()?,
            copy,
            hasher: Sha256::new(),
        });
        for (index, entry) in archive.entries()?.enumerate() {
            let mut entry = match entry {
                Err(cause) if index == 0 && is_tar_format_error(&cause) => {
                    return Err(invalid("it is not a tar archive"));
                }
                result => result?,
            };
            let name = entry.path()?.into_owned();
            if is_sparse(&mut entry)? {
                let name = name.display();
                return Err(invalid(format!(
                    "{name} is stored as a sparse file, which needs a tar made without --sparse"
                )));
            }
            visit(&name, &mut entry).map_err(|cause| with_path(&name, cause))?;
        }
        let mut stream = archive.into_inner();
        let trailing_bytes = io::copy(&mut stream, &mut io::sink())?;
        let actual = Digest::from(stream.hasher);
        match self {
            Self::Tar {
                digest: Some(expected), ..
            } => expected.verify(&actual)?,
            // A tar ends with two zero blocks, and the reader stops after the first. So if nothing is left,
            // the file was truncated between two entries.
            _ if trailing_bytes == 0 => return Err(invalid("the archive is cut short")),
            _ => {}
        }
        Ok(actual)
    }
}

/// Whether the tar crate raised the error itself, as opposed to passing on a failed read.
fn is_tar_format_error(error: &io::Error) -> bool {
    error.raw_os_error().is_none() && error.kind() == io::ErrorKind::Other
}

/// Sparse files have a GNU format and a PAX format. Docker reads only one, and the tar crate only the other.
fn is_sparse(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    if entry.header().entry_type().is_gnu_sparse() {
        return Ok(true);
    }
    let Some(extensions) = entry.pax_extensions()? else {
        return Ok(false);
    };
    Ok(extensions
        .flatten()
        .any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")))
}

/// A reader that hashes everything that it reads, and writes a copy.
pub(crate) struct HashingTee<W> {
    source: Box<dyn Read>,
    copy: W,
    hasher: Sha256,
}

impl<W: Write> Read for HashingTee<W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        self.copy.write_all(&buffer[..length])?;
        Ok(length)
    }
}
