//! Reports changes under a folder, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::staged::{CREATING, REPLACING};
use super::tree::Walk;
use crate::users::User;
use sandkit_protocol::wire::{ChangeKind, EntryKind, Failure, FailureKind, Message, Raw, Sender};

/// Sends changes until the folder is removed or moved, or the caller leaves.
pub(super) async fn watch(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let inotify = inotify::init(CreateFlags::CLOEXEC).map_err(at_limit)?;
    let mut watch = Watch {
        inotify: sandkit_linux::watched(inotify, Interest::READABLE)?,
        folders: HashMap::new(),
        user,
        sender,
        replacing: None,
    };
    let root_id = watch.add(root)?;
    watch.add_below(root, false).await?;
    sender.message(&Message::Ready).await?;
    loop {
        for notice in watch.read().await? {
            if notice.flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                watch.add_below(root, false).await?;
                watch.send(ChangeKind::Overflowed, root).await?;
            } else if notice.folder == root_id && notice.flags.intersects(ReadFlags::DELETE_SELF | ReadFlags::MOVE_SELF)
            {
                return watch.send(ChangeKind::Removed, root).await;
            } else {
                watch.report(notice).await?;
            }
        }
    }
}

fn at_limit(cause: rustix::io::Errno) -> io::Error {
    match cause {
        rustix::io::Errno::NOSPC | rustix::io::Errno::MFILE => {
            io::Error::other("the host's limits under fs.inotify allow no more watches")
        }
        cause => cause.into(),
    }
}

struct Watch<'a> {
    inotify: AsyncFd<OwnedFd>,
    folders: HashMap<i32, PathBuf>,
    user: &'a User,
    sender: &'a Sender,
    /// The cookie of a move by which a file call is replacing a file.
    replacing: Option<u32>,
}

struct Notice {
    folder: i32,
    flags: ReadFlags,
    cookie: u32,
    name: Option<Vec<u8>>,
}

impl Watch<'_> {
    fn add(&mut self, folder: &Path) -> Result<i32, Failure> {
        let entries =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let flags =
            entries | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let id = self.user.at(folder, |folder| {
            inotify::add_watch(&self.inotify, folder, flags).map_err(at_limit)
        })?;
        self.folders.insert(id, folder.to_owned());
        Ok(id)
    }

    /// Watches the folders below `top`. A new folder may fill before its watch is set, so with
    /// `announce` what it holds is reported too.
    async fn add_below(&mut self, top: &Path, announce: bool) -> Result<(), Failure> {
        let mut unvisited = vec![top.to_owned()];
        while let Some(folder) = unvisited.pop() {
            let mut walk = match self.add(&folder).and_then(|_| Walk::new(&folder, self.user, false)) {
                Ok(walk) => walk,
                Err(failure) if failure.kind == FailureKind::Other => return Err(failure),
                // It has gone, or this user may not see inside.
                Err(_) => continue,
            };
            while let Ok(Some((path, entry))) = walk.next().await {
                if is_scratch(&entry.path.0) {
                    continue;
                }
                if announce {
                    self.send(ChangeKind::Created, &path).await?;
                }
                if entry.kind == EntryKind::Folder {
                    unvisited.push(path);
                }
            }
        }
        Ok(())
    }

    async fn read(&self) -> io::Result<Vec<Notice>> {
        self.inotify
            .async_io(Interest::READABLE, |inotify| {
                let mut buffer = [MaybeUninit::uninit(); 8192];
                let (mut reader, mut notices) = (inotify::Reader::new(inotify, &mut buffer), Vec::new());
                while notices.is_empty() || !reader.is_buffer_empty() {
                    let event = reader.next()?;
                    let name = event.file_name().map(|name| name.to_bytes().to_vec());
                    notices.push(Notice {
                        folder: event.wd(),
                        flags: event.events(),
                        cookie: event.cookie(),
                        name,
                    });
                }
                Ok(notices)
            })
            .await
    }

    async fn report(
        &mut self,
        Notice {
            folder,
            flags,
            cookie,
            name,
        }: Notice,
    ) -> Result<(), Failure> {
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&folder);
        }
        let Some((folder, name)) = self.folders.get(&folder).zip(name) else {
            return Ok(());
        };
        if is_scratch(&name) {
            if flags.contains(ReadFlags::MOVED_FROM) && name.starts_with(REPLACING.as_bytes()) {
                self.replacing = Some(cookie);
            }
            return Ok(());
        }
        let path = folder.join(OsStr::from_bytes(&name));
        let kind = if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            ChangeKind::Removed
        } else if flags.contains(ReadFlags::CREATE)
            || (flags.contains(ReadFlags::MOVED_TO) && self.replacing != Some(cookie))
        {
            ChangeKind::Created
        } else {
            ChangeKind::Modified
        };
        self.send(kind, &path).await?;
        if flags.contains(ReadFlags::ISDIR | ReadFlags::MOVED_FROM) {
            for (id, _) in self.folders.extract_if(|_, watched| watched.starts_with(&path)) {
                inotify::remove_watch(&self.inotify, id).ok();
            }
        } else if flags.contains(ReadFlags::ISDIR) && kind == ChangeKind::Created {
            self.add_below(&path, true).await?;
        }
        Ok(())
    }

    async fn send(&self, kind: ChangeKind, path: &Path) -> Result<(), Failure> {
        Ok(self
            .sender
            .message(&Message::Change {
                kind,
                path: Raw::os(path),
            })
            .await?)
    }
}

fn is_scratch(name: &[u8]) -> bool {
    [CREATING, REPLACING]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}
