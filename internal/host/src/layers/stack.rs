//! The layers of one snapshot or sandbox, and the rule by which they are merged.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandkit_protocol::persistent::LAYER_EXTENSION;
use serde::{Deserialize, Serialize};

use super::changes::{Changes, Entry, LayerPath};
use super::damage;
use super::file::{LayerFile, LayerWriter};
use super::for_engine::EngineLayer;

/// A deeper stack is merged. Each layer slows every lookup in a sandbox, and an engine takes about 125 in all.
const MAX_DEPTH: usize = 32;
/// What an entry costs in a merge, in bytes of data: about what it takes once it is unpacked.
const ENTRY_WEIGHT: u64 = 4096;
/// A stack is merged whole when it is this much more than twice as large as its files.
const MAX_WASTED_WEIGHT: u64 = 64 << 20;
/// The files from which the host looks a sandbox's user up.
pub(crate) const ACCOUNT_FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];

/// How a manifest or a descriptor names a layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LayerRef {
    /// The digest of the layer's index.
    pub name: String,
    /// The length of the layer's file.
    pub(crate) size: u64,
    pub(crate) entries: u64,
    /// Whether the layer changes the [`ACCOUNT_FILES`]. A spawn reads no other layer's index.
    has_accounts: bool,
}

impl LayerRef {
    pub(crate) fn file_name(&self) -> String {
        format!("{}.{LAYER_EXTENSION}", self.name)
    }

    fn weight(&self) -> u64 {
        self.size + self.entries * ENTRY_WEIGHT
    }
}

/// Layers, lowest first, whose files are in one folder. Every method that returns an `io::Result` blocks.
#[derive(Debug, Clone, Default)]
pub struct Stack {
    pub(crate) folder: PathBuf,
    pub(crate) layers: Vec<LayerRef>,
}

impl Stack {
    /// The stack of `layers` in `folder`. Nothing is read yet.
    pub fn new(folder: PathBuf, layers: Vec<LayerRef>) -> Self {
        Self { folder, layers }
    }

    /// The layers, lowest first.
    pub fn layers(&self) -> &[LayerRef] {
        &self.layers
    }

    pub(crate) fn path_of(&self, layer: &LayerRef) -> PathBuf {
        self.folder.join(layer.file_name())
    }

    /// Fails if a layer is missing or cut short.
    pub(crate) fn check_sizes(&self) -> io::Result<()> {
        self.layers
            .iter()
            .try_for_each(|layer| self.open_layer(layer).map(drop))
    }

    fn open_layer(&self, layer: &LayerRef) -> io::Result<Arc<LayerFile>> {
        let path = self.path_of(layer);
        match File::open(&path) {
            Ok(file) if file.metadata()?.len() == layer.size => Ok(Arc::new(LayerFile { file, path })),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            _ => Err(damage(format!("{} is missing or cut short", path.display()))),
        }
    }

    pub(crate) fn read_layer(&self, layer: &LayerRef) -> io::Result<Changes> {
        self.open_layer(layer)?.read_index(&layer.name)
    }

    pub(crate) fn open(&self) -> io::Result<OpenStack> {
        self.open_like(&OpenStack::default())
    }

    /// Like [`open`](Self::open), but reads no layer again if the stack starts with those of `known`.
    pub(crate) fn open_like(&self, known: &OpenStack) -> io::Result<OpenStack> {
        let is_prefix = known.layers.len() <= self.layers.len()
            && known
                .layers
                .iter()
                .zip(&self.layers)
                .all(|((known, _), layer)| known == layer);
        let mut open = if is_prefix { known.clone() } else { OpenStack::default() };
        for layer in &self.layers[open.layers.len()..] {
            let file = self.open_layer(layer)?;
            open.changes.overlay(file.read_index(&layer.name)?);
            open.layers.push((layer.clone(), file));
        }
        Ok(open)
    }

    /// The changes of only those layers that have any of the [`ACCOUNT_FILES`].
    pub(crate) fn account_changes(&self) -> io::Result<Changes> {
        let layers = self.layers.iter().filter(|layer| layer.has_accounts).cloned().collect();
        Ok(Self::new(self.folder.clone(), layers).open()?.changes)
    }

    /// Links the layers into `folder`, and returns the stack there.
    pub fn link_into(&self, folder: &Path) -> io::Result<Self> {
        for layer in &self.layers {
            link_layer(layer, &*self.open_layer(layer)?, folder)?;
        }
        Ok(Self::new(folder.to_owned(), self.layers.clone()))
    }

