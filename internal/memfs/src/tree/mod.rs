//! The in-memory file system. It is copy-on-write: a clone shares all data with its source until either changes.

mod node;
mod resolve;

use std::collections::HashMap;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::SystemTime;

use sandkit_core::ByteSize;

use self::node::Names;
pub use self::node::{Content, Device, Inode, Node, linux_error};
pub use self::resolve::{LastLink, MAX_NAME, MAX_PATH};
use self::resolve::{ResolvedPath, components};

/// The bytes that a folder entry is charged beyond the length of its name, so that empty files count towards the limit
/// too.
const NAME_COST: u64 = 512;
const ROOT: Inode = 1;

/// A file system with a size limit. Its nodes are in a flat table, so that neither a walk nor a drop recurses, however
/// deep the folders nest.
#[derive(Debug, Clone)]
pub struct Tree {
    nodes: Arc<HashMap<Inode, Node>>,
    last_inode: Inode,
    /// The bytes charged for all contents and folder entries.
    used: u64,
    limit: u64,
}

impl Default for Tree {
    fn default() -> Self {
        Self::new()
    }
}

impl Tree {
    /// An empty root folder, with no size limit.
    pub fn new() -> Self {
        let root = Node {
            links: 1,
            ..Node::folder(0o755)
        };
        Self {
            nodes: Arc::new([(ROOT, root)].into()),
            last_inode: ROOT,
            used: 0,
            limit: u64::MAX,
        }
    }

    /// Sets the size limit in bytes. Fails if the tree is already larger.
    pub fn with_limit(mut self, limit: u64) -> Result<Self> {
        self.limit = limit;
        self.require_room(0, 0)?;
        Ok(self)
    }

    /// The bytes that count towards the limit.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// Fails with `StorageFull` unless the tree stays within its limit after `added` bytes come and `freed` bytes go.
    pub fn require_room(&self, added: u64, freed: u64) -> Result<()> {
        if self.used.saturating_add(added).saturating_sub(freed) <= self.limit {
            return Ok(());
        }
        let limit = ByteSize::bytes(self.limit);
        tracing::debug!(%limit, used = self.used, "the files reached the disk limit");
        let message = format!("No space left on device: files may take {limit} (`disk`, and at most half of `memory`)");
        Err(Error::new(ErrorKind::StorageFull, message))
    }

    /// The root folder.
    pub fn root(&self) -> &Node {
        self.node(ROOT)
    }

    /// The node of an `inode` that this tree gave out.
    pub fn node(&self, inode: Inode) -> &Node {
        &self.nodes[&inode]
    }

    fn node_mut(&mut self, inode: Inode) -> Result<&mut Node> {
        Arc::make_mut(&mut self.nodes)
            .get_mut(&inode)
            .ok_or_else(|| linux_error(ErrorKind::NotFound))
    }

    /// The inode at `path`.
    pub fn inode(&self, path: &[u8], last_link: LastLink) -> Result<Inode> {
        self.resolve(path, last_link)?.existing()
    }

    /// The node at `path`.
    pub fn get(&self, path: &[u8], last_link: LastLink) -> Result<&Node> {
        Ok(self.node(self.inode(path, last_link)?))
    }

    /// Sets the permission bits, following links.
    pub fn set_mode(&mut self, path: &[u8], mode: u32) -> Result<()> {
        let inode = self.inode(path, LastLink::Follow)?;
        self.node_mut(inode)?.mode = mode & 0o7777;
        Ok(())
    }

    /// Sets the modification time, without following a link at the end.
    pub fn set_modified(&mut self, path: &[u8], time: SystemTime) -> Result<()> {
        let inode = self.inode(path, LastLink::Keep)?;
        self.node_mut(inode)?.modified = time;
        Ok(())
    }

    /// Sets the modification time of `path` to now, or creates an empty file there.
    pub fn touch(&mut self, path: &[u8]) -> Result<()> {
        let resolved = self.resolve(path, LastLink::Follow)?;
        let Some(inode) = resolved.inode_if_exists else {
            return self.create_at(resolved, Node::file(Vec::new(), 0o644));
        };
        self.node_mut(inode)?.modified = SystemTime::now();
        Ok(())
    }

    /// Adds `node` at `path`, which must not exist.
    pub fn create(&mut self, path: &[u8], node: Node) -> Result<()> {
        self.create_at(self.resolve(path, LastLink::Keep)?, node)
    }

