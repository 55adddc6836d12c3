//! Writes a tree entry by entry, for an upload or a copy.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, futimens, utimensat};
use sandkit_protocol::wire::{Entry, EntryKind, Failure, FailureKind, Item, Message, Receiver};

use super::staged::{Purpose, Staged, create_private};
use crate::users::User;

/// Writes the entries and data that arrive on a stream into the folder `root`.
pub(super) async fn upload(
    root: &Path,
    user: &User,
    keep_owners: bool,
    receiver: &mut Receiver,
) -> Result<(), Failure> {
    user.act_on(root, |root| fs::create_dir_all(root))?;
    let mut writer = TreeWriter {
        keep_owners,
        ..TreeWriter::new(user)
    };
    loop {
        match receiver.next().await? {
            Item::Message(Message::Entry(entry)) => writer.begin(root.join(entry.path.as_path()), entry)?,
            Item::Data(data) => writer.append(&data)?,
            _ => return writer.finish(),
        }
    }
}

/// Creates entries one after another, in depth-first order. No file is left half written.
pub(super) struct TreeWriter<'a> {
    user: &'a User,
    keep_owners: bool,
    pending: Option<PendingFile<'a>>,
    /// The folders that lead to the last entry. Each gets its mode and time once all its content is written.
    open_folders: Vec<(PathBuf, Entry)>,
}

/// The file whose content is arriving. It is removed if the writer is dropped before it is complete.
struct PendingFile<'a> {
    file: File,
    staged: Staged<'a>,
    target: PathBuf,
    entry: Entry,
}

impl<'a> TreeWriter<'a> {
    pub(super) fn new(user: &'a User) -> Self {
        Self {
            user,
            keep_owners: false,
            pending: None,
            open_folders: Vec::new(),
        }
    }

    /// Completes the previous entry, and creates `entry` at `target`. A file's content follows through `append`.
    pub(super) fn begin(&mut self, target: PathBuf, entry: Entry) -> Result<(), Failure> {
        self.complete_entries_before(&target)?;
        match &entry.kind {
            EntryKind::Folder => {
                self.user.act_on(&target, |folder| {
                    make_folder(folder)?;
                    // The `.` follows a symbolic link that stands in for the folder.
                    self.set_owner_if_kept(&folder.join("."), &entry)
                })?;
                self.open_folders.push((target, entry));
                Ok(())
            }
            EntryKind::Symlink(link_target) => self.create_symlink(&target, link_target.as_path(), &entry),
            EntryKind::File => self.begin_file(target, entry),
            EntryKind::Special => {
                let message = "a pipe, a socket or a device cannot be copied";
                Err(Failure::new(FailureKind::InvalidInput, message).with_path(&target))
            }
        }
    }

    fn create_symlink(&self, target: &Path, link_target: &Path, entry: &Entry) -> Result<(), Failure> {
        let mut staged = Staged::beside(target, Purpose::Create, self.user)?;
        self.user.act_on(target, |_| {
            symlink(link_target, staged.path())?;
            self.set_owner_if_kept(staged.path(), entry)?;
            Ok(utimensat(CWD, staged.path(), &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
        })?;
        staged.move_to(target)
    }

    fn begin_file(&mut self, target: PathBuf, entry: Entry) -> Result<(), Failure> {
        let user = self.user;
        let (file, staged) = match user.act_on(&target, create_private) {
            // A new file is written under its final name, which saves a rename.
            Ok(file) => (file, Staged::at(target.clone(), user)),
            Err(failure) if failure.kind == FailureKind::AlreadyExists => {
                let staged = Staged::beside(&target, Purpose::Replace, user)?;
                (user.act_on(&target, |_| create_private(staged.path()))?, staged)
            }
            Err(failure) => return Err(failure),
        };
        if self.keep_owners {
            user.act_on(&target, |_| self.set_owner_if_kept(staged.path(), &entry))?;
        }
        self.pending = Some(PendingFile {
            file,
            staged,
            target,
            entry,
        });
        Ok(())
    }

    fn set_owner_if_kept(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        if self.keep_owners {
            lchown(path, Some(entry.uid), Some(entry.gid))?;
        }
        Ok(())
    }

    pub(super) fn append(&mut self, data: &[u8]) -> Result<(), Failure> {
        let pending = self
            .pending
            .as_mut()
            .ok_or_else(|| Failure::new(FailureKind::InvalidInput, "content came for no file"))?;
        self.user.act_on(&pending.target, |_| pending.file.write_all(data))
    }

    /// Completes the last file and every open folder.
    pub(super) fn finish(mut self) -> Result<(), Failure> {
        self.complete_entries_before(Path::new(""))
    }

    /// Completes the last file, and each open folder that does not hold `next`.
    fn complete_entries_before(&mut self, next: &Path) -> Result<(), Failure> {
        if let Some(mut pending) = self.pending.take() {
            self.user
                .act_on(&pending.target, |_| set_time_and_mode(&pending.file, &pending.entry))?;
            pending.staged.move_to(&pending.target)?;
        }
        while let Some((folder, entry)) = self.open_folders.pop_if(|(folder, _)| !next.starts_with(folder)) {
            let result = self.user.act_on(&folder, |folder| {
                set_time_and_mode(&File::open(folder.join("."))?, &entry)
            });
            match result {
                // Another user's folder, such as /tmp, can be filled but stays as it is.
                Err(failure) if failure.kind == FailureKind::PermissionDenied => {}
                result => result?,
            }
        }
        Ok(())
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(_) if path.is_dir() => {
            // An earlier upload may have left the folder read-only.
            let mode = path.metadata()?.permissions().mode();
            fs::set_permissions(path, Permissions::from_mode(mode | 0o700)).ok();
            Ok(())
        }
        made => made,
    }
}

fn set_time_and_mode(file: &File, entry: &Entry) -> io::Result<()> {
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
