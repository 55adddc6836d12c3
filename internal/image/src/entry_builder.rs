//! Unpacks an image into a new entry of the cache.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use sandkit_core::driver::Reporter;
use serde::{Deserialize, Serialize};

use crate::cache::{FILES, ImageFormat};
use crate::digest::Digest;
use crate::disk::{self, DiskTools};
use crate::entry_metadata::{EntryMetadata, METADATA};
use crate::layer::ImageLayer;
use crate::manifest::Image;
use crate::unpack::{
    FileOwner, FileOwners, Ownership, UnpackSummary, can_make_whiteouts, remove_tree, top_layer, unpack,
};

/// With a snapshot's layers on top, the names of so many still fit the one page that a mount has for its options.
const MAX_STACKED_LAYERS: usize = 128;

/// The [`Summary`] beside a layer's files.
const SUMMARY: &str = "summary.json";

pub(crate) struct EntryBuilder {
    /// The image's name as the user wrote it, for progress and errors.
    pub(crate) name: String,
    pub(crate) listed_name: String,
    pub(crate) is_of_named_image: bool,
    pub(crate) format: ImageFormat,
    pub(crate) progress: Reporter,
    /// The cache's folder, to which the other paths are relative.
    pub(crate) cache: PathBuf,
    /// Where the entry goes if it is one folder or a disk.
    pub(crate) flat_entry: PathBuf,
    /// Where the entry goes if it is a stack.
    pub(crate) stack_entry: PathBuf,
    pub(crate) shared_layers: PathBuf,
}

/// What is known of an image up to one of its layers.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Summary {
    size: u64,
    highest_owner: (u32, u32),
}

impl Summary {
    /// Also returns the layers' digests.
    fn of(unpacked: UnpackSummary) -> (Self, Vec<String>) {
        (
            Self::default().with(unpacked.size, &unpacked.owners),
            unpacked.layer_digests,
        )
    }

    fn with(self, more_bytes: u64, owners: &FileOwners) -> Self {
        let highest = |(uid, gid): (u32, u32), owner: &FileOwner| (uid.max(owner.uid), gid.max(owner.gid));
        Self {
            size: self.size + more_bytes,
            highest_owner: owners.values().fold(self.highest_owner, highest),
        }
    }
}

impl EntryBuilder {
    /// Builds the entry inside `scratch`, moves it into the cache, and returns its path.
    pub(crate) fn build(&self, image: Image, scratch: &Path) -> io::Result<PathBuf> {
        let entry = scratch.join("entry");
        let ((summary, layer_digests), layers, place) = match (&self.format, chain_keys(&image.layers)) {
            (ImageFormat::Disk(tools), _) => (
                Summary::of(self.build_disk(tools, &image, scratch, &entry)?),
                Vec::new(),
                &self.flat_entry,
            ),
            (_, Some(keys)) if can_make_whiteouts(scratch) => {
                let (summary, layers) = self.build_stack(&image, &keys, scratch, &entry)?;
                (
                    (summary, image.stated_layer_digests().unwrap_or_default()),
                    layers,
                    &self.stack_entry,
                )
            }
            _ => (
                Summary::of(self.build_folder(&image, &entry)?),
                Vec::new(),
                &self.flat_entry,
            ),
        };
        let metadata = EntryMetadata {
            name: self.listed_name.clone(),
            identity: image.config.identity(&layer_digests),
            size: summary.size,
            config: image.config,
            has_whole_config: true,
            is_of_named_image: self.is_of_named_image,
            highest_owner: summary.highest_owner,
            layers,
        };
        fs::write(entry.join(METADATA), serde_json::to_vec(&metadata)?)?;
        fs::rename(entry, self.cache.join(place))?;
        Ok(self.cache.join(place))
    }

    fn build_folder(&self, image: &Image, entry: &Path) -> io::Result<UnpackSummary> {
        let root = entry.join(FILES);
        let unpacked = self.unpack(&image.layers, &volumes_of(image), &root, &[])?;
        if let ImageFormat::FolderWithMappedOwners(runner) = &self.format {
            runner.set_owners(&root, &unpacked.owners, &unpacked.capabilities)?;
        }
        Ok(unpacked)
    }

