//! [`Role::InNamespace`](sandkit_protocol::Role::InNamespace): handles the files of an ordinary user's subordinate ids.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use rustix::fs::{XattrFlags, lsetxattr};
use sandkit_protocol::id_map::{FilePrivileges, NamespaceJob, NamespaceTask};
use sandkit_protocol::layer::format::CAPABILITY_XATTR;

use crate::removal::Removal;
use crate::{UserNamespace, context};

/// Reads a [`NamespaceJob`] from stdin, and carries it out.
pub fn run() -> io::Result<()> {
    let job: NamespaceJob = serde_json::from_reader(io::stdin().lock())?;
    UserNamespace::create(&job.id_map)?.enter()?;
    match &job.task {
        NamespaceTask::Probe => Ok(()),
        NamespaceTask::SetOwners { root, files } => set_owners(root.as_path(), files),
        NamespaceTask::Remove(path) => Removal::new(path.as_path())?.force(),
    }
}

fn set_owners(root: &Path, files: &[FilePrivileges]) -> io::Result<()> {
    // All names of a hard link share one owner.
    let mut by_inode = HashMap::new();
    for file in files {
        by_inode.insert(file.path.as_path().symlink_metadata()?.ino(), file);
    }
    let mut unvisited = vec![root.to_owned()];
    while let Some(path) = unvisited.pop() {
        let metadata = path.symlink_metadata()?;
        set_privileges(&path, &metadata, by_inode.get(&metadata.ino()).copied()).map_err(context(path.display()))?;
        if metadata.is_dir() {
            for child in path.read_dir()? {
                unvisited.push(child?.path());
            }
        }
    }
    Ok(())
}

fn set_privileges(path: &Path, metadata: &fs::Metadata, privileges: Option<&FilePrivileges>) -> io::Result<()> {
    let (uid, gid) = privileges.map_or((0, 0), |privileges| privileges.owner);
    if (metadata.uid(), metadata.gid()) != (uid, gid) {
        lchown(path, Some(uid), Some(gid))?;
        // chown clears the setuid and setgid bits.
        if metadata.is_file() {
            fs::set_permissions(path, metadata.permissions())?;
        }
    }
    if let Some(capabilities) = privileges.and_then(|privileges| privileges.capabilities.as_ref()) {
        lsetxattr(path, CAPABILITY_XATTR, capabilities, XattrFlags::empty())?;
    }
    Ok(())
}
