//! Reads host files and trees for an upload, off the async threads.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::driver::TreeItem;
use crate::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed, Transfer};

const CHUNK_BYTES: u64 = 256 * 1024;
/// How many items a blocking thread may read ahead of the upload.
const CHANNEL_CAPACITY: usize = 32;

/// Streams a host file's content, and returns the file's permission bits.
pub(super) async fn stream_file(path: PathBuf) -> Result<(Streamed<Bytes>, u32)> {
    let host_metadata = tokio::fs::metadata(&path).await.map_err(read_error(&path))?;
    if host_metadata.is_dir() {
        return Err(read_error(&path)(io::ErrorKind::IsADirectory.into()).with_fix("use `upload_dir`"));
    }
    let (sender, chunks) = channel();
    tokio::task::spawn_blocking(move || {
        if let Err(error) = read_chunks(&path, |chunk| send(&sender, chunk)) {
            sender.blocking_send(Err(error)).ok();
        }
    });
    Ok((chunks, permission_bits(&host_metadata)))
}

/// Streams the tree under `root`. Await the summary after the stream has been consumed.
pub(super) async fn stream_tree(root: PathBuf) -> Result<(Streamed<TreeItem>, impl Future<Output = Result<Transfer>>)> {
    if !tokio::fs::metadata(&root).await.map_err(read_error(&root))?.is_dir() {
        return Err(read_error(&root)(io::ErrorKind::NotADirectory.into()).with_fix("use `upload_file`"));
    }
    let (sender, items) = channel();
    let walker = tokio::task::spawn_blocking(move || {
        let mut transfer = Transfer::default();
        if let Err(error) = send_tree(&root, &sender, &mut transfer) {
            sender.blocking_send(Err(error)).ok();
        }
        transfer
    });
    Ok((items, async {
        walker
            .await
            .map_err(|cause| Error::io("the upload was interrupted", cause.into()))
    }))
}

fn send_tree(root: &Path, sender: &mpsc::Sender<Result<TreeItem>>, transfer: &mut Transfer) -> Result<()> {
    for dir_entry in walkdir::WalkDir::new(root).min_depth(1) {
        let dir_entry = dir_entry.map_err(|cause| {
            let path = cause.path().unwrap_or(root).to_owned();
            read_error(&path)(
                cause
                    .into_io_error()
                    .unwrap_or_else(|| io::Error::other("a loop of links")),
            )
        })?;
        let path = dir_entry.path();
        let entry = Entry::new(
            guest_path(path.strip_prefix(root).unwrap_or(path)),
            entry_metadata(path).map_err(read_error(path))?,
        );
        if !transfer.count_if_copyable(&entry) {
            continue;
        }
        let kind = entry.metadata.kind;
        send(sender, TreeItem::Entry(entry))?;
        if kind == FileKind::File {
            read_chunks(path, |chunk| {
                transfer.bytes += chunk.len() as u64;
                send(sender, TreeItem::Data(chunk))
            })?;
        }
    }
    Ok(())
}

fn read_chunks(path: &Path, mut deliver: impl FnMut(Bytes) -> Result<()>) -> Result<()> {
    let file = File::open(path).map_err(read_error(path))?;
    let expected = file.metadata().map_err(read_error(path))?.len().min(CHUNK_BYTES);
    loop {
        let mut chunk = Vec::with_capacity(usize::try_from(expected).unwrap_or(0));
        let length = (&file)
            .take(CHUNK_BYTES)
            .read_to_end(&mut chunk)
            .map_err(read_error(path))?;
        if length > 0 {
            deliver(chunk.into())?;
        }
        if (length as u64) < CHUNK_BYTES {
            return Ok(());
        }
    }
}

fn entry_metadata(path: &Path) -> io::Result<Metadata> {
    let host_metadata = fs::symlink_metadata(path)?;
    let mut metadata = Metadata::new(FileKind::Special, permission_bits(&host_metadata));
    metadata.modified = host_metadata.modified()?;
    if host_metadata.is_file() {
        metadata.kind = FileKind::File;
        metadata.size = host_metadata.len();
    } else if host_metadata.is_dir() {
        metadata.kind = FileKind::Folder;
    } else if host_metadata.is_symlink() {
        metadata.kind = FileKind::Symlink;
        metadata.link_target = Some(guest_path(&fs::read_link(path)?));
    }
    Ok(metadata)
}

#[cfg(unix)]
pub(super) fn permission_bits(host_metadata: &fs::Metadata) -> u32 {
    std::os::unix::fs::MetadataExt::mode(host_metadata) & super::PERMISSION_BITS
}

#[cfg(not(unix))]
pub(super) fn permission_bits(host_metadata: &fs::Metadata) -> u32 {
    if host_metadata.is_dir() { 0o755 } else { 0o644 }
}

fn guest_path(path: &Path) -> GuestPath {
    if cfg!(unix) {
        path.as_os_str().as_encoded_bytes().into()
    } else {
        path.to_string_lossy().replace('\\', "/").into()
    }
}

fn channel<T: Send + 'static>() -> (mpsc::Sender<Result<T>>, Streamed<T>) {
    let (sender, mut receiver) = mpsc::channel(CHANNEL_CAPACITY);
    (sender, stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
}

fn send<T>(sender: &mpsc::Sender<Result<T>>, item: T) -> Result<()> {
    sender
        .blocking_send(Ok(item))
        .map_err(|_| Error::new(ErrorKind::Other, "the upload was cancelled"))
}

fn read_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot read {} on the host", path.display()), cause)
}
