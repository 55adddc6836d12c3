//! Reads an image that is a folder on the host: its fingerprint, and its content as a tar stream.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::Metadata;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::error::with_path;

/// Changes when the same files would give another image, so that no cache entry of an earlier release is used.
const READER_REVISION: &str = "3";

/// A hash that changes when the file at `path`, or anything in that folder, does. It covers only metadata.
pub(crate) fn fingerprint(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new_with_prefix(READER_REVISION);
    for entry in walk(path) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        hasher.update(entry.path().as_os_str().as_encoded_bytes());
        hasher.update(format!(
            "\0{} {} {}.{}\0",
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec()
        ));
    }
    Ok(hex::encode(hasher.finalize()))
}

/// The walk stays on one file system, so that a mounted `/proc` is not taken for content.
fn walk(root: &Path) -> WalkDir {
    WalkDir::new(root).same_file_system(true).sort_by_file_name()
}

/// Returns the folder as a tar stream, which another thread writes while the caller reads.
pub(crate) fn as_tar(root: PathBuf) -> io::Result<impl Read + Send> {
    let (reader, writer) = io::pipe()?;
    let writer_thread = std::thread::Builder::new().spawn(move || write_tar(&root, io::BufWriter::new(writer)))?;
    Ok(TarReader {
        pipe: io::BufReader::new(reader),
        writer_thread: Some(writer_thread),
    })
}

fn write_tar(root: &Path, output: impl Write) -> io::Result<()> {
    let mut builder = tar::Builder::new(output);
    builder.follow_symlinks(false);
    builder.sparse(false);
    let mut first_names_by_inode = HashMap::new();
    for entry in walk(root).min_depth(1) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let name = entry.path().strip_prefix(root).map_err(io::Error::other)?;
        let kind = metadata.file_type();
        if kind.is_socket() || kind.is_block_device() || kind.is_char_device() || kind.is_fifo() {
            continue;
        }
        let appended = match hard_link_target(&mut first_names_by_inode, name, &metadata) {
            Some(target) => builder.append_link(&mut hard_link_header(&metadata), name, target),
            None => builder.append_path_with_name(entry.path(), name),
        };
        appended.map_err(|cause| with_path(entry.path(), cause))?;
    }
    builder.into_inner()?.flush()
}

/// Returns the name under which the same file was seen before, or else remembers `name` as its first.
fn hard_link_target(
    first_names_by_inode: &mut HashMap<u64, PathBuf>,
    name: &Path,
    metadata: &Metadata,
) -> Option<PathBuf> {
    if !metadata.is_file() || metadata.nlink() <= 1 {
        return None;
    }
    match first_names_by_inode.entry(metadata.ino()) {
        Entry::Occupied(first_name) => Some(first_name.get().clone()),
        Entry::Vacant(slot) => {
            slot.insert(name.to_owned());
            None
        }
    }
}

fn hard_link_header(metadata: &Metadata) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_metadata(metadata);
    header.set_entry_type(tar::EntryType::Link);
    header.set_size(0);
    header
}

/// Reads the tar from a pipe. At the pipe's end, reports the writing thread's error if it had one.
struct TarReader {
    pipe: io::BufReader<io::PipeReader>,
    writer_thread: Option<JoinHandle<io::Result<()>>>,
}

impl Read for TarReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.pipe.read(buffer)?;
        let is_at_end = length == 0 && !buffer.is_empty();
        if is_at_end && let Some(thread) = self.writer_thread.take() {
            thread
                .join()
                .map_err(|_| io::Error::other("reading the folder was interrupted"))??;
        }
        Ok(length)
    }
}
