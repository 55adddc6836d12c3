//! Turns candidates into a layer, a chunk at a time. No symbolic link is followed, since the tree may be hostile.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, fgetxattr, flistxattr, fstat, openat, readlinkat, statat};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use sandkit_protocol::config::{ADDED_HOSTS, ADDED_NAMESERVER, AGENT_FILES, HOSTS_FILE, RESOLVER_FILE, is_staged_name};
use sandkit_protocol::layer::format::{BLOCK, Kind, Member, is_kept_xattr};
use sandkit_protocol::layer::{Candidate, Cursor, Stamp};
use sandkit_protocol::wire::{ByteString, Failure, MAX_DATA};

use super::file_content::{FileContent, changed_meanwhile, data_extents, has_holes};
use super::tree::{SAFE_READ, Tree, failed_at, list_names};

const MAX_LEFT_OUT: usize = 1000;
/// Linux's limit for an extended attribute's value, and for a file's list of attribute names.
const MAX_XATTR_SIZE: usize = 64 * 1024;

/// What a [`Packer`] writes.
#[derive(Debug, Clone)]
pub enum Format {
    /// An OCI layer, for a client of release 0.1.0.
    Layer,
    /// A capture, without the content of the files that the cursor has seen.
    Capture(Option<Cursor>),
}

/// What the layer says about one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Include,
    Delete,
    MarkAsInImage,
}

/// Produces a layer from a sandbox's files.
#[derive(Debug)]
pub struct Packer {
    tree: Tree,
    mount_points: Vec<ByteString>,
    /// The names in the folders in which deletions are being looked for.
    listings: HashMap<PathBuf, HashSet<PathBuf>>,
    /// Sorted, so each folder precedes its content.
    remaining: BTreeMap<PathBuf, Action>,
    /// From the [`Candidate::Extents`] of the files that are not yet packed.
    listed_extents: HashMap<PathBuf, Vec<Range<u64>>>,
    expects_batches: bool,
    format: Format,
    /// The entry that precedes all others in a capture.
    clock: Option<Member>,
    /// The uid and gid to record for every entry, in place of its own.
    pub single_user: Option<(u32, u32)>,
    /// Whether to include the files that the agent made for its own needs.
    pub keep_agent_files: bool,
    /// The pipes and sockets that were found, which a layer cannot hold.
    pub left_out: Vec<ByteString>,
    /// Maps a device and inode to the first path packed for it, which later hard links refer to.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    current_file: Option<(PathBuf, FileContent)>,
    finished: bool,
}

impl Packer {
    /// Prepares to pack `candidates` from the tree at `root`, except those at or under a path in `mount_points`.
    pub fn new(
        root: &Path,
        candidates: Vec<Candidate>,
        mount_points: &[ByteString],
        format: Format,
    ) -> Result<Self, Failure> {
        let mut packer = Self::in_batches(root, mount_points, format)?;
        packer.add_batch(candidates)?;
        packer.end_batches();
        Ok(packer)
    }

    /// Like [`new`](Self::new), for candidates that come in batches, so that the memory does not grow with their number.
    pub fn in_batches(root: &Path, mount_points: &[ByteString], format: Format) -> Result<Self, Failure> {
        Ok(Self {
            tree: Tree::open(root)?,
            mount_points: mount_points.to_vec(),
            listings: HashMap::new(),
            remaining: BTreeMap::new(),
            listed_extents: HashMap::new(),
            expects_batches: true,
            clock: match format {
                Format::Layer => None,
                Format::Capture(_) => read_clock(root),
            },
            format,
            single_user: None,
            keep_agent_files: false,
            left_out: Vec::new(),
            first_names: HashMap::new(),
            current_file: None,
            finished: false,
        })
    }

    /// Decides what to do with each candidate. Their paths must come after those that have been packed.
    pub fn add_batch(&mut self, candidates: Vec<Candidate>) -> Result<(), Failure> {
        for candidate in &candidates {
            let path = candidate.path();
            if self.mount_points.iter().any(|mount| path.starts_with(mount.as_path())) {
                continue;
            }
            match (candidate, path.parent(), path.file_name()) {
                (Candidate::Inherited(_), Some(parent), Some(name)) => {
                    if !self
                        .listing(parent)
                        .map_err(failed_at(parent))?
                        .contains(Path::new(name))
                    {
                        self.remaining.insert(path.to_owned(), Action::Delete);
                    }
                }
                (Candidate::Extents(_, extents), ..) => {
                    self.listed_extents.insert(path.to_owned(), extents.clone());
                }
                (Candidate::AsInImage(_), ..) => {
                    self.remaining.insert(path.to_owned(), Action::MarkAsInImage);
                }
                _ => {
                    self.remaining.entry(path.to_owned()).or_insert(Action::Include);
                }
            }
        }
        if let Some(last) = candidates.last() {
            self.listings.retain(|folder, _| last.path().starts_with(folder));
        }
        Ok(())
    }

