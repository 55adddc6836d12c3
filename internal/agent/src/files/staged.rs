//! Builds a file or tree under a temporary name, and removes it unless it is moved into place.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use sandkit_linux::removal::Removal;
use sandkit_protocol::config::{STAGED_CREATE_PREFIX, STAGED_REPLACE_PREFIX};
use sandkit_protocol::wire::Failure;

use crate::users::User;

/// What moving a staged path into place will do. The temporary name shows this, so that a watch can report the
/// move as a creation or as a modification.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Create,
    Replace,
}

/// A path that is removed on drop, unless [`move_to`](Self::move_to) has succeeded.
pub(super) struct Staged<'a> {
    user: &'a User,
    path: PathBuf,
    is_in_place: bool,
}

impl<'a> Staged<'a> {
    /// Chooses a temporary name in the folder of `target`, or further up if the path would be too long there. The
    /// caller creates something under that name.
    pub(super) fn beside(target: &Path, purpose: Purpose, user: &'a User) -> io::Result<Self> {
        let mut path = target.with_file_name(staged_name(purpose)?);
        while path.as_os_str().len() >= libc::PATH_MAX as usize && path.pop() {
            path.set_file_name(staged_name(purpose)?);
        }
        Ok(Self::at(path, user))
    }

    /// Takes charge of `path`.
    pub(super) fn at(path: PathBuf, user: &'a User) -> Self {
        Self {
            user,
            path,
            is_in_place: false,
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn move_to(&mut self, target: &Path) -> Result<(), Failure> {
        if self.path != target {
            self.user.act_on(target, |target| fs::rename(&self.path, target))?;
        }
        self.is_in_place = true;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if !self.is_in_place {
            self.user.act_on(&self.path, |path| Removal::new(path)?.force()).ok();
        }
    }
}

/// Makes a file that only its owner can use until its mode is set.
pub(super) fn create_private(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

/// An unused temporary path in `folder`.
pub(crate) fn staged_path_in(folder: &Path, purpose: Purpose) -> io::Result<PathBuf> {
    Ok(folder.join(staged_name(purpose)?))
}

fn staged_name(purpose: Purpose) -> io::Result<String> {
    let mut random = [0; 8];
    // `GRND_INSECURE` never blocks, but older kernels lack it.
    getrandom(&mut random, GetRandomFlags::INSECURE).or_else(|_| getrandom(&mut random, GetRandomFlags::empty()))?;
    let prefix = match purpose {
        Purpose::Create => STAGED_CREATE_PREFIX,
        Purpose::Replace => STAGED_REPLACE_PREFIX,
    };
    Ok(format!("{prefix}{:016x}", u64::from_ne_bytes(random)))
}
