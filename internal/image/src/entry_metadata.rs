//! The description that each entry of the cache has beside its files.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sandkit_core::{ByteSize, ImageInfo};
use serde::{Deserialize, Serialize};

use crate::cache::FILES;
use crate::config::Config;

pub(crate) const METADATA: &str = "image.json";

/// An entry's `image.json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct EntryMetadata {
    pub(crate) name: String,
    #[serde(rename = "id")]
    pub(crate) identity: String,
    pub(crate) size: u64,
    pub(crate) config: Config,
    /// Release 0.1.0 kept only the part of the configuration that affects every sandbox.
    #[serde(default)]
    pub(crate) has_whole_config: bool,
    /// Whether this is a copy of an image with a local name. That name may be gone, or mean another image by now.
    #[serde(default)]
    pub(crate) is_of_named_image: bool,
    /// The highest uid and the highest gid that own a file in the image.
    #[serde(default)]
    pub(crate) highest_owner: (u32, u32),
    /// For a stack: the folders to mount, topmost first, relative to the cache's folder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) layers: Vec<PathBuf>,
}

impl EntryMetadata {
    pub(crate) fn read(entry: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(entry.join(METADATA))?)?)
    }

    /// Replaces the `image.json` of an entry that other processes may be reading.
    pub(crate) fn replace(&self, entry: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(entry)?;
        serde_json::to_writer(&mut file, self)?;
        file.persist(entry.join(METADATA))?;
        Ok(())
    }

    /// The folders that make up the image of `entry`, topmost first.
    pub(crate) fn layer_folders(&self, entry: &Path) -> Vec<PathBuf> {
        match entry.ancestors().nth(2) {
            Some(cache) if !self.layers.is_empty() => self.layers.iter().map(|layer| cache.join(layer)).collect(),
            _ => vec![entry.join(FILES)],
        }
    }

    pub(crate) fn info(&self, backend: &str) -> ImageInfo {
        ImageInfo::new(backend, &self.name, ByteSize::bytes(self.size))
    }
}
