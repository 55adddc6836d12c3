//! Writes a tree entry by entry, for an upload or a copy.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, futimens, utimensat};
use sandkit_protocol::wire::{Entry, EntryKind, Failure, FailureKind, Item, Message, Receiver};

use super::staged::{Purpose, Staged, create_private};
use crate::users::User;

/// A file up to this size is collected in memory, and then written with no pause in which a snapshot could be taken.
/// That saves a rename, which costs as much as all the rest for a small file.
const MAX_BUFFERED_BYTES: usize = 64 * 1024;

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

/// Creates entries one after another, in depth-first order. No file waits for content under its own name.
pub(super) struct TreeWriter<'a> {
    user: &'a User,
    keep_owners: bool,
    pending: Option<PendingFile<'a>>,
    /// The folders that lead to the last entry. Each gets its mode and time once all its content is written.
    open_folders: Vec<(PathBuf, Entry)>,
}

/// The file whose content is arriving. Nothing is left of it if the writer is dropped before it is complete.
struct PendingFile<'a> {
    target: PathBuf,
    entry: Entry,
    buffered: Vec<u8>,
    /// Where the content goes once there is too much for `buffered`.
    staged: Option<(File, Staged<'a>)>,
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
            EntryKind::File => {
                self.pending = Some(PendingFile {
                    target,
                    entry,
                    buffered: Vec::new(),
                    staged: None,
                });
                Ok(())
            }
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

    fn complete_file(&self, pending: PendingFile<'a>) -> Result<(), Failure> {
        let PendingFile {
            target,
            entry,
            buffered,
            staged,
        } = pending;
        let (mut file, mut staged) = match staged {
            Some(staged) => staged,
            None => match self.user.act_on(&target, create_private) {
                Ok(file) => (file, Staged::at(target.clone(), self.user)),
                Err(failure) if failure.kind == FailureKind::AlreadyExists => stage_file(&target, self.user)?,
                Err(failure) => return Err(failure),
            },
        };
        self.user.act_on(&target, |_| {
            file.write_all(&buffered)?;
            self.set_owner_if_kept(staged.path(), &entry)?;
            set_time_and_mode(&file, &entry)
        })?;
        staged.move_to(&target)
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
        let (file, _) = match &mut pending.staged {
            None if pending.buffered.len() + data.len() <= MAX_BUFFERED_BYTES => {
                pending.buffered.extend_from_slice(data);
                return Ok(());
            }
            None => pending.staged.insert(stage_file(&pending.target, self.user)?),
            Some(staged) => staged,
        };
        self.user.act_on(&pending.target, |_| {
            file.write_all(&std::mem::take(&mut pending.buffered))?;
            file.write_all(data)
        })
    }

    /// Completes the last file and every open folder.
    pub(super) fn finish(mut self) -> Result<(), Failure> {
        self.complete_entries_before(Path::new(""))
    }

    /// Completes the last file, and each open folder that does not hold `next`.
    fn complete_entries_before(&mut self, next: &Path) -> Result<(), Failure> {
        if let Some(pending) = self.pending.take() {
            self.complete_file(pending)?;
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

/// Creates an empty file under a temporary name, to be moved to `target`.
fn stage_file<'a>(target: &Path, user: &'a User) -> Result<(File, Staged<'a>), Failure> {
    let purpose = match user.act_on(target, Path::symlink_metadata) {
        Ok(_) => Purpose::Replace,
        Err(failure) if failure.kind == FailureKind::NotFound => Purpose::Create,
        Err(failure) => return Err(failure),
    };
    let staged = Staged::beside(target, purpose, user)?;
    Ok((user.act_on(target, |_| create_private(staged.path()))?, staged))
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
