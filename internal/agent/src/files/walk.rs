//! Reads the metadata of one path, or of every path in a tree. No symbolic link is followed.

use std::fs::{self, ReadDir};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandkit_protocol::wire::{ByteString, Entry, EntryKind, Failure, FailureKind};
use tokio::task::coop::consume_budget;

use crate::users::User;

/// How far a [`Walk`] goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    Children,
    Recursive,
}

/// Yields what is under a folder, depth first, each folder before its content.
pub(super) struct Walk<'a> {
    root: &'a Path,
    user: &'a User,
    depth: Depth,
    /// The folders that are being listed, innermost last.
    open_folders: Vec<ReadDir>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(root: &'a Path, user: &'a User, depth: Depth) -> Result<Self, Failure> {
        let open_folders = vec![user.act_on(root, |root| fs::read_dir(root))?];
        Ok(Self {
            root,
            user,
            depth,
            open_folders,
        })
    }

    /// The next entry, with its full path. A path that is removed during the walk is skipped.
    pub(super) async fn next(&mut self) -> Result<Option<(PathBuf, Entry)>, Failure> {
        consume_budget().await;
        while let Some(folder) = self.open_folders.last_mut() {
            let Some(child) = folder.next() else {
                self.open_folders.pop();
                continue;
            };
            let path = child?.path();
            let visited = self.user.act_on(&path, |path| {
                let entry = read_entry(path, path.strip_prefix(self.root).unwrap_or(path))?;
                if self.depth == Depth::Recursive && entry.kind == EntryKind::Folder {
                    self.open_folders.push(fs::read_dir(path)?);
                }
                Ok(entry)
            });
            if let Some(entry) = unless_vanished(visited)? {
                return Ok(Some((path, entry)));
            }
        }
        Ok(None)
    }
}

/// Turns a `NotFound` failure into `None`.
pub(super) fn unless_vanished<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Err(failure) if failure.kind == FailureKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The entry for `path` itself, whose relative path is empty.
pub(super) fn stat(path: &Path, user: &User) -> Result<Entry, Failure> {
    user.act_on(path, |path| read_entry(path, Path::new("")))
}

fn read_entry(path: &Path, relative_path: &Path) -> io::Result<Entry> {
    entry_of(&path.symlink_metadata()?, path, relative_path)
}

/// The entry for `path`, whose own `metadata` the caller has read.
pub(super) fn entry_of(metadata: &fs::Metadata, path: &Path, relative_path: &Path) -> io::Result<Entry> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Folder,
        kind if kind.is_symlink() => EntryKind::Symlink(ByteString::from_os_str(fs::read_link(path)?)),
        _ => EntryKind::Special,
    };
    Ok(Entry {
        path: ByteString::from_os_str(relative_path),
        size: if kind == EntryKind::File { metadata.len() } else { 0 },
        kind,
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified: (metadata.mtime(), metadata.mtime_nsec().try_into().unwrap_or(0)),
    })
}
