//! Reports changes under a folder, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sandkit_protocol::config::{STAGED_REPLACE_PREFIX, is_staged_name};
use sandkit_protocol::wire::{ByteString, ChangeKind, EntryKind, Failure, FailureKind, Message, Sender};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::walk::{Depth, Walk};
use crate::users::User;

/// Sends changes until the folder is removed or moved, or the caller leaves.
pub(super) async fn watch(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let inotify = inotify::init(CreateFlags::CLOEXEC).map_err(explain_limit)?;
    let mut watch = Watch {
        inotify: sandkit_linux::register_nonblocking(inotify, Interest::READABLE)?,
        folders: HashMap::new(),
        user,
        sender,
        replace_cookie: None,
    };
    let root_watch_id = watch.add(root)?;
    watch.add_tree(root, ExistingEntries::Ignore).await?;
    sender.message(&Message::Ready).await?;
    loop {
        for event in watch.read().await? {
            if event.flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                watch.add_tree(root, ExistingEntries::Ignore).await?;
                watch.send(ChangeKind::Overflowed, root).await?;
            } else if event.watch_id == root_watch_id
                && event.flags.intersects(ReadFlags::DELETE_SELF | ReadFlags::MOVE_SELF)
            {
                return watch.send(ChangeKind::Removed, root).await;
            } else {
                watch.report(event).await?;
            }
        }
    }
}

/// Replaces the misleading errors with which inotify reports its limits.
fn explain_limit(cause: rustix::io::Errno) -> io::Error {
    match cause {
        rustix::io::Errno::NOSPC | rustix::io::Errno::MFILE => {
            io::Error::other("the host's limits under fs.inotify allow no more watches")
        }
        cause => cause.into(),
    }
}

struct Watch<'a> {
    inotify: AsyncFd<OwnedFd>,
    /// Maps each inotify watch descriptor to its folder.
    folders: HashMap<i32, PathBuf>,
    user: &'a User,
    sender: &'a Sender,
    /// The cookie of the last move by which a file call replaced a file. Such a move is a modification.
    replace_cookie: Option<u32>,
}

/// What to do with the entries that a folder has when its watch is added.
#[derive(Clone, Copy, PartialEq)]
enum ExistingEntries {
    Ignore,
    /// For a new folder, which may have been filled before its watch was added.
    ReportAsCreated,
}

/// An inotify event.
struct Event {
    watch_id: i32,
    flags: ReadFlags,
    cookie: u32,
    name: Option<Vec<u8>>,
}

impl Watch<'_> {
    /// Watches one folder, and returns its watch descriptor.
    fn add(&mut self, folder: &Path) -> Result<i32, Failure> {
        let entry_events =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let flags = entry_events
            | WatchFlags::DELETE_SELF
            | WatchFlags::MOVE_SELF
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        let id = self.user.act_on(folder, |folder| {
            inotify::add_watch(&self.inotify, folder, flags).map_err(explain_limit)
        })?;
        self.folders.insert(id, folder.to_owned());
        Ok(id)
    }

    /// Watches `top` and every folder below it.
    async fn add_tree(&mut self, top: &Path, existing: ExistingEntries) -> Result<(), Failure> {
        let mut unvisited = vec![top.to_owned()];
        while let Some(folder) = unvisited.pop() {
            let mut walk = match self
                .add(&folder)
                .and_then(|_| Walk::new(&folder, self.user, Depth::Children))
            {
                Ok(walk) => walk,
                // An inotify limit, for example, must reach the client.
                Err(failure) if failure.kind == FailureKind::Other => return Err(failure),
                // The folder has gone, or this user may not list it.
                Err(_) => continue,
            };
            while let Ok(Some((path, entry))) = walk.next().await {
                if is_staged_name(&entry.path.0) {
                    continue;
                }
                if existing == ExistingEntries::ReportAsCreated {
                    self.send(ChangeKind::Created, &path).await?;
                }
                if entry.kind == EntryKind::Folder {
                    unvisited.push(path);
                }
            }
        }
        Ok(())
    }

    async fn read(&self) -> io::Result<Vec<Event>> {
        self.inotify
            .async_io(Interest::READABLE, |inotify| {
                let mut buffer = [MaybeUninit::uninit(); 8192];
                let mut reader = inotify::Reader::new(inotify, &mut buffer);
                let mut events = Vec::new();
                while events.is_empty() || !reader.is_buffer_empty() {
                    let event = reader.next()?;
                    let name = event.file_name().map(|name| name.to_bytes().to_vec());
                    events.push(Event {
                        watch_id: event.wd(),
                        flags: event.events(),
                        cookie: event.cookie(),
                        name,
                    });
                }
                Ok(events)
            })
            .await
    }

    /// Sends the change that `event` describes, and updates the watches if a folder came or went.
    async fn report(&mut self, event: Event) -> Result<(), Failure> {
        let Event {
            watch_id,
            flags,
            cookie,
            name,
        } = event;
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch_id);
        }
        let Some((folder, name)) = self.folders.get(&watch_id).zip(name) else {
            return Ok(());
        };
        if is_staged_name(&name) {
            if flags.contains(ReadFlags::MOVED_FROM) && name.starts_with(STAGED_REPLACE_PREFIX.as_bytes()) {
                self.replace_cookie = Some(cookie);
            }
            return Ok(());
        }
        let path = folder.join(OsStr::from_bytes(&name));
        let kind = if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            ChangeKind::Removed
        } else if flags.contains(ReadFlags::CREATE)
            || (flags.contains(ReadFlags::MOVED_TO) && self.replace_cookie != Some(cookie))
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
            self.add_tree(&path, ExistingEntries::ReportAsCreated).await?;
        }
        Ok(())
    }

    async fn send(&self, kind: ChangeKind, path: &Path) -> Result<(), Failure> {
        Ok(self
            .sender
            .message(&Message::Change {
                kind,
                path: ByteString::from_os_str(path),
            })
            .await?)
    }
}
