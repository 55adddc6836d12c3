//! Collects the paths that change in a tree between two scans, with an inotify watch on each folder.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_local};

use crate::users::User;

/// Bounds the agent's memory. A tree with more folders is not watched.
const MAX_FOLDERS: usize = 50_000;
/// Bounds the agent's memory. After more changes, the next scan visits every path.
const MAX_CHANGED_PATHS: usize = 10_000;
/// The pause after each read of events, so that a busy workload does not wake the agent with every write.
const READ_INTERVAL: Duration = Duration::from_millis(200);
const WATCH_LIMIT_FILE: &str = "/proc/sys/fs/inotify/max_user_watches";

/// The paths that have changed, relative to the tree's root.
#[derive(Default)]
pub(super) struct Events {
    /// Each counts as changed with all that is under it.
    pub(super) changed: BTreeSet<PathBuf>,
    /// The folders with a new mode, owner or time. Their files are as they were, but may be readable only now.
    pub(super) touched_folders: BTreeSet<PathBuf>,
    /// Whether no other path has changed.
    pub(super) are_complete: bool,
}

/// A watcher that cannot watch every folder stops working for good, and frees its watches for the workload.
pub(super) struct Watcher(RefCell<Option<Watching>>);

struct Watching {
    shared: Rc<Shared>,
    reader: AbortHandle,
    max_folders: usize,
}

struct Shared {
    inotify: AsyncFd<OwnedFd>,
    folders: RefCell<Folders>,
    events: RefCell<Events>,
}

/// The watched folders and their watch descriptors, each way round.
#[derive(Default)]
struct Folders {
    ids: BTreeMap<Rc<Path>, i32>,
    paths: HashMap<i32, Rc<Path>>,
}

impl Watcher {
    pub(super) fn start() -> Self {
        Self(RefCell::new(Watching::start().ok()))
    }

    pub(super) fn is_working(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub(super) fn watches(&self, folder: &Path) -> bool {
        (self.0.borrow().as_ref()).is_some_and(|watching| watching.shared.folders.borrow().ids.contains_key(folder))
    }

    /// The changes since the last call, or since the watcher started.
    pub(super) fn take_events(&self, root: &Path, user: &User) -> Events {
        let Some(Watching { shared, .. }) = &*self.0.borrow() else {
            return Events::default();
        };
        shared.read_events();
        let mut events = shared.events.replace(Events::none());
        // No event tells that a folder above the root was moved, and another put in its place.
        let root_id = shared.add_watch(root, user).ok();
        events.are_complete &= root_id.is_some() && shared.folders.borrow().ids.get(Path::new("")) == root_id.as_ref();
        events
    }

    /// Watches `folder`, and returns its watch descriptor. A folder that has gone or is forbidden needs no watch.
    pub(super) fn add(&self, root: &Path, folder: &Path, user: &User) -> Option<i32> {
        use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound, PermissionDenied};
        let mut watching = self.0.borrow_mut();
        let Watching {
            shared, max_folders, ..
        } = watching.as_ref()?;
        let has_room = shared.folders.borrow().ids.len() < *max_folders;
        match shared.add_watch(&root.join(folder), user) {
            Ok(id) if has_room => {
                shared.note_folder(folder, id);
                return Some(id);
            }
            Err(cause)
                if matches!(
                    cause.kind(),
                    NotFound | NotADirectory | PermissionDenied | InvalidFilename
                ) => {}
            _ => *watching = None,
        }
        None
    }

    /// Stops watching the folders at and under `top` whose watch descriptors are not among `visited`.
    pub(super) fn retain_under(&self, top: &Path, visited: &HashSet<i32>) {
        let Some(Watching { shared, .. }) = &*self.0.borrow() else {
            return;
        };
        let mut folders = shared.folders.borrow_mut();
        let from_top = folders.ids.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let under_top = from_top.take_while(|(path, _)| path.starts_with(top));
        let stale: Vec<_> = under_top
            .map(|(_, id)| *id)
            .filter(|id| !visited.contains(id))
            .collect();
        for id in stale {
            folders.remove(id);
            // The kernel has removed the watch of a deleted folder already.
            inotify::remove_watch(&shared.inotify, id).ok();
        }
    }
}