    /// Adds the layers that the cache lacks. Also returns the folders to mount.
    fn build_stack(
        &self,
        image: &Image,
        keys: &[String],
        scratch: &Path,
        entry: &Path,
    ) -> io::Result<(Summary, Vec<PathBuf>)> {
        let shared = |key: &String| self.cache.join(&self.shared_layers).join(key);
        let new_folder = |key: &String| (!shared(key).exists()).then(|| scratch.join(key).join(FILES));
        let mut split_into: Vec<_> = keys.iter().map(new_folder).collect();
        split_into.push(Some(entry.join(FILES)));
        // A layer's links and whiteouts mean something only over the layers below, so usually all are unpacked once more.
        let tree = scratch.join("tree");
        let (skipped, mut summary) = match self.prepare_for_top_layer(image, keys, &tree) {
            Ok(below) => (keys.len() - 1, below),
            Err(_) => remove_tree(&tree).map(|()| (0, Summary::default()))?,
        };
        let volumes = if skipped == 0 { volumes_of(image) } else { Vec::new() };
        let unpacked = self.unpack(&image.layers[skipped..], &volumes, &tree, &split_into[skipped..])?;
        remove_tree(&tree)?;
        let size_below = summary.size;
        for layer in &unpacked.split_layers {
            summary = Summary {
                size: size_below,
                ..summary
            }
            .with(layer.size_so_far, &layer.owners);
            fs::write(layer.folder.with_file_name(SUMMARY), serde_json::to_vec(&summary)?)?;
        }
        summary = summary.with(0, &unpacked.owners);
        let has_volumes = entry.join(FILES).read_dir()?.next().is_some();
        if let ImageFormat::FolderWithMappedOwners(runner) = &self.format {
            for layer in &unpacked.split_layers {
                runner.set_owners(&layer.folder, &layer.owners, &layer.capabilities)?;
            }
        }
        for key in keys {
            match fs::rename(scratch.join(key), shared(key)) {
                // The layer was there before, or another image has brought it meanwhile.
                Err(_) if shared(key).exists() => {}
                renamed => renamed?,
            }
        }
        let volumes = has_volumes.then(|| self.stack_entry.clone());
        let layers = volumes
            .into_iter()
            .chain(keys.iter().rev().map(|key| self.shared_layers.join(key)));
        Ok((summary, layers.map(|folder| folder.join(FILES)).collect()))
    }

    /// Returns the summary of the lower layers. Fails unless the cache has those, and the top one can do without them.
    fn prepare_for_top_layer(&self, image: &Image, keys: &[String], tree: &Path) -> io::Result<Summary> {
        let ([.., top], [lower_keys @ .., _]) = (&image.layers[..], keys) else {
            return Err(io::ErrorKind::NotFound.into());
        };
        let lowers = lower_keys
            .iter()
            .rev()
            .map(|key| self.cache.join(&self.shared_layers).join(key).join(FILES));
        let lowers = Vec::from_iter(lowers);
        // Whether a volume's folder must be made is known only from the whole tree.
        if lowers.is_empty() || !volumes_of(image).is_empty() || !lowers.iter().all(|lower| lower.exists()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let below = serde_json::from_slice(&fs::read(lowers[0].with_file_name(SUMMARY))?)?;
        top_layer::prepare_tree(top, &lowers, tree).map(|()| below)
    }

    fn build_disk(&self, tools: &DiskTools, image: &Image, scratch: &Path, entry: &Path) -> io::Result<UnpackSummary> {
        let tree = scratch.join("tree");
        let unpacked = self.unpack(&image.layers, &volumes_of(image), &tree.join(FILES), &[])?;
        let started = Instant::now();
        self.progress
            .report(format_args!("making a disk of {}", self.name), 0, None);
        disk::require_mount_points(&tree.join(FILES))?;
        fs::create_dir(entry)?;
        disk::write(tools, &tree, &unpacked, &entry.join(FILES))?;
        tracing::debug!(image = ?self.name, elapsed = ?started.elapsed(), "made a disk of the image");
        Ok(unpacked)
    }

    fn unpack(
        &self,
        layers: &[ImageLayer],
        volumes: &[&String],
        root: &Path,
        split_into: &[Option<PathBuf>],
    ) -> io::Result<UnpackSummary> {
        let ownership = match self.format {
            ImageFormat::FolderWithOwners => Ownership::FromImage,
            _ => Ownership::CurrentUser,
        };
        let started = Instant::now();
        let step = format!("unpacking {}", self.name);
        let report = |bytes| self.progress.report(&step, bytes, None);
        let unpacked = unpack(layers, volumes, root, ownership, split_into, report)?;
        tracing::debug!(image = ?self.name, bytes = unpacked.size, elapsed = ?started.elapsed(), "unpacked the image");
        Ok(unpacked)
    }
}

fn volumes_of(image: &Image) -> Vec<&String> {
    image.config.volumes.iter().flat_map(|volumes| volumes.keys()).collect()
}

/// For each layer, a key that stands for it and all below it. `None` if the layers cannot be a stack.
///
/// Unpacking verifies each stated digest before any layer reaches the cache.
fn chain_keys(layers: &[ImageLayer]) -> Option<Vec<String>> {
    let mut keys: Vec<String> = Vec::new();
    for layer in layers {
        let ImageLayer::Tar {
            digest: Some(digest), ..
        } = layer
        else {
            return None;
        };
        let below = keys.last().map_or("", String::as_str);
        keys.push(Digest::of(format!("{below} {digest}")).hex().to_owned());
    }
    (1..=MAX_STACKED_LAYERS).contains(&keys.len()).then_some(keys)
}
