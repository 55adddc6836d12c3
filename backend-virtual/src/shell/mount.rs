//! The sandbox's files, as the interpreter asks for them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use bashkit::{DirEntry, FileSystem, FileSystemExt, FileType, FsLimits, FsUsage, Metadata, Result, async_trait};

use super::names::{self, absolute};
use super::workplace::{Workplace, give_way};
use crate::tree::{Content, Device, LastLink, MAX_PATH, Node, fault};

/// The interpreter reads a file whole, so an endless device has to end somewhere.
pub(super) const DEVICE_READ: usize = 1 << 20;

pub(super) struct Mount(pub(super) Arc<Workplace>);

pub(super) fn read_device(device: Device, length: usize) -> io::Result<Vec<u8>> {
    let mut data = vec![0; if device == Device::Null { 0 } else { length }];
    if device == Device::Random {
        getrandom::fill(&mut data).map_err(|cause| io::Error::other(cause.to_string()))?;
    }
    Ok(data)
}

fn describe(node: &Node) -> Metadata {
    let file_type = match node.content {
        Content::File(_) | Content::Device(_) => FileType::File,
        Content::Folder(_) => FileType::Directory,
        Content::Link(_) => FileType::Symlink,
    };
    Metadata {
        file_type,
        size: node.size(),
        mode: node.mode,
        modified: node.modified,
        created: node.modified,
    }
}

#[async_trait]
impl FileSystemExt for Mount {
    fn usage(&self) -> FsUsage {
        FsUsage {
            total_bytes: self.0.with_tree(|tree| Ok(tree.used())).unwrap_or(0),
            ..FsUsage::default()
        }
    }

    /// The tree enforces the limits. These bound what archive tools unpack in memory.
    fn limits(&self) -> FsLimits {
        let room = self.0.shares.files;
        FsLimits {
            max_total_bytes: room,
            max_file_size: room,
            max_path_length: MAX_PATH,
            ..FsLimits::unlimited()
        }
    }
}

#[async_trait]
impl FileSystem for Mount {
    async fn read_file(&self, path: &Path) -> Result<Vec<u8>> {
        give_way().await;
        match self
            .0
            .with_tree(|tree| Ok(tree.get(&absolute(path), LastLink::Follow)?.content.clone()))?
        {
            Content::File(data) => {
                self.0.note_text(&data);
                self.0.hold(&data).map(|()| data.to_vec())
            }
            Content::Device(device) => {
                let data = read_device(device, DEVICE_READ)?;
                self.0.has_cut_a_device.fetch_or(!data.is_empty(), Ordering::Relaxed);
                self.0.hold(&data).map(|()| data)
            }
            _ => Err(fault(io::ErrorKind::IsADirectory).into()),
        }
    }

    async fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        give_way().await;
        self.0.release(content);
        let content = content.to_vec().into();
        self.0.with_tree(|tree| tree.write(&absolute(path), content))
    }

    async fn append_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        give_way().await;
        self.0.release(content);
        self.0.with_tree(|tree| tree.append(&absolute(path), content))
    }

    async fn mkdir(&self, path: &Path, recursive: bool) -> Result<()> {
        let path = absolute(path);
        self.0.with_tree(|tree| {
            if recursive {
                tree.make_folders(&path)
            } else {
                tree.create(&path, Node::folder(0o755))
            }
        })
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        self.0.with_tree(|tree| tree.remove(&absolute(path), recursive))
    }

    /// The interpreter follows links itself, from what this says of them.
    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.0
            .with_tree(|tree| tree.get(&absolute(path), LastLink::Keep).map(describe))
    }

    async fn read_dir(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let entries: Vec<_> = self.0.with_tree(|tree| {
            let entry = |name, inode| DirEntry {
                name: names::to_text(name),
                metadata: describe(tree.node(inode)),
            };
            let names = tree.get(&absolute(path), LastLink::Follow)?.names()?;
            Ok(names.iter().map(|(name, inode)| entry(name, *inode)).collect())
        })?;
        entries
            .iter()
            .try_for_each(|entry| self.0.hold(entry.name.as_bytes()))
            .map(|()| entries)
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        self.0
            .with_tree(|tree| Ok(tree.inode(&absolute(path), LastLink::Keep).is_ok()))
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.with_tree(|tree| tree.rename(&absolute(from), &absolute(to)))
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.with_tree(|tree| {
            let (source, to) = (tree.get(&absolute(from), LastLink::Follow)?.clone(), absolute(to));
            let data = match source.content {
                Content::File(data) => data,
                Content::Device(Device::Null) => Arc::default(),
                Content::Device(_) => return tree.require_room(u64::MAX, 0),
                _ => return Err(fault(io::ErrorKind::IsADirectory)),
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
        self.0
            .with_tree(|tree| tree.create(&absolute(link), Node::link(&target)))
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.0
            .with_tree(|tree| match &tree.get(&absolute(path), LastLink::Keep)?.content {
                Content::Link(target) => Ok(names::to_text(target).into()),
                _ => Err(fault(io::ErrorKind::InvalidInput)),
            })
    }

    async fn chmod(&self, path: &Path, mode: u32) -> Result<()> {
        self.0.with_tree(|tree| tree.set_mode(&absolute(path), mode))
    }

    async fn set_modified_time(&self, path: &Path, time: SystemTime) -> Result<()> {
        self.0.with_tree(|tree| tree.set_modified(&absolute(path), time))
    }
}
