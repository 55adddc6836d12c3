//! Serves file calls, each with the permissions of the call's user.
//!
//! The calls run on the agent's one thread, in steps short enough that other calls are not kept waiting.
//! This file routes each call. [`staged`] makes changes all or nothing, and [`walk`] and [`tree_writer`] read and
//! write whole trees. [`scan`] serves a workspace's saves, and [`find`] a model's listings and searches.

mod attributes;
mod find;
mod read;
mod remove;
mod rename;
mod scan;
mod staged;
mod tree_writer;
mod walk;
mod watch;
mod write;

use std::fs;
use std::path::Path;

use sandkit_protocol::wire::{FileCall, Message, Receiver, Sender};
pub(crate) use scan::WatchedTrees;
pub(crate) use staged::{Purpose, staged_path_in};

use crate::Reply;
use crate::users::User;

pub(crate) async fn perform(
    path: &Path,
    user: &User,
    call: FileCall,
    watched_trees: &WatchedTrees,
    sender: &Sender,
    receiver: &mut Receiver,
) -> Reply {
    match call {
        FileCall::Stat => return Ok(Message::Entry(walk::stat(path, user)?)),
        FileCall::Read => read::send_file(path, user, sender).await?,
        FileCall::Write { mode } => write::replace(path, user, mode, receiver).await?,
        FileCall::List => read::list(path, user, sender).await?,
        FileCall::Attributes => attributes::list(path, user, sender).await?,
        FileCall::SetAttribute { name, value } => attributes::set(path, user, &name, value)?,
        FileCall::Mkdir => user.act_on(path, |path| fs::create_dir_all(path))?,
        FileCall::Rename { to } => rename::rename(path, to.as_path(), user).await?,
        FileCall::Remove { recursive: true } => remove::remove_tree(path, user).await?,
        FileCall::Remove { recursive: false } => remove::remove_entry(path, user)?,
        FileCall::Watch => watch::watch(path, user, sender).await?,
        FileCall::Upload { keep_owners } => tree_writer::upload(path, user, keep_owners, receiver).await?,
        FileCall::Download => read::download(path, user, sender).await?,
        FileCall::Scan(options) => scan::scan(path, user, options, watched_trees, sender).await?,
        FileCall::Find(query) => find::find(path, user, &query, sender).await?,
    }
    Ok(Message::Done)
}