    fn create_at(&mut self, resolved: ResolvedPath, node: Node) -> Result<()> {
        if resolved.inode_if_exists.is_some() {
            return Err(linux_error(ErrorKind::AlreadyExists));
        }
        self.require_room(name_cost(&resolved.name) + node.size(), 0)?;
        self.used += node.size();
        self.last_inode += 1;
        Arc::make_mut(&mut self.nodes).insert(self.last_inode, node);
        self.add_entry(&resolved, self.last_inode)
    }

    /// Adds `node` at `path`, replacing anything there but a folder. A failure leaves the tree unchanged.
    pub fn replace(&mut self, path: &[u8], node: Node) -> Result<()> {
        let mut resolved = self.resolve(path, LastLink::Keep)?;
        if let Some(old) = resolved.inode_if_exists.map(|inode| self.node(inode)) {
            if old.is_folder() {
                return Err(linux_error(ErrorKind::IsADirectory));
            }
            self.require_room(node.size(), if old.links == 1 { old.size() } else { 0 })?;
            self.unlink(&resolved)?;
            resolved.inode_if_exists = None;
        }
        self.create_at(resolved, node)
    }

    /// Makes `path` a hard link to the file at `target`.
    pub fn hard_link(&mut self, target: &[u8], path: &[u8]) -> Result<()> {
        let inode = self.inode(target, LastLink::Keep)?;
        let resolved = self.resolve(path, LastLink::Keep)?;
        if self.node(inode).is_folder() {
            return Err(linux_error(ErrorKind::IsADirectory));
        }
        if resolved.inode_if_exists.is_some() {
            return Err(linux_error(ErrorKind::AlreadyExists));
        }
        self.require_room(name_cost(&resolved.name), 0)?;
        self.add_entry(&resolved, inode)
    }

    /// Makes a folder and its parents.
    pub fn make_folders(&mut self, path: &[u8]) -> Result<()> {
        if self.get(path, LastLink::Follow).is_ok_and(Node::is_folder) {
            return Ok(());
        }
        let mut prefix = Vec::new();
        for name in components(path) {
            prefix.push(b'/');
            prefix.extend_from_slice(name);
            if self.resolve(&prefix, LastLink::Follow)?.inode_if_exists.is_none() {
                self.create(&prefix, Node::folder(0o755))?;
            }
        }
        if self.get(&prefix, LastLink::Follow)?.is_folder() {
            Ok(())
        } else {
            Err(linux_error(ErrorKind::AlreadyExists))
        }
    }

    /// Replaces a file's content, or creates the file. A write to a device is discarded.
    pub fn write(&mut self, path: &[u8], data: Arc<Vec<u8>>) -> Result<()> {
        let resolved = self.resolve(path, LastLink::Follow)?;
        let Some(inode) = resolved.inode_if_exists else {
            return self.create_at(resolved, Node::new(Content::File(data), 0o644));
        };
        let old_size = self.node(inode).size();
        if let Some(content) = self.resize(inode, data.len() as u64, old_size)? {
            *content = data;
        }
        Ok(())
    }

    /// Appends to a file, or creates the file.
    pub fn append(&mut self, path: &[u8], data: &[u8]) -> Result<()> {
        let resolved = self.resolve(path, LastLink::Follow)?;
        let Some(inode) = resolved.inode_if_exists else {
            return self.create_at(resolved, Node::file(data.to_vec(), 0o644));
        };
        if let Some(content) = self.resize(inode, data.len() as u64, 0)? {
            append_compactly(Arc::make_mut(content), data);
        }
        Ok(())
    }

    /// Charges for a change in a file's size, updates its time, and returns its content to edit. Returns `None` for a
    /// device.
    fn resize(&mut self, inode: Inode, added: u64, freed: u64) -> Result<Option<&mut Arc<Vec<u8>>>> {
        match self.node(inode).content {
            Content::File(_) => self.require_room(added, freed)?,
            Content::Device(_) => return Ok(None),
            _ => return Err(linux_error(ErrorKind::IsADirectory)),
        }
        self.used = self.used + added - freed;
        let node = self.node_mut(inode)?;
        node.modified = SystemTime::now();
        Ok(if let Content::File(content) = &mut node.content {
            Some(content)
        } else {
            None
        })
    }

    /// Removes a file, a symlink or an empty folder.
    pub fn remove(&mut self, path: &[u8]) -> Result<()> {
        let resolved = self.resolve(path, LastLink::Keep)?;
        if self
            .node(resolved.movable()?)
            .names()
            .is_ok_and(|names| !names.is_empty())
        {
            return Err(linux_error(ErrorKind::DirectoryNotEmpty));
        }
        self.unlink(&resolved)
    }

    /// Removes `path` with everything below it.
    pub fn remove_all(&mut self, path: &[u8]) -> Result<()> {
        let resolved = self.resolve(path, LastLink::Keep)?;
        self.unlink(&resolved)
    }

