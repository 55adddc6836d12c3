//! File calls.
//!
//! They run on the agent's one thread, in steps short enough that other calls are not kept waiting.

mod attributes;
mod rename;
mod staged;
mod tree;
mod watch;
mod write;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub(super) use staged::scratch_beside;
use tokio::task::coop::consume_budget;

use super::Reply;
use super::users::User;
use sandkit_linux::open_regular;
use sandkit_linux::removal::Removal;
use sandkit_protocol::wire::{Entry, EntryKind, Failure, FileCall, MAX_DATA, Message, Raw, Receiver, Sender};

pub(super) async fn perform(
    path: &Path,
    user: &User,
    call: FileCall,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Reply {
    match call {
        FileCall::Stat => return Ok(Message::Entry(user.at(path, |path| describe(path, Path::new("")))?)),
        FileCall::Read => {
            let file = user.at(path, open_regular)?;
            sender.message(&Message::Ready).await?;
            send_content(&file, sender).await?;
        }
        FileCall::Write { mode } => write::replace(path, user, mode, receiver).await?,
        FileCall::List => tree::list(path, user, sender).await?,
        FileCall::Attributes => attributes::list(path, user, sender).await?,
        FileCall::SetAttribute { name, value } => attributes::set(path, user, &name, value)?,
        FileCall::Mkdir => user.at(path, |path| fs::create_dir_all(path))?,
        FileCall::Rename { to } => rename::rename(path, to.as_path(), user).await?,
        FileCall::Remove { recursive: true } => remove_tree(path, user).await?,
        FileCall::Remove { recursive: false } => user.at(path, |path| {
            if path.symlink_metadata()?.is_dir() {
                fs::remove_dir(path)
            } else {
                fs::remove_file(path)
            }
        })?,
        FileCall::Watch => watch::watch(path, user, sender).await?,
        FileCall::Upload { keep_owners } => tree::upload(path, user, keep_owners, receiver).await?,
        FileCall::Download => tree::download(path, user, sender).await?,
    }
    Ok(Message::Done)
}

async fn send_content(file: &File, sender: &Sender) -> Result<(), Failure> {
    // One more than the length, so that the same pass finds the end.
    let expected = usize::try_from(file.metadata()?.len())
        .unwrap_or(MAX_DATA)
        .saturating_add(1)
        .min(MAX_DATA);
    loop {
        let mut chunk = Vec::with_capacity(expected);
        let length = file.take(MAX_DATA as u64).read_to_end(&mut chunk)?;
        sender.data(chunk.into()).await?;
        if length < MAX_DATA {
            return Ok(());
        }
    }
}

/// Describes `path`, without following a link, under the name `shown`.
fn describe(path: &Path, shown: &Path) -> io::Result<Entry> {
    let found = path.symlink_metadata()?;
    let kind = match found.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Folder,
        kind if kind.is_symlink() => EntryKind::Symlink(Raw::os(fs::read_link(path)?)),
        _ => EntryKind::Special,
    };
    Ok(Entry {
        path: Raw::os(shown),
        size: if kind == EntryKind::File { found.len() } else { 0 },
        kind,
        mode: found.mode() & 0o7777,
        uid: found.uid(),
        gid: found.gid(),
        modified: (found.mtime(), found.mtime_nsec().try_into().unwrap_or(0)),
    })
}

async fn remove_tree(path: &Path, user: &User) -> Result<(), Failure> {
    let mut removal = user.at(path, Removal::new)?;
    while user.at(path, |_| removal.step())? {
        consume_budget().await;
    }
    Ok(())
}
