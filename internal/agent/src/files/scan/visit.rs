//! Sends a scan's entries, with the content of the files that have changed.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_linux::open_regular;
use sandkit_protocol::wire::{ByteString, Entry, EntryKind, Failure, Message, Scan, Sender};
use tokio::task::coop::consume_budget;

use super::watcher::{Events, Watcher};
use crate::files::read::send_content;
use crate::files::walk::entry_of;
use crate::users::User;

/// The client reads a larger file itself, once it knows that the workspace has room.
const MAX_SENT_FILE_BYTES: u64 = 16 << 20;
/// The same goes for every file after this many bytes.
const MAX_SENT_BYTES: u64 = 1 << 30;
/// How many entries are read with one switch to the user's ids.
const BATCH_SIZE: usize = 256;
/// The kernel stamps files from a clock that lags the one behind a cursor by up to a tick.
const CLOCK_LAG: Duration = Duration::from_millis(50);
/// The same for a file system that keeps whole seconds.
const COARSE_CLOCK_LAG: Duration = Duration::from_secs(2);

pub(super) struct Visitor<'a> {
    root: &'a Path,
    user: &'a User,
    options: &'a Scan,
    events: &'a Events,
    watcher: Option<&'a Watcher>,
    sender: &'a Sender,
    sent_bytes: u64,
    /// The folders whose own entries have been sent, and whose content has not.
    pending: Vec<PendingFolder>,
}

#[derive(Default)]
struct PendingFolder {
    path: PathBuf,
    /// Whether an entry may have been moved into the folder since the cursor.
    has_new_ctime: bool,
    /// Whether all that is under the folder counts as changed.
    is_changed: bool,
}

impl<'a> Visitor<'a> {
    pub(super) fn new(
        root: &'a Path,
        user: &'a User,
        options: &'a Scan,
        events: &'a Events,
        watcher: Option<&'a Watcher>,
        sender: &'a Sender,
    ) -> Self {
        Self {
            root,
            user,
            options,
            events,
            watcher,
            sender,
            sent_bytes: 0,
            pending: Vec::new(),
        }
    }

    pub(super) async fn report_folder_alone(&self, path: &Path) -> Result<(), Failure> {
        let entry = self.user.impersonate(|| self.read_entry(path, self.lstat(path)?));
        if let Ok((entry, metadata)) = entry
            && metadata.is_dir()
        {
            self.sender.message(&Message::Entry(entry)).await?;
        }
        Ok(())
    }

    /// Reports `top` and all that is under it. The root itself has no entry.
    pub(super) async fn report_subtree(&mut self, top: &Path) -> Result<(), Failure> {
        if top != Path::new("") {
            let found = self.user.impersonate(|| self.read_entry(top, self.lstat(top)?));
            self.report(top.to_owned(), found, &PendingFolder::default()).await?;
        } else {
            match self.user.impersonate(|| self.lstat(top)) {
                Ok(metadata) if metadata.is_dir() => self.pending.push(PendingFolder {
                    path: PathBuf::new(),
                    has_new_ctime: self.has_new_ctime(&metadata),
                    is_changed: self.options.all_changed,
                }),
                Err(cause) if !has_vanished(&cause) => return Err(self.failure_at(top, cause)),
                _ => {}
            }
        }
        let mut watched = HashSet::new();
        while let Some(folder) = self.pending.pop() {
            // The watch comes first, so that no change falls between the listing and the watch.
            if let Some(watcher) = self.watcher {
                watched.extend(watcher.add(self.root, &folder.path, self.user));
            }
            self.report_children(&folder).await?;
        }
        if let Some(watcher) = self.watcher {
            watcher.retain_under(top, &watched);
        }
        Ok(())
    }

