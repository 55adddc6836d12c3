//! Opens the folders of a sandbox's files without following any symbolic link, since the tree may be hostile.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, Mode, OFlags, open, openat};
use rustix::io::Errno;
use sandkit_protocol::wire::Failure;

use crate::context;

/// Opens for reading, without following a link, blocking on a pipe or taking a terminal.
pub(super) const SAFE_READ: OFlags = OFlags::RDONLY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

/// A folder that stands for a sandbox's root.
#[derive(Debug)]
pub(super) struct Tree {
    root: OwnedFd,
    /// The folder opened last. The next is usually the same one, or below it.
    last_opened: Option<(PathBuf, OwnedFd)>,
}

impl Tree {
    pub(super) fn open(root: &Path) -> Result<Self, Failure> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open(root, flags, Mode::empty()).map_err(context("cannot open the sandbox's files"))?;
        Ok(Self {
            root,
            last_opened: None,
        })
    }

    /// Opens the folder at the absolute `path`. Returns `None` if any component is missing, a link or a file.
    pub(super) fn folder(&mut self, path: &Path) -> io::Result<Option<BorrowedFd<'_>>> {
        let ancestor = self.last_opened.take().filter(|(last, _)| path.starts_with(last));
        let (mut reached, mut folder) = match ancestor {
            Some(ancestor) => ancestor,
            None => ("/".into(), self.root.try_clone()?),
        };
        for name in path.iter().skip(reached.iter().count()) {
            folder = match openat(&folder, name, SAFE_READ | OFlags::DIRECTORY, Mode::empty()) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                opened => opened?,
            };
            reached.push(name);
        }
        let (_, folder) = &*self.last_opened.insert((reached, folder));
        Ok(Some(folder.as_fd()))
    }
}

/// The names in `folder`, without `.` and `..`.
pub(super) fn list_names(folder: impl AsFd) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            names.push(OsStr::from_bytes(entry.file_name().to_bytes()).into());
        }
    }
    Ok(names)
}

/// Returns a function for `map_err` that makes a failure at `path`.
pub(super) fn failed_at(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::from(cause).with_path(path)
}
