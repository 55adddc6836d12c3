//! Compares a folder on the host with a workspace's edits, and writes them. No other code writes to the user's
//! folders. Every function blocks.
//!
//! A path is reached one folder at a time and never through a link, so none can lead out or into `.git`.

mod attributes;
mod staging_folder;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, File, OpenOptions};
use sandkit_core::{Error, GuestPath, Result};

use crate::changes::Edit;
use crate::node::{Node, Timestamp};
use crate::objects::{Digest, Objects};
use crate::paths;
use crate::tree::Tree;
use attributes::{copy_attributes, mode_of, set_execute_bit};
use staging_folder::StagingFolder;

pub(crate) struct HostFolder<'a> {
    root: Dir,
    root_path: &'a Path,
}

/// What the host folder has at a path.
enum HostEntry {
    Nothing,
    Node(Node),
    /// A pipe, a socket or a device.
    Special,
    /// This ancestor of the path is a file or a symlink, where a folder should be.
    BlockedBy(GuestPath),
}

/// What to do about a missing ancestor of a path.
#[derive(Clone, Copy, PartialEq)]
enum MissingFolders {
    Create,
    Report,
}

/// How a workspace's edits relate to the host folder.
pub(crate) struct Comparison {
    /// The edits that the host folder does not have yet.
    pub(crate) pending: Vec<Edit>,
    /// The paths of the pending edits at which the host folder has changed too.
    pub(crate) conflicts: Vec<GuestPath>,
}

