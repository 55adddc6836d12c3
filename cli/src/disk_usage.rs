//! `df`: says what takes disk in sandkit's home, and which command frees it.
//!
//! Sizes are allocated blocks, as `du` counts them. Images, snapshots and sandboxes share layers through hard links, so
//! a file counts only for the first category that is measured and has it.

use std::collections::{BTreeMap, HashSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandkit::build::CACHE_LABEL;
use sandkit::internal::{Home, blocking, home_of};
use sandkit::{Backend, Capability, Result};
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::args::Format;
use crate::backends::{self, BackendChoice};
use crate::{features, print};

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;
const SNAPSHOTS_FOLDER: &str = "snapshots-v1";
const VOLUMES_FOLDER: &str = "volumes-v1";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Images,
    Snapshots,
    BuildCache,
    Sandboxes,
    Volumes,
    Workspaces,
    Records,
    Caches,
    Other,
}

impl Category {
    /// The category's name, and the command that frees it.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Images => ("images", "sandkit images rm NAME, then sandkit images prune"),
            Self::Snapshots => ("snapshots", "sandkit snapshots rm ID"),
            Self::BuildCache => ("build cache", "sandkit images prune"),
            Self::Sandboxes => ("sandboxes", "sandkit rm ID, or sandkit rm --all"),
            Self::Volumes => ("volumes", "sandkit volumes rm NAME"),
            Self::Workspaces => ("workspaces", "sandkit workspaces rm NAME"),
            Self::Records => ("records", "sandkit log --rm ID, or sandkit log --rm --all"),
            Self::Caches => ("caches", "sandkit images prune (in part)"),
            Self::Other => ("other", "sandkit gc (in part)"),
        }
    }
}

pub(crate) async fn df(choice: &BackendChoice, format: &Format) -> Result<u8> {
    let backends = local_backends(choice).await?;
    let home = backends.first().map_or_else(Home::from_env, home_of)?;
    let mut build_cache = Vec::new();
    for backend in &backends {
        match build_cache_folders(backend, &home).await {
            Ok(folders) => build_cache.extend(folders),
            Err(error) => print::note(format_args!(
                "some build cache may count as snapshots or volumes: {error}"
            )),
        }
    }
    let has_used_docker = home.state_path("docker").exists();
    let folders = home.folders().map(|folder| folder.display().to_string());
    let usage = blocking(move || Ok(measure(&home, build_cache))).await?;

    let total: u64 = usage.bytes.values().sum();
    let code = if format.json {
        let categories = usage.bytes.iter().map(|(category, size)| {
            let (name, freed_by) = category.describe();
            json!({ "name": name.replace(' ', "_"), "size": size, "freed_by": freed_by })
        });
        print::line(json!({
            "categories": categories.collect::<Value>(),
            "total": total,
            "folders": folders,
            "unreadable": usage.unreadable,
        }))
    } else {
        print::line(table(&usage, total))
    };
    if usage.unreadable > 0 {
        let count = usage.unreadable;
        print::note(format_args!(
            "the sizes leave out what this user cannot read, in {count} places"
        ));
    }
    if has_used_docker {
        print::note("Docker's engine stores its own images and containers elsewhere: see `docker system df`");
    }
    code
}

fn table(usage: &Usage, total: u64) -> String {
    let width = print::megabytes(total).len();
    let row = |name: &str, size: u64, freed_by: &str| {
        [
            name.to_owned(),
            format!("{:>width$}", print::megabytes(size)),
            freed_by.to_owned(),
        ]
    };
    let mut rows = vec![["WHAT", "SIZE", "FREED BY"].map(String::from)];
    for (category, size) in &usage.bytes {
        let (name, freed_by) = category.describe();
        rows.push(row(name, *size, freed_by));
    }
    rows.push(row("total", total, ""));
    print::table(&rows)
}

/// Only local backends store anything in the home, so no cluster or service is contacted.
async fn local_backends(choice: &BackendChoice) -> Result<Vec<Backend>> {
    let mut opened = Vec::new();
    if choice.is_one_local_backend() {
        opened.push(choice.open().await?);
    }
    opened.extend(backends::open_auto_if_available().await?);
    Ok(opened)
}

