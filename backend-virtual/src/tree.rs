//! The file system. A clone shares everything with its source until either changes.

use std::collections::{BTreeMap, HashMap};
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::SystemTime;

use sandkit_core::ByteSize;

pub(crate) const MAX_NAME: usize = 255;
pub(crate) const MAX_PATH: usize = 4095;
const MAX_LINKS_FOLLOWED: usize = 40;
/// What a name costs in memory beyond its bytes, so that empty files fill the tree too.
const NAME_COST: u64 = 512;
const ROOT: Inode = 1;

pub(crate) type Inode = u64;
type Names = BTreeMap<Vec<u8>, Inode>;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) content: Content,
    pub(crate) mode: u32,
    pub(crate) modified: SystemTime,
    /// How many names it has.
    pub(crate) links: u32,
}

#[derive(Clone)]
pub(crate) enum Content {
    File(Arc<Vec<u8>>),
    Folder(Arc<Names>),
    Link(Arc<[u8]>),
    Device(Device),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Device {
    Null,
    Zero,
    Random,
}

impl Node {
    pub(crate) fn new(content: Content, mode: u32) -> Self {
        Self {
            content,
            mode,
            modified: SystemTime::now(),
            links: 0,
        }
    }

    pub(crate) fn file(data: Vec<u8>, mode: u32) -> Self {
        Self::new(Content::File(data.into()), mode)
    }

    pub(crate) fn folder(mode: u32) -> Self {
        Self::new(Content::Folder(Arc::default()), mode)
    }

    pub(crate) fn link(target: &[u8]) -> Self {
        Self::new(Content::Link(target.into()), 0o777)
    }

    pub(crate) fn size(&self) -> u64 {
        match &self.content {
            Content::File(data) => data.len() as u64,
            Content::Link(target) => target.len() as u64,
            Content::Folder(_) | Content::Device(_) => 0,
        }
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.names().is_ok()
    }

    pub(crate) fn names(&self) -> Result<&Names> {
        if let Content::Folder(names) = &self.content {
            Ok(names)
        } else {
            Err(fault(ErrorKind::NotADirectory))
        }
    }
}

/// Whether a link at the end of a path stands for its target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastLink {
    Follow,
    Keep,
}

/// Where a path leads.
struct Place {
    /// The folders on the way, ending with the one that holds `name`.
    above: Vec<Inode>,
    /// Empty for the root, `.` and `..`.
    name: Vec<u8>,
    found: Option<Inode>,
}

impl Place {
    fn folder(&self) -> Inode {
        self.above.last().copied().unwrap_or(ROOT)
    }

    fn existing(&self) -> Result<Inode> {
        self.found.ok_or_else(|| fault(ErrorKind::NotFound))
    }

    fn movable(&self) -> Result<Inode> {
        if self.name.is_empty() {
            Err(fault(ErrorKind::InvalidInput))
        } else {
            self.existing()
        }
    }
}

/// A flat table, so that no depth of folders makes a walk or a drop recurse.
#[derive(Clone)]
pub(crate) struct Tree {
    nodes: Arc<HashMap<Inode, Node>>,
    last_inode: Inode,
    used: u64,
    limit: u64,
}

