//! The file calls of a sandbox, carried out directly on its tree.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Listing, RemoveRequest, RenameRequest, TreeItem, WriteRequest};
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed};

use crate::tree::{self, Content, Inode, LastLink, Node, Tree, linux_error};

const CHUNK_SIZE: usize = 256 * 1024;

/// A sandbox whose files are a tree behind a lock.
pub trait SharedTree {
    /// Runs `work` on the sandbox's files, under the lock. Fails if the sandbox serves no file calls.
    fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T>;
}

impl<S: SharedTree> SharedTree for Arc<S> {
    fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T> {
        S::with_tree(self, work)
    }
}

/// Converts a tree's error to a sandkit error.
pub fn file_error(cause: io::Error) -> Error {
    Error::new(cause.kind().into(), cause.to_string())
}

/// Runs `work` on the sandbox's tree, and converts an I/O error to a sandkit error.
fn with_tree<T>(sandbox: &impl SharedTree, work: impl FnOnce(&mut Tree) -> io::Result<T>) -> Result<T> {
    sandbox.with_tree(work)?.map_err(file_error)
}

fn not_a_regular_file() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "it is a device, not a regular file")
}

fn metadata_of(node: &Node) -> Metadata {
    let (kind, size, link_target) = match &node.content {
        Content::File(data) => (FileKind::File, data.len() as u64, None),
        Content::Folder(_) => (FileKind::Folder, 0, None),
        Content::Link(target) => (FileKind::Symlink, 0, Some(GuestPath::from(&**target))),
        Content::Device(_) => (FileKind::Special, 0, None),
    };
    let mut metadata = Metadata::new(kind, node.mode);
    metadata.size = size;
    metadata.modified = node.modified;
    metadata.link_target = link_target;
    metadata
}

fn chunks(data: Arc<Vec<u8>>) -> impl Iterator<Item = Bytes> {
    (0..data.len())
        .step_by(CHUNK_SIZE)
        .map(move |start| Bytes::copy_from_slice(&data[start..data.len().min(start + CHUNK_SIZE)]))
}

/// Streams `items`. Every item is ready at once, so the stream yields now and then to let other tasks run.
fn cooperative_listing<T: Send + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> Listing<T> {
    Listing::new(stream::iter(items).then(|item| async {
        tokio::task::consume_budget().await;
        Ok(item)
    }))
}

/// Streams a file's content.
pub fn read(sandbox: &impl SharedTree, path: &GuestPath) -> Result<Listing<Bytes>> {
    with_tree(sandbox, |tree| {
        match &tree.get(path.as_bytes(), LastLink::Follow)?.content {
            Content::File(data) => Ok(cooperative_listing(chunks(Arc::clone(data)))),
            Content::Device(_) => Err(not_a_regular_file()),
            _ => Err(linux_error(io::ErrorKind::IsADirectory)),
        }
    })
}

/// Describes a path, without following a link at its end.
pub fn stat(sandbox: &impl SharedTree, path: &GuestPath) -> Result<Metadata> {
    with_tree(sandbox, |tree| {
        tree.get(path.as_bytes(), LastLink::Keep).map(metadata_of)
    })
}

/// Lists a folder.
pub fn list(sandbox: &impl SharedTree, path: &GuestPath) -> Result<Vec<Entry>> {
    with_tree(sandbox, |tree| {
        let names = tree.get(path.as_bytes(), LastLink::Follow)?.names()?;
        Ok(names
            .iter()
            .map(|(name, inode)| Entry::new(name.clone().into(), metadata_of(tree.node(*inode))))
            .collect())
    })
}

/// Makes a folder and its parents.
pub fn mkdir(sandbox: &impl SharedTree, path: &GuestPath) -> Result<()> {
    with_tree(sandbox, |tree| tree.make_folders(path.as_bytes()))
}

/// Moves a path.
pub fn rename(sandbox: &impl SharedTree, request: &RenameRequest) -> Result<()> {
    with_tree(sandbox, |tree| {
        tree.rename(request.at.path.as_bytes(), request.to.as_bytes())
    })
}

/// Removes a path.
pub fn remove(sandbox: &impl SharedTree, request: &RemoveRequest) -> Result<()> {
    let path = request.at.path.as_bytes();
    with_tree(sandbox, |tree| {
        if request.recursive {
            tree.remove_all(path)
        } else {
            tree.remove(path)
        }
    })
}

/// Appends `chunk` to the `content` buffered for `path`. Fails as soon as the file would no longer fit in the tree.
async fn buffer_chunk(sandbox: &impl SharedTree, path: &GuestPath, content: &mut Vec<u8>, chunk: &[u8]) -> Result<()> {
    with_tree(sandbox, |tree| {
        let old_size = tree.get(path.as_bytes(), LastLink::Follow).map_or(0, Node::size);
        tree.require_room((content.len() + chunk.len()) as u64, old_size)
    })?;
    tree::append_compactly(content, chunk);
    tokio::task::consume_budget().await;
    Ok(())
}

