//! Unpacks layers into a folder, without needing root and without ever writing outside that folder.

mod split;
pub(crate) mod top_layer;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, mknodat, utimensat};
use sandkit_protocol::id_map::OVERFLOW_ID;
use sandkit_protocol::layer::format::{CAPABILITY_XATTR, IMAGE_XATTR_PREFIX, WHITEOUT_PREFIX, is_kept_xattr};
use sandkit_support::LogFailure;
use tar::EntryType;

pub(crate) use self::split::{SplitLayer, can_make_whiteouts};
use crate::error::invalid;
use crate::layer::ImageLayer;
use crate::links::{host_path, resolve_links};

/// A file of this name hides everything that lower layers put in its folder.
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";

/// Who owns the unpacked files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    CurrentUser,
    /// The owners that the image gives. This needs root.
    FromImage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileOwner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl FileOwner {
    pub(crate) const ROOT: Self = Self { uid: 0, gid: 0 };
}

/// The owners that an image gives to its files, by host path. Files that belong to root are left out.
pub(crate) type FileOwners = BTreeMap<PathBuf, FileOwner>;

/// The values of the files' [`CAPABILITY_XATTR`], by host path.
pub(crate) type FileCapabilities = BTreeMap<PathBuf, Vec<u8>>;

pub(crate) struct UnpackSummary {
    /// The total size of the regular files, in bytes.
    pub(crate) size: u64,
    pub(crate) layer_digests: Vec<String>,
    pub(crate) owners: FileOwners,
    pub(crate) capabilities: FileCapabilities,
    /// The layers that were also written to folders of their own.
    pub(crate) split_layers: Vec<SplitLayer>,
}

/// Creates `root` and unpacks `layers` into it, lowest first. Devices are left out. Of the extended attributes,
/// regular files keep their capabilities and the user's own. Each of `volumes` becomes a folder, if the layers have
/// nothing there.
///
/// A layer whose index has a folder in `split_into` is also written there, for an overlay. The index after the last
/// layer's stands for the volumes.
pub(crate) fn unpack(
    layers: &[ImageLayer],
    volumes: &[&String],
    root: &Path,
    ownership: Ownership,
    split_into: &[Option<PathBuf>],
    report_bytes: impl Fn(u64),
) -> io::Result<UnpackSummary> {
    create_folders(root)?;
    let mut unpacker = Unpacker {
        root,
        ownership,
        owners: FileOwners::new(),
        capabilities: FileCapabilities::new(),
        folder_attributes: BTreeMap::new(),
        paths_in_this_layer: HashSet::new(),
        removed_in_this_layer: BTreeSet::new(),
        size: 0,
    };
    let mut layer_digests = Vec::new();
    let mut split_layers = Vec::new();
    let mut split_into = split_into.iter();
    for layer in layers {
        let digest = layer.read_entries(io::sink(), |name, entry| {
            unpacker.apply_entry(name, entry)?;
            report_bytes(unpacker.size);
            Ok(())
        })?;
        layer_digests.push(digest.to_string());
        split_layers.extend(unpacker.end_layer(split_into.next())?);
    }
    for volume in volumes {
        let path = resolve_links(volume.as_ref(), |path| host_path(root, path))?;
        let path = host_path(root, &path);
        if path.symlink_metadata().is_err() {
            create_folders(&path)?;
            unpacker.mark_in_this_layer(&path);
        }
    }
    split_layers.extend(unpacker.end_layer(split_into.next())?);
    // Children come before their parents, whose modes may block the way to them.
    for (folder, attributes) in unpacker.folder_attributes.iter().rev() {
        attributes.apply(folder)?;
    }
    Ok(UnpackSummary {
        size: unpacker.size,
        layer_digests,
        owners: unpacker.owners,
        capabilities: unpacker.capabilities,
        split_layers,
    })
}

struct Unpacker<'a> {
    root: &'a Path,
    ownership: Ownership,
    owners: FileOwners,
    capabilities: FileCapabilities,
    /// These are applied at the very end, because a folder's mode may shut out even its owner.
    folder_attributes: BTreeMap<PathBuf, Attributes>,
    /// A whiteout applies only to lower layers, so it must leave these paths alone.
    paths_in_this_layer: HashSet<PathBuf>,
    /// What this layer has removed, with everything that was under it.
    removed_in_this_layer: BTreeSet<PathBuf>,
    size: u64,
}

