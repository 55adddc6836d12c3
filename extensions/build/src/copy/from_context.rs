//! Reads a source in the context, off the async threads.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::TreeItem;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use tokio::sync::mpsc;

use super::Tree;
use super::archive::Archive;
use crate::context::{Context, Match};

/// How many items a blocking thread may read ahead of the upload.
const CHANNEL_CAPACITY: usize = 32;

/// Takes each item of a tree. Fails once nobody reads them.
pub(super) type Sink<'a> = &'a dyn Fn(TreeItem) -> Result<()>;

pub(super) async fn read(context: &Arc<Context>, found: &Arc<Match>, unpacks_archives: bool) -> Result<Tree> {
    let (context, found) = (Arc::clone(context), Arc::clone(found));
    blocking(move || {
        if let (true, false, [file]) = (unpacks_archives, found.is_folder, &found.files[..])
            && let Some(mut archive) = Archive::survey(&context, &file.host_path)?
        {
            let implied_folders = std::mem::take(&mut archive.implied_folders);
            let items = produce(move |sink| {
                archive.unpack(&context, sink)?;
                context.read_unchanged(&found.files[0], |_| Ok(()))
            });
            return Ok(Tree {
                file_name: None,
                implied_folders,
                items,
            });
        }
        let file_name = (!found.is_folder).then(|| found.name.clone());
        Ok(Tree::new(
            file_name,
            produce(move |sink| send_files(&context, &found, sink)),
        ))
    })
    .await
}

fn send_files(context: &Context, found: &Match, sink: Sink) -> Result<()> {
    for file in &found.files {
        sink(TreeItem::Entry(file.entry.clone()))?;
        if file.digest.is_some() {
            context.read_unchanged(file, |chunk| sink(TreeItem::Data(chunk.into())))?;
        }
    }
    Ok(())
}

/// Runs `producer` on a blocking thread, and streams its items and any error.
fn produce(producer: impl FnOnce(Sink) -> Result<()> + Send + 'static) -> Streamed<TreeItem> {
    let (sender, mut receiver) = mpsc::channel(CHANNEL_CAPACITY);
    tokio::task::spawn_blocking(move || {
        let sink = |item| {
            sender
                .blocking_send(Ok(item))
                .map_err(|_| Error::new(ErrorKind::Other, "the copy was cancelled"))
        };
        if let Err(error) = producer(&sink) {
            sender.blocking_send(Err(error)).ok();
        }
    });
    stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed()
}
