//! Implements the interpreter's `FileSystem` trait on a sandbox's tree.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use bashkit::{DirEntry, FileSystem, FileSystemExt, FileType, FsLimits, FsUsage, Metadata, Result, async_trait};
use sandkit_support::lock;

use super::charset::{Charset, encode};
use super::context::{DEFAULT_UMASK, ShellContext, yield_turn};
use super::names::{self, absolute};
use super::script_reads::ScriptReads;
use super::{sources, tools};
use crate::tree::{Content, Device, Inode, LastLink, MAX_PATH, Node, Tree, linux_error};

/// The bytes that a read of `/dev/zero` or `/dev/urandom` gives. The interpreter reads a file whole, so an endless
/// device must be truncated.
pub(super) const DEVICE_READ_SIZE: usize = 1 << 20;

/// The sandbox's files as one command sees them. What the command reads is charged to its memory budget.
pub(super) struct TreeFileSystem {
    pub(super) shell: Arc<ShellContext>,
    /// How to decode what is read and encode what is written, for a bundled tool that works on text.
    pub(super) charset: Option<Charset>,
    /// Whether the reader is a bundled tool that runs no programs.
    pub(super) is_for_tool: bool,
    /// Files that can be read, and are not in the tree.
    pub(super) extra_files: HashMap<Vec<u8>, Arc<Vec<u8>>>,
}

impl TreeFileSystem {
    pub(super) fn new(shell: &Arc<ShellContext>) -> Self {
        Self {
            shell: Arc::clone(shell),
            charset: None,
            is_for_tool: false,
            extra_files: HashMap::new(),
        }
    }

    fn node(&self, path: &Path, last_link: LastLink) -> Result<(Inode, Node)> {
        let path = absolute(path);
        match self.extra_files.get(&path) {
            Some(data) => Ok((0, Node::new(Content::File(Arc::clone(data)), 0o600))),
            None => self.shell.with_tree(|tree| {
                tree.inode(&path, last_link)
                    .map(|inode| (inode, tree.node(inode).clone()))
            }),
        }
    }

    async fn store(&self, path: &Path, content: &[u8], append: bool) -> Result<()> {
        *lock(&self.shell.script_reads) = ScriptReads::default();
        let umask = self.shell.umask();
        yield_turn().await;
        let content = if self.charset.is_some() {
            encode(content)
        } else {
            content.into()
        };
        self.shell.release_memory(&content);
        let path = absolute(path);
        self.shell.with_tree(|tree| {
            create_with_umask(tree, &path, umask)?;
            if append {
                tree.append(&path, &content)
            } else {
                tree.write(&path, content.into_owned().into())
            }
        })
    }
}

/// Creates a missing file if it needs another mode than the tree gives by default.
pub(super) fn create_with_umask(tree: &mut Tree, path: &[u8], umask: u32) -> io::Result<()> {
    if umask == DEFAULT_UMASK || tree.inode(path, LastLink::Follow).is_ok() {
        return Ok(());
    }
    tree.touch(path)?;
    tree.set_mode(path, 0o666 & !umask)
}

pub(super) fn read_device(device: Device, length: usize) -> io::Result<Vec<u8>> {
    let mut data = vec![0; if device == Device::Null { 0 } else { length }];
    if device == Device::Random {
        getrandom::fill(&mut data).map_err(|cause| io::Error::other(cause.to_string()))?;
    }
    Ok(data)
}

fn metadata_of(node: &Node) -> Metadata {
    let file_type = match node.content {
        Content::File(_) | Content::Device(_) => FileType::File,
        Content::Folder(_) => FileType::Directory,
        Content::Link(_) => FileType::Symlink,
    };
    Metadata {
        file_type,
        size: tools::shown_size(node),
        mode: node.mode,
        modified: node.modified,
        created: node.modified,
    }
}

#[async_trait]
impl FileSystemExt for TreeFileSystem {
    fn usage(&self) -> FsUsage {
        FsUsage {
            total_bytes: self.shell.with_tree(|tree| Ok(tree.used())).unwrap_or(0),
            ..FsUsage::default()
        }
    }

    /// The tree enforces the disk limit itself. These limits bound what archive commands, such as `tar`, unpack in
    /// memory.
    fn limits(&self) -> FsLimits {
        let disk_limit = self.shell.budget.files;
        FsLimits {
            max_total_bytes: disk_limit,
            max_file_size: disk_limit,
            max_path_length: MAX_PATH,
            ..FsLimits::unlimited()
        }
    }
}

