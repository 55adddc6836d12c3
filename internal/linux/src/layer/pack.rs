//! Turns candidates into a layer, a chunk at a time. It follows no link: the tree may be hostile.

use std::collections::{BTreeMap, HashMap, HashSet, btree_map};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, Stat, fgetxattr, flistxattr, fstat, open, openat, readlinkat, statat,
};
use rustix::io::Errno;

use sandkit_protocol::boot::{HOSTS, PRELOAD, SCRATCH_PREFIXES};
use sandkit_protocol::layer::Candidate;
use sandkit_protocol::layer::format::{BLOCK, Kind, Member, is_kept_xattr, padding};
use sandkit_protocol::wire::{Failure, MAX_DATA, Raw};

const MAX_LEFT_OUT: usize = 1000;
const READ: OFlags = OFlags::RDONLY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

pub(super) fn failed_at(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure {
        path: Some(Raw::os(path)),
        ..cause.into()
    }
}

/// A folder that stands for a sandbox's root.
pub(super) struct Tree {
    root: OwnedFd,
    last: Option<(PathBuf, OwnedFd)>,
}

impl Tree {
    pub(super) fn open(root: &Path) -> Result<Self, Failure> {
        let root = open(
            root,
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        );
        Ok(Self {
            root: root.map_err(crate::context("cannot open the sandbox's files"))?,
            last: None,
        })
    }

    /// The folder at the absolute `path`, if folders alone lead there.
    pub(super) fn folder(&mut self, path: &Path) -> io::Result<Option<BorrowedFd<'_>>> {
        let (mut reached, mut folder) = match self.last.take().filter(|(last, _)| path.starts_with(last)) {
            Some(nearer) => nearer,
            None => ("/".into(), self.root.try_clone()?),
        };
        for name in path.iter().skip(reached.iter().count()) {
            folder = match openat(&folder, name, READ | OFlags::DIRECTORY, Mode::empty()) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                opened => opened?,
            };
            reached.push(name);
        }
        Ok(Some(self.last.insert((reached, folder)).1.as_fd()))
    }
}

pub(super) fn names(folder: impl AsFd) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            names.push(OsStr::from_bytes(entry.file_name().to_bytes()).into());
        }
    }
    Ok(names)
}

#[derive(Clone, Copy)]
enum Wanted {
    AsItIs,
    Deletion,
}

pub struct Packer {
    tree: Tree,
    remaining: btree_map::IntoIter<PathBuf, Wanted>,
    /// Replaces every owner.
    pub sole_owner: Option<(u32, u32)>,
    /// Whether what the agent made for its own needs is kept.
    pub exact: bool,
    /// Pipes and sockets.
    pub left_out: Vec<Raw>,
    first_names: HashMap<(u64, u64), Vec<u8>>,
    content: Option<Content>,
    finished: bool,
}

struct Content {
    path: PathBuf,
    unread: io::Take<File>,
    padding: usize,
}

impl Packer {
    pub fn new(root: &Path, candidates: Vec<Candidate>, mounted: &[Raw]) -> Result<Self, Failure> {
        let (mut tree, mut wanted, mut listings) = (Tree::open(root)?, BTreeMap::new(), HashMap::new());
        for candidate in candidates {
            let (Candidate::Written(path) | Candidate::Inherited(path)) = &candidate;
            let path = path.as_path();
            let (Candidate::Inherited(_), Some(parent), Some(name)) = (&candidate, path.parent(), path.file_name())
            else {
                wanted.entry(path.to_owned()).or_insert(Wanted::AsItIs);
                continue;
            };
            // By its folder's listing: on fuse-overlayfs, looking a deleted name up can bring it back.
            if !listings.contains_key(parent) {
                let listed = tree
                    .folder(parent)
                    .and_then(|folder| folder.map(names).transpose())
                    .map_err(failed_at(parent))?;
                listings.insert(parent.to_owned(), listed.into_iter().flatten().collect::<HashSet<_>>());
            }
            if !listings[parent].contains(Path::new(name)) {
                wanted.insert(path.to_owned(), Wanted::Deletion);
            }
        }
        wanted.retain(|path, _| !mounted.iter().any(|mount| path.starts_with(mount.as_path())));
        Ok(Self {
            tree,
            remaining: wanted.into_iter(),
            sole_owner: None,
            exact: false,
            left_out: Vec::new(),
            first_names: HashMap::new(),
            content: None,
            finished: false,
        })
    }

