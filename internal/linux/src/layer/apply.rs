//! Applies a layer to this process's root, while no workload runs there.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags, lremovexattr, lsetxattr, utimensat};
use sandkit_protocol::layer::Ownership;
use sandkit_protocol::layer::content::for_each_chunk;
use sandkit_protocol::layer::format::{Kind, Member};
use sandkit_protocol::wire::{ByteString, Failure, FailureKind, MAX_DATA};

use super::pack::kept_xattrs;
use super::tree::failed_at;
use crate::accounts;
use crate::removal::Removal;

const OWNER_ACCESS: u32 = 0o700;

/// Applies `layer`. Nothing is created or removed at or under `mount_points`, which may be the host's own folders.
///
/// # Errors
/// `InvalidLayer` for a damaged or unsafe layer, `MixedOwners` if it breaks [`Ownership::RequireSingle`],
/// `InvalidInput` if it conflicts with a mount, and the kind of any file operation that fails.
pub fn apply(layer: impl Read, ownership: &Ownership, mount_points: &[ByteString]) -> Result<(), Failure> {
    let mut applier = Applier::new(ownership, mount_points);
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(MAX_DATA, layer));
    for entry in archive.entries().map_err(damaged)? {
        applier.add_entry(entry)?;
    }
    applier.finish()
}

fn damaged(cause: io::Error) -> Failure {
    Failure::new(FailureKind::InvalidLayer, format!("the layer is damaged: {cause}"))
}

/// Does the work of [`apply`] an entry at a time.
#[derive(Debug)]
pub struct Applier<'a> {
    ownership: &'a Ownership,
    mount_points: &'a [ByteString],
    /// A folder that is known to be real: its path has no symbolic link in it.
    real_folder: PathBuf,
    deferred: Vec<DeferredMetadata>,
    buffer: Vec<u8>,
}

/// An entry that gets its owner, mode and time after the whole layer is applied.
#[derive(Debug)]
struct DeferredMetadata {
    member: Member,
    /// False for a folder that existed already.
    is_new: bool,
}

fn path_of(bytes: &[u8]) -> &Path {
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).as_ref()
}

impl<'a> Applier<'a> {
    /// An applier that has applied nothing yet.
    pub fn new(ownership: &'a Ownership, mount_points: &'a [ByteString]) -> Self {
        Self {
            ownership,
            mount_points,
            real_folder: "/".into(),
            deferred: Vec::new(),
            buffer: Vec::new(),
        }
    }

    /// Applies the layer's next entry.
    pub fn add_entry(&mut self, entry: io::Result<tar::Entry<impl Read>>) -> Result<(), Failure> {
        let mut entry = entry.map_err(damaged)?;
        let member = Member::read(&mut entry).map_err(damaged)?;
        self.add(member, &mut entry)
    }

    fn is_under_a_mount(&self, path: &Path) -> bool {
        self.mount_points.iter().any(|mount| path.starts_with(mount.as_path()))
    }

    fn leads_to_a_mount(&self, path: &Path) -> bool {
        self.mount_points.iter().any(|mount| mount.as_path().starts_with(path))
    }

    fn add(&mut self, member: Member, content: impl Read) -> Result<(), Failure> {
        let path = path_of(&member.path);
        if self.is_under_a_mount(path) {
            return Ok(());
        }
        if !self.has_real_parent(path) {
            if member.kind == Kind::Deleted {
                return Ok(());
            }
            let message = "the layer puts it where there is no folder";
            return Err(Failure::new(FailureKind::InvalidLayer, message).with_path(path));
        }
        let existing = path.symlink_metadata().ok();
        let is_new = member.kind != Kind::Folder || !existing.as_ref().is_some_and(fs::Metadata::is_dir);
        if member.kind != Kind::Deleted {
            self.check_placement(&member)
                .map_err(|failure| failure.with_path(path))?;
            if is_new {
                self.check_owner(&member).map_err(|failure| failure.with_path(path))?;
            }
        }
        if is_new {
            if existing.is_some() {
                self.remove(path).map_err(failed_at(path))?;
            }
            self.create(path, &member.kind, content).map_err(failed_at(path))?;
        } else if let Some(mode) = existing.map(|folder| folder.permissions().mode())
            && mode & OWNER_ACCESS != OWNER_ACCESS
        {
            // A single user other than root has no capability to override the mode. `finish` sets the mode again.
            fs::set_permissions(path, Permissions::from_mode(mode | OWNER_ACCESS)).map_err(failed_at(path))?;
        }
        match (&member.kind, self.ownership) {
            (Kind::Deleted | Kind::HardLink(_), _) => {}
            // A folder must be filled first. A user must be looked up last, since the layer itself may add that user.
            (Kind::Folder, _) | (_, Ownership::AssignTo(_)) => self.deferred.push(DeferredMetadata { member, is_new }),
            (_, Ownership::Preserve) => set_metadata(&member, Some(member.owner))?,
            _ => set_metadata(&member, None)?,
        }
        Ok(())
    }

