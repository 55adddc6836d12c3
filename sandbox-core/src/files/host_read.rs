//! Reads host files and trees for an upload, off the async threads.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::driver::TreeItem;
use crate::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed, Transfer};

const CHUNK: u64 = 256 * 1024;

/// A file's content and mode.
pub(super) async fn file(path: PathBuf) -> Result<(Streamed<Bytes>, u32)> {
    let found = tokio::fs::metadata(&path).await.map_err(unreadable(&path))?;
    if found.is_dir() {
        return Err(unreadable(&path)(io::ErrorKind::IsADirectory.into()).with_fix("use `upload_dir`"));
    }
    let (sender, chunks) = channel();
    tokio::task::spawn_blocking(move || {
        if let Err(error) = read_chunks(&path, |chunk| send(&sender, chunk)) {
            sender.blocking_send(Err(error)).ok();
        }
    });
    Ok((chunks, mode_of(&found)))
}

/// The items of the tree under `root`, and a summary to await once they are consumed.
pub(super) async fn tree(root: PathBuf) -> Result<(Streamed<TreeItem>, impl Future<Output = Result<Transfer>>)> {
    if !tokio::fs::metadata(&root).await.map_err(unreadable(&root))?.is_dir() {
        return Err(unreadable(&root)(io::ErrorKind::NotADirectory.into()).with_fix("use `upload_file`"));
    }
    let (sender, items) = channel();
    let walker = tokio::task::spawn_blocking(move || {
        let mut transfer = Transfer::default();
        if let Err(error) = walk(&root, &sender, &mut transfer) {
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

fn walk(root: &Path, sender: &mpsc::Sender<Result<TreeItem>>, transfer: &mut Transfer) -> Result<()> {
    for found in walkdir::WalkDir::new(root).min_depth(1) {
        let found = found.map_err(|cause| {
            let path = cause.path().unwrap_or(root).to_owned();
            unreadable(&path)(
                cause
                    .into_io_error()
                    .unwrap_or_else(|| io::Error::other("a loop of links")),
            )
        })?;
        let path = found.path();
        let entry = Entry::new(
            guest_path(path.strip_prefix(root).unwrap_or(path)),
            describe(path).map_err(unreadable(path))?,
        );
        if !transfer.admit(&entry) {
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
    let file = File::open(path).map_err(unreadable(path))?;
    let expected = file.metadata().map_err(unreadable(path))?.len().min(CHUNK);
    loop {
        let mut chunk = Vec::with_capacity(usize::try_from(expected).unwrap_or(0));
        let length = (&file).take(CHUNK).read_to_end(&mut chunk).map_err(unreadable(path))?;
        if length > 0 {
            deliver(chunk.into())?;
        }
        if (length as u64) < CHUNK {
            return Ok(());
        }
    }
}

fn describe(path: &Path) -> io::Result<Metadata> {
    let found = fs::symlink_metadata(path)?;
    let mut metadata = Metadata::new(FileKind::Special, mode_of(&found));
    metadata.modified = found.modified()?;
    if found.is_file() {
        (metadata.kind, metadata.size) = (FileKind::File, found.len());
    } else if found.is_dir() {
        metadata.kind = FileKind::Folder;
    } else if found.is_symlink() {
        (metadata.kind, metadata.link_target) = (FileKind::Symlink, Some(guest_path(&fs::read_link(path)?)));
    }
    Ok(metadata)
}

#[cfg(unix)]
pub(super) fn mode_of(found: &fs::Metadata) -> u32 {
    std::os::unix::fs::MetadataExt::mode(found) & 0o7777
}

#[cfg(not(unix))]
pub(super) fn mode_of(found: &fs::Metadata) -> u32 {
    if found.is_dir() { 0o755 } else { 0o644 }
}

fn guest_path(path: &Path) -> GuestPath {
    if cfg!(unix) {
        path.as_os_str().as_encoded_bytes().into()
    } else {
        path.to_string_lossy().replace('\\', "/").into()
    }
}

fn channel<T: Send + 'static>() -> (mpsc::Sender<Result<T>>, Streamed<T>) {
    let (sender, mut receiver) = mpsc::channel(32);
    (sender, stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
}

fn send<T>(sender: &mpsc::Sender<Result<T>>, item: T) -> Result<()> {
    sender
        .blocking_send(Ok(item))
        .map_err(|_| Error::new(ErrorKind::Other, "the upload was cancelled"))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot read {} on the host", path.display()), cause)
}
