//! Removes a tree of any depth, with few open folders and no recursion.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, chmodat, fstat, open, openat, unlinkat};
use rustix::io::Errno;

const FOLDER_FLAGS: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);
const MAX_THREADS: usize = 4;
/// A smaller tree is gone before a thread would pay off.
const MIN_SUBTREES_FOR_THREADS: usize = 32;
/// Well below the usual limit of 1,024 open files.
const MAX_OPEN_PARENTS: usize = 128;

/// A removal in progress. It follows no symbolic link below the parent of its path.
#[derive(Debug)]
pub struct Removal {
    /// The folder that is being emptied.
    folder: OwnedFd,
    /// What is left to remove in `folder`.
    names: Vec<CString>,
    /// The folders above `folder`, innermost last. They are reopened through `..`.
    ancestors: Vec<Ancestor>,
    /// Whether to `chmod` each folder so that its owner can empty it.
    overrides_modes: bool,
}

#[derive(Debug)]
struct Ancestor {
    /// Shows whether `..` still leads to this folder.
    device_and_inode: (u64, u64),
    /// The name of the child that is being emptied.
    entered: CString,
    /// What else is left to remove in this folder.
    names: Vec<CString>,
}

impl Removal {
    /// Prepares to remove `path`, which must exist.
    pub fn new(path: &Path) -> io::Result<Self> {
        path.symlink_metadata()?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let folder = open(
            parent,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(Self::of_entry(folder, CString::new(name.as_bytes())?))
    }

    fn of_entry(parent: OwnedFd, name: CString) -> Self {
        Self {
            folder: parent,
            names: vec![name],
            ancestors: Vec::new(),
            overrides_modes: false,
        }
    }

    /// Removes everything now, even from folders whose mode shuts their owner out. Only for a
    /// tree that nothing else is changing.
    pub fn force(mut self) -> io::Result<()> {
        self.overrides_modes = true;
        while self.step()? {}
        Ok(())
    }

    /// Like [`force`](Self::force), on several threads. The kernel's work for each file is most of a teardown's time.
    pub fn force_in_parallel(self) -> io::Result<()> {
        let subtrees = self.list_subtrees();
        if subtrees.len() >= MIN_SUBTREES_FOR_THREADS {
            // The deepest come first, so that each thread mostly finds a folder with only files left in it.
            let queue = Mutex::new(subtrees);
            let work = || {
                while let Some((parent, name)) = queue.lock().ok().and_then(|mut queue| queue.pop()) {
                    // Two threads may meet in one folder. The last pass takes what is left, and reports any failure.
                    parent
                        .try_clone()
                        .and_then(|parent| Self::of_entry(parent, name).force())
                        .ok();
                }
            };
            let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
            thread::scope(|scope| {
                let start_helper = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
                let helpers = Vec::from_iter((1..threads).filter_map(start_helper));
                work();
                // The scope would wait only for the work, and a later `fork` needs the threads themselves to be gone.
                for helper in helpers {
                    helper.join().ok();
                }
            });
        }
        self.force()
    }

    /// The folders nearest to the top of the tree, level by level, each with its open parent.
    fn list_subtrees(&self) -> Vec<(Arc<OwnedFd>, CString)> {
        let Ok(top) = self.folder.try_clone().map(Arc::new) else {
            return Vec::new();
        };
        let mut subtrees = Vec::from_iter(self.names.iter().map(|name| (Arc::clone(&top), name.clone())));
        let mut open_parents = 0;
        let mut next = 0;
        while let Some((parent, name)) = subtrees.get(next).filter(|_| open_parents < MAX_OPEN_PARENTS) {
            next += 1;
            let Ok(folder) = openat(parent, name, FOLDER_FLAGS, Mode::empty()).map(Arc::new) else {
                continue;
            };
            let entries = Dir::read_from(&folder).into_iter().flatten().map_while(Result::ok);
            let children =
                entries.filter(|entry| entry.file_type() == FileType::Directory && !is_dot(entry.file_name()));
            let count_before = subtrees.len();
            subtrees.extend(children.map(|entry| (Arc::clone(&folder), entry.file_name().to_owned())));
            open_parents += usize::from(subtrees.len() > count_before);
        }
        subtrees
    }

    /// Removes one name, or enters or leaves one folder. Returns whether there is more to do.
    pub fn step(&mut self) -> io::Result<bool> {
        if let Some(name) = self.names.pop() {
            match unlinkat(&self.folder, &name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(Errno::ISDIR) => self.enter(name)?,
                Err(cause) => return Err(cause.into()),
            }
            return Ok(true);
        }
        let Some(parent) = self.ancestors.pop() else {
            return Ok(false);
        };
        self.folder = openat(&self.folder, c"..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if device_and_inode(&self.folder)? != parent.device_and_inode {
            return Err(io::Error::other("a folder was moved while it was being removed"));
        }
        self.names = parent.names;
        unlinkat(&self.folder, &parent.entered, AtFlags::REMOVEDIR)?;
        Ok(true)
    }

    /// Removes the folder `name` if it is empty, and otherwise descends into it.
    fn enter(&mut self, name: CString) -> io::Result<()> {
        if unlinkat(&self.folder, &name, AtFlags::REMOVEDIR).is_ok() {
            return Ok(());
        }
        if self.overrides_modes {
            chmodat(&self.folder, &name, Mode::RWXU, AtFlags::empty())?;
        }
        let inner = openat(&self.folder, &name, FOLDER_FLAGS, Mode::empty())?;
        let mut names = Dir::read_from(&inner)?
            .map(|entry| Ok(entry?.file_name().to_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !is_dot(name));
        let names = std::mem::replace(&mut self.names, names);
        self.ancestors.push(Ancestor {
            device_and_inode: device_and_inode(&self.folder)?,
            entered: name,
            names,
        });
        self.folder = inner;
        Ok(())
    }
}

fn is_dot(name: &CStr) -> bool {
    matches!(name.to_bytes(), b"." | b"..")
}

fn device_and_inode(folder: impl AsFd) -> io::Result<(u64, u64)> {
    let stat = fstat(folder)?;
    Ok((stat.st_dev, stat.st_ino))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_a_deep_locked_tree_and_follows_no_link() {
        let base = tempfile::tempdir().unwrap();
        let tree = base.path().join("tree");
        let kept = base.path().join("kept");
        std::fs::create_dir_all(kept.join("inner")).unwrap();
        std::fs::create_dir(&tree).unwrap();
        let mut folder = open(&tree, OFlags::RDONLY, Mode::empty()).unwrap();
        for _ in 0..5000 {
            rustix::fs::mkdirat(&folder, "deeper", Mode::RWXU).unwrap();
            let inner = openat(&folder, "deeper", OFlags::RDONLY, Mode::empty()).unwrap();
            rustix::fs::fchmod(std::mem::replace(&mut folder, inner), Mode::empty()).unwrap();
        }
        rustix::fs::symlinkat(&kept, &folder, "link").unwrap();
        drop(folder);
        for index in 0..2 * MAX_OPEN_PARENTS {
            let inner = tree.join(format!("wide/{index}/inner"));
            std::fs::create_dir_all(&inner).unwrap();
            std::os::unix::fs::symlink(&kept, inner.join("link")).unwrap();
        }
        Removal::new(&tree).unwrap().force_in_parallel().unwrap();
        assert!(!tree.exists());
        assert!(kept.join("inner").exists());
    }
}
