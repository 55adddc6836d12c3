//! Finds the paths that may differ from the image, looking only where the sandbox wrote.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, Stat, fgetxattr, fstat, openat, readlinkat, statat};
use rustix::io::Errno;
use sandkit_protocol::layer::format::WHITEOUT_PREFIX;
use sandkit_protocol::layer::{Candidate, LayerFolders};
use sandkit_protocol::wire::{ByteString, Failure};

use super::file_content::{coarse_extents, has_holes};
use super::tree::{SAFE_READ, Tree, failed_at, list_names};

/// Below `PATH_MAX`, to leave room for what a restore puts around a path.
const MAX_PATH: usize = 4000;
/// A smaller file is read in a moment, with its holes.
const MIN_SIZE_FOR_EXTENTS: i64 = 1 << 20;
/// This many fit one message.
const MAX_LISTED_EXTENTS: usize = 1024;

/// Whether the overlay is known to mark each replaced folder with `user.overlay.opaque`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpaqueMarks {
    /// The overlay does, so only a marked folder can have lost the image's entries without a whiteout.
    Reliable,
    /// The overlay may mark deletions in another way, so every written folder is compared with the image.
    Unknown,
}

/// Lists every path that the sandbox wrote, and every path of the image that it may have deleted.
///
/// `images` is the image's root. Given an image's unmerged layers, the list may have more deletions than needed.
pub fn find_candidates(
    layer_folders: &LayerFolders,
    images: &[&Path],
    marks: OpaqueMarks,
) -> Result<Vec<Candidate>, Failure> {
    walk_candidates(layer_folders, images, marks)?.finish()
}

/// A walk that lists candidates a step at a time, so that the agent can answer pings between the steps.
pub trait Walk {
    /// Reads at most one folder, and returns whether any step remains.
    fn step(&mut self) -> Result<bool, Failure>;

    /// Takes the remaining steps, and returns all the candidates.
    fn finish(self) -> Result<Vec<Candidate>, Failure>;
}

/// Starts the walk of [`find_candidates`].
pub fn walk_candidates<'a>(
    layer_folders: &'a LayerFolders,
    images: &[&Path],
    marks: OpaqueMarks,
) -> Result<impl Walk + use<'a>, Failure> {
    Ok(Search {
        layer_folders,
        written: Tree::open(layer_folders.written.as_path())?,
        images: images.iter().map(|root| Tree::open(root)).collect::<Result<_, _>>()?,
        lists_extents: marks == OpaqueMarks::Unknown,
        candidates: Vec::new(),
        unvisited: vec![PendingFolder {
            path: PathBuf::from("/"),
            inherits_opaque: !layer_folders.is_overlay() || marks == OpaqueMarks::Unknown,
        }],
    })
}

impl Walk for Search<'_> {
    fn step(&mut self) -> Result<bool, Failure> {
        if let Some(folder) = self.unvisited.pop() {
            self.visit(&folder).map_err(failed_at(&folder.path))?;
        }
        Ok(!self.unvisited.is_empty())
    }

    fn finish(mut self) -> Result<Vec<Candidate>, Failure> {
        while self.step()? {}
        Ok(self.candidates)
    }
}

struct Search<'a> {
    layer_folders: &'a LayerFolders,
    written: Tree,
    images: Vec<Tree>,
    /// Whether the overlay may be fuse-overlayfs, which does not show where a file has holes.
    lists_extents: bool,
    candidates: Vec<Candidate>,
    unvisited: Vec<PendingFolder>,
}

struct PendingFolder {
    path: PathBuf,
    /// Whether the folder counts as opaque, and so may hide the image's entries, even without a mark of its own.
    inherits_opaque: bool,
}