impl Unpacker<'_> {
    fn end_layer(&mut self, split_into: Option<&Option<PathBuf>>) -> io::Result<Option<SplitLayer>> {
        let split = split_into
            .and_then(Option::as_ref)
            .map(|folder| split::write(self, folder));
        self.paths_in_this_layer.clear();
        self.removed_in_this_layer.clear();
        split.transpose()
    }

    /// The host path for the entry `name`. Symbolic links among its parents are followed inside the image.
    fn destination(&self, name: &Path) -> io::Result<PathBuf> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(invalid("a name may not hold `..`"));
        }
        let Some((parent, file_name)) = name.parent().zip(name.file_name()) else {
            return Ok(self.root.to_owned());
        };
        let parent = resolve_links(parent, |path| host_path(self.root, path))?;
        Ok(host_path(self.root, &parent).join(file_name))
    }

    fn apply_entry(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let path = self.destination(name)?;
        let kind = entry_type(entry);
        if path == self.root || kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let Some(parent) = path.parent() else {
            return Ok(());
        };
        let attributes = Attributes::of(entry.header())?;
        create_folders(parent)?;
        self.mark_in_this_layer(parent);

        let file_name = path.file_name().unwrap_or_default().as_bytes();
        match file_name.strip_prefix(WHITEOUT_PREFIX) {
            Some(_) if file_name == OPAQUE_WHITEOUT => self.white_out_children(parent),
            Some(b"" | b"." | b"..") => Err(invalid("a whiteout names nothing")),
            Some(deleted_name) => self.white_out(&parent.join(OsStr::from_bytes(deleted_name))),
            None => self.create(&path, kind, attributes, entry),
        }
    }

    /// Creates the entry at `path`, replacing what is there. A folder over a folder keeps the old one's content.
    fn create(
        &mut self,
        path: &Path,
        kind: EntryType,
        attributes: Attributes,
        entry: &mut tar::Entry<impl Read>,
    ) -> io::Result<()> {
        self.mark_in_this_layer(path);
        let merges_folders = kind.is_dir() && path.symlink_metadata().is_ok_and(|existing| existing.is_dir());
        if !merges_folders {
            self.remove(path)?;
        }
        match kind {
            EntryType::Directory => {
                self.folder_attributes.insert(path.to_owned(), attributes);
                create_folders(path)?;
                return self.set_owner(path, entry.header());
            }
            EntryType::Link => {
                let original = self.destination(&link_target(entry)?)?;
                if let Some(&owner) = self.owners.get(&original) {
                    self.owners.insert(path.to_owned(), owner);
                }
                if let Some(capabilities) = self.capabilities.get(&original) {
                    self.capabilities.insert(path.to_owned(), capabilities.clone());
                }
                return fs::hard_link(original, path);
            }
            EntryType::Char | EntryType::Block => return Ok(()),
            EntryType::Symlink => symlink(link_target(entry)?, path)?,
            EntryType::Fifo => mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
            _ => {
                let copied_bytes = io::copy(entry, &mut File::create_new(path)?)?;
                if copied_bytes < entry.size() {
                    return Err(invalid("the archive is cut short"));
                }
                self.size += entry.size();
            }
        }
        // The owner comes before the mode, and the capabilities, because chown clears those and the setuid bit.
        self.set_owner(path, entry.header())?;
        if kind.is_file() {
            self.set_xattrs(path, entry)?;
        }
        if kind.is_symlink() {
            // A symbolic link has no mode, and chmod would follow it.
            attributes.apply_time(path)
        } else {
            attributes.apply(path)
        }
    }

    /// Notes the entry's owner, and applies that owner under [`Ownership::FromImage`].
    fn set_owner(&mut self, path: &Path, header: &tar::Header) -> io::Result<()> {
        // Some tools leave the field blank for root.
        let to_id = |field: io::Result<u64>| {
            u32::try_from(field.unwrap_or(0)).map_err(|_| invalid("its owner is out of range"))
        };
        let owner = FileOwner {
            uid: to_id(header.uid())?,
            gid: to_id(header.gid())?,
        };
        if owner == FileOwner::ROOT {
            self.owners.remove(path);
        } else {
            self.owners.insert(path.to_owned(), owner);
        }
        if self.ownership == Ownership::FromImage {
            match lchown(path, Some(owner.uid), Some(owner.gid)) {
                // Root of a user namespace, as in a rootless container, has only some of the ids.
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {
                    lchown(path, Some(OVERFLOW_ID), Some(OVERFLOW_ID))?
                }
                changed => changed?,
            }
        }
        Ok(())
    }

    /// Sets the user's own attributes. Notes the file's capabilities, and applies them under [`Ownership::FromImage`].
    fn set_xattrs(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let name = extension.key_bytes().strip_prefix(IMAGE_XATTR_PREFIX.as_bytes());
            let Some(name) = name.filter(|name| is_kept_xattr(name)) else {
                continue;
            };
            let is_capability = name == CAPABILITY_XATTR.as_bytes();
            if is_capability {
                self.capabilities
                    .insert(path.to_owned(), extension.value_bytes().to_vec());
            }
            if !is_capability || self.ownership == Ownership::FromImage {
                // Where this fails, Docker too runs the image without the attribute.
                lsetxattr(path, name, extension.value_bytes(), XattrFlags::empty())
                    .log_failure("keep a file's attribute");
            }
        }
        Ok(())
    }

    /// Marks `path` and its ancestors.
    fn mark_in_this_layer(&mut self, path: &Path) {
        for ancestor in path.ancestors().take_while(|ancestor| *ancestor != self.root) {
            if !self.paths_in_this_layer.insert(ancestor.to_owned()) {
                break;
            }
        }
    }

    /// Removes what the lower layers have at `path`.
    fn white_out(&mut self, path: &Path) -> io::Result<()> {
        if !self.paths_in_this_layer.contains(path) {
            return self.remove(path);
        }
        if path.symlink_metadata()?.is_dir() {
            self.white_out_children(path)?;
        }
        Ok(())
    }

    fn white_out_children(&mut self, folder: &Path) -> io::Result<()> {
        for child in folder.read_dir()? {
            self.white_out(&child?.path())?;
        }
        Ok(())
    }

    /// Also forgets the attributes of removed folders. A symbolic link may take a folder's place, and applying
    /// the attributes would then follow that link.
    fn remove(&mut self, path: &Path) -> io::Result<()> {
        if self.folder_attributes.contains_key(path) || path.is_dir() {
            self.folder_attributes.retain(|folder, _| !folder.starts_with(path));
            self.owners.retain(|owned, _| !owned.starts_with(path));
            self.capabilities.retain(|file, _| !file.starts_with(path));
        }
        self.capabilities.remove(path);
        self.owners.remove(path);
        let removed = walkdir::WalkDir::new(path)
            .follow_root_links(false)
            .into_iter()
            .flatten();
        self.removed_in_this_layer
            .extend(removed.map(walkdir::DirEntry::into_path));
        remove_tree(path)
    }
}

