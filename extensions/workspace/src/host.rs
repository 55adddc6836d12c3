//! The user's own folder: the only code that writes there. Every call blocks.
//!
//! A path is reached one folder at a time and never through a link, so none can lead out or into `.git`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, OpenOptions};
use sandkit_core::{Error, GuestPath, Result};

use super::objects::{Digest, Objects};
use super::patch::Edit;
use super::tree::{Node, Time, Tree};
use crate::paths;

pub(super) struct Host<'a> {
    root: Dir,
    shown: &'a Path,
}

enum Found {
    Nothing,
    Node(Node),
    /// A pipe or a device, or this file or link is where one of the path's folders should be.
    Obstacle(Option<GuestPath>),
}

impl<'a> Host<'a> {
    pub(super) fn open(shown: &'a Path) -> Result<Self> {
        let root = Dir::open_ambient_dir(shown, cap_std::ambient_authority());
        Ok(Self {
            root: root.map_err(|cause| Error::io(format_args!("cannot open {}", shown.display()), cause))?,
            shown,
        })
    }

    fn failed(&self, path: &GuestPath) -> impl Fn(io::Error) -> Error {
        let shown = format!("cannot apply {path} in {}", self.shown.display());
        move |cause| Error::io(&shown, cause)
    }

    /// The edits that the host lacks, and those of them that conflict.
    pub(super) fn survey(&self, edits: &[Edit]) -> Result<(Vec<Edit>, Vec<GuestPath>)> {
        let deleted: HashSet<_> = edits
            .iter()
            .filter(|edit| edit.new.is_none())
            .map(|edit| &edit.path)
            .collect();
        let (mut lacking, mut conflicts) = (Vec::new(), Vec::new());
        for edit in edits {
            let Edit { path, old, new } = edit;
            let (is_done, is_clear) = match self.find(path).map_err(self.failed(path))? {
                Found::Nothing => (new.is_none(), old.is_none()),
                Found::Obstacle(Some(at)) if deleted.contains(&at) => (new.is_none(), old.is_none()),
                // Gone with its folder, which an earlier apply made a file.
                Found::Obstacle(Some(at)) => (new.is_none() && edits.iter().any(|edit| edit.path == at), false),
                Found::Obstacle(None) => (false, false),
                Found::Node(Node::Folder { .. }) => {
                    let is_replaced = new.is_none()
                        && edits
                            .iter()
                            .any(|edit| edit.path != *path && edit.path.starts_with(path));
                    (
                        is_replaced,
                        old.is_none() && self.will_be_empty(path, &deleted).map_err(self.failed(path))?,
                    )
                }
                Found::Node(found) => {
                    let is_done = new.as_ref().is_some_and(|new| {
                        new.has_content_of(&found) && execute_bit(edit).is_none_or(|bit| bit == found.is_executable())
                    });
                    (is_done, old.as_ref().is_some_and(|old| old.has_content_of(&found)))
                }
            };
            if !is_done {
                lacking.push(edit.clone());
                conflicts.extend((!is_clear).then(|| path.clone()));
            }
        }
        Ok((lacking, conflicts))
    }

