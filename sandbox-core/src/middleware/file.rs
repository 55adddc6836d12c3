//! Describes a file call to middleware.

use std::fmt;

use crate::driver::Location;
use crate::internal::without_parents;
use crate::{GuestPath, Result, Sandbox};

/// What a file call does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileOperation {
    /// Reads a file.
    Read,
    /// Replaces a file.
    Write,
    /// Reads a path's metadata.
    Stat,
    /// Lists a folder.
    List,
    /// Makes a folder and its parents.
    Mkdir,
    /// Moves a file or a folder to [`FileCall::target`].
    Rename,
    /// Removes a file, a link or an empty folder.
    Remove,
    /// Removes a path and everything under it.
    RemoveAll,
    /// Merges a tree into a folder.
    Upload,
    /// Reads the tree under a folder.
    Download,
    /// Reports the changes under a folder.
    Watch,
    /// Reads extended attributes.
    Attributes,
    /// Sets or removes an extended attribute.
    SetAttribute,
}

impl FileOperation {
    /// The operation's name, such as `read` or `remove_all`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Stat => "stat",
            Self::List => "list",
            Self::Mkdir => "mkdir",
            Self::Rename => "rename",
            Self::Remove => "remove",
            Self::RemoveAll => "remove_all",
            Self::Upload => "upload",
            Self::Download => "download",
            Self::Watch => "watch",
            Self::Attributes => "attributes",
            Self::SetAttribute => "set_attribute",
        }
    }

    /// Whether the operation changes files.
    pub fn is_write(self) -> bool {
        !matches!(
            self,
            Self::Read | Self::Stat | Self::List | Self::Download | Self::Watch | Self::Attributes
        )
    }

    /// Whether the operation also acts on everything under its path.
    fn is_recursive(self) -> bool {
        matches!(
            self,
            Self::Rename | Self::RemoveAll | Self::Upload | Self::Download | Self::Watch
        )
    }
}

/// A call on a sandbox's files.
///
/// Its paths are absolute, and have no `.`, `..` or repeated slashes. A symbolic link is resolved only if a `..` follows
/// it. To resolve the others, call [`Files::real_path`](crate::Files::real_path) on [`Call::sandbox`](super::Call::sandbox).
#[derive(Debug, Clone)]
pub struct FileCall {
    operation: FileOperation,
    path: GuestPath,
    target: Option<GuestPath>,
    user: Option<String>,
}

impl FileCall {
    pub(super) async fn new(
        sandbox: &Sandbox,
        operation: FileOperation,
        at: Location,
        target: Option<GuestPath>,
    ) -> Result<Self> {
        let user = at.user.as_deref();
        let path = resolve_parents(sandbox, &at.path, user).await?;
        let target = match target {
            Some(target) => Some(resolve_parents(sandbox, &target, user).await?),
            None => None,
        };
        Ok(Self {
            operation,
            path,
            target,
            user: at.user,
        })
    }

    /// What the call does.
    pub fn operation(&self) -> FileOperation {
        self.operation
    }

    /// The file or the folder. For a rename, this is the source.
    pub fn path(&self) -> &GuestPath {
        &self.path
    }

    /// Where a rename moves to.
    pub fn target(&self) -> Option<&GuestPath> {
        self.target.as_ref()
    }

    /// The path, and then any target.
    pub fn paths(&self) -> impl Iterator<Item = &GuestPath> {
        [&self.path].into_iter().chain(&self.target)
    }

    /// The user whose permissions apply, if not the sandbox's user.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    pub(super) fn writes_outside(&self, folder: &GuestPath) -> bool {
        let folder = without_parents(folder);
        self.operation.is_write() && self.paths().any(|path| !path.starts_with(&folder))
    }

    pub(super) fn may_read(&self, path: &GuestPath) -> bool {
        (!self.operation.is_write() || self.operation == FileOperation::Rename) && self.reaches(path)
    }

    /// Whether the call may act on `other`, or on something under it.
    pub(super) fn reaches(&self, other: &GuestPath) -> bool {
        let other = without_parents(other);
        self.paths()
            .any(|path| path.starts_with(&other) || (self.operation.is_recursive() && other.starts_with(path)))
    }
}

impl fmt::Display for FileCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operation.name(), self.path)?;
        match &self.target {
            Some(target) => write!(f, " to {target}"),
            None => Ok(()),
        }
    }
}

/// `path` without `.` and `..`. A `..` after a link leads to the parent of the link's target, so only the sandbox can
/// resolve it.
async fn resolve_parents(sandbox: &Sandbox, path: &GuestPath, user: Option<&str>) -> Result<GuestPath> {
    let names: Vec<_> = path.components().collect();
    let Some(last_parent) = names.iter().rposition(|name| *name == b"..") else {
        return Ok(path.normalized());
    };
    let (head, tail) = names.split_at(last_parent + 1);
    let join = |folder: GuestPath, names: &[&[u8]]| names.iter().fold(folder, |path, name| path.join(*name));
    let mut files = sandbox.internal().files();
    if let Some(user) = user {
        files = files.as_user(user);
    }
    Ok(join(files.real_path(join("/".into(), head)).await?, tail))
}