fn entry_type(entry: &tar::Entry<impl Read>) -> EntryType {
    let stated = entry.header().entry_type();
    // Old archives mark a folder only by a trailing slash.
    if stated.is_file() && entry.path_bytes().ends_with(b"/") {
        EntryType::Directory
    } else {
        stated
    }
}

fn link_target(entry: &tar::Entry<impl Read>) -> io::Result<PathBuf> {
    let target = entry.link_name()?.ok_or_else(|| invalid("a link has no target"))?;
    Ok(target.into_owned())
}

/// An entry's mode and modification time.
#[derive(Clone, Copy)]
struct Attributes {
    mode: u32,
    modified_seconds: u64,
}

impl Attributes {
    fn of(header: &tar::Header) -> io::Result<Self> {
        Ok(Self {
            mode: header.mode()? & 0o7777,
            modified_seconds: header.mtime().unwrap_or(0),
        })
    }

    fn apply(self, path: &Path) -> io::Result<()> {
        self.apply_time(path)?;
        fs::set_permissions(path, Permissions::from_mode(self.mode))
    }

    fn apply_time(self, path: &Path) -> io::Result<()> {
        let time = Timespec {
            tv_sec: self.modified_seconds.try_into().unwrap_or(0),
            tv_nsec: 0,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// Creates missing folders with mode 755 whatever the umask, as runtimes do for folders that a layer only implies.
fn create_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| folder.symlink_metadata().is_err())
        .collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Removes whatever is at `path`, even folders whose mode shuts their owner out.
pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    let Ok(metadata) = path.symlink_metadata() else {
        return Ok(());
    };
    if !metadata.is_dir() {
        return fs::remove_file(path);
    }
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    for child in path.read_dir()? {
        remove_tree(&child?.path())?;
    }
    fs::remove_dir(path)
}