    /// Lets the layer end once the candidates so far are packed.
    pub fn end_batches(&mut self) {
        self.expects_batches = false;
    }

    /// The names in `folder`. A listing is used because, on fuse-overlayfs, looking a deleted name up can bring it back.
    fn listing(&mut self, folder: &Path) -> io::Result<&HashSet<PathBuf>> {
        if !self.listings.contains_key(folder) {
            let names = self.tree.folder(folder)?.map(list_names).transpose()?;
            self.listings
                .insert(folder.to_owned(), names.into_iter().flatten().collect());
        }
        Ok(&self.listings[folder])
    }

    /// The next part of the layer, or `None` after its end mark or when the next batch is needed.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let mut chunk = Vec::with_capacity(MAX_DATA + 4 * BLOCK);
        while chunk.len() < MAX_DATA && !self.finished {
            if let Some(clock) = self.clock.take() {
                clock.write(&mut chunk)?;
            } else if let Some((path, mut content)) = self.current_file.take() {
                if content.fill_chunk(&mut chunk).map_err(failed_at(&path))? {
                    self.current_file = Some((path, content));
                }
            } else if let Some((path, action)) = self.remaining.pop_first() {
                if let Some(member) = self.describe(&path, action).map_err(failed_at(&path))? {
                    member.write(&mut chunk).map_err(failed_at(&path))?;
                }
            } else if self.expects_batches {
                break;
            } else {
                // Two empty blocks end a tar.
                chunk.resize(chunk.len() + 2 * BLOCK, 0);
                self.finished = true;
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    /// The entry for `path`, if the layer needs one. For a regular file, this also sets `current_file`.
    fn describe(&mut self, path: &Path, action: Action) -> io::Result<Option<Member>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(None);
        };
        let Some(folder) = self.tree.folder(parent)? else {
            return Ok(None);
        };
        if !self.keep_agent_files && path.iter().any(|name| is_staged_name(name.as_encoded_bytes())) {
            return Ok(None);
        }
        let whiteout = Member {
            path: ByteString::from_os_str(path).0,
            ..Member::default()
        };
        if action == Action::Delete {
            return Ok(Some(whiteout));
        }
        let mut stat = match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            // fuse-overlayfs answers EINVAL for the names of its own whiteouts.
            Err(Errno::NOENT | Errno::INVAL) => return Ok(None),
            stat => stat?,
        };
        let mut xattrs = Vec::new();
        let mut stamp = None;
        let is_capture = matches!(self.format, Format::Capture(_));
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => Kind::Symlink(readlinkat(folder, name, Vec::new())?.into_bytes()),
            FileType::Directory => {
                xattrs = kept_xattrs(openat(folder, name, SAFE_READ | OFlags::DIRECTORY, Mode::empty())?)?;
                Kind::Folder
            }
            FileType::RegularFile if self.format.has_seen(path, &stat) => {
                let kind = self.link_to_first_name(path, &stat);
                return Ok(Some(Member {
                    kind: kind.unwrap_or(Kind::Unchanged(stamp_of(&stat))),
                    ..whiteout
                }));
            }
            FileType::RegularFile => {
                let file = File::from(openat(folder, name, SAFE_READ, Mode::empty())?);
                stat = fstat(&file)?;
                if !self.keep_agent_files && is_agent_file(path, &file) {
                    let kind = Kind::AsInImage;
                    return Ok(is_capture.then_some(Member { kind, ..whiteout }));
                }
                xattrs = kept_xattrs(&file)?;
                stamp = is_capture.then(|| stamp_of(&stat));
                self.begin_file(path, file, &stat)?
            }
            // An overlay's whiteout is a character device.
            FileType::CharacterDevice => return Ok(Some(whiteout)),
            _ => {
                if self.left_out.len() < MAX_LEFT_OUT {
                    self.left_out.push(ByteString::from_os_str(path));
                }
                return Ok(Some(whiteout));
            }
        };
        Ok(Some(Member {
            kind: if action == Action::MarkAsInImage {
                Kind::AsInImage
            } else {
                kind
            },
            stamp,
            mode: stat.st_mode & 0o7777,
            owner: self.single_user.unwrap_or((stat.st_uid, stat.st_gid)),
            modified: (stat.st_mtime, stat.st_mtime_nsec.try_into().unwrap_or(0)),
            xattrs,
            ..whiteout
        }))
    }

    /// Returns a hard link if the file is in the layer already. Otherwise queues the file's content.
    fn begin_file(&mut self, path: &Path, mut file: File, stat: &Stat) -> io::Result<Kind> {
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(changed_meanwhile());
        }
        if let Some(link) = self.link_to_first_name(path, stat) {
            return Ok(link);
        }
        let mut size = stat.st_size.unsigned_abs();
        if !self.keep_agent_files
            && path == Path::new(HOSTS_FILE)
            && let Some(own_size) = size.checked_sub(ADDED_HOSTS.len() as u64)
            && rest_equals(&file, own_size, ADDED_HOSTS)
        {
            size = own_size;
        }
        if !self.keep_agent_files && path == Path::new(RESOLVER_FILE) && starts_with(&file, ADDED_NAMESERVER) {
            size = size.saturating_sub(file.seek(SeekFrom::Start(ADDED_NAMESERVER.len() as u64))?);
        }
        let (kind, content) = match (&self.format, self.listed_extents.remove(path)) {
            (Format::Layer, _) => FileContent::plain(file, size),
            _ if may_be_agents(path) => FileContent::plain(file, size),
            (_, Some(extents)) if extents.last().is_none_or(|last| last.end <= size) => {
                FileContent::sparse(file, size, extents.into())
            }
            _ if has_holes(stat) => {
                let extents = data_extents(&file, size)?;
                FileContent::sparse(file, size, extents)
            }
            _ => FileContent::plain(file, size),
        };
        self.current_file = Some((path.into(), content));
        Ok(kind)
    }

    /// Returns a hard link if the layer has the file under another name already.
    fn link_to_first_name(&mut self, path: &Path, stat: &Stat) -> Option<Kind> {
        if stat.st_nlink <= 1 {
            return None;
        }
        let first = self
            .first_names
            .entry((stat.st_dev, stat.st_ino))
            .or_insert_with(|| ByteString::from_os_str(path).0);
        (first != path.as_os_str().as_encoded_bytes()).then(|| Kind::HardLink(first.clone()))
    }
}

