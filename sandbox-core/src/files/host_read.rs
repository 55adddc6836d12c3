//! Reads host files and trees for an upload, off the async threads.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::upload_rules::{Upload, UploadRules};
use crate::driver::TreeItem;
use crate::internal::{blocking, read_capped};
use crate::{ByteSize, Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed, Transfer};

const CHUNK_BYTES: u64 = 256 * 1024;
const MAX_GIT_FILE_SIZE: ByteSize = ByteSize::kib(8);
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
pub(super) async fn stream_tree(
    root: PathBuf,
    options: Upload,
) -> Result<(Streamed<TreeItem>, impl Future<Output = Result<Transfer>>)> {
    if !tokio::fs::metadata(&root).await.map_err(read_error(&root))?.is_dir() {
        return Err(read_error(&root)(io::ErrorKind::NotADirectory.into()).with_fix("use `upload_file`"));
    }
    let rules_root = root.clone();
    let rules = blocking(move || UploadRules::new(&options, &rules_root)).await?;
    let (sender, items) = channel();
    let walker = tokio::task::spawn_blocking(move || {
        let mut transfer = Transfer::default();
        if let Err(error) = send_tree(&root, rules, &sender, &mut transfer) {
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

fn send_tree(
    root: &Path,
    mut rules: UploadRules,
    sender: &mpsc::Sender<Result<TreeItem>>,
    transfer: &mut Transfer,
) -> Result<()> {
    let mut walk = walkdir::WalkDir::new(root).min_depth(1).into_iter();
    while let Some(dir_entry) = walk.next() {
        let dir_entry = dir_entry.map_err(|cause| {
            let path = cause.path().unwrap_or(root).to_owned();
            read_error(&path)(
                cause
                    .into_io_error()
                    .unwrap_or_else(|| io::Error::other("a loop of links")),
            )
        })?;
        let path = dir_entry.path();
        let relative = guest_path(path.strip_prefix(root).unwrap_or(path));
        let is_folder = dir_entry.file_type().is_dir();
        if rules.excludes(&relative, is_folder) {
            transfer.ignored += 1;
            if is_folder {
                walk.skip_current_dir();
            }
            continue;
        }
        if is_folder {
            rules.enter_folder(path, &relative)?;
        }
        let entry = Entry::new(relative, entry_metadata(path).map_err(read_error(path))?);
        if !transfer.count_if_copyable(&entry) {
            continue;
        }
        let kind = entry.metadata.kind;
        if dir_entry.file_name() == ".git" && names_repository_outside(path, dir_entry.depth()) {
            transfer.note_orphaned_git_file(entry.path.clone());
        }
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

/// Whether `git_file`, which is `depth` names below the copied folder, leads to a repository outside that folder.
///
/// An absolute path counts as outside, since the copy has another place in the sandbox.
fn names_repository_outside(git_file: &Path, depth: usize) -> bool {
    let Some(repository) = named_repository(git_file) else {
        return false;
    };
    let levels_up = repository.components().take_while(|part| *part == Component::ParentDir);
    repository.has_root() || levels_up.count() >= depth
}

/// The target of a `.git` that is a symbolic link, or a file with a `gitdir:` line.
fn named_repository(git_file: &Path) -> Option<PathBuf> {
    if let Ok(target) = fs::read_link(git_file) {
        return Some(target);
    }
    let text = read_capped(git_file, MAX_GIT_FILE_SIZE).ok()?;
    Some(String::from_utf8_lossy(&text).strip_prefix("gitdir:")?.trim().into())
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