#[async_trait]
impl FileSystem for TreeFileSystem {
    async fn read_file(&self, path: &Path) -> Result<Vec<u8>> {
        let name = path.to_string_lossy();
        let (inode, node) = self.node(path, LastLink::Follow)?;
        let is_link = self.node(path, LastLink::Keep)?.0 != inode;
        let script_use = lock(&self.shell.script_reads)
            .on_read(&name, inode, is_link)
            .filter(|_| !self.is_for_tool);
        yield_turn().await;
        match node.content {
            Content::File(data) => {
                self.shell.charge_memory(&data)?;
                *lock(&self.shell.last_read_length) = Some(data.len());
                Ok(match (script_use, self.charset) {
                    (Some(usage), _) => sources::prepare_file(&self.shell, &name, &data, usage),
                    (None, Some(charset)) => charset.decode(&data).into_owned().into(),
                    (None, None) => {
                        self.shell.scan_for_hazards(&data);
                        data.to_vec()
                    }
                })
            }
            Content::Device(device) => {
                let data = read_device(device, DEVICE_READ_SIZE)?;
                self.shell
                    .has_truncated_a_device
                    .fetch_or(!data.is_empty(), Ordering::Relaxed);
                self.shell.charge_memory(&data)?;
                Ok(data)
            }
            _ => Err(linux_error(io::ErrorKind::IsADirectory).into()),
        }
    }

    async fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.store(path, content, false).await
    }

    async fn append_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.store(path, content, true).await
    }

    async fn mkdir(&self, path: &Path, recursive: bool) -> Result<()> {
        let path = absolute(path);
        self.shell.with_tree(|tree| {
            if recursive {
                tree.make_folders(&path)
            } else {
                tree.create(&path, Node::folder(0o755))
            }
        })
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        let path = absolute(path);
        self.shell.with_tree(|tree| {
            if recursive {
                tree.remove_all(&path)
            } else {
                tree.remove(&path)
            }
        })
    }

    /// Describes a symlink itself, as `lstat` does. The interpreter follows symlinks on its own.
    async fn stat(&self, path: &Path) -> Result<Metadata> {
        let file = self.node(path, LastLink::Keep);
        lock(&self.shell.script_reads).on_stat(file.as_ref().ok());
        Ok(metadata_of(&file?.1))
    }

    async fn read_dir(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let entries: Vec<_> = self.shell.with_tree(|tree| {
            let entry = |name, inode| DirEntry {
                name: names::to_text(name),
                metadata: metadata_of(tree.node(inode)),
            };
            let names = tree.get(&absolute(path), LastLink::Follow)?.names()?;
            Ok(names.iter().map(|(name, inode)| entry(name, *inode)).collect())
        })?;
        for entry in &entries {
            self.shell.charge_memory(entry.name.as_bytes())?;
        }
        Ok(entries)
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        let path = absolute(path);
        Ok(self.extra_files.contains_key(&path)
            || self
                .shell
                .with_tree(|tree| Ok(tree.inode(&path, LastLink::Keep).is_ok()))?)
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.shell.with_tree(|tree| tree.rename(&absolute(from), &absolute(to)))
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.shell.with_tree(|tree| {
            let source = tree.get(&absolute(from), LastLink::Follow)?.clone();
            let to = absolute(to);
            let data = match source.content {
                Content::File(data) => data,
                Content::Device(Device::Null) => Arc::default(),
                // Copying an endless device would fill any disk, so this fails as `StorageFull`.
                Content::Device(_) => return tree.require_room(u64::MAX, 0),
                _ => return Err(linux_error(io::ErrorKind::IsADirectory)),
            };
            let is_new = tree.inode(&to, LastLink::Follow).is_err();
            tree.write(&to, data)?;
            if is_new {
                tree.set_mode(&to, source.mode & 0o755)
            } else {
                Ok(())
            }
        })
    }

    async fn symlink(&self, target: &Path, link: &Path) -> Result<()> {
        let target = names::to_bytes(&target.to_string_lossy());
        self.shell
            .with_tree(|tree| tree.create(&absolute(link), Node::link(&target)))
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        lock(&self.shell.script_reads).on_read_link();
        self.shell
            .with_tree(|tree| match &tree.get(&absolute(path), LastLink::Keep)?.content {
                Content::Link(target) => Ok(names::to_text(target).into()),
                _ => Err(linux_error(io::ErrorKind::InvalidInput)),
            })
    }

    async fn chmod(&self, path: &Path, mode: u32) -> Result<()> {
        self.shell.with_tree(|tree| tree.set_mode(&absolute(path), mode))
    }

    async fn set_modified_time(&self, path: &Path, time: SystemTime) -> Result<()> {
        self.shell.with_tree(|tree| tree.set_modified(&absolute(path), time))
    }
}