    /// The image layers that stand for `layer`, lowest first. `None` if a container engine cannot hold it exactly.
    pub fn engine_layers(&self, layer: &LayerRef) -> io::Result<Option<Vec<EngineLayer>>> {
        Ok(self.read_layer(layer)?.into_engine_layers())
    }

    /// Waits until the layers are on disk.
    pub fn sync(&self) -> io::Result<()> {
        self.layers
            .iter()
            .try_for_each(|layer| File::open(self.path_of(layer))?.sync_all())
    }

    /// Whether the layers have anything at one of `mount_points`, or anything but a folder on the way there.
    pub fn obstructs(&self, mount_points: &[&[u8]]) -> io::Result<bool> {
        let changes = self.open()?.changes;
        let is_obstructed = |point: LayerPath| {
            let mut folders = std::iter::successors(point.parent(), LayerPath::parent);
            changes.get(&point).is_some()
                || folders.any(|folder| changes.get(&folder).is_some_and(|entry| !entry.is_folder()))
        };
        Ok(mount_points
            .iter()
            .map(|point| LayerPath::new(point))
            .any(is_obstructed))
    }
}

/// A stack whose files are open, with what its layers change together.
#[derive(Debug, Clone, Default)]
pub(crate) struct OpenStack {
    layers: Vec<(LayerRef, Arc<LayerFile>)>,
    pub(crate) changes: Changes,
}

impl OpenStack {
    /// Makes the stack in `folder` that has the changes `new`: these layers, and what differs in a layer on top.
    ///
    /// `writer` must be in `folder`. Its layer is merged with those below if the stack would be too deep or too large.
    pub(crate) fn extend_to(&self, new: &Changes, writer: LayerWriter, folder: &Path) -> io::Result<Stack> {
        let mut top = self.changes.layer_towards(new);
        let kept = self.count_unmerged(weight_of(&top), weight_of(new));
        if kept == 0 {
            top = new.clone();
        } else if kept < self.layers.len() {
            let mut merged = Changes::default();
            for (layer, file) in &self.layers[kept..] {
                merged.overlay(file.read_index(&layer.name)?);
            }
            merged.overlay(top);
            top = merged;
        }
        let mut layers = Vec::new();
        for (layer, file) in &self.layers[..kept] {
            link_layer(layer, file, folder)?;
            layers.push(layer.clone());
        }
        if !top.0.is_empty() {
            layers.push(finish_layer(writer, top, folder)?);
        }
        Ok(Stack::new(folder.to_owned(), layers))
    }

    /// How many of the lowest layers stay as they are under a new layer.
    ///
    /// A merge takes in a layer only if that is at most twice as heavy as all above it. So a large layer is not copied
    /// for small changes, and over a long chain each byte is copied a logarithmic number of times.
    fn count_unmerged(&self, top_weight: u64, live_weight: u64) -> usize {
        let weights: Vec<_> = self.layers.iter().map(|(layer, _)| layer.weight()).collect();
        if weights.iter().sum::<u64>() + top_weight > 2 * live_weight + MAX_WASTED_WEIGHT {
            return 0;
        }
        let mut kept = weights.len();
        if kept < MAX_DEPTH {
            return kept;
        }
        let mut merged_weight = top_weight;
        while kept > 0 && (kept > MAX_DEPTH / 2 || weights[kept - 1] <= 2 * merged_weight) {
            kept -= 1;
            merged_weight += weights[kept];
        }
        kept
    }
}

fn weight_of(changes: &Changes) -> u64 {
    changes.data_size() + changes.0.len() as u64 * ENTRY_WEIGHT
}

fn finish_layer(writer: LayerWriter, changes: Changes, folder: &Path) -> io::Result<LayerRef> {
    let entries = changes.0.len() as u64;
    let entry_at = |path: &str| changes.get(&LayerPath::new(path.as_bytes()));
    let has_accounts = ACCOUNT_FILES.into_iter().any(|path| entry_at(path).is_some())
        || entry_at("/etc").is_some_and(Entry::hides_lower_children);
    let (name, file, partial_path) = writer.finish(changes)?;
    let layer = LayerRef {
        name,
        size: file.file.metadata()?.len(),
        entries,
        has_accounts,
    };
    partial_path.persist(folder.join(layer.file_name()))?;
    Ok(layer)
}

/// Copies the open file if it cannot be linked, as when its snapshot has just been deleted.
fn link_layer(layer: &LayerRef, source: &LayerFile, folder: &Path) -> io::Result<()> {
    let target = folder.join(layer.file_name());
    if fs::hard_link(&source.path, &target).is_err() && !target.exists() {
        let mut file = &source.file;
        file.rewind()?;
        io::copy(&mut file, &mut File::create_new(target)?)?;
    }
    Ok(())
}