impl Watching {
    fn start() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        let shared = Rc::new(Shared {
            inotify: sandkit_linux::register_nonblocking(inotify, Interest::READABLE)?,
            folders: RefCell::default(),
            events: RefCell::new(Events::none()),
        });
        // The workload's own watchers, and often the host's, draw on the same limit.
        let host_limit = std::fs::read_to_string(WATCH_LIMIT_FILE).unwrap_or_default();
        let max_folders = (host_limit.trim().parse::<usize>()).map_or(MAX_FOLDERS, |limit| MAX_FOLDERS.min(limit / 4));
        Ok(Self {
            reader: spawn_local(Rc::clone(&shared).keep_reading_events()).abort_handle(),
            shared,
            max_folders,
        })
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Events {
    fn none() -> Self {
        Self {
            are_complete: true,
            ..Self::default()
        }
    }
}

impl Folders {
    fn remove(&mut self, id: i32) {
        if let Some(path) = self.paths.remove(&id) {
            self.ids.remove(&path);
        }
    }
}

impl Shared {
    /// Watching a folder again gives the same descriptor, wherever the folder has moved.
    fn add_watch(&self, folder: &Path, user: &User) -> io::Result<i32> {
        let entry_events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ATTRIB;
        // `CLOSE_WRITE` is the only event for writes through a mapping. It comes when the mapping ends.
        let content_events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let flags = entry_events | content_events | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        user.impersonate(|| Ok(inotify::add_watch(&self.inotify, folder, flags)?))
    }

    fn note_folder(&self, folder: &Path, id: i32) {
        let mut folders = self.folders.borrow_mut();
        if let Some(&replaced) = folders.ids.get(folder)
            && replaced != id
        {
            folders.remove(replaced);
            inotify::remove_watch(&self.inotify, replaced).ok();
        }
        folders.remove(id);
        let folder = Rc::<Path>::from(folder);
        folders.ids.insert(Rc::clone(&folder), id);
        folders.paths.insert(id, folder);
    }

    /// Empties the kernel's queue in the background. Linux's queue would overflow, and gVisor's would grow.
    async fn keep_reading_events(self: Rc<Self>) {
        while let Ok(mut readiness) = self.inotify.readable().await {
            readiness.clear_ready();
            self.read_events();
            tokio::time::sleep(READ_INTERVAL).await;
        }
    }

    fn read_events(&self) {
        let folders = self.folders.borrow();
        let mut events = self.events.borrow_mut();
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(self.inotify.get_ref(), &mut buffer);
        // Bounded, since a workload can cause events as fast as they are read.
        for _ in 0..MAX_CHANGED_PATHS * 10 {
            let event = match reader.next() {
                Ok(event) => event,
                Err(rustix::io::Errno::AGAIN) => return,
                Err(_) => break,
            };
            let is_lost = event.events().contains(ReadFlags::QUEUE_OVERFLOW)
                || events.changed.len() + events.touched_folders.len() == MAX_CHANGED_PATHS;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            match (folders.paths.get(&event.wd()), name.filter(|name| !name.is_empty())) {
                _ if is_lost => events.are_complete = false,
                (Some(folder), Some(name)) if event.events().contains(ReadFlags::ATTRIB | ReadFlags::ISDIR) => {
                    events.touched_folders.insert(folder.join(name));
                }
                (Some(folder), Some(name)) => drop(events.changed.insert(folder.join(name))),
                // An event without a name is about the folder itself. Only the root has no parent to report that.
                (Some(folder), None) if **folder == *Path::new("") => events.are_complete = false,
                _ => {}
            }
        }
        events.are_complete = false;
    }
}
