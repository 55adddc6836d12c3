//! Walks trees and builds them.

use std::fs::{self, File, Permissions, ReadDir};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, futimens, utimensat};
use tokio::task::coop::consume_budget;

use super::staged::{Staged, create_private};
use super::{describe, send_content};
use crate::users::User;
use sandkit_linux::open_regular;
use sandkit_protocol::wire::{Entry, EntryKind, Failure, FailureKind, Item, Message, Receiver, Sender};

/// Yields what is under a folder, depth first, each folder before its content.
pub(super) struct Walk<'a> {
    root: &'a Path,
    user: &'a User,
    recursive: bool,
    open: Vec<ReadDir>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(root: &'a Path, user: &'a User, recursive: bool) -> Result<Self, Failure> {
        Ok(Self {
            root,
            user,
            recursive,
            open: vec![user.at(root, |root| fs::read_dir(root))?],
        })
    }

    /// The next entry, with its full path. What vanishes meanwhile is passed over.
    pub(super) async fn next(&mut self) -> Result<Option<(PathBuf, Entry)>, Failure> {
        consume_budget().await;
        while let Some(folder) = self.open.last_mut() {
            let Some(found) = folder.next() else {
                self.open.pop();
                continue;
            };
            let path = found?.path();
            let visited = self.user.at(&path, |path| {
                let entry = describe(path, path.strip_prefix(self.root).unwrap_or(path))?;
                if self.recursive && entry.kind == EntryKind::Folder {
                    self.open.push(fs::read_dir(path)?);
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

pub(super) fn unless_vanished<T>(attempt: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match attempt {
        Err(failure) if failure.kind == FailureKind::NotFound => Ok(None),
        attempt => attempt.map(Some),
    }
}

pub(super) async fn list(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut walk = Walk::new(root, user, false)?;
    sender.message(&Message::Ready).await?;
    while let Some((_, entry)) = walk.next().await? {
        sender.message(&Message::Entry(entry)).await?;
    }
    Ok(())
}

pub(super) async fn download(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut walk = Walk::new(root, user, true)?;
    sender.message(&Message::Ready).await?;
    while let Some((path, entry)) = walk.next().await? {
        if entry.kind != EntryKind::File {
            sender.message(&Message::Entry(entry)).await?;
        } else if let Some(file) = unless_vanished(user.at(&path, open_regular))? {
            sender.message(&Message::Entry(entry)).await?;
            send_content(&file, sender).await?;
        }
    }
    Ok(())
}

pub(super) async fn upload(
    root: &Path,
    user: &User,
    keep_owners: bool,
    receiver: &mut Receiver,
) -> Result<(), Failure> {
    user.at(root, |root| fs::create_dir_all(root))?;
    let mut builder = Builder {
        keep_owners,
        ..Builder::new(user)
    };
    loop {
        match receiver.next().await? {
            Item::Message(Message::Entry(entry)) => builder.begin(root.join(entry.path.as_path()), entry)?,
            Item::Data(data) => builder.append(&data)?,
            _ => return builder.finish(),
        }
    }
}

/// Makes entries one after another. No file is left half written.
pub(super) struct Builder<'a> {
    user: &'a User,
    keep_owners: bool,
    pending: Option<PendingFile<'a>>,
    /// The folders that lead to the last entry. They get their modes and times when left.
    open_folders: Vec<(PathBuf, Entry)>,
}

struct PendingFile<'a> {
    file: File,
    staged: Staged<'a>,
    target: PathBuf,
    entry: Entry,
}

impl<'a> Builder<'a> {
    pub(super) fn new(user: &'a User) -> Self {
        Self {
            user,
            keep_owners: false,
            pending: None,
            open_folders: Vec::new(),
        }
    }

    pub(super) fn begin(&mut self, target: PathBuf, entry: Entry) -> Result<(), Failure> {
        self.settle(&target)?;
        let (user, owner) = (self.user, self.keep_owners.then_some((entry.uid, entry.gid)));
        let give = |path: &Path| owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)));
        match &entry.kind {
            EntryKind::Folder => {
                user.at(&target, |folder| {
                    make_folder(folder).and_then(|()| give(&folder.join(".")))
                })?;
                self.open_folders.push((target, entry));
            }
            EntryKind::Symlink(link) => {
                let mut staged = Staged::beside(&target, false, user)?;
                user.at(&target, |_| {
                    symlink(link.as_path(), staged.path())?;
                    give(staged.path())?;
                    Ok(utimensat(
                        CWD,
                        staged.path(),
                        &times(&entry),
                        AtFlags::SYMLINK_NOFOLLOW,
                    )?)
                })?;
                staged.move_to(&target)?;
            }
            EntryKind::File => {
                // A new file is written in place, which saves a rename for each.
                let (file, staged) = match user.at(&target, create_private) {
                    Err(failure) if failure.kind == FailureKind::AlreadyExists => {
                        let staged = Staged::beside(&target, true, user)?;
                        (user.at(&target, |_| create_private(staged.path()))?, staged)
                    }
                    created => (created?, Staged::at(target.clone(), user)),
                };
                if owner.is_some() {
                    user.at(&target, |_| give(staged.path()))?;
                }
                self.pending = Some(PendingFile {
                    file,
                    staged,
                    target,
                    entry,
                });
            }
            EntryKind::Special => {
                let message = "a pipe, a socket or a device cannot be copied";
                return user.at(&target, |_| Err(io::Error::new(io::ErrorKind::InvalidInput, message)));
            }
        }
        Ok(())
    }

    pub(super) fn append(&mut self, data: &[u8]) -> Result<(), Failure> {
        let pending = self
            .pending
            .as_mut()
            .ok_or_else(|| Failure::new(FailureKind::InvalidInput, "content came for no file"))?;
        self.user.at(&pending.target, |_| pending.file.write_all(data))
    }

    pub(super) fn finish(mut self) -> Result<(), Failure> {
        self.settle(Path::new(""))
    }

    /// Completes the last file, and each open folder that does not hold `next`.
    fn settle(&mut self, next: &Path) -> Result<(), Failure> {
        if let Some(PendingFile {
            file,
            mut staged,
            target,
            entry,
        }) = self.pending.take()
        {
            self.user.at(&target, |_| stamp(&file, &entry))?;
            staged.move_to(&target)?;
        }
        while let Some((folder, entry)) = self.open_folders.pop_if(|(folder, _)| !next.starts_with(folder)) {
            match self
                .user
                .at(&folder, |folder| stamp(&File::open(folder.join("."))?, &entry))
            {
                // Another user's folder, such as /tmp, can be filled but stays as it is.
                Err(failure) if failure.kind == FailureKind::PermissionDenied => {}
                stamped => stamped?,
            }
        }
        Ok(())
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(_) if path.is_dir() => {
            // An earlier upload may have left it read-only.
            let mode = path.metadata()?.permissions().mode();
            fs::set_permissions(path, Permissions::from_mode(mode | 0o700)).ok();
            Ok(())
        }
        made => made,
    }
}

fn stamp(file: &File, entry: &Entry) -> io::Result<()> {
    futimens(file, &times(entry))?;
    file.set_permissions(Permissions::from_mode(entry.mode))
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec {
        tv_sec: entry.modified.0,
        tv_nsec: entry.modified.1.into(),
    };
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}
