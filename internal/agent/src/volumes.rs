//! Finds the changes in an image's `VOLUME` folders, which a container engine keeps outside the container's layer.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sandkit_linux::{context, open_regular};
use sandkit_protocol::config::STAGED_CREATE_PREFIX;
use sandkit_protocol::layer::Candidate;
use sandkit_protocol::wire::ByteString;

use crate::mounts::mount_points;

/// The mounts that belong to the sandbox alone, with what they held at the start.
#[derive(Default)]
pub(crate) struct Volumes {
    folders: Vec<ByteString>,
    /// The engine's copy of the image's files.
    initial_files: BTreeMap<PathBuf, Version>,
}

/// An inode and the time of its last change, in seconds and nanoseconds. No workload can set that time.
type Version = (u64, i64, i64);

impl Volumes {
    /// Leaves out the folders that one of `user_mounts` covers. Must run before anything writes to `folders`.
    pub(crate) fn new(folders: &[ByteString], user_mounts: &[ByteString]) -> io::Result<Self> {
        // The engine follows the image's symbolic links to a mount's target.
        let real_path = |path: &ByteString| path.as_path().canonicalize().ok();
        let user_mounts: Vec<_> = user_mounts.iter().filter_map(real_path).collect();
        let real_paths = folders
            .iter()
            .filter_map(real_path)
            .filter(|folder| !user_mounts.iter().any(|mount| folder.starts_with(mount)));
        let mut volumes = Self {
            folders: real_paths.map(ByteString::from_os_str).collect(),
            initial_files: BTreeMap::new(),
        };
        volumes.initial_files = volumes.list_files()?;
        Ok(volumes)
    }

    /// Stores what the volumes held at the container's first start, or reads that again at a later start.
    pub(crate) fn keep_first_listing(&mut self) -> io::Result<()> {
        if self.folders.is_empty() {
            return Ok(());
        }
        // No layer has a file with such a name.
        let path = format!("/{STAGED_CREATE_PREFIX}volumes");
        if let Ok(file) = open_regular(path.as_ref()) {
            let listing: Vec<(ByteString, Version)> =
                serde_json::from_reader(io::BufReader::new(file)).unwrap_or_default();
            self.initial_files = listing
                .into_iter()
                .map(|(path, version)| (path.as_path().into(), version))
                .collect();
            return Ok(());
        }
        let listing = self
            .initial_files
            .iter()
            .map(|(path, version)| (ByteString::from_os_str(path), version));
        std::fs::write(path, serde_json::to_vec(&Vec::from_iter(listing))?)
    }

    /// Every mount point but the volumes. A layer neither holds nor writes what those mounts cover.
    pub(crate) fn other_mount_points(&self) -> io::Result<Vec<ByteString>> {
        let mut points = mount_points()?;
        points.retain(|point| !self.folders.contains(point));
        Ok(points)
    }

    /// The paths that may differ from the image.
    pub(crate) fn candidates(&self) -> io::Result<Vec<Candidate>> {
        let files = self.list_files()?;
        let written = files
            .iter()
            .filter(|(path, version)| self.initial_files.get(*path) != Some(version))
            .map(|(path, _)| Candidate::Written(ByteString::from_os_str(path)));
        let deleted = self
            .initial_files
            .keys()
            .filter(|path| !files.contains_key(*path))
            .map(|path| Candidate::Inherited(ByteString::from_os_str(path)));
        // The image may lack the volume's own folder, which the layer must then bring.
        let folders = self.folders.iter().cloned().map(Candidate::Written);
        Ok(written.chain(deleted).chain(folders).collect())
    }

    fn list_files(&self) -> io::Result<BTreeMap<PathBuf, Version>> {
        let mut files = BTreeMap::new();
        if self.folders.is_empty() {
            return Ok(files);
        }
        let other_mounts = self.other_mount_points()?;
        let mut unvisited: Vec<_> = self.folders.iter().map(|folder| folder.as_path().to_owned()).collect();
        while let Some(folder) = unvisited.pop() {
            for entry in folder.read_dir().map_err(context(folder.display()))? {
                let entry = entry?;
                let path = entry.path();
                if other_mounts.iter().any(|mount| mount.as_path() == path) {
                    continue;
                }
                let metadata = entry.metadata()?;
                if metadata.is_dir() {
                    unvisited.push(path.clone());
                }
                files.insert(path, (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
            }
        }
        Ok(files)
    }
}
