//! A root file system that is a folder on the host.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// Changes when the file or anything in the folder does. It reads no content.
pub(crate) fn fingerprint(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    for entry in walk(path) {
        let entry = entry?;
        let found = entry.metadata()?;
        hasher.update(entry.path().as_os_str().as_encoded_bytes());
        hasher.update(format!(
            "\0{} {} {}.{}\0",
            found.ino(),
            found.len(),
            found.ctime(),
            found.ctime_nsec()
        ));
    }
    Ok(hex::encode(hasher.finalize()))
}

/// Stays on one file system, so that a mounted `/proc` is not taken for content.
fn walk(root: &Path) -> WalkDir {
    WalkDir::new(root).same_file_system(true).sort_by_file_name()
}

/// The folder as a tar stream, made by another thread as it is read.
pub(crate) fn as_tar(root: PathBuf) -> io::Result<impl Read + Send> {
    let (pipe, writer) = io::pipe()?;
    let writing = std::thread::Builder::new().spawn(move || write_tar(&root, io::BufWriter::new(writer)))?;
    Ok(Produced {
        pipe: io::BufReader::new(pipe),
        writing: Some(writing),
    })
}

fn write_tar(root: &Path, output: impl Write) -> io::Result<()> {
    let mut builder = tar::Builder::new(output);
    builder.follow_symlinks(false);
    builder.sparse(false);
    append_all(root, &mut builder)?;
    builder.into_inner()?.flush()
}

fn append_all(root: &Path, builder: &mut tar::Builder<impl Write>) -> io::Result<()> {
    let mut first_names = HashMap::new();
    for entry in walk(root).min_depth(1) {
        let entry = entry?;
        let (found, name) = (
            entry.metadata()?,
            entry.path().strip_prefix(root).map_err(io::Error::other)?,
        );
        let kind = found.file_type();
        if kind.is_socket() || kind.is_block_device() || kind.is_char_device() || kind.is_fifo() {
            continue;
        }
        let first = (kind.is_file() && found.nlink() > 1)
            .then(|| first_names.entry(found.ino()).or_insert_with(|| name.to_owned()));
        match first.filter(|first| *first != name) {
            Some(first) => builder.append_link(&mut hard_link_header(&found), name, first),
            None => builder.append_path_with_name(entry.path(), name),
        }
        .map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", entry.path().display())))?;
    }
    Ok(())
}

fn hard_link_header(found: &Metadata) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_metadata(found);
    header.set_entry_type(tar::EntryType::Link);
    header.set_size(0);
    header
}

/// Ends with the producing thread's error, if it had one.
struct Produced {
    pipe: io::BufReader<io::PipeReader>,
    writing: Option<JoinHandle<io::Result<()>>>,
}

impl Read for Produced {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.pipe.read(buffer)?;
        if let Some(writing) = self.writing.take_if(|_| length == 0 && !buffer.is_empty()) {
            writing
                .join()
                .map_err(|_| io::Error::other("reading the folder was interrupted"))??;
        }
        Ok(length)
    }
}