impl Format {
    /// The agent's files are always read, since their text decides whether they are packed.
    fn has_seen(&self, path: &Path, stat: &Stat) -> bool {
        matches!(self, Self::Capture(Some(cursor)) if cursor.has_seen(stamp_of(stat))) && !may_be_agents(path)
    }
}

fn stamp_of(stat: &Stat) -> Stamp {
    Stamp {
        inode: stat.st_ino,
        changed: (stat.st_ctime, stat.st_ctime_nsec.try_into().unwrap_or(0)),
    }
}

/// The clock from which ctimes are taken. `None` on a tmpfs, where a write through a mapping may never set a ctime.
fn read_clock(root: &Path) -> Option<Member> {
    let is_tmpfs = rustix::fs::statfs(root).ok()?.f_type == libc::TMPFS_MAGIC;
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (!is_tmpfs).then(|| Member {
        path: b"/clock".into(),
        kind: Kind::Clock,
        modified: (now.tv_sec, now.tv_nsec.try_into().unwrap_or(0)),
        ..Member::default()
    })
}

/// Whether the agent may write at `path` for its own needs.
pub(super) fn may_be_agents(path: &Path) -> bool {
    AGENT_FILES
        .iter()
        .any(|(agent_path, _)| path.as_os_str() == *agent_path)
}

fn is_agent_file(path: &Path, file: &File) -> bool {
    AGENT_FILES
        .into_iter()
        .any(|(agent_path, text)| path == Path::new(agent_path) && rest_equals(file, 0, text))
}

fn starts_with(file: &File, text: &str) -> bool {
    let mut start = vec![0; text.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == text.as_bytes()
}

/// Whether `text` is all that `file` holds from `offset` on.
fn rest_equals(file: &File, offset: u64, text: &str) -> bool {
    let mut rest = vec![0; text.len() + 1];
    file.read_at(&mut rest, offset)
        .is_ok_and(|length| rest[..length] == *text.as_bytes())
}

pub(super) fn kept_xattrs(file: impl AsFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = Vec::with_capacity(MAX_XATTR_SIZE);
    match flistxattr(&file, rustix::buffer::spare_capacity(&mut names)) {
        Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
        listed => listed?,
    };
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_XATTR_SIZE);
        fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((name.to_vec(), value))
    };
    names
        .split(|byte| *byte == 0)
        .filter(|name| is_kept_xattr(name))
        .map(read)
        .collect()
}
