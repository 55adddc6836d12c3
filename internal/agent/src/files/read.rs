//! Sends a file, a folder's listing or a whole tree to the client.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use sandkit_linux::open_regular;
use sandkit_protocol::wire::{EntryKind, Failure, MAX_DATA, Message, Sender};

use super::walk::{Depth, Walk, unless_vanished};
use crate::users::User;

pub(super) async fn send_file(path: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let file = user.act_on(path, open_regular)?;
    sender.message(&Message::Ready).await?;
    send_content(&file, sender).await
}

pub(super) async fn list(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut walk = Walk::new(root, user, Depth::Children)?;
    sender.message(&Message::Ready).await?;
    while let Some((_, entry)) = walk.next().await? {
        sender.message(&Message::Entry(entry)).await?;
    }
    Ok(())
}

pub(super) async fn download(root: &Path, user: &User, sender: &Sender) -> Result<(), Failure> {
    let mut walk = Walk::new(root, user, Depth::Recursive)?;
    sender.message(&Message::Ready).await?;
    while let Some((path, entry)) = walk.next().await? {
        if entry.kind != EntryKind::File {
            sender.message(&Message::Entry(entry)).await?;
        } else if let Some(file) = unless_vanished(user.act_on(&path, open_regular))? {
            sender.message(&Message::Entry(entry)).await?;
            send_content(&file, sender).await?;
        }
    }
    Ok(())
}

pub(super) async fn send_content(file: &File, sender: &Sender) -> Result<(), Failure> {
    let file_size = usize::try_from(file.metadata()?.len()).unwrap_or(MAX_DATA);
    // The spare byte lets a read find the end of file without growing the buffer.
    let capacity = file_size.saturating_add(1).min(MAX_DATA);
    loop {
        let mut chunk = Vec::with_capacity(capacity);
        let length = file.take(MAX_DATA as u64).read_to_end(&mut chunk)?;
        sender.data(chunk.into()).await?;
        if length < MAX_DATA {
            return Ok(());
        }
    }
}
