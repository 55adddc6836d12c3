//! A change that a seed or a scripted command makes to a sandbox's files.

use std::io;
use std::sync::Arc;

use sandkit_core::{GuestPath, Result};
use sandkit_memfs::files::{file_error, make_parents};
use sandkit_memfs::tree::{Node, Tree};

#[derive(Debug, Clone)]
pub(crate) struct FileChange {
    path: GuestPath,
    action: Action,
}

#[derive(Debug, Clone)]
enum Action {
    Write { content: Arc<Vec<u8>>, mode: Option<u32> },
    Link { target: GuestPath },
    Mkdir,
    Remove,
}

impl FileChange {
    pub(crate) fn write(path: GuestPath, content: &[u8], mode: Option<u32>) -> Self {
        let content = Arc::new(content.to_vec());
        let action = Action::Write { content, mode };
        Self { path, action }
    }

    pub(crate) fn link(path: GuestPath, target: GuestPath) -> Self {
        let action = Action::Link { target };
        Self { path, action }
    }

    pub(crate) fn mkdir(path: GuestPath) -> Self {
        let action = Action::Mkdir;
        Self { path, action }
    }

    pub(crate) fn remove(path: GuestPath) -> Self {
        let action = Action::Remove;
        Self { path, action }
    }

    /// Makes the change. A relative path starts at `folder`.
    pub(crate) fn apply(&self, tree: &mut Tree, folder: &GuestPath) -> Result<()> {
        let path = folder.join(&self.path);
        self.action
            .apply(tree, path.as_bytes())
            .map_err(|cause| file_error(cause).with_path(path))
    }
}

impl Action {
    fn apply(&self, tree: &mut Tree, path: &[u8]) -> io::Result<()> {
        match self {
            Self::Write { content, mode } => {
                make_parents(tree, path)?;
                tree.write(path, Arc::clone(content))?;
                mode.map_or(Ok(()), |mode| tree.set_mode(path, mode))
            }
            Self::Link { target } => {
                make_parents(tree, path)?;
                tree.replace(path, Node::link(target.as_bytes()))
            }
            Self::Mkdir => tree.make_folders(path),
            Self::Remove => match tree.remove_all(path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            },
        }
    }
}