/// Makes the folders that lead to `path`.
pub fn make_parents(tree: &mut Tree, path: &[u8]) -> io::Result<()> {
    let parent = &path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)];
    match tree.make_folders(parent) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Err(linux_error(io::ErrorKind::NotADirectory)),
        result => result,
    }
}

/// Buffers the whole content before it changes the file, so that a failed or cancelled write leaves the old content.
pub async fn write(sandbox: &impl SharedTree, mut request: WriteRequest) -> Result<()> {
    let mut content = Vec::new();
    while let Some(chunk) = request.content.try_next().await? {
        buffer_chunk(sandbox, &request.at.path, &mut content, &chunk).await?;
    }
    let path = request.at.path.as_bytes();
    with_tree(sandbox, |tree| {
        if path.ends_with(b"/") {
            return Err(linux_error(io::ErrorKind::IsADirectory));
        }
        make_parents(tree, path)?;
        if tree
            .get(path, LastLink::Follow)
            .is_ok_and(|node| matches!(node.content, Content::Device(_)))
        {
            return Err(not_a_regular_file());
        }
        tree.write(path, content.into())?;
        if let Some(mode) = request.mode {
            tree.set_mode(path, mode)?;
        }
        Ok(())
    })
}

/// Merges a stream of entries into the folder `root`. An entry is inserted once the next one shows that its content is
/// complete.
pub async fn upload(sandbox: &impl SharedTree, root: &GuestPath, mut items: Streamed<TreeItem>) -> Result<()> {
    mkdir(sandbox, root)?;
    let mut current_entry = None::<Entry>;
    let mut content = Vec::new();
    let mut folders = Vec::new();
    loop {
        let next = match (items.try_next().await?, &current_entry) {
            (Some(TreeItem::Data(chunk)), Some(file)) if file.metadata.kind == FileKind::File => {
                buffer_chunk(sandbox, &file.path, &mut content, &chunk)
                    .await
                    .map_err(|error| error.with_path(&file.path))?;
                continue;
            }
            (Some(TreeItem::Entry(entry)), _) => Some(Entry::new(join_below(root, &entry.path)?, entry.metadata)),
            (Some(_), _) => return Err(Error::new(ErrorKind::InvalidInput, "the tree has content for no file")),
            (None, _) => None,
        };
        if let Some(entry) = std::mem::replace(&mut current_entry, next) {
            let content = std::mem::take(&mut content);
            with_tree(sandbox, |tree| insert_entry(tree, &entry, content))
                .map_err(|error| error.with_path(&entry.path))?;
            if entry.metadata.kind == FileKind::Folder {
                folders.push(entry);
            }
        }
        if current_entry.is_none() {
            break;
        }
        tokio::task::consume_budget().await;
    }
    // Folders get their times last, since adding an entry to a folder changes its time.
    with_tree(sandbox, |tree| {
        for folder in &folders {
            tree.set_modified(folder.path.join(".").as_bytes(), folder.metadata.modified)?;
        }
        Ok(())
    })
}

/// Joins `path` to `root`, and refuses a path that could lead out of `root`.
fn join_below(root: &GuestPath, path: &GuestPath) -> Result<GuestPath> {
    if path.is_absolute() || path.as_bytes().contains(&0) || path.components().any(|name| name == b"..") {
        let message = "a path in a tree must be relative, with no `..` and no NUL byte";
        return Err(Error::new(ErrorKind::InvalidInput, message).with_path(path));
    }
    Ok(root.join(path))
}

fn insert_entry(tree: &mut Tree, Entry { path, metadata, .. }: &Entry, content: Vec<u8>) -> io::Result<()> {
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

/// Streams the folder `root` from a clone of the tree, so that later changes do not affect the download.
pub fn download(sandbox: &impl SharedTree, root: &GuestPath) -> Result<Listing<TreeItem>> {
    /// The entries of `node` in reverse order, so that popping them from a stack gives them sorted.
    fn children(folder: &GuestPath, node: &Node) -> Vec<(GuestPath, Inode)> {
        let names = node.names().into_iter().flatten().rev();
        names
            .map(|(name, inode)| (folder.join(name.as_slice()), *inode))
            .collect()
    }
    let (tree, mut pending) = with_tree(sandbox, |tree| {
        let node = tree.get(root.as_bytes(), LastLink::Follow)?;
        // Fails unless the node is a folder.
        node.names()?;
        Ok((tree.clone(), children(&"".into(), node)))
    })?;
    let entries = std::iter::from_fn(move || {
        let (path, inode) = pending.pop()?;
        let node = tree.node(inode);
        pending.extend(children(&path, node));
        let data = if let Content::File(data) = &node.content {
            Arc::clone(data)
        } else {
            Arc::default()
        };
        let entry = TreeItem::Entry(Entry::new(path, metadata_of(node)));
        Some(std::iter::once(entry).chain(chunks(data).map(TreeItem::Data)))
    });
    Ok(cooperative_listing(entries.flatten()))
}