    /// The next part of the layer, or `None` after its end mark.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let mut chunk = Vec::with_capacity(MAX_DATA + 4 * BLOCK);
        while chunk.len() < MAX_DATA && !self.finished {
            if let Some(mut content) = self.content.take() {
                content.copy_some(&mut chunk).map_err(failed_at(&content.path))?;
                self.content = Some(content).filter(|content| content.unread.limit() > 0);
            } else if let Some((path, wanted)) = self.remaining.next() {
                let member = self.describe(&path, wanted);
                member
                    .and_then(|member| member.map_or(Ok(()), |member| member.write(&mut chunk)))
                    .map_err(failed_at(&path))?;
            } else {
                chunk.resize(chunk.len() + 2 * BLOCK, 0);
                self.finished = true;
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    /// The entry for `path`, if it needs one. A file's content is then ready to follow.
    fn describe(&mut self, path: &Path, wanted: Wanted) -> io::Result<Option<Member>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(None);
        };
        let is_scratch = |name: &OsStr| {
            SCRATCH_PREFIXES
                .iter()
                .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        };
        let Some(folder) = self
            .tree
            .folder(parent)?
            .filter(|_| self.exact || !path.iter().any(is_scratch))
        else {
            return Ok(None);
        };
        let deleted = Member {
            path: Raw::os(path).0,
            ..Member::default()
        };
        let Wanted::AsItIs = wanted else {
            return Ok(Some(deleted));
        };
        let mut found = match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            // fuse-overlayfs refuses the names of its own marks.
            Err(Errno::NOENT | Errno::INVAL) => return Ok(None),
            found => found?,
        };
        let mut xattrs = Vec::new();
        let kind = match FileType::from_raw_mode(found.st_mode) {
            FileType::Symlink => Kind::Symlink(readlinkat(folder, name, Vec::new())?.into_bytes()),
            FileType::Directory => {
                xattrs = kept_xattrs(openat(folder, name, READ | OFlags::DIRECTORY, Mode::empty())?)?;
                Kind::Folder
            }
            FileType::RegularFile => {
                let file = File::from(openat(folder, name, READ, Mode::empty())?);
                found = fstat(&file)?;
                let is_the_agents = |(place, text): (&str, &str)| path == Path::new(place) && holds(&file, text);
                if !self.exact && [("/etc/hosts", HOSTS), PRELOAD].into_iter().any(is_the_agents) {
                    return Ok(None);
                }
                xattrs = kept_xattrs(&file)?;
                self.begin_file(path, file, &found)?
            }
            // An overlay marks a deletion with a device.
            FileType::CharacterDevice => return Ok(Some(deleted)),
            _ => {
                if self.left_out.len() < MAX_LEFT_OUT {
                    self.left_out.push(Raw::os(path));
                }
                return Ok(Some(deleted));
            }
        };
        Ok(Some(Member {
            kind,
            mode: found.st_mode & 0o7777,
            owner: self.sole_owner.unwrap_or((found.st_uid, found.st_gid)),
            modified: (found.st_mtime, found.st_mtime_nsec.try_into().unwrap_or(0)),
            xattrs,
            ..deleted
        }))
    }

    fn begin_file(&mut self, path: &Path, file: File, found: &Stat) -> io::Result<Kind> {
        if FileType::from_raw_mode(found.st_mode) != FileType::RegularFile {
            return Err(changed_meanwhile());
        }
        if found.st_nlink > 1 {
            let first = self
                .first_names
                .entry((found.st_dev, found.st_ino))
                .or_insert_with(|| Raw::os(path).0);
            if first != path.as_os_str().as_encoded_bytes() {
                return Ok(Kind::HardLink(first.clone()));
            }
        }
        let size = found.st_size.unsigned_abs();
        self.content = (size > 0).then(|| Content {
            path: path.into(),
            unread: file.take(size),
            padding: padding(size),
        });
        Ok(Kind::File(size))
    }
}

impl Content {
    fn copy_some(&mut self, chunk: &mut Vec<u8>) -> io::Result<()> {
        let room = (MAX_DATA - chunk.len()) as u64;
        if (&mut self.unread).take(room).read_to_end(chunk)? == 0 {
            return Err(changed_meanwhile());
        }
        if self.unread.limit() == 0 {
            chunk.resize(chunk.len() + self.padding, 0);
        }
        Ok(())
    }
}

fn changed_meanwhile() -> io::Error {
    io::Error::other("it changed while it was being saved")
}

fn holds(file: &File, text: &str) -> bool {
    let mut start = vec![0; text.len() + 1];
    file.read_at(&mut start, 0)
        .is_ok_and(|length| start[..length] == *text.as_bytes())
}

fn kept_xattrs(file: impl AsFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    /// Linux allows no more for a list or a value.
    const MOST: usize = 64 * 1024;
    let mut names = Vec::with_capacity(MOST);
    match flistxattr(&file, rustix::buffer::spare_capacity(&mut names)) {
        Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
        listed => listed?,
    };
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(MOST);
        fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((name.to_vec(), value))
    };
    names
        .split(|byte| *byte == 0)
        .filter(|name| is_kept_xattr(name))
        .map(read)
        .collect()
}
