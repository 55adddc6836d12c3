//! Something made under a scratch name, which is removed unless it is moved into place.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::users::User;
use sandkit_linux::removal::Removal;
use sandkit_protocol::boot::SCRATCH_PREFIXES;
use sandkit_protocol::wire::Failure;

/// Watches hide both kinds of name, and tell by them whether a move made or changed its target.
pub(super) const CREATING: &str = SCRATCH_PREFIXES[0];
pub(super) const REPLACING: &str = SCRATCH_PREFIXES[1];

pub(super) struct Staged<'a> {
    user: &'a User,
    path: PathBuf,
    kept: bool,
}

impl<'a> Staged<'a> {
    pub(super) fn beside(target: &Path, replacing: bool, user: &'a User) -> io::Result<Self> {
        Ok(Self::at(scratch_beside(target, replacing)?, user))
    }

    /// Takes charge of something just made at `path`.
    pub(super) fn at(path: PathBuf, user: &'a User) -> Self {
        Self {
            user,
            path,
            kept: false,
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn move_to(&mut self, target: &Path) -> Result<(), Failure> {
        if self.path != target {
            self.user.at(target, |target| fs::rename(&self.path, target))?;
        }
        self.kept = true;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if !self.kept {
            self.user.at(&self.path, |path| Removal::new(path)?.force()).ok();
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

/// A free name in the folder of `target`.
pub(crate) fn scratch_beside(target: &Path, replacing: bool) -> io::Result<PathBuf> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE)
        .or_else(|_| rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()))?;
    let prefix = if replacing { REPLACING } else { CREATING };
    Ok(target.with_file_name(format!("{prefix}{:016x}", u64::from_ne_bytes(random))))
}
