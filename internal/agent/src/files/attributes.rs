//! Extended attributes under `user.`.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Errno;

use crate::users::User;
use sandkit_protocol::wire::{Failure, FailureKind, Message, Raw, Sender};

/// The most that Linux allows in a value, and in a list of names.
const LONGEST: usize = 64 * 1024;

pub(super) async fn list(path: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut buffer = vec![0; LONGEST];
    let length = user.at(path, |path| match listxattr(path, &mut buffer[..]) {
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
        let length = user.at(path, |path| match getxattr(path, &name, &mut buffer[..]) {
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

pub(super) fn set(path: &Path, user: &User, name: &str, value: Option<Raw>) -> Result<(), Failure> {
    let kept = user.at(path, |path| {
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
    if kept {
        Ok(())
    } else {
        Err(Failure::new(
            FailureKind::Unsupported,
            "its file system keeps no extended attributes",
        ))
    }
}
