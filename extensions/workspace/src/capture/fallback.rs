//! Gives a scan's items by the file calls that every backend has.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::{FileContent, ScanItem, Thoroughness, blocking};
use sandkit_core::{Error, ErrorKind, FileKind, GuestPath, Result, TreeItem};

use super::EarlierSave;
use super::comparison::Comparison;
use crate::file_calls::{MAX_CONCURRENT_CALLS, has_vanished, is_unreadable};
use crate::objects::Staging;
use crate::tree::{MAX_BYTES, too_large};
use crate::work_folder::WorkFolder;

/// With more files than this to read, one stream of everything is quicker than a call for each.
const MAX_SINGLE_READS: usize = 1000;

impl WorkFolder {
    pub(super) async fn compare_by_file_calls<'a>(
        &self,
        staging: &'a Arc<Staging>,
        earlier: &EarlierSave<'a>,
        thoroughness: Thoroughness,
    ) -> Result<Comparison<'a>> {
        let start = async || {
            let mut comparison = Comparison::new(earlier.tree, Some(earlier.settled_before), staging);
            comparison.add(ScanItem::Subtree("".into())).await.map(|()| comparison)
        };
        if !self.exists().await? {
            return start().await;
        }
        let mut walked = None;
        if thoroughness < Thoroughness::Content {
            let comparison = self.walk(start().await?, FileContent::Unchanged).await?;
            if comparison.unread.len() <= MAX_SINGLE_READS {
                return Ok(comparison);
            }
            walked = Some(comparison);
        }
        // The stream would enter mounts, and fails whole on one bad file. A walk can skip both.
        if self.mounts.is_empty() {
            match self.read_as_stream(start().await?).await {
                Err(error)
                    if has_vanished(&error) || is_unreadable(&error) || error.kind() == ErrorKind::LimitExceeded => {}
                streamed => return streamed,
            }
            // What the stream has read may not be among the files that fit.
            let staging = Arc::clone(staging);
            blocking(move || staging.clear()).await?;
        }
        match walked {
            Some(comparison) => Ok(comparison),
            None => self.walk(start().await?, FileContent::Changed).await,
        }
    }

    /// Lists each folder, breadth first, and says `content` of every file.
    async fn walk<'a>(&self, mut comparison: Comparison<'a>, content: FileContent) -> Result<Comparison<'a>> {
        let mut level = vec![GuestPath::from("")];
        while !level.is_empty() {
            let list = |folder: GuestPath| async move { (self.files.list(self.root.join(&folder)).await, folder) };
            let folders = stream::iter(std::mem::take(&mut level));
            let mut listings = folders.map(list).buffered(MAX_CONCURRENT_CALLS);
            while let Some((entries, folder)) = listings.next().await {
                let entries = match entries {
                    Err(error) if has_vanished(&error) => continue,
                    Err(error) if is_unreadable(&error) && folder != "" => {
                        comparison.add(ScanItem::Unreadable(folder)).await?;
                        continue;
                    }
                    entries => entries?,
                };
                for mut entry in entries {
                    entry.path = folder.join(&entry.path);
                    if self.mounts.contains(&entry.path) {
                        continue;
                    }
                    if entry.metadata.kind == FileKind::Folder {
                        level.push(entry.path.clone());
                    }
                    comparison.add(ScanItem::Entry(entry, content)).await?;
                }
            }
        }
        Ok(comparison)
    }

    async fn read_as_stream<'a>(&self, mut comparison: Comparison<'a>) -> Result<Comparison<'a>> {
        let mut items = self.files.read_tree(&self.root).await?;
        let mut room = MAX_BYTES.as_u64();
        while let Some(item) = items.try_next().await? {
            let item = match item {
                TreeItem::Entry(entry) => {
                    room = room.checked_sub(entry.metadata.size).ok_or_else(too_large)?;
                    ScanItem::Entry(entry, FileContent::Follows)
                }
                TreeItem::Data(data) => ScanItem::Data(data),
                _ => {
                    return Err(Error::new(
                        ErrorKind::Protocol,
                        "the backend sent an unknown part of a tree",
                    ));
                }
            };
            comparison.add(item).await?;
        }
        Ok(comparison)
    }
}