impl<'a> HostFolder<'a> {
    pub(crate) fn open(root_path: &'a Path) -> Result<Self> {
        let root = Dir::open_ambient_dir(root_path, cap_std::ambient_authority());
        Ok(Self {
            root: root.map_err(|cause| Error::io(format_args!("cannot open {}", root_path.display()), cause))?,
            root_path,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        self.root_path
    }

    /// The file or symlink that the host has at `path`.
    pub(crate) fn file_or_link(&self, path: &GuestPath) -> Result<Option<Node>> {
        Ok(match self.find(path).map_err(self.apply_error(path))? {
            HostEntry::Node(node) if !node.is_folder() => Some(node),
            _ => None,
        })
    }

    fn apply_error(&self, path: &GuestPath) -> impl Fn(io::Error) -> Error {
        let action = format!("cannot apply {path} in {}", self.root_path.display());
        move |cause| Error::io(&action, cause)
    }

    pub(crate) fn compare(&self, edits: &[Edit]) -> Result<Comparison> {
        let deleted: HashSet<_> = edits
            .iter()
            .filter(|edit| edit.new.is_none())
            .map(|edit| &edit.path)
            .collect();
        let deletions = edits.iter().filter(|edit| edit.new.is_none());
        let deleted_by_folded_name: HashMap<_, _> = deletions.map(|edit| (fold_case(&edit.path), edit)).collect();
        let edited: BTreeSet<_> = edits.iter().map(|edit| &edit.path).collect();
        let mut pending = Vec::new();
        let mut conflicts = Vec::new();
        for edit in edits {
            let Edit { path, old, new } = edit;
            // `is_done`: the host has the edit's result. `matches_old`: the host has what the edit starts from.
            let (is_done, matches_old) = match self.find(path).map_err(self.apply_error(path))? {
                HostEntry::Nothing => (new.is_none(), old.is_none()),
                HostEntry::BlockedBy(ancestor) if deleted.contains(&ancestor) => (new.is_none(), old.is_none()),
                // A deleted path went with its folder, if an earlier apply replaced that folder by a file.
                HostEntry::BlockedBy(ancestor) => (new.is_none() && edited.contains(&ancestor), false),
                HostEntry::Special => (false, false),
                HostEntry::Node(Node::Folder { .. }) => {
                    let first_inside = GuestPath::from([path.as_bytes(), b"/"].concat());
                    let next_edited = edited.range::<&GuestPath, _>(&first_inside..).next();
                    let is_replaced = new.is_none() && next_edited.is_some_and(|next| next.starts_with(path));
                    (
                        is_replaced,
                        old.is_none() && self.will_be_empty(path, &deleted).map_err(self.apply_error(path))?,
                    )
                }
                HostEntry::Node(found) => {
                    let is_done = new.as_ref().is_some_and(|new| {
                        new.has_same_content(&found) && execute_bit(edit).is_none_or(|bit| bit == found.is_executable())
                    });
                    (is_done, old.as_ref().is_some_and(|old| old.has_same_content(&found)))
                }
            };
            // Where names ignore case, a file that is renamed by case alone is found under its new name already.
            // Unless the file is written again, the deletion of its old name would take the only copy.
            let old_spelling = deleted_by_folded_name.get(&fold_case(path)).filter(|_| new.is_some());
            if let Some(Edit { old: Some(old), .. }) = old_spelling
                && self
                    .file_or_link(path)?
                    .is_some_and(|found| found.has_same_content(old))
            {
                pending.push(edit.clone());
            } else if !is_done {
                pending.push(edit.clone());
                if !matches_old {
                    conflicts.push(path.clone());
                }
            }
        }
        Ok(Comparison { pending, conflicts })
    }

    /// Opens the folder that holds `path`, and returns it with the file name. The inner error is what the host has
    /// in place of an ancestor.
    fn try_open_parent(
        &self,
        path: &GuestPath,
        missing_folders: MissingFolders,
    ) -> io::Result<Result<(Dir, PathBuf), HostEntry>> {
        if !paths::is_normalized(path) || paths::is_in_git(path) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it lies outside the folder, or in `.git`",
            ));
        }
        let name = |path: &GuestPath| paths::to_host(&path.file_name().unwrap_or_else(|| path.clone()));
        let mut folder = self.root.try_clone()?;
        for ancestor in paths::ancestors(path) {
            let name = name(&ancestor)?;
            match folder.symlink_metadata(&name) {
                Ok(found) if found.is_dir() => {}
                Ok(_) => return Ok(Err(HostEntry::BlockedBy(ancestor))),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
                Err(_) if missing_folders == MissingFolders::Create => folder.create_dir(&name)?,
                Err(_) => return Ok(Err(HostEntry::Nothing)),
            }
            folder = folder.open_dir(name)?;
        }
        Ok(Ok((folder, name(path)?)))
    }

    fn open_parent(&self, path: &GuestPath, missing_folders: MissingFolders) -> io::Result<(Dir, PathBuf)> {
        self.try_open_parent(path, missing_folders)?
            .map_err(|_| io::ErrorKind::NotADirectory.into())
    }

    fn find(&self, path: &GuestPath) -> io::Result<HostEntry> {
        let (folder, name) = match self.try_open_parent(path, MissingFolders::Report)? {
            Ok(parent) => parent,
            Err(found) => return Ok(found),
        };
        let found = match folder.symlink_metadata(&name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(HostEntry::Nothing),
            found => found?,
        };
        let modified = Timestamp::default();
        Ok(HostEntry::Node(match found.file_type() {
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
            _ => return Ok(HostEntry::Special),
        }))
    }

    /// Whether the folder `path` will hold nothing but empty folders once the `deleted` paths are gone.
    fn will_be_empty(&self, path: &GuestPath, deleted: &HashSet<&GuestPath>) -> io::Result<bool> {
        let (folder, name) = self.open_parent(path, MissingFolders::Report)?;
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

    /// Writes `edits`. All new content is staged first, so a full disk or a damaged object changes nothing.
    pub(crate) fn write(&self, objects: &Objects, edits: &[Edit], latest: &Tree) -> Result<()> {
        StagingFolder::remove_abandoned(self.root_path);
        if edits.is_empty() {
            return Ok(());
        }
        let staging_folder = StagingFolder::create_in(self.root_path)?;
        let staging = &staging_folder.handle;
        let mut writes = Vec::new();
        let mut mode_changes = Vec::new();
        let mut deleted = Vec::new();
        for edit in edits {
            if edit.new.is_none() {
                deleted.push(edit);
            } else if self.can_change_in_place(edit).map_err(self.apply_error(&edit.path))? {
                mode_changes.push(edit);
            } else {
                self.stage(objects, edit, staging, &writes.len().to_string())?;
                writes.push(edit);
            }
        }
        for edit in mode_changes {
            let change_mode =
                |file: Option<File>| set_execute_bit(&file.ok_or(io::ErrorKind::NotFound)?, execute_bit(edit));
            self.open_file(&edit.path)
                .and_then(change_mode)
                .map_err(self.apply_error(&edit.path))?;
        }
        for Edit { path, .. } in deleted {
            self.open_parent(path, MissingFolders::Report)
                .and_then(|(folder, name)| folder.remove_file(name))
                .map_err(self.apply_error(path))?;
            for ancestor in paths::ancestors(path)
                .rev()
                .take_while(|above| !latest.get(above).is_some_and(Node::is_folder))
            {
                // The removal fails, as it should, if the host has other files in the folder.
                self.open_parent(&ancestor, MissingFolders::Report)
                    .and_then(|(folder, name)| folder.remove_dir(name))
                    .ok();
            }
        }
        for (index, Edit { path, .. }) in writes.into_iter().enumerate() {
            let move_into_place = |(folder, name): (Dir, PathBuf)| {
                if folder.symlink_metadata(&name).is_ok_and(|found| found.is_dir()) {
                    remove_empty_folders(&folder, &name)?;
                }
                staging.rename(index.to_string(), &folder, name)
            };
            self.open_parent(path, MissingFolders::Create)
                .and_then(move_into_place)
                .map_err(self.apply_error(path))?;
        }
        Ok(())
    }

    /// The files that `edits` replace and that belong to another user, to whom this user cannot give them back.
    pub(crate) fn files_of_other_owners(&self, edits: &[Edit]) -> Vec<GuestPath> {
        let has_other_owner =
            |path| matches!(self.open_file(path), Ok(Some(file)) if !attributes::can_keep_owner(&file));
        let replaced = edits.iter().filter(|edit| edit.new.is_some()).map(|edit| &edit.path);
        replaced.filter(|path| has_other_owner(*path)).cloned().collect()
    }

    /// Opens `path` for reading, if it is a regular file.
    fn open_file(&self, path: &GuestPath) -> io::Result<Option<File>> {
        let Ok((folder, name)) = self.try_open_parent(path, MissingFolders::Report)? else {
            return Ok(None);
        };
        let is_file = folder.symlink_metadata(&name).is_ok_and(|found| found.is_file());
        is_file.then(|| folder.open(name)).transpose()
    }

    /// Whether `edit` changes only the mode, of a file that this user may change and that has no other name.
    fn can_change_in_place(&self, edit: &Edit) -> io::Result<bool> {
        if !matches!((&edit.old, &edit.new), (Some(old), Some(new)) if old.has_same_content(new)) {
            return Ok(false);
        }
        self.open_file(&edit.path)?
            .map_or(Ok(false), |file| attributes::can_change_mode(&file))
    }

    fn stage(&self, objects: &Objects, edit: &Edit, staging: &Dir, name: &str) -> Result<()> {
        let apply_error = self.apply_error(&edit.path);
        let sha256 = match &edit.new {
            Some(Node::File { sha256, .. }) => *sha256,
            Some(Node::Link { target }) => return create_symlink(staging, target, name).map_err(apply_error),
            _ => return Ok(()),
        };
        let mut file = staging
            .open_with(name, OpenOptions::new().write(true).create_new(true))
            .map_err(&apply_error)?;
        objects.stream(sha256, |chunk| file.write_all(chunk).map_err(&apply_error))?;
        // A new file follows the umask. Of any file's mode, the guest decides only the execute bit.
        if let Some(original) = self.open_file(&edit.path).map_err(&apply_error)? {
            copy_attributes(&original, &file).map_err(&apply_error)?;
        }
        set_execute_bit(&file, execute_bit(edit))
            .and_then(|()| file.sync_data())
            .map_err(apply_error)
    }
}

fn fold_case(path: &GuestPath) -> String {
    String::from_utf8_lossy(path.as_bytes()).to_lowercase()
}

/// The execute bit that an edit gives its file, or `None` if the edit leaves that bit alone.
fn execute_bit(Edit { old, new, .. }: &Edit) -> Option<bool> {
    let [old, new] = [old, new].map(|node| {
        node.as_ref()
            .filter(|node| matches!(node, Node::File { .. }))
            .map(Node::is_executable)
    });
    if cfg!(unix) && old != new { new } else { None }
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

fn create_symlink(folder: &Dir, target: &GuestPath, name: &str) -> io::Result<()> {
    #[cfg(unix)]
    return folder.symlink_contents(paths::to_host(target)?, name);
    #[cfg(not(unix))]
    folder.symlink_file(paths::to_host(target)?, name)
}
