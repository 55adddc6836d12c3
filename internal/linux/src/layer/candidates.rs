//! Finds the paths that may differ from the image, looking only where the sandbox wrote.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, fgetxattr, fstat, readlinkat, statat};
use rustix::io::Errno;
use sandkit_protocol::layer::{Candidate, LayerFolders};
use sandkit_protocol::wire::{ByteString, Failure};

use super::tree::{Tree, failed_at, list_names};

/// Below `PATH_MAX`, to leave room for what a restore puts around a path.
const MAX_PATH: usize = 4000;

/// Whether the overlay is known to mark each replaced folder with `user.overlay.opaque`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpaqueMarks {
    /// The overlay does, so only a marked folder can have lost the image's entries without a whiteout.
    Reliable,
    /// The overlay may mark deletions in another way, so every written folder is compared with the image.
    Unknown,
}

/// Lists every path that the sandbox wrote, and every path of the image that it may have deleted.
pub fn find_candidates(layer_folders: &LayerFolders, marks: OpaqueMarks) -> Result<Vec<Candidate>, Failure> {
    let mut search = Search {
        layer_folders,
        written: Tree::open(layer_folders.written.as_path())?,
        image: Tree::open(layer_folders.image.as_path())?,
        candidates: Vec::new(),
        unvisited: vec![PendingFolder {
            path: PathBuf::from("/"),
            inherits_opaque: layer_folders.skeleton.is_some() || marks == OpaqueMarks::Unknown,
        }],
    };
    while let Some(folder) = search.unvisited.pop() {
        search.visit(&folder).map_err(failed_at(&folder.path))?;
    }
    Ok(search.candidates)
}

struct Search<'a> {
    layer_folders: &'a LayerFolders,
    written: Tree,
    image: Tree,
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
        let image_folder = self.image.folder(path)?;
        let is_opaque = pending.inherits_opaque || has_opaque_mark(folder);
        if is_opaque && let Some(image_folder) = image_folder {
            for name in list_names(image_folder)? {
                self.candidates
                    .push(Candidate::Inherited(ByteString::from_os_str(path.join(name))));
            }
        }
        // With a sole owner, packing an unchanged folder would replace its real owner on a backend with several users.
        let is_unchanged = match image_folder {
            Some(image_folder) if self.layer_folders.single_user.is_some() => {
                fstat(image_folder)?.st_mode == fstat(folder)?.st_mode
            }
            _ => false,
        };
        let is_root = path.parent().is_none();
        if !is_unchanged && !is_root {
            self.candidates.push(Candidate::Written(ByteString::from_os_str(path)));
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
                Ok(FileType::Symlink) if is_skeleton_link() => {}
                // fuse-overlayfs may mark a deletion under another name. The `Inherited` candidates cover that case.
                Ok(_) | Err(Errno::NOENT) => self.candidates.push(Candidate::Written(ByteString::from_os_str(child))),
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}

fn link_target(folder: impl AsFd, link: &Path) -> Option<CString> {
    readlinkat(folder, link, Vec::new()).ok()
}

fn has_opaque_mark(folder: impl AsFd) -> bool {
    let mut value = [0; 1];
    fgetxattr(folder, c"user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
