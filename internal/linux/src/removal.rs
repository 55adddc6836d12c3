//! Removes a tree of any depth, with one open folder and no recursion.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, chmodat, fstat, open, openat, unlinkat};
use rustix::io::Errno;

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
        Ok(Self {
            folder,
            names: vec![CString::new(name.as_bytes())?],
            ancestors: Vec::new(),
            overrides_modes: false,
        })
    }

    /// Removes everything now, even from folders whose mode shuts their owner out. Only for a
    /// tree that nothing else is changing.
    pub fn force(mut self) -> io::Result<()> {
        self.overrides_modes = true;
        while self.step()? {}
        Ok(())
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
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inner = openat(&self.folder, &name, flags, Mode::empty())?;
        let mut names = Dir::read_from(&inner)?
            .map(|entry| Ok(entry?.file_name().to_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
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
        Removal::new(&tree).unwrap().force().unwrap();
        assert!(!tree.exists());
        assert!(kept.join("inner").exists());
    }
}
