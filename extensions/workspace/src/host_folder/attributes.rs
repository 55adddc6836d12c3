//! What a host file has besides its content: its mode, its owner and its extended attributes.

pub(super) use system::{can_change_mode, can_keep_owner, copy_attributes, mode_of, set_execute_bit};

#[cfg(unix)]
mod system {
    use std::io;
    use std::os::unix::fs::fchown;

    use cap_std::fs::{File, Metadata, MetadataExt, PermissionsExt};

    /// The mode without setuid, setgid and sticky.
    pub(crate) fn mode_of(found: &Metadata) -> u32 {
        found.mode() & 0o777
    }

    /// Gives `replacement` the attributes of `original`. As after any write to a file, setuid, setgid and file
    /// capabilities are gone. The owner and the group are kept as far as this user may give a file away.
    pub(crate) fn copy_attributes(original: &File, replacement: &File) -> io::Result<()> {
        let found = original.metadata()?;
        #[cfg(target_os = "linux")]
        copy_extended_attributes(original, replacement)?;
        for (owner, group) in [(None, Some(found.gid())), (Some(found.uid()), None)] {
            match fchown(replacement, owner, group) {
                // An id that this user namespace lacks is invalid.
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput
                    ) => {}
                changed => changed?,
            }
        }
        replacement.set_permissions(PermissionsExt::from_mode(mode_of(&found)))
    }

    pub(crate) fn can_keep_owner(file: &File) -> bool {
        let user = rustix::process::geteuid();
        user.is_root() || file.metadata().is_ok_and(|found| found.uid() == user.as_raw())
    }

    /// Copies the user's attributes and the access control list. The others are the system's to set.
    #[cfg(target_os = "linux")]
    fn copy_extended_attributes(original: &File, replacement: &File) -> io::Result<()> {
        use rustix::buffer::spare_capacity;
        use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};

        /// Linux's limit for one value, and for the list of names.
        const MAX_SIZE: usize = 64 * 1024;

        let mut names = Vec::with_capacity(MAX_SIZE);
        match flistxattr(original, spare_capacity(&mut names)) {
            Err(rustix::io::Errno::OPNOTSUPP) => return Ok(()),
            listed => listed?,
        };
        let is_copied = |name: &&[u8]| name.starts_with(b"user.") || *name == b"system.posix_acl_access";
        for name in names.split(|byte| *byte == 0).filter(is_copied) {
            let mut value = Vec::with_capacity(MAX_SIZE);
            fgetxattr(original, name, spare_capacity(&mut value))?;
            fsetxattr(replacement, name, &value, XattrFlags::empty())?;
        }
        Ok(())
    }

    /// Whether this user may change the file's mode, and no hard link would change with it.
    pub(crate) fn can_change_mode(file: &File) -> io::Result<bool> {
        let found = file.metadata()?;
        Ok(found.nlink() == 1 && file.set_permissions(found.permissions()).is_ok())
    }

    /// Sets or clears the execute bits, or with `None` leaves them alone.
    pub(crate) fn set_execute_bit(file: &File, is_executable: Option<bool>) -> io::Result<()> {
        let mode = file.metadata()?.mode() & 0o7777;
        let new_mode = match is_executable {
            // Whoever may read the file may execute it.
            Some(true) => mode | (mode & 0o444) >> 2,
            Some(false) => mode & !0o111,
            None => return Ok(()),
        };
        file.set_permissions(PermissionsExt::from_mode(new_mode))
    }
}

/// Files have no mode here.
#[cfg(not(unix))]
mod system {
    use std::io;

    use cap_std::fs::{File, Metadata};

    pub(crate) fn mode_of(_: &Metadata) -> u32 {
        0o644
    }

    pub(crate) fn copy_attributes(_original: &File, _replacement: &File) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn can_keep_owner(_: &File) -> bool {
        true
    }

    pub(crate) fn can_change_mode(_: &File) -> io::Result<bool> {
        Ok(true)
    }

    pub(crate) fn set_execute_bit(_: &File, _: Option<bool>) -> io::Result<()> {
        Ok(())
    }
}
