//! The file calls.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Listing, TreeItem, WriteRequest};
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed};

use crate::machine::Machine;
use crate::tree::{self, Content, Inode, LastLink, Node, Tree, fault};

const CHUNK: usize = 256 * 1024;

pub(crate) fn file_error(cause: io::Error) -> Error {
    Error::new(cause.kind().into(), cause.to_string())
}

pub(crate) fn call<T>(machine: &Machine, work: impl FnOnce(&mut Tree) -> io::Result<T>) -> Result<T> {
    machine.with_tree(work)?.map_err(file_error)
}

fn not_a_regular_file() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "it is a device, not a regular file")
}

fn describe(node: &Node) -> Metadata {
    let (kind, size, link_target) = match &node.content {
        Content::File(data) => (FileKind::File, data.len() as u64, None),
        Content::Folder(_) => (FileKind::Folder, 0, None),
        Content::Link(target) => (FileKind::Symlink, 0, Some(GuestPath::from(&**target))),
        Content::Device(_) => (FileKind::Special, 0, None),
    };
    let mut metadata = Metadata::new(kind, node.mode);
    (metadata.size, metadata.modified, metadata.link_target) = (size, node.modified, link_target);
    metadata
}

fn chunks(data: Arc<Vec<u8>>) -> impl Iterator<Item = Bytes> {
    (0..data.len())
        .step_by(CHUNK)
        .map(move |start| Bytes::copy_from_slice(&data[start..data.len().min(start + CHUNK)]))
}

/// Lets other tasks run between items, which are never waited for.
fn listing<T: Send + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> Listing<T> {
    Listing::new(stream::iter(items).then(|item| async {
        tokio::task::consume_budget().await;
        Ok(item)
    }))
}

pub(crate) fn read(machine: &Machine, path: &GuestPath) -> Result<Listing<Bytes>> {
    call(machine, |tree| {
        match &tree.get(path.as_bytes(), LastLink::Follow)?.content {
            Content::File(data) => Ok(listing(chunks(Arc::clone(data)))),
            Content::Device(_) => Err(not_a_regular_file()),
            _ => Err(fault(io::ErrorKind::IsADirectory)),
        }
    })
}

pub(crate) fn stat(machine: &Machine, path: &GuestPath) -> Result<Metadata> {
    call(machine, |tree| tree.get(path.as_bytes(), LastLink::Keep).map(describe))
}

pub(crate) fn list(machine: &Machine, path: &GuestPath) -> Result<Vec<Entry>> {
    call(machine, |tree| {
        let names = tree.get(path.as_bytes(), LastLink::Follow)?.names()?;
        Ok(names
            .iter()
            .map(|(name, inode)| Entry::new(name.clone().into(), describe(tree.node(*inode))))
            .collect())
    })
}

/// Adds to the content gathered for `path`, while the tree would have room for it.
async fn gather(machine: &Machine, path: &GuestPath, content: &mut Vec<u8>, more: &[u8]) -> Result<()> {
    call(machine, |tree| {
        let old_size = tree.get(path.as_bytes(), LastLink::Follow).map_or(0, Node::size);
        tree.require_room((content.len() + more.len()) as u64, old_size)
    })?;
    tree::extend(content, more);
    tokio::task::consume_budget().await;
    Ok(())
}

fn make_parents(tree: &mut Tree, path: &[u8]) -> io::Result<()> {
    let parent = &path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)];
    match tree.make_folders(parent) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Err(fault(io::ErrorKind::NotADirectory)),
        made => made,
    }
}

pub(crate) async fn write(machine: &Machine, mut request: WriteRequest) -> Result<()> {
    let mut content = Vec::new();
    while let Some(more) = request.content.try_next().await? {
        gather(machine, &request.at.path, &mut content, &more).await?;
    }
    let path = request.at.path.as_bytes();
    call(machine, |tree| {
        if path.ends_with(b"/") {
            return Err(fault(io::ErrorKind::IsADirectory));
        }
        make_parents(tree, path)?;
        if tree
            .get(path, LastLink::Follow)
            .is_ok_and(|node| matches!(node.content, Content::Device(_)))
        {
            return Err(not_a_regular_file());
        }
        tree.write(path, content.into())?;
        request.mode.map_or(Ok(()), |mode| tree.set_mode(path, mode))
    })
}