    /// Moves a path, replacing a file or an empty folder at `to`.
    pub fn rename(&mut self, from: &[u8], to: &[u8]) -> Result<()> {
        let from = self.resolve(from, LastLink::Keep)?;
        let to = self.resolve(to, LastLink::Keep)?;
        let inode = from.movable()?;
        if to.inode_if_exists == Some(inode) {
            return Ok(());
        }
        if to.ancestors.contains(&inode) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a folder cannot be moved into itself",
            ));
        }
        if let Some(old) = to.inode_if_exists {
            match (self.node(inode).is_folder(), self.node(old).names()) {
                (true, Err(not_a_folder)) => return Err(not_a_folder),
                (true, Ok(names)) if !names.is_empty() => return Err(linux_error(ErrorKind::DirectoryNotEmpty)),
                (false, Ok(_)) => return Err(linux_error(ErrorKind::IsADirectory)),
                _ => self.unlink(&to)?,
            }
        }
        self.add_entry(&to, inode)?;
        self.unlink(&from)
    }

    fn edit_names(&mut self, folder: Inode, edit: impl FnOnce(&mut Names)) -> Result<()> {
        let node = self.node_mut(folder)?;
        let Content::Folder(names) = &mut node.content else {
            return Err(linux_error(ErrorKind::NotADirectory));
        };
        edit(Arc::make_mut(names));
        node.modified = SystemTime::now();
        Ok(())
    }

    /// Adds a folder entry for `inode`.
    fn add_entry(&mut self, resolved: &ResolvedPath, inode: Inode) -> Result<()> {
        self.used += name_cost(&resolved.name);
        self.node_mut(inode)?.links += 1;
        self.edit_names(resolved.folder(), |names| {
            names.insert(resolved.name.clone(), inode);
        })
    }

    /// Removes a folder entry, and frees every node that is left without a hard link.
    fn unlink(&mut self, resolved: &ResolvedPath) -> Result<()> {
        let mut removed_entries = vec![(name_cost(&resolved.name), resolved.movable()?)];
        self.edit_names(resolved.folder(), |names| {
            names.remove(&resolved.name);
        })?;
        while let Some((cost, inode)) = removed_entries.pop() {
            self.used -= cost;
            let node = self.node_mut(inode)?;
            node.links -= 1;
            if node.links == 0
                && let Some(node) = Arc::make_mut(&mut self.nodes).remove(&inode)
            {
                self.used -= node.size();
                removed_entries.extend(
                    node.names()
                        .into_iter()
                        .flatten()
                        .map(|(name, inode)| (name_cost(name), *inode)),
                );
            }
        }
        Ok(())
    }
}

/// Appends `data`, growing the buffer by an eighth. The usual doubling could hold twice the memory that is charged.
pub fn append_compactly(content: &mut Vec<u8>, data: &[u8]) {
    if content.capacity() - content.len() < data.len() {
        content.reserve_exact(data.len().max(content.len() / 8));
    }
    content.extend_from_slice(data);
}

fn name_cost(name: &[u8]) -> u64 {
    NAME_COST + name.len() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_everything_frees_all_the_room() {
        let mut tree = Tree::new();
        tree.make_folders(b"/a/b").unwrap();
        tree.write(b"/a/b/file", vec![0; 100].into()).unwrap();
        tree.append(b"/a/b/file", b"more").unwrap();
        tree.hard_link(b"/a/b/file", b"/a/second name").unwrap();
        tree.replace(b"/a/b/file", Node::link(b"elsewhere")).unwrap();
        tree.rename(b"/a/second name", b"/a/b/file").unwrap();
        assert_eq!(tree.get(b"/a/b/file", LastLink::Keep).unwrap().size(), 104);
        tree.remove_all(b"/a").unwrap();
        assert_eq!((tree.used(), tree.nodes.len()), (0, 1));
    }

    #[test]
    fn no_folder_can_come_to_hold_itself() {
        let mut tree = Tree::new();
        tree.make_folders(b"/a/b").unwrap();
        tree.create(b"/inside", Node::link(b"a/b")).unwrap();
        tree.create(b"/loop", Node::link(b"loop")).unwrap();
        assert_eq!(
            tree.rename(b"/a", b"/inside/a").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            tree.hard_link(b"/a", b"/a/b/a").unwrap_err().kind(),
            ErrorKind::IsADirectory
        );
        assert!(
            tree.inode(b"/loop", LastLink::Follow)
                .unwrap_err()
                .to_string()
                .contains("Too many levels")
        );
    }
}
