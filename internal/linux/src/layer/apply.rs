//! Applies a layer to this process's root, before any workload runs there.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags, lsetxattr, utimensat};

use super::pack::failed_at;
use crate::accounts;
use crate::removal::Removal;
use sandkit_protocol::layer::Owners;
use sandkit_protocol::layer::format::{Kind, Member};
use sandkit_protocol::wire::{Failure, FailureKind, MAX_DATA, Raw};

/// Nothing is made or removed at or under `mounted`, which may be the host's own folders.
pub fn apply(layer: impl Read, owners: &Owners, mounted: &[Raw]) -> Result<(), Failure> {
    let damaged = |cause: io::Error| Failure::new(FailureKind::InvalidLayer, format!("the layer is damaged: {cause}"));
    let mut applier = Applier {
        owners,
        mounted,
        checked_folder: None,
        unstamped: Vec::new(),
        buffer: Vec::new(),
    };
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(MAX_DATA, layer));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let member = Member::read(&mut entry).map_err(damaged)?;
        applier.add(member, &mut entry)?;
    }
    applier.finish()
}

struct Applier<'a> {
    owners: &'a Owners,
    mounted: &'a [Raw],
    /// A folder that no link leads to.
    checked_folder: Option<PathBuf>,
    /// What gets its owner, mode and time at the end, and whether it is new.
    unstamped: Vec<(Member, bool)>,
    buffer: Vec<u8>,
}

fn path_of(bytes: &[u8]) -> &Path {
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).as_ref()
}

impl Applier<'_> {
    fn is_covered(&self, path: &Path) -> bool {
        self.mounted.iter().any(|mount| path.starts_with(mount.as_path()))
    }

    fn leads_to_a_mount(&self, path: &Path) -> bool {
        self.mounted.iter().any(|mount| mount.as_path().starts_with(path))
    }

    fn add(&mut self, member: Member, content: impl Read) -> Result<(), Failure> {
        let path = path_of(&member.path);
        if self.is_covered(path) {
            return Ok(());
        }
        let refuse = |kind, message: String| {
            Err(Failure {
                path: Some(Raw::os(path)),
                ..Failure::new(kind, message)
            })
        };
        if !self.is_plainly_placed(path) {
            return match member.kind {
                Kind::Deleted => Ok(()),
                _ => refuse(
                    FailureKind::InvalidLayer,
                    "the layer puts it where there is no folder".into(),
                ),
            };
        }
        let existing = path.symlink_metadata().ok();
        let is_new = member.kind != Kind::Folder || !existing.as_ref().is_some_and(fs::Metadata::is_dir);
        match (&member.kind, self.owners) {
            (Kind::Deleted, _) => {}
            (kind, _) if *kind != Kind::Folder && self.leads_to_a_mount(path) => {
                let message = "a mount needs a folder here, and the saved files have none: mount it by its real path";
                return refuse(FailureKind::InvalidInput, message.into());
            }
            (Kind::HardLink(first), _) if self.is_covered(path_of(first)) => {
                return refuse(
                    FailureKind::InvalidInput,
                    "it is a hard link to a file that a mount covers".into(),
                );
            }
            (Kind::HardLink(first), _) if !self.is_plainly_placed(path_of(first)) => {
                return refuse(
                    FailureKind::InvalidLayer,
                    "the layer links it to a file that it lacks".into(),
                );
            }
            (_, Owners::Only(uid, gid)) if is_new && member.owner != (*uid, *gid) => {
                let (its_uid, its_gid) = member.owner;
                let message = format!("it belongs to {its_uid}:{its_gid}, and the sandbox's one user is {uid}:{gid}");
                return refuse(FailureKind::MixedOwners, message);
            }
            _ => {}
        }
        if is_new {
            let cleared = existing.map_or(Ok(()), |_| self.remove(path));
            cleared
                .and_then(|()| self.make(path, &member.kind, content))
                .map_err(failed_at(path))?;
        }
        match (&member.kind, self.owners) {
            (Kind::Deleted | Kind::HardLink(_), _) => {}
            // The layer itself may add the user.
            (Kind::Folder, _) | (_, Owners::GivenTo(_)) => self.unstamped.push((member, is_new)),
            (_, Owners::Kept) => stamp(&member, Some(member.owner))?,
            _ => stamp(&member, None)?,
        }
        Ok(())
    }

    fn is_plainly_placed(&mut self, path: &Path) -> bool {
        let folder = path.parent().unwrap_or(path);
        if self.checked_folder.as_deref() != Some(folder) {
            self.checked_folder = folder
                .canonicalize()
                .ok()
                .filter(|real| real == folder && real.is_dir());
        }
        self.checked_folder.is_some()
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.checked_folder = None;
        if self.is_covered(path) {
            Ok(())
        } else if self.leads_to_a_mount(path) && path.symlink_metadata()?.is_dir() {
            path.read_dir()?.try_for_each(|entry| self.remove(&entry?.path()))
        } else {
            Removal::new(path)?.force()
        }
    }

    fn make(&mut self, path: &Path, kind: &Kind, mut content: impl Read) -> io::Result<()> {
        let size = match kind {
            Kind::Deleted => return Ok(()),
            Kind::Folder => return fs::create_dir(path),
            Kind::Symlink(target) => return symlink(path_of(target), path),
            Kind::HardLink(first) => return fs::hard_link(path_of(first), path),
            Kind::File(size) => *size,
        };
        let (mut file, mut copied) = (File::create_new(path)?, 0);
        while copied < size {
            self.buffer.clear();
            let length = (&mut content).take(MAX_DATA as u64).read_to_end(&mut self.buffer)?;
            copied += length as u64;
            match length {
                0 => return Err(io::Error::other("the layer is cut short")),
                // A sparse file stays so.
                MAX_DATA if self.buffer.iter().all(|byte| *byte == 0) => {
                    file.set_len(copied)?;
                    io::Seek::seek(&mut file, io::SeekFrom::End(0))?;
                }
                _ => file.write_all(&self.buffer)?,
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<(), Failure> {
        let heir = match self.owners {
            Owners::GivenTo(user) => Some(accounts::find(user).map(|account| (account.uid, account.gid))?),
            _ => None,
        };
        while let Some((member, is_new)) = self.unstamped.pop() {
            // A later entry may have replaced it, or a folder above it.
            let path = path_of(&member.path);
            let is_link = matches!(member.kind, Kind::Symlink(_));
            if self.is_plainly_placed(path) && path.symlink_metadata().is_ok_and(|found| found.is_symlink() == is_link)
            {
                let kept = matches!(self.owners, Owners::Kept).then_some(member.owner);
                stamp(&member, kept.or(heir.filter(|_| is_new)))?;
            }
        }
        Ok(())
    }
}

fn stamp(member: &Member, owner: Option<(u32, u32)>) -> Result<(), Failure> {
    let path = path_of(&member.path);
    let stamp = || {
        // First, because it clears setuid.
        owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))?;
        for (name, value) in &member.xattrs {
            lsetxattr(path, &name[..], value, XattrFlags::empty())?;
        }
        if !matches!(member.kind, Kind::Symlink(_)) {
            fs::set_permissions(path, Permissions::from_mode(member.mode))?;
        }
        let time = Timespec {
            tv_sec: member.modified.0,
            tv_nsec: member.modified.1.into(),
        };
        Ok(utimensat(
            CWD,
            path,
            &Timestamps {
                last_access: time,
                last_modification: time,
            },
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    };
    stamp().map_err(failed_at(path))
}