impl Tree {
    pub(crate) fn new() -> Self {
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

    pub(crate) fn with_limit(mut self, limit: u64) -> Result<Self> {
        self.limit = limit;
        self.require_room(0, 0).map(|()| self)
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn require_room(&self, wanted: u64, freed: u64) -> Result<()> {
        if self.used.saturating_add(wanted).saturating_sub(freed) <= self.limit {
            return Ok(());
        }
        let limit = ByteSize::bytes(self.limit);
        let message = format!("No space left on device: files may take {limit} (`disk`, and at most half of `memory`)");
        Err(Error::new(ErrorKind::StorageFull, message))
    }

    pub(crate) fn root(&self) -> &Node {
        self.node(ROOT)
    }

    pub(crate) fn node(&self, inode: Inode) -> &Node {
        &self.nodes[&inode]
    }

    fn node_mut(&mut self, inode: Inode) -> Result<&mut Node> {
        Arc::make_mut(&mut self.nodes)
            .get_mut(&inode)
            .ok_or_else(|| fault(ErrorKind::NotFound))
    }

    fn locate(&self, path: &[u8], last_link: LastLink) -> Result<Place> {
        if path.len() > MAX_PATH {
            return Err(fault(ErrorKind::InvalidFilename));
        }
        let (mut ahead, mut above, mut followed) = (split(path).rev().collect::<Vec<_>>(), vec![ROOT], 0);
        let wants_folder = path.ends_with(b"/");
        while let Some(name) = ahead.pop() {
            let names = self.node(above[above.len() - 1]).names()?;
            match name {
                b"." => continue,
                b".." => {
                    above.truncate((above.len() - 1).max(1));
                    continue;
                }
                _ if name.len() > MAX_NAME => return Err(fault(ErrorKind::InvalidFilename)),
                _ => {}
            }
            let (found, is_last) = (names.get(name).copied(), ahead.is_empty());
            match found.map(|inode| &self.node(inode).content) {
                Some(Content::Link(target)) if !is_last || wants_folder || last_link == LastLink::Follow => {
                    followed += 1;
                    if followed > MAX_LINKS_FOLLOWED {
                        return Err(Error::other("Too many levels of symbolic links"));
                    }
                    if target.starts_with(b"/") {
                        above.truncate(1);
                    }
                    ahead.extend(split(target).rev());
                }
                Some(Content::File(_) | Content::Device(_)) if wants_folder => {
                    return Err(fault(ErrorKind::NotADirectory));
                }
                _ if is_last => {
                    return Ok(Place {
                        above,
                        name: name.to_vec(),
                        found,
                    });
                }
                _ => above.push(found.ok_or_else(|| fault(ErrorKind::NotFound))?),
            }
        }
        Ok(Place {
            found: above.pop(),
            above,
            name: Vec::new(),
        })
    }

    pub(crate) fn inode(&self, path: &[u8], last_link: LastLink) -> Result<Inode> {
        self.locate(path, last_link)?.existing()
    }

    pub(crate) fn get(&self, path: &[u8], last_link: LastLink) -> Result<&Node> {
        Ok(self.node(self.inode(path, last_link)?))
    }

    pub(crate) fn set_mode(&mut self, path: &[u8], mode: u32) -> Result<()> {
        self.node_mut(self.inode(path, LastLink::Follow)?)
            .map(|node| node.mode = mode & 0o7777)
    }

    pub(crate) fn set_modified(&mut self, path: &[u8], time: SystemTime) -> Result<()> {
        self.node_mut(self.inode(path, LastLink::Keep)?)
            .map(|node| node.modified = time)
    }

    /// Gives what `path` leads to the present time, or makes an empty file there.
    pub(crate) fn touch(&mut self, path: &[u8]) -> Result<()> {
        let place = self.locate(path, LastLink::Follow)?;
        let Some(inode) = place.found else {
            return self.create_at(place, Node::file(Vec::new(), 0o644));
        };
        self.node_mut(inode).map(|node| node.modified = SystemTime::now())
    }

    /// Puts `node` where nothing is yet.
    pub(crate) fn create(&mut self, path: &[u8], node: Node) -> Result<()> {
        self.create_at(self.locate(path, LastLink::Keep)?, node)
    }

    fn create_at(&mut self, place: Place, node: Node) -> Result<()> {
        if place.found.is_some() {
            return Err(fault(ErrorKind::AlreadyExists));
        }
        self.require_room(name_cost(&place.name) + node.size(), 0)?;
        self.used += node.size();
        self.last_inode += 1;
        Arc::make_mut(&mut self.nodes).insert(self.last_inode, node);
        self.attach(&place, self.last_inode)
    }

    /// Puts `node` in the place of anything but a folder, or else changes nothing.
    pub(crate) fn replace(&mut self, path: &[u8], node: Node) -> Result<()> {
        let mut place = self.locate(path, LastLink::Keep)?;
        if let Some(old) = place.found.map(|inode| self.node(inode)) {
            if old.is_folder() {
                return Err(fault(ErrorKind::IsADirectory));
            }
            self.require_room(node.size(), if old.links == 1 { old.size() } else { 0 })?;
            self.unlink(&place)?;
            place.found = None;
        }
        self.create_at(place, node)
    }

    /// Gives the file at `target` a further name.
    pub(crate) fn hard_link(&mut self, target: &[u8], path: &[u8]) -> Result<()> {
        let (inode, place) = (self.inode(target, LastLink::Keep)?, self.locate(path, LastLink::Keep)?);
        if self.node(inode).is_folder() {
            return Err(fault(ErrorKind::IsADirectory));
        }
        if place.found.is_some() {
            return Err(fault(ErrorKind::AlreadyExists));
        }
        self.require_room(name_cost(&place.name), 0)?;
        self.attach(&place, inode)
    }

    /// Makes a folder and its parents.
    pub(crate) fn make_folders(&mut self, path: &[u8]) -> Result<()> {
        if self.get(path, LastLink::Follow).is_ok_and(Node::is_folder) {
            return Ok(());
        }
        let mut prefix = Vec::new();
        for name in split(path) {
            prefix.push(b'/');
            prefix.extend_from_slice(name);
            if self.locate(&prefix, LastLink::Follow)?.found.is_none() {
                self.create(&prefix, Node::folder(0o755))?;
            }
        }
        if self.get(&prefix, LastLink::Follow)?.is_folder() {
            Ok(())
        } else {
            Err(fault(ErrorKind::AlreadyExists))
        }
    }

    /// Replaces a file's content, or makes the file. A device swallows it.
    pub(crate) fn write(&mut self, path: &[u8], data: Arc<Vec<u8>>) -> Result<()> {
        let place = self.locate(path, LastLink::Follow)?;
        let Some(inode) = place.found else {
            return self.create_at(place, Node::new(Content::File(data), 0o644));
        };
        let old_size = self.node(inode).size();
        if let Some(content) = self.resize(inode, data.len() as u64, old_size)? {
            *content = data;
        }
        Ok(())
    }

    pub(crate) fn append(&mut self, path: &[u8], data: &[u8]) -> Result<()> {
        let place = self.locate(path, LastLink::Follow)?;
        let Some(inode) = place.found else {
            return self.create_at(place, Node::file(data.to_vec(), 0o644));
        };
        if let Some(content) = self.resize(inode, data.len() as u64, 0)? {
            extend(Arc::make_mut(content), data);
        }
        Ok(())
    }

    /// Accounts for a change to a file, and gives its content. A device has none.
    fn resize(&mut self, inode: Inode, added: u64, freed: u64) -> Result<Option<&mut Arc<Vec<u8>>>> {
        match self.node(inode).content {
            Content::File(_) => self.require_room(added, freed)?,
            Content::Device(_) => return Ok(None),
            _ => return Err(fault(ErrorKind::IsADirectory)),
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

    pub(crate) fn remove(&mut self, path: &[u8], recursive: bool) -> Result<()> {
        let place = self.locate(path, LastLink::Keep)?;
        if !recursive && self.node(place.movable()?).names().is_ok_and(|names| !names.is_empty()) {
            return Err(fault(ErrorKind::DirectoryNotEmpty));
        }
        self.unlink(&place)
    }

    pub(crate) fn rename(&mut self, from: &[u8], to: &[u8]) -> Result<()> {
        let (from, to) = (self.locate(from, LastLink::Keep)?, self.locate(to, LastLink::Keep)?);
        let inode = from.movable()?;
        if to.found == Some(inode) {
            return Ok(());
        }
        if to.above.contains(&inode) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a folder cannot be moved into itself",
            ));
        }
        if let Some(old) = to.found {
            match (self.node(inode).is_folder(), self.node(old).names()) {
                (true, Err(not_a_folder)) => return Err(not_a_folder),
                (true, Ok(names)) if !names.is_empty() => return Err(fault(ErrorKind::DirectoryNotEmpty)),
                (false, Ok(_)) => return Err(fault(ErrorKind::IsADirectory)),
                _ => self.unlink(&to)?,
            }
        }
        self.attach(&to, inode)?;
        self.unlink(&from)
    }

    fn edit_names(&mut self, folder: Inode, edit: impl FnOnce(&mut Names)) -> Result<()> {
        let node = self.node_mut(folder)?;
        let Content::Folder(names) = &mut node.content else {
            return Err(fault(ErrorKind::NotADirectory));
        };
        edit(Arc::make_mut(names));
        node.modified = SystemTime::now();
        Ok(())
    }

    fn attach(&mut self, place: &Place, inode: Inode) -> Result<()> {
        self.used += name_cost(&place.name);
        self.node_mut(inode)?.links += 1;
        self.edit_names(place.folder(), |names| {
            names.insert(place.name.clone(), inode);
        })
    }

    /// Removes a name, and frees all that no other name leads to.
    fn unlink(&mut self, place: &Place) -> Result<()> {
        let mut unnamed = vec![(name_cost(&place.name), place.movable()?)];
        self.edit_names(place.folder(), |names| {
            names.remove(&place.name);
        })?;
        while let Some((cost, inode)) = unnamed.pop() {
            self.used -= cost;
            let node = self.node_mut(inode)?;
            node.links -= 1;
            if node.links == 0
                && let Some(node) = Arc::make_mut(&mut self.nodes).remove(&inode)
            {
                self.used -= node.size();
                unnamed.extend(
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

/// Grows by an eighth. Doubling would hold up to twice what is counted.
pub(crate) fn extend(content: &mut Vec<u8>, data: &[u8]) {
    if content.capacity() - content.len() < data.len() {
        content.reserve_exact(data.len().max(content.len() / 8));
    }
    content.extend_from_slice(data);
}

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

fn name_cost(name: &[u8]) -> u64 {
    NAME_COST + name.len() as u64
}

/// In Linux's words, whatever the host.
pub(crate) fn fault(kind: ErrorKind) -> Error {
    let message = match kind {
        ErrorKind::NotFound => "No such file or directory",
        ErrorKind::AlreadyExists => "File exists",
        ErrorKind::NotADirectory => "Not a directory",
        ErrorKind::IsADirectory => "Is a directory",
        ErrorKind::DirectoryNotEmpty => "Directory not empty",
        ErrorKind::InvalidFilename => "File name too long",
        _ => "Invalid argument",
    };
    Error::new(kind, message)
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
        tree.remove(b"/a", true).unwrap();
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