pub(crate) async fn upload(machine: &Machine, top: &GuestPath, mut items: Streamed<TreeItem>) -> Result<()> {
    call(machine, |tree| tree.make_folders(top.as_bytes()))?;
    let (mut last, mut content, mut folders) = (None::<Entry>, Vec::new(), Vec::new());
    loop {
        let next = match (items.try_next().await?, &last) {
            (Some(TreeItem::Data(more)), Some(file)) if file.metadata.kind == FileKind::File => {
                gather(machine, &file.path, &mut content, &more)
                    .await
                    .map_err(|error| error.with_path(&file.path))?;
                continue;
            }
            (Some(TreeItem::Entry(entry)), _) => Some(Entry::new(below(top, &entry.path)?, entry.metadata)),
            (Some(_), _) => return Err(Error::new(ErrorKind::InvalidInput, "the tree has content for no file")),
            (None, _) => None,
        };
        if let Some(entry) = std::mem::replace(&mut last, next) {
            let content = std::mem::take(&mut content);
            call(machine, |tree| place(tree, &entry, content)).map_err(|error| error.with_path(&entry.path))?;
            folders.extend((entry.metadata.kind == FileKind::Folder).then_some(entry));
        }
        if last.is_none() {
            break;
        }
        tokio::task::consume_budget().await;
    }
    // Last, since filling a folder changes its time.
    call(machine, |tree| {
        folders
            .iter()
            .try_for_each(|folder| tree.set_modified(folder.path.join(".").as_bytes(), folder.metadata.modified))
    })
}

fn below(top: &GuestPath, path: &GuestPath) -> Result<GuestPath> {
    if path.is_absolute() || path.as_bytes().contains(&0) || path.components().any(|name| name == b"..") {
        let message = "a path in a tree must be relative, with no `..` and no NUL byte";
        return Err(Error::new(ErrorKind::InvalidInput, message).with_path(path));
    }
    Ok(top.join(path))
}

fn place(tree: &mut Tree, Entry { path, metadata, .. }: &Entry, content: Vec<u8>) -> io::Result<()> {
    let path = path.as_bytes();
    let node = match (metadata.kind, &metadata.link_target) {
        (FileKind::Folder, _) => {
            return tree
                .make_folders(path)
                .and_then(|()| tree.set_mode(path, metadata.mode));
        }
        (FileKind::File, _) => Node::file(content, metadata.mode & 0o7777),
        (FileKind::Symlink, Some(target)) => Node::link(target.as_bytes()),
        _ => {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "only files, folders and links can be copied",
            ));
        }
    };
    tree.replace(
        path,
        Node {
            modified: metadata.modified,
            ..node
        },
    )
}

/// Walks the tree as it is now, whatever changes meanwhile.
pub(crate) fn download(machine: &Machine, top: &GuestPath) -> Result<Listing<TreeItem>> {
    fn inside(folder: &GuestPath, node: &Node) -> Vec<(GuestPath, Inode)> {
        let names = node.names().into_iter().flatten().rev();
        names
            .map(|(name, inode)| (folder.join(name.as_slice()), *inode))
            .collect()
    }
    let (tree, mut ahead) = call(machine, |tree| {
        let node = tree.get(top.as_bytes(), LastLink::Follow)?;
        node.names().map(|_| (tree.clone(), inside(&"".into(), node)))
    })?;
    let entries = std::iter::from_fn(move || {
        let (path, inode) = ahead.pop()?;
        let node = tree.node(inode);
        ahead.extend(inside(&path, node));
        let data = if let Content::File(data) = &node.content {
            Arc::clone(data)
        } else {
            Arc::default()
        };
        Some(std::iter::once(TreeItem::Entry(Entry::new(path, describe(node)))).chain(chunks(data).map(TreeItem::Data)))
    });
    Ok(listing(entries.flatten()))
}