/// The folders of the snapshots and the volumes that builds have made.
async fn build_cache_folders(backend: &Backend, home: &Home) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    if backend.capabilities().supports(Capability::SnapshotLabels) {
        for snapshot in backend.snapshots().await? {
            if snapshot.labels.contains_key(CACHE_LABEL) {
                folders.push(home.state_path(SNAPSHOTS_FOLDER).join(snapshot.id.as_str()));
            }
        }
    }
    if backend.capabilities().supports(Capability::Mounts) {
        for volume in backend.volumes().await? {
            if volume.labels.contains_key(CACHE_LABEL) {
                folders.push(home.state_path(VOLUMES_FOLDER).join(volume.name));
            }
        }
    }
    Ok(folders)
}

/// Measures both of the home's folders whole. Blocks.
fn measure(home: &Home, build_cache: Vec<PathBuf>) -> Usage {
    let [state, cache] = home.folders();
    let mut usage = Usage {
        reserved: build_cache.into_iter().collect(),
        ..Usage::default()
    };
    usage.add(Category::Images, &state.join("images-v1"));
    usage.add(Category::Images, &cache.join("images-v1"));
    usage.add(Category::Snapshots, &state.join(SNAPSHOTS_FOLDER));
    usage.add(Category::Volumes, &state.join(VOLUMES_FOLDER));
    for folder in std::mem::take(&mut usage.reserved) {
        usage.add(Category::BuildCache, &folder);
    }
    usage.add(Category::BuildCache, &cache.join("builds-v1"));
    for name in features::LOCAL_BACKENDS.into_iter().chain(["docker-layers-v1"]) {
        usage.add(Category::Sandboxes, &state.join(name));
    }
    // An unpacked layer is freed along with the layer, to which its folder has a hard link.
    for entry in state.join("layers-v1").read_dir().into_iter().flatten().flatten() {
        let layer = entry.path().join("layer").symlink_metadata().ok();
        let owner = layer.and_then(|layer| usage.counted.get(&inode_of(&layer)).copied());
        usage.add(owner.unwrap_or(Category::Other), &entry.path());
    }
    usage.add(Category::Workspaces, &state.join(features::WORKSPACES_FOLDER));
    usage.add(Category::Records, &state.join("records"));
    usage.add(Category::Caches, cache);
    usage.add(Category::Other, state);
    usage
}

/// A device, and an inode on it.
type Inode = (u64, u64);

fn inode_of(metadata: &Metadata) -> Inode {
    (metadata.dev(), metadata.ino())
}

#[derive(Default)]
struct Usage {
    bytes: BTreeMap<Category, u64>,
    /// How many files and folders could not be measured.
    unreadable: u64,
    /// What a later walk could meet again: each walk's root, and the files with several links.
    counted: BTreeMap<Inode, Category>,
    /// The folders that walks pass over, because a later category is to have them.
    reserved: HashSet<PathBuf>,
}

impl Usage {
    /// Adds to `category` everything under `root` that is not yet counted.
    fn add(&mut self, category: Category, root: &Path) {
        let mut bytes = 0;
        let mut entries = WalkDir::new(root).into_iter();
        while let Some(entry) = entries.next() {
            let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
                Ok(found) => found,
                Err(cause) => {
                    // A running sandbox may delete a file at any moment.
                    let is_missing = cause.io_error().map(io::Error::kind) == Some(io::ErrorKind::NotFound);
                    self.unreadable += u64::from(!is_missing);
                    continue;
                }
            };
            if self.counted.contains_key(&inode_of(&metadata)) || self.reserved.contains(entry.path()) {
                // The walk follows a root that is a symbolic link.
                if metadata.is_dir() || (entry.depth() == 0 && root.is_dir()) {
                    entries.skip_current_dir();
                }
                continue;
            }
            if entry.depth() == 0 || (!metadata.is_dir() && metadata.nlink() > 1) {
                self.counted.insert(inode_of(&metadata), category);
            }
            bytes += metadata.blocks() * BLOCK_BYTES;
        }
        *self.bytes.entry(category).or_default() += bytes;
    }
}
