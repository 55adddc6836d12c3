//! Resolves a path to a place in a tree, following symlinks as Linux does.

use std::io::{Error, ErrorKind, Result};

use super::{Content, Inode, ROOT, Tree, linux_error};

/// Linux's `NAME_MAX`.
pub const MAX_NAME: usize = 255;
/// Linux's `PATH_MAX`, without the terminating NUL.
pub const MAX_PATH: usize = 4095;
const MAX_LINKS_FOLLOWED: usize = 40;

/// Whether to follow a symlink that is the last component of a path, as `stat` does and `lstat` does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LastLink {
    /// The path names what the link points to.
    Follow,
    /// The path names the link itself.
    Keep,
}

/// The folder entry that a path names. The entry need not exist, but its folder does.
pub(super) struct ResolvedPath {
    /// The folders from the root down to the one that holds `name`.
    pub(super) ancestors: Vec<Inode>,
    /// The last component. It is empty if the path is the root, or ends in `.` or `..`.
    pub(super) name: Vec<u8>,
    /// The node that the entry names, if the entry exists.
    pub(super) inode_if_exists: Option<Inode>,
}

impl ResolvedPath {
    pub(super) fn folder(&self) -> Inode {
        self.ancestors.last().copied().unwrap_or(ROOT)
    }

    pub(super) fn existing(&self) -> Result<Inode> {
        self.inode_if_exists.ok_or_else(|| linux_error(ErrorKind::NotFound))
    }

    /// The node, if the path names an entry that can be renamed or removed.
    pub(super) fn movable(&self) -> Result<Inode> {
        if self.name.is_empty() {
            Err(linux_error(ErrorKind::InvalidInput))
        } else {
            self.existing()
        }
    }
}

impl Tree {
    /// Resolves `path` from the root. Fails if any component but the last is missing or is not a folder.
    pub(super) fn resolve(&self, path: &[u8], last_link: LastLink) -> Result<ResolvedPath> {
        if path.len() > MAX_PATH {
            return Err(linux_error(ErrorKind::InvalidFilename));
        }
        let mut remaining = components(path).rev().collect::<Vec<_>>();
        let mut ancestors = vec![ROOT];
        let mut links_followed = 0;
        let wants_folder = path.ends_with(b"/");
        while let Some(name) = remaining.pop() {
            let names = self.node(ancestors[ancestors.len() - 1]).names()?;
            match name {
                b"." => continue,
                b".." => {
                    ancestors.truncate((ancestors.len() - 1).max(1));
                    continue;
                }
                _ if name.len() > MAX_NAME => return Err(linux_error(ErrorKind::InvalidFilename)),
                _ => {}
            }
            let inode_if_exists = names.get(name).copied();
            let is_last = remaining.is_empty();
            match inode_if_exists.map(|inode| &self.node(inode).content) {
                Some(Content::Link(target)) if !is_last || wants_folder || last_link == LastLink::Follow => {
                    links_followed += 1;
                    if links_followed > MAX_LINKS_FOLLOWED {
                        return Err(Error::other("Too many levels of symbolic links"));
                    }
                    if target.starts_with(b"/") {
                        ancestors.truncate(1);
                    }
                    remaining.extend(components(target).rev());
                }
                Some(Content::File(_) | Content::Device(_)) if wants_folder => {
                    return Err(linux_error(ErrorKind::NotADirectory));
                }
                _ if is_last => {
                    return Ok(ResolvedPath {
                        ancestors,
                        name: name.to_vec(),
                        inode_if_exists,
                    });
                }
                _ => ancestors.push(inode_if_exists.ok_or_else(|| linux_error(ErrorKind::NotFound))?),
            }
        }
        Ok(ResolvedPath {
            inode_if_exists: ancestors.pop(),
            ancestors,
            name: Vec::new(),
        })
    }
}

pub(super) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}