impl Search<'_> {
    fn visit(&mut self, pending: &PendingFolder) -> io::Result<()> {
        let path = &pending.path;
        let Some(folder) = self.written.folder(path)? else {
            return Ok(());
        };
        let are_layers_unmerged = self.images.len() > 1;
        let mut image_folders = Vec::new();
        for image in &mut self.images {
            image_folders.extend(image.folder(path)?);
        }
        let image_folder = image_folders.first().copied();
        let is_opaque = pending.inherits_opaque || has_opaque_mark(folder);
        for image_folder in image_folders.into_iter().filter(|_| is_opaque) {
            for name in list_names(image_folder)? {
                if !(are_layers_unmerged && name.as_os_str().as_encoded_bytes().starts_with(WHITEOUT_PREFIX)) {
                    self.candidates
                        .push(Candidate::Inherited(ByteString::from_os_str(path.join(name))));
                }
            }
        }
        // With a sole owner, packing an unchanged folder would replace its real owner on a backend with several users.
        let is_unchanged = match image_folder {
            Some(image_folder) if self.layer_folders.single_user.is_some() => {
                fstat(image_folder)?.st_mode == fstat(folder)?.st_mode
            }
            _ => false,
        };
        if path.parent().is_some() {
            let candidate = if is_unchanged {
                Candidate::AsInImage
            } else {
                Candidate::Written
            };
            self.candidates.push(candidate(ByteString::from_os_str(path)));
        }
        for name in list_names(folder)? {
            let child = path.join(&name);
            if self
                .layer_folders
                .mount_points
                .iter()
                .any(|mount| mount.as_path() == child)
            {
                continue;
            }
            if child.as_os_str().len() > MAX_PATH {
                let message = format!("it holds a path of over {MAX_PATH} bytes, which could not be restored");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
            let is_skeleton_link = || {
                self.layer_folders.skeleton.is_some()
                    && image_folder.and_then(|original| link_target(original, &name)) == link_target(folder, &name)
            };
            let stat = statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW);
            match stat.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
                Ok(FileType::Directory) => self.unvisited.push(PendingFolder {
                    path: child,
                    inherits_opaque: is_opaque,
                }),
                // A skeleton's link suits this host, and another host may need a different one.
                Ok(FileType::Symlink) if is_skeleton_link() => self
                    .candidates
                    .push(Candidate::AsInImage(ByteString::from_os_str(child))),
                Ok(FileType::RegularFile) if self.lists_extents && stat.as_ref().is_ok_and(is_large_and_sparse) => {
                    let file = File::from(openat(folder, &name, SAFE_READ, Mode::empty())?);
                    let extents = coarse_extents(&file, file.metadata()?.len(), MAX_LISTED_EXTENTS)?;
                    let path = ByteString::from_os_str(child);
                    self.candidates
                        .extend([Candidate::Extents(path.clone(), extents), Candidate::Written(path)]);
                }
                // fuse-overlayfs may mark a deletion under another name. The `Inherited` candidates cover that case.
                Ok(_) | Err(Errno::NOENT) => self.candidates.push(Candidate::Written(ByteString::from_os_str(child))),
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}

/// Starts a walk that replaces each [`Candidate::Subtree`] by the paths at and under it in `root`, except what
/// `mount_points` cover.
pub fn walk_subtrees<'a>(
    root: &Path,
    candidates: Vec<Candidate>,
    mount_points: &'a [ByteString],
) -> Result<impl Walk + use<'a>, Failure> {
    Ok(Subtrees {
        tree: Tree::open(root)?,
        mount_points,
        candidates: Vec::new(),
        unvisited: candidates,
    })
}

struct Subtrees<'a> {
    tree: Tree,
    mount_points: &'a [ByteString],
    candidates: Vec<Candidate>,
    unvisited: Vec<Candidate>,
}

impl Subtrees<'_> {
    fn visit(&mut self, top: ByteString) -> Result<(), Failure> {
        let path = top.as_path();
        if !self.mount_points.contains(&top)
            && let Some(folder) = self.tree.folder(path).map_err(failed_at(path))?
        {
            for name in list_names(folder).map_err(failed_at(path))? {
                let child = ByteString::from_os_str(path.join(name));
                self.unvisited.push(Candidate::Subtree(child));
            }
        }
        self.candidates.push(Candidate::Written(top));
        Ok(())
    }
}

impl Walk for Subtrees<'_> {
    fn step(&mut self) -> Result<bool, Failure> {
        match self.unvisited.pop() {
            Some(Candidate::Subtree(top)) => self.visit(top)?,
            other => self.candidates.extend(other),
        }
        Ok(!self.unvisited.is_empty())
    }

    fn finish(mut self) -> Result<Vec<Candidate>, Failure> {
        while self.step()? {}
        Ok(self.candidates)
    }
}

fn is_large_and_sparse(stat: &Stat) -> bool {
    stat.st_size >= MIN_SIZE_FOR_EXTENTS && has_holes(stat)
}

fn link_target(folder: impl AsFd, link: &Path) -> Option<CString> {
    readlinkat(folder, link, Vec::new()).ok()
}

fn has_opaque_mark(folder: impl AsFd) -> bool {
    let mut value = [0; 1];
    fgetxattr(folder, c"user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
