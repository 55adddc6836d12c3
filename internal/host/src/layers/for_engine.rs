//! Shapes changes into image layers that a container engine shows exactly.
//!
//! An engine turns each deletion into a whiteout, whether or not anything lies below it. An overlay hides whiteouts only
//! in a folder that several of its layers have, and shows any other as a character device.

use std::collections::BTreeSet;
use std::io::{self, Write};

use sandkit_protocol::layer::Candidate;
use sandkit_protocol::layer::format::WHITEOUT_PREFIX;

use super::changes::{Changes, Entry, LayerPath, Node};
use super::tar_writer::Dialect;

/// An engine fills holes with zeros, so a layer with more than this of them is copied into each container instead.
const MAX_ENGINE_HOLE_BYTES: u64 = 256 << 20;
/// An engine unpacks under a long path of its own.
const MAX_ENGINE_PATH: usize = 3000;
/// The last second that a Go program can set as a file's time.
const MAX_ENGINE_TIME: i64 = i64::MAX / 1_000_000_000;

/// One layer of an image for a container engine.
#[derive(Debug)]
pub struct EngineLayer(Changes);

impl EngineLayer {
    /// Writes the layer's tar. Blocks.
    pub fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        self.0.write_tar(Dialect::Image, output)
    }
}

impl Changes {
    /// The layers that give these changes over any image, lowest first. `None` if an engine cannot hold the changes.
    ///
    /// If there are deletions, a first layer has only their folders, so that each of those folders is in two layers.
    pub(super) fn into_engine_layers(mut self) -> Option<Vec<EngineLayer>> {
        if !self.suits_engine() {
            return None;
        }
        self.drop_deletions_in_opaque_folders();
        let deletions = self.0.iter().filter(|(_, entry)| entry.is_deleted());
        let mut folders = Self(deletions.map(|(path, entry)| (path.clone(), entry.clone())).collect());
        folders.complete_from(std::iter::empty(), |path| self.get(path));
        folders.0.retain(|_, entry| entry.is_folder());
        let layers = [folders, self].into_iter().filter(|layer| !layer.0.is_empty());
        Some(layers.map(EngineLayer).collect())
    }

    /// What must be known of the image for [`fit_to_image`](Self::fit_to_image).
    pub(crate) fn image_paths_for_fitting(&self) -> Vec<Candidate> {
        let mut missing_folders = BTreeSet::new();
        for path in self.0.keys() {
            let mut above = path.parent();
            while let Some(folder) =
                above.filter(|folder| self.get(folder).is_none() && !missing_folders.contains(folder))
            {
                above = folder.parent();
                missing_folders.insert(folder);
            }
        }
        let deleted = self
            .0
            .iter()
            .filter(|(_, entry)| entry.is_deleted())
            .map(|(path, _)| path.clone());
        deleted
            .chain(missing_folders)
            .map(|path| Candidate::Written(path.into()))
            .collect()
    }

    /// Drops the deletions of what `image` lacks, and takes from `image` the folders that the changes only imply.
    pub(crate) fn fit_to_image(&mut self, image: &Self) {
        for (path, folder) in image.0.iter().filter(|(_, entry)| entry.is_folder()) {
            self.0.entry(path.clone()).or_insert_with(|| folder.clone());
        }
        self.drop_deletions_in_opaque_folders();
        self.0
            .retain(|path, entry| !entry.is_deleted() || image.get(path).is_some());
    }

    fn drop_deletions_in_opaque_folders(&mut self) {
        let mut opaque_folder: Option<LayerPath> = None;
        self.0.retain(|path, entry| {
            opaque_folder = opaque_folder.take().filter(|folder| path.starts_with(folder));
            if matches!(entry.node, Node::Folder { is_opaque: true }) {
                opaque_folder.get_or_insert_with(|| path.clone());
            }
            !(entry.is_deleted() && opaque_folder.is_some())
        });
    }

    /// A path that [`Dialect::Image`] cannot hold, because the path would be read as a deletion.
    pub(crate) fn find_whiteout_name(&self) -> Option<&LayerPath> {
        self.0.keys().find(|path| path.name().starts_with(WHITEOUT_PREFIX))
    }

    /// Whether a container engine unpacks [`Dialect::Image`] to exactly these changes.
    fn suits_engine(&self) -> bool {
        let is_plain = |(path, entry): (&LayerPath, &Entry)| {
            let is_pax_key = |name: &[u8]| str::from_utf8(name).is_ok_and(|name| !name.contains('='));
            path.len() <= MAX_ENGINE_PATH
                // An engine gives a folder that the layer only implies a mode and an owner of its own.
                && path.parent().is_none_or(|parent| self.get(&parent).is_some())
                && (0..MAX_ENGINE_TIME).contains(&entry.modified.0)
                && entry.xattrs.iter().all(|(name, value)| is_pax_key(&name.0) && !value.0.is_empty())
        };
        let files = self.0.values().filter_map(Entry::file);
        let hole_bytes = files.fold(0_u64, |sum, file| {
            sum.saturating_add(file.content.size - file.content.stored_size())
        });
        self.find_whiteout_name().is_none() && hole_bytes <= MAX_ENGINE_HOLE_BYTES && self.0.iter().all(is_plain)
    }
}