    /// The folder that holds `path` and its name there, or else what stops the way.
    fn reach(&self, path: &GuestPath, make: bool) -> io::Result<Result<(Dir, PathBuf), Found>> {
        if !paths::is_plain(path) || paths::is_in_git(path) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it lies outside the folder, or in `.git`",
            ));
        }
        let name = |path: &GuestPath| paths::to_host(&path.file_name().unwrap_or_else(|| path.clone()));
        let mut folder = self.root.try_clone()?;
        for step in paths::ancestors(path) {
            let name = name(&step)?;
            match folder.symlink_metadata(&name) {
                Ok(found) if found.is_dir() => {}
                Ok(_) => return Ok(Err(Found::Obstacle(Some(step)))),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
                Err(_) if make => folder.create_dir(&name)?,
                Err(_) => return Ok(Err(Found::Nothing)),
            }
            folder = folder.open_dir(name)?;
        }
        Ok(Ok((folder, name(path)?)))
    }

    fn reached(&self, path: &GuestPath, make: bool) -> io::Result<(Dir, PathBuf)> {
        self.reach(path, make)?.map_err(|_| io::ErrorKind::NotADirectory.into())
    }

    fn find(&self, path: &GuestPath) -> io::Result<Found> {
        let (folder, name) = match self.reach(path, false)? {
            Ok(reached) => reached,
            Err(found) => return Ok(found),
        };
        let (found, modified) = match folder.symlink_metadata(&name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Found::Nothing),
            found => (found?, Time::default()),
        };
        Ok(Found::Node(match found.file_type() {
            kind if kind.is_dir() => Node::Folder {
                mode: mode_of(&found),
                modified,
            },
            kind if kind.is_symlink() => Node::Link {
                target: paths::from_host(&folder.read_link_contents(name)?),
            },
            kind if kind.is_file() => Node::File {
                mode: mode_of(&found),
                modified,
                size: found.len(),
                sha256: Digest::of(folder.open(name)?)?,
            },
            _ => return Ok(Found::Obstacle(None)),
        }))
    }

    fn will_be_empty(&self, path: &GuestPath, deleted: &HashSet<&GuestPath>) -> io::Result<bool> {
        let (folder, name) = self.reached(path, false)?;
        for entry in folder.read_dir(name)? {
            let entry = entry?;
            let inner = path.join(paths::from_host(entry.file_name().as_ref()));
            let is_plain_folder = entry.file_type()?.is_dir() && !paths::is_in_git(&inner);
            if !(deleted.contains(&inner) || is_plain_folder && self.will_be_empty(&inner, deleted)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// All new content is staged first, so a full disk or a damaged object changes nothing.
    pub(super) fn write(&self, objects: &Objects, edits: &[Edit], latest: &Tree) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        let unwritable = |cause| Error::io(format_args!("cannot write in {}", self.shown.display()), cause);
        let scratch = tempfile::Builder::new()
            .prefix(".sandkit-apply-")
            .tempdir_in(self.shown)
            .map_err(unwritable)?;
        let staging = Dir::open_ambient_dir(&scratch, cap_std::ambient_authority()).map_err(unwritable)?;
        let (written, deleted): (Vec<_>, Vec<_>) = edits.iter().partition(|edit| edit.new.is_some());
        for (index, edit) in written.iter().enumerate() {
            self.stage(objects, edit, &staging, &index.to_string())?;
        }
        for Edit { path, .. } in deleted {
            self.reached(path, false)
                .and_then(|(folder, name)| folder.remove_file(name))
                .map_err(self.failed(path))?;
            for gone in paths::ancestors(path)
                .rev()
                .take_while(|above| !latest.get(above).is_some_and(Node::is_folder))
            {
                // It stays if the host has more in it.
                self.reached(&gone, false)
                    .and_then(|(folder, name)| folder.remove_dir(name))
                    .ok();
            }
        }
        for (index, Edit { path, .. }) in written.into_iter().enumerate() {
            let place = |(folder, name): (Dir, PathBuf)| {
                if folder.symlink_metadata(&name).is_ok_and(|found| found.is_dir()) {
                    remove_empty_folders(&folder, &name)?;
                }
                staging.rename(index.to_string(), &folder, name)
            };
            self.reached(path, true).and_then(place).map_err(self.failed(path))?;
        }
        Ok(())
    }

    fn stage(&self, objects: &Objects, edit: &Edit, staging: &Dir, name: &str) -> Result<()> {
        let failed = self.failed(&edit.path);
        let sha256 = match &edit.new {
            Some(Node::File { sha256, .. }) => *sha256,
            Some(Node::Link { target }) => return link(staging, target, name).map_err(failed),
            _ => return Ok(()),
        };
        let mut file = staging
            .open_with(name, OpenOptions::new().write(true).create_new(true))
            .map_err(&failed)?;
        objects.stream(sha256, |chunk| file.write_all(chunk).map_err(&failed))?;
        // The host's file keeps its mode, a new one follows the umask, and the guest decides only the execute bit.
        let usual = match self.find(&edit.path).map_err(&failed)? {
            Found::Node(Node::File { mode, .. }) => mode,
            _ => mode_of(&file.metadata().map_err(&failed)?),
        };
        let mode = execute_bit(edit).map_or(usual, |bit| {
            if bit {
                usual | (usual & 0o444) >> 2
            } else {
                usual & !0o111
            }
        });
        set_mode(&file, mode).and_then(|()| file.sync_data()).map_err(failed)
    }
}

/// The bit that `edit` gives a file, if it decides that.
fn execute_bit(Edit { old, new, .. }: &Edit) -> Option<bool> {
    let [old, new] = [old, new].map(|node| {
        node.as_ref()
            .filter(|node| matches!(node, Node::File { .. }))
            .map(Node::is_executable)
    });
    new.filter(|_| cfg!(unix) && old != new)
}

fn remove_empty_folders(parent: &Dir, name: &Path) -> io::Result<()> {
    let folder = parent.open_dir(name)?;
    for entry in folder.entries()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_empty_folders(&folder, entry.file_name().as_ref())?;
        }
    }
    drop(folder);
    parent.remove_dir(name)
}

#[cfg(unix)]
fn mode_of(found: &cap_std::fs::Metadata) -> u32 {
    cap_std::fs::MetadataExt::mode(found) & 0o777
}

#[cfg(not(unix))]
fn mode_of(_: &cap_std::fs::Metadata) -> u32 {
    0o644
}

#[cfg(unix)]
fn set_mode(file: &cap_std::fs::File, mode: u32) -> io::Result<()> {
    file.set_permissions(cap_std::fs::PermissionsExt::from_mode(mode))
}

#[cfg(not(unix))]
fn set_mode(_: &cap_std::fs::File, _: u32) -> io::Result<()> {
    Ok(())
}

fn link(folder: &Dir, target: &GuestPath, name: &str) -> io::Result<()> {
    #[cfg(unix)]
    return folder.symlink_contents(paths::to_host(target)?, name);
    #[cfg(not(unix))]
    folder.symlink_file(paths::to_host(target)?, name)
}
