//! One tar stream of an image, however it is stored.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest as _, Sha256};

use crate::digest::Digest;
use crate::failure::invalid;

#[derive(Debug, Clone)]
pub(crate) enum Layer {
    /// A tar file (plain, gzip or zstd), with the digest of its plain form if the image gives one.
    Tar(PathBuf, Option<Digest>),
    /// A folder, read as if it were one.
    Folder(PathBuf),
}

impl Layer {
    /// The plain tar stream. Compression is told by the first bytes, since names are often wrong.
    pub(crate) fn open(&self) -> io::Result<Box<dyn Read>> {
        let mut stream = match self {
            Self::Tar(path, _) => BufReader::with_capacity(128 * 1024, File::open(path)?),
            Self::Folder(path) => return Ok(Box::new(crate::folder::as_tar(path.clone())?)),
        };
        Ok(match stream.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(stream)?),
            _ => Box::new(stream),
        })
    }

    /// Visits each entry while the plain stream goes to `copy`. Fails unless the layer is whole
    /// and unchanged, and returns its digest.
    pub(crate) fn read_entries<W: Write>(
        &self,
        copy: W,
        mut visit: impl FnMut(&Path, &mut tar::Entry<Tee<W>>) -> io::Result<()>,
    ) -> io::Result<Digest> {
        let mut archive = tar::Archive::new(Tee {
            source: self.open()?,
            copy,
            hasher: Sha256::new(),
        });
        for (index, entry) in archive.entries()?.enumerate() {
            let mut entry = entry.map_err(|cause| match cause.raw_os_error() {
                None if index == 0 && cause.kind() == io::ErrorKind::Other => invalid("it is not a tar archive"),
                _ => cause,
            })?;
            let name = entry.path()?.into_owned();
            // Docker reads one form of these and the tar crate the other.
            let sparse_key = |found: io::Result<tar::PaxExtension>| {
                found.is_ok_and(|found| found.key_bytes().starts_with(b"GNU.sparse."))
            };
            if entry.header().entry_type().is_gnu_sparse()
                || entry.pax_extensions()?.is_some_and(|mut keys| keys.any(sparse_key))
            {
                return Err(invalid(format!(
                    "{} is stored as a sparse file, which needs a tar made without --sparse",
                    name.display()
                )));
            }
            visit(&name, &mut entry)
                .map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", name.display())))?;
        }
        let mut rest = archive.into_inner();
        let trailing = io::copy(&mut rest, &mut io::sink())?;
        let actual = Digest::from(rest.hasher);
        match self {
            Self::Tar(_, Some(expected)) => expected.verify(&actual)?,
            // The end mark is two blocks, of which one is left unless the cut fell between entries.
            _ if trailing == 0 => return Err(invalid("the archive is cut short")),
            _ => {}
        }
        Ok(actual)
    }
}

pub(crate) struct Tee<W> {
    source: Box<dyn Read>,
    copy: W,
    hasher: Sha256,
}

impl<W: Write> Read for Tee<W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        self.copy.write_all(&buffer[..length]).map(|()| length)
    }
}
