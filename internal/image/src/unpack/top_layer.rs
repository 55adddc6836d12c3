//! Lets an image's top layer be unpacked without the layers below it, as after each build on one base.
//!
//! That gives the same result if the layer lists each of its folders and links only to its own files. The tree then needs
//! only an empty stand-in for each lower path that the layer removes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandkit_protocol::layer::format::WHITEOUT_PREFIX;
use tar::EntryType;

use super::{OPAQUE_WHITEOUT, entry_type, link_target};
use crate::layer::ImageLayer;

/// Makes `tree` ready for `layer` alone, over the unpacked `lowers`, topmost first. Fails if the layer needs more of those.
pub(crate) fn prepare_tree(layer: &ImageLayer, lowers: &[PathBuf], tree: &Path) -> io::Result<()> {
    let needs_lowers = || io::Error::other("the layer depends on those below it");
    let mut folders = BTreeSet::from([PathBuf::new()]);
    let mut files = BTreeSet::new();
    let mut removed = Vec::new();
    for entry in tar::Archive::new(layer.open()?).entries()? {
        let entry = entry?;
        let path = relative(&entry.path()?).ok_or_else(needs_lowers)?;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            continue;
        };
        if !folders.contains(parent) || folders.contains(&path) || files.contains(&path) {
            return Err(needs_lowers());
        }
        match (name.as_bytes().strip_prefix(WHITEOUT_PREFIX), entry_type(&entry)) {
            (Some(_), _) if name.as_bytes() == OPAQUE_WHITEOUT => removed.push(parent.to_owned()),
            (Some(b"" | b"." | b".."), _) => return Err(needs_lowers()),
            (Some(deleted), _) => removed.push(parent.join(OsStr::from_bytes(deleted))),
            (None, EntryType::Directory) => drop(folders.insert(path)),
            (None, EntryType::Link)
                if !relative(&link_target(&entry)?).is_some_and(|target| files.contains(&target)) =>
            {
                return Err(needs_lowers());
            }
            (None, _) => drop(files.insert(path)),
        }
    }
    fs::create_dir(tree)?;
    for path in removed {
        let mut found = lowers.to_vec();
        for name in &path {
            found = children_named(&found, name)?;
        }
        add_stand_ins(&found, &path, &folders, tree)?;
    }
    Ok(())
}

/// `None` for a name with `..`.
fn relative(name: &Path) -> Option<PathBuf> {
    let is_safe = name.components().all(|part| part != Component::ParentDir);
    is_safe.then(|| {
        name.components()
            .filter(|part| matches!(part, Component::Normal(_)))
            .collect()
    })
}

/// Those of `paths`, topmost first, that an overlay merges. Anything but a folder hides the rest.
fn merged_folders(paths: &[PathBuf]) -> impl Iterator<Item = &PathBuf> {
    paths.iter().take_while(|path| !path.is_symlink() && path.is_dir())
}

/// What the folders at `paths` have under `name`.
fn children_named(paths: &[PathBuf], name: &OsStr) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for folder in merged_folders(paths) {
        match folder.join(name).symlink_metadata() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            found => children.push(found.map(|_| folder.join(name))?),
        }
    }
    Ok(children)
}

/// `found` is what the lower layers have at `path`. Their content matters only where the layer has a folder too.
fn add_stand_ins(found: &[PathBuf], path: &Path, own_folders: &BTreeSet<PathBuf>, tree: &Path) -> io::Result<()> {
    if found.is_empty() {
        return Ok(());
    }
    if !own_folders.contains(path) {
        fs::create_dir_all(tree.join(path.parent().unwrap_or(path)))?;
        return File::create(tree.join(path)).map(drop);
    }
    let mut names = BTreeSet::new();
    for folder in merged_folders(found) {
        for child in folder.read_dir()? {
            names.insert(child?.file_name());
        }
    }
    names
        .iter()
        .try_for_each(|name| add_stand_ins(&children_named(found, name)?, &path.join(name), own_folders, tree))
}