    /// Refuses an entry that would redirect a mount, and a hard link whose target is unsafe.
    fn check_placement(&mut self, member: &Member) -> Result<(), Failure> {
        if member.kind != Kind::Folder && self.leads_to_a_mount(path_of(&member.path)) {
            let message = "a mount needs a folder here, and the saved files have none: mount it by its real path";
            return Err(Failure::new(FailureKind::InvalidInput, message));
        }
        let Kind::HardLink(target) = &member.kind else {
            return Ok(());
        };
        if self.is_under_a_mount(path_of(target)) {
            let message = "it is a hard link to a file that a mount covers";
            return Err(Failure::new(FailureKind::InvalidInput, message));
        }
        if !self.has_real_parent(path_of(target)) {
            let message = "the layer links it to a file that it lacks";
            return Err(Failure::new(FailureKind::InvalidLayer, message));
        }
        Ok(())
    }

    fn check_owner(&self, member: &Member) -> Result<(), Failure> {
        match *self.ownership {
            Ownership::RequireSingle(uid, gid) if member.owner != (uid, gid) => {
                let (file_uid, file_gid) = member.owner;
                let message = format!("it belongs to {file_uid}:{file_gid}, and the sandbox's one user is {uid}:{gid}");
                Err(Failure::new(FailureKind::MixedOwners, message))
            }
            _ => Ok(()),
        }
    }

    /// Whether the parent of `path` is a folder, and is reached through no symbolic link.
    fn has_real_parent(&mut self, path: &Path) -> bool {
        let folder = path.parent().unwrap_or(path);
        while !folder.starts_with(&self.real_folder) && self.real_folder.pop() {}
        // Only the new components are looked at, so a deep tree costs one look for each entry.
        for name in folder.iter().skip(self.real_folder.iter().count()) {
            self.real_folder.push(name);
            if !self
                .real_folder
                .symlink_metadata()
                .is_ok_and(|metadata| metadata.is_dir())
            {
                self.real_folder.pop();
                return false;
            }
        }
        true
    }

    /// Removes `path`, except for any mounts below it and the folders that lead to them.
    fn remove(&mut self, path: &Path) -> io::Result<()> {
        while self.real_folder.starts_with(path) && self.real_folder.pop() {}
        if self.is_under_a_mount(path) {
            Ok(())
        } else if self.leads_to_a_mount(path) && path.symlink_metadata()?.is_dir() {
            path.read_dir()?.try_for_each(|entry| self.remove(&entry?.path()))
        } else {
            Removal::new(path)?.force()
        }
    }

    fn create(&mut self, path: &Path, kind: &Kind, content: impl Read) -> io::Result<()> {
        match kind {
            Kind::Deleted => return Ok(()),
            Kind::Folder => return fs::create_dir(path),
            Kind::Symlink(target) => return symlink(path_of(target), path),
            Kind::HardLink(target) => return fs::hard_link(path_of(target), path),
            _ => {}
        }
        let file = File::create_new(path)?;
        let mut written_end = 0;
        let size = for_each_chunk(kind, content, &mut self.buffer, |offset, chunk| {
            // A whole chunk of zeros becomes a hole, so that an archive's sparse file stays sparse.
            if chunk.len() == MAX_DATA && chunk.iter().all(|byte| *byte == 0) {
                return Ok(());
            }
            written_end = offset + chunk.len() as u64;
            file.write_all_at(chunk, offset)
        })?;
        if written_end < size {
            file.set_len(size)?;
        }
        Ok(())
    }

    /// Sets the deferred metadata, children before their folders.
    pub fn finish(mut self) -> Result<(), Failure> {
        let assigned_owner = match self.ownership {
            Ownership::AssignTo(user) => Some(accounts::find(user).map(|account| (account.uid, account.gid))?),
            _ => None,
        };
        while let Some(DeferredMetadata { member, is_new }) = self.deferred.pop() {
            // A later entry may have replaced this one, or a folder above it.
            let path = path_of(&member.path);
            let is_link = matches!(member.kind, Kind::Symlink(_));
            let is_intact = self.has_real_parent(path)
                && path
                    .symlink_metadata()
                    .is_ok_and(|metadata| metadata.is_symlink() == is_link);
            if !is_intact {
                continue;
            }
            let owner = match self.ownership {
                Ownership::Preserve => Some(member.owner),
                _ if is_new => assigned_owner,
                _ => None,
            };
            if !is_new && assigned_owner.is_none() {
                remove_kept_xattrs(path).map_err(failed_at(path))?;
            }
            set_metadata(&member, owner)?;
        }
        Ok(())
    }
}

/// Clears a folder that stays of the attributes that a layer holds, since the layer lists those that it still has.
fn remove_kept_xattrs(folder: &Path) -> io::Result<()> {
    let mut names = kept_xattrs(File::open(folder)?)?.into_iter().map(|(name, _)| name);
    Ok(names.try_for_each(|name| lremovexattr(folder, name))?)
}

/// Sets an entry's extended attributes, mode and time, and its uid and gid if `owner` is given.
fn set_metadata(member: &Member, owner: Option<(u32, u32)>) -> Result<(), Failure> {
    let path = path_of(&member.path);
    // The owner comes first, because `chown` clears setuid and capabilities.
    if let Some((uid, gid)) = owner {
        lchown(path, Some(uid), Some(gid)).map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidInput => {
                let message = format!("it belongs to {uid}:{gid}, which is beyond this user's subordinate ids");
                Failure::new(FailureKind::MixedOwners, message).with_path(path)
            }
            _ => failed_at(path)(cause),
        })?;
    }
    let set_all = || {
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
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    };
    set_all().map_err(failed_at(path))
}
