//! Lists, sets and removes extended attributes. Only those under `user.` are listed.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Errno;
use sandkit_protocol::wire::{ByteString, Failure, FailureKind, Message, Sender};

use crate::users::User;

/// Linux's limit for an attribute's value, and for a file's list of attribute names.
const MAX_XATTR_SIZE: usize = 64 * 1024;

pub(super) async fn list(path: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut buffer = vec![0; MAX_XATTR_SIZE];
    let length = user.act_on(path, |path| match listxattr(path, &mut buffer[..]) {
        Err(Errno::NOTSUP) => Ok(0),
        listed => Ok(listed?),
    })?;
    let names = buffer[..length]
        .split(|byte| *byte == 0)
        .filter_map(|name| std::str::from_utf8(name).ok());
    let names: Vec<_> = names
        .filter(|name| name.starts_with("user."))
        .map(str::to_owned)
        .collect();
    sender.message(&Message::Ready).await?;
    for name in names {
        let length = user.act_on(path, |path| match getxattr(path, &name, &mut buffer[..]) {
            Err(Errno::NODATA) => Ok(None),
            read => Ok(Some(read?)),
        })?;
        if let Some(length) = length {
            sender.message(&Message::Attribute(name)).await?;
            sender.data(buffer[..length].to_vec().into()).await?;
        }
    }
    Ok(())
}

/// Sets the attribute, or removes it if `value` is `None`. Removing one that does not exist succeeds.
pub(super) fn set(path: &Path, user: &User, name: &str, value: Option<ByteString>) -> Result<(), Failure> {
    let succeeded = user.act_on(path, |path| {
        let changed = match &value {
            Some(value) => setxattr(path, name, &value.0, XattrFlags::empty()),
            None => removexattr(path, name),
        };
        match changed {
            Err(Errno::NOTSUP) => Ok(value.is_none()),
            Ok(()) | Err(Errno::NODATA) => Ok(true),
            Err(cause) => Err(io::Error::from(cause)),
        }
    })?;
    if succeeded {
        Ok(())
    } else {
        Err(Failure::new(
            FailureKind::Unsupported,
            "its file system keeps no extended attributes",
        ))
    }
}
