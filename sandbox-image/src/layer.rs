//! One tar stream of an image, however it is stored.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

#[derive(Debug, Clone)]
pub(crate) enum Layer {
    /// A tar file: plain, gzip or zstd.
    Tar(PathBuf),
    /// A folder, read as if it were one.
    Folder(PathBuf),
}

impl Layer {
    /// The plain tar stream.
    pub(crate) fn open(&self) -> io::Result<Box<dyn Read + Send>> {
        match self {
            Self::Tar(path) => decompress(File::open(path)?),
            Self::Folder(path) => Ok(Box::new(crate::folder::as_tar(path.clone())?)),
        }
    }
}

/// Goes by the first bytes, since names and media types are often wrong.
pub(crate) fn decompress(stream: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut stream = BufReader::with_capacity(128 * 1024, stream);
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(stream)?),
        _ => Box::new(stream),
    })
}