    async fn report_children(&mut self, folder: &PendingFolder) -> Result<(), Failure> {
        let mut children = match self.user.impersonate(|| fs::read_dir(self.root.join(&folder.path))) {
            Ok(children) => children,
            Err(cause) => return self.report_failure(&folder.path, cause).await,
        };
        loop {
            consume_budget().await;
            let read_child = |child: io::Result<fs::DirEntry>| {
                let child = child?;
                let path = folder.path.join(child.file_name());
                let found = child.metadata().and_then(|metadata| self.read_entry(&path, metadata));
                Ok((path, found))
            };
            let read_batch = || children.by_ref().take(BATCH_SIZE).map(read_child).collect();
            let batch: Vec<_> = match self.user.impersonate(read_batch) {
                Ok(batch) => batch,
                Err(cause) => return self.report_failure(&folder.path, cause).await,
            };
            let is_last = batch.len() < BATCH_SIZE;
            for (path, found) in batch {
                self.report(path, found, folder).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn report(
        &mut self,
        path: PathBuf,
        found: io::Result<(Entry, Metadata)>,
        parent: &PendingFolder,
    ) -> Result<(), Failure> {
        if self.options.skipped.iter().any(|skipped| skipped.as_path() == path) {
            return Ok(());
        }
        let (entry, metadata) = match found {
            Ok(found) => found,
            Err(cause) => return self.report_failure(&path, cause).await,
        };
        let has_new_ctime = self.has_new_ctime(&metadata);
        // The files in a folder that was moved keep their ctimes. Without the events, all that tells of a move is that
        // the folder and its parent both have a new ctime.
        let may_have_moved = has_new_ctime && parent.has_new_ctime && !self.events.are_complete;
        let is_changed = parent.is_changed
            || self.events.changed.contains(&path)
            || if metadata.is_dir() {
                may_have_moved
            } else {
                has_new_ctime
            };
        match entry.kind {
            EntryKind::File if is_changed => return self.report_changed_file(&path, entry).await,
            EntryKind::Folder => self.pending.push(PendingFolder {
                path,
                has_new_ctime,
                is_changed,
            }),
            _ => {}
        }
        Ok(self.sender.message(&Message::Entry(entry)).await?)
    }

    fn has_new_ctime(&self, metadata: &Metadata) -> bool {
        let Some(cursor) = self.options.since else {
            return false;
        };
        let ctime = (metadata.ctime(), metadata.ctime_nsec());
        let changed_at = Duration::new(ctime.0.try_into().unwrap_or(0), ctime.1.try_into().unwrap_or(0));
        let lag = if ctime.1 == 0 { COARSE_CLOCK_LAG } else { CLOCK_LAG };
        changed_at + lag >= Duration::from_nanos(cursor)
    }

    async fn report_changed_file(&mut self, path: &Path, entry: Entry) -> Result<(), Failure> {
        let fits = entry.size <= MAX_SENT_FILE_BYTES && self.sent_bytes + entry.size <= MAX_SENT_BYTES;
        let mut file = None;
        if self.options.with_content && fits {
            match self.user.impersonate(|| open_regular(&self.root.join(path))) {
                Ok(opened) => file = Some(opened),
                Err(cause) => return self.report_failure(path, cause).await,
            }
            self.sent_bytes += entry.size;
        }
        let has_content = file.is_some();
        self.sender
            .message(&Message::ChangedFile { entry, has_content })
            .await?;
        match file {
            Some(file) => send_content(&file, self.sender).await,
            None => Ok(()),
        }
    }

    /// Passes over a path that has vanished, reports one that cannot be read, and fails for any other `cause`.
    async fn report_failure(&self, path: &Path, cause: io::Error) -> Result<(), Failure> {
        use io::ErrorKind::{InvalidFilename, InvalidInput, PermissionDenied};
        if has_vanished(&cause) {
            Ok(())
        } else if matches!(cause.kind(), PermissionDenied | InvalidInput | InvalidFilename) && path != Path::new("") {
            let unreadable = Message::Unreadable(ByteString::from_os_str(path));
            Ok(self.sender.message(&unreadable).await?)
        } else {
            Err(self.failure_at(path, cause))
        }
    }

    fn failure_at(&self, path: &Path, cause: io::Error) -> Failure {
        Failure::from(cause).with_path(self.full_path(path))
    }

    /// Has no trailing slash, which would make `lstat` follow a link.
    fn full_path(&self, path: &Path) -> PathBuf {
        self.root.components().chain(path.components()).collect()
    }

    fn lstat(&self, path: &Path) -> io::Result<Metadata> {
        self.full_path(path).symlink_metadata()
    }

    fn read_entry(&self, path: &Path, metadata: Metadata) -> io::Result<(Entry, Metadata)> {
        let full_path = self.root.join(path);
        // A longer path could be saved, but never written to another sandbox.
        if full_path.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        Ok((entry_of(&metadata, &full_path, path)?, metadata))
    }
}

/// Whether a path was deleted, or became another kind of file, after it was listed.
fn has_vanished(cause: &io::Error) -> bool {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    matches!(cause.kind(), NotFound | NotADirectory | IsADirectory)
}
