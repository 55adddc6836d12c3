//! Writes what one layer changed in an unpacked tree to a folder that an overlay can mount.
//!
//! Files are hard links into that tree, which is removed afterwards. No folder is opaque: each path that the layer
//! removed gets a whiteout.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use super::{FileCapabilities, FileOwners, Ownership, Unpacker, create_folders};

/// One layer in a folder of its own.
pub(crate) struct SplitLayer {
    pub(crate) folder: PathBuf,
    pub(crate) owners: FileOwners,
    pub(crate) capabilities: FileCapabilities,
    /// The size of the regular files in this layer and in those that were unpacked before it.
    pub(crate) size_so_far: u64,
}

/// Whether the file system of the scratch folder `folder` can hold an overlay's whiteouts. Another overlay cannot.
pub(crate) fn can_make_whiteouts(folder: &Path) -> bool {
    make_whiteout(&folder.join("whiteout")).is_ok()
}

#[cfg(target_os = "linux")]
fn make_whiteout(path: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    Ok(mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?)
}

#[cfg(not(target_os = "linux"))]
fn make_whiteout(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn write(unpacker: &Unpacker, folder: &Path) -> io::Result<SplitLayer> {
    create_folders(folder)?;
    let mut layer = SplitLayer {
        folder: folder.to_owned(),
        owners: FileOwners::new(),
        capabilities: FileCapabilities::new(),
        size_so_far: unpacker.size,
    };
    let paths: BTreeSet<_> = unpacker
        .paths_in_this_layer
        .iter()
        .chain(&unpacker.removed_in_this_layer)
        .collect();
    let mut real_folders = HashSet::from([unpacker.root]);
    let mut folder_attributes = Vec::new();
    for path in paths {
        // What took a folder's place hides all that was under it, and may be a symbolic link.
        if !path.parent().is_some_and(|parent| real_folders.contains(parent)) {
            continue;
        }
        let target = folder.join(path.strip_prefix(unpacker.root).map_err(io::Error::other)?);
        let Ok(metadata) = path.symlink_metadata() else {
            if unpacker.removed_in_this_layer.contains(path) {
                make_whiteout(&target)?;
            }
            continue;
        };
        if metadata.is_dir() {
            create_folders(&target)?;
            if unpacker.ownership == Ownership::FromImage {
                lchown(&target, Some(metadata.uid()), Some(metadata.gid()))?;
            }
            real_folders.insert(path);
            folder_attributes.extend(
                unpacker
                    .folder_attributes
                    .get(path)
                    .map(|attributes| (target.clone(), attributes)),
            );
        } else {
            fs::hard_link(path, &target)?;
        }
        layer
            .owners
            .extend(unpacker.owners.get(path).map(|owner| (target.clone(), *owner)));
        layer
            .capabilities
            .extend(unpacker.capabilities.get(path).map(|value| (target, value.clone())));
    }
    // Children come before their parents, whose modes may block the way to them.
    for (folder, attributes) in folder_attributes.iter().rev() {
        attributes.apply(folder)?;
    }
    Ok(layer)
}
