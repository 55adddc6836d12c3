//! Unpacks layers into a folder, without root and without ever writing outside it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};
use tar::EntryType;

use crate::disk::Owners;
use crate::failure::invalid;
use crate::layer::Layer;
use crate::links::{resolve_links, under};

/// Marks its folder as hiding all that the layers below put there.
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Starts the name of a file that deletes its namesake from the layers below.
const WHITEOUT: &[u8] = b".wh.";

pub(crate) struct Unpacked {
    /// The bytes of its files.
    pub(crate) size: u64,
    pub(crate) layer_digests: Vec<String>,
    pub(crate) owners: Owners,
}

/// Makes `root`. Devices and extended attributes are left out. Keeping owners needs root.
pub(crate) fn unpack(layers: &[Layer], root: &Path, keep_owners: bool, progress: impl Fn(u64)) -> io::Result<Unpacked> {
    make_folders(root)?;
    let mut unpacker = Unpacker {
        root,
        keep_owners,
        owners: Owners::new(),
        folders: BTreeMap::new(),
        in_this_layer: HashSet::new(),
        size: 0,
    };
    let mut digests = Vec::new();
    for layer in layers {
        unpacker.in_this_layer.clear();
        let digest = layer.read_entries(io::sink(), |name, entry| {
            unpacker.add(name, entry)?;
            progress(unpacker.size);
            Ok(())
        })?;
        digests.push(digest.to_string());
    }
    unpacker.stamp_folders()?;
    Ok(Unpacked {
        size: unpacker.size,
        layer_digests: digests,
        owners: unpacker.owners,
    })
}

struct Unpacker<'a> {
    root: &'a Path,
    keep_owners: bool,
    owners: Owners,
    /// Modes and times for the end, since a folder may shut out even its owner.
    folders: BTreeMap<PathBuf, (u32, u64)>,
    /// What a whiteout of the same layer must leave.
    in_this_layer: HashSet<PathBuf>,
    size: u64,
}

impl Unpacker<'_> {
    /// Where `name` goes. Links among its parents are followed inside the image; it is not.
    fn locate(&self, name: &Path) -> io::Result<PathBuf> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(invalid("a name may not hold `..`"));
        }
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else {
            return Ok(self.root.to_owned());
        };
        Ok(under(self.root, &resolve_links(parent, |path| under(self.root, path))?).join(last))
    }

    fn add(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let (path, stated) = (self.locate(name)?, entry.header().entry_type());
        // Old archives mark a folder only by its slash.
        let kind = if stated.is_file() && entry.path_bytes().ends_with(b"/") {
            EntryType::Directory
        } else {
            stated
        };
        let Some(parent) = path
            .parent()
            .filter(|_| path != self.root && kind != EntryType::XGlobalHeader)
        else {
            return Ok(());
        };
        let (mode, modified) = (entry.header().mode()? & 0o7777, entry.header().mtime().unwrap_or(0));
        let last = path.file_name().unwrap_or_default().as_bytes();
        make_folders(parent)?;
        self.note_made(parent);
        match last.strip_prefix(WHITEOUT) {
            Some(_) if last == OPAQUE => return self.hide_below(parent),
            Some(b"" | b"." | b"..") => return Err(invalid("a whiteout names nothing")),
            Some(hidden) => return self.hide(&parent.join(OsStr::from_bytes(hidden))),
            None => self.note_made(&path),
        }
        if !(kind.is_dir() && path.symlink_metadata().is_ok_and(|found| found.is_dir())) {
            self.remove(&path)?;
        }
        let link = || {
            entry
                .link_name()?
                .map(|target| target.into_owned())
                .ok_or_else(|| invalid("a link has no target"))
        };
        match kind {
            EntryType::Directory => {
                self.folders.insert(path.clone(), (mode, modified));
                return make_folders(&path).and_then(|()| self.give(&path, entry.header()));
            }
            EntryType::Link => {
                let original = self.locate(&link()?)?;
                self.owners
                    .extend(self.owners.get(&original).map(|owner| (path.clone(), *owner)));
                return fs::hard_link(original, &path);
            }
            EntryType::Char | EntryType::Block => return Ok(()),
            EntryType::Symlink => symlink(link()?, &path)?,
            EntryType::Fifo => mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?,
            _ => {
                if io::copy(entry, &mut File::create_new(&path)?)? < entry.size() {
                    return Err(invalid("the archive is cut short"));
                }
                self.size += entry.size();
            }
        }
        self.give(&path, entry.header())?;
        stamp(&path, (!kind.is_symlink()).then_some(mode), modified)
    }

    fn give(&mut self, path: &Path, header: &tar::Header) -> io::Result<()> {
        // Some tools leave the field blank for root.
        let id = |number: io::Result<u64>| {
            u32::try_from(number.unwrap_or(0)).map_err(|_| invalid("its owner is out of range"))
        };
        let (uid, gid) = (id(header.uid())?, id(header.gid())?);
        if (uid, gid) == (0, 0) {
            self.owners.remove(path)
        } else {
            self.owners.insert(path.to_owned(), (uid, gid))
        };
        if self.keep_owners {
            lchown(path, Some(uid), Some(gid))
        } else {
            Ok(())
        }
    }

    fn note_made(&mut self, path: &Path) {
        for made in path.ancestors().take_while(|made| *made != self.root) {
            if !self.in_this_layer.insert(made.to_owned()) {
                break;
            }
        }
    }

    /// Removes what lower layers have at `path`.
    fn hide(&mut self, path: &Path) -> io::Result<()> {
        if !self.in_this_layer.contains(path) {
            return self.remove(path);
        }
        if path.symlink_metadata()?.is_dir() {
            self.hide_below(path)
        } else {
            Ok(())
        }
    }

    fn hide_below(&mut self, folder: &Path) -> io::Result<()> {
        folder.read_dir()?.try_for_each(|entry| self.hide(&entry?.path()))
    }

    /// Also forgets the folders removed: a link may take their place, and must not be followed.
    fn remove(&mut self, path: &Path) -> io::Result<()> {
        if self.folders.contains_key(path) || path.is_dir() {
            self.folders.retain(|folder, _| !folder.starts_with(path));
            self.owners.retain(|owned, _| !owned.starts_with(path));
        }
        self.owners.remove(path);
        remove_tree(path)
    }

    fn stamp_folders(&self) -> io::Result<()> {
        self.folders
            .iter()
            .rev()
            .try_for_each(|(folder, (mode, modified))| stamp(folder, Some(*mode), *modified))
    }
}

/// With mode 755 whatever the umask, as runtimes make the folders that a layer only implies.
fn make_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| folder.symlink_metadata().is_err())
        .collect();
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))
    })
}

fn stamp(path: &Path, mode: Option<u32>, modified: u64) -> io::Result<()> {
    let time = Timespec {
        tv_sec: modified.try_into().unwrap_or(0),
        tv_nsec: 0,
    };
    utimensat(
        CWD,
        path,
        &Timestamps {
            last_access: time,
            last_modification: time,
        },
        AtFlags::SYMLINK_NOFOLLOW,
    )?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
}

/// Removes whatever is at `path`, even folders that shut their owner out.
pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else {
        return Ok(());
    };
    if !found.is_dir() {
        return fs::remove_file(path);
    }
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    path.read_dir()?.try_for_each(|entry| remove_tree(&entry?.path()))?;
    fs::remove_dir(path)
}
