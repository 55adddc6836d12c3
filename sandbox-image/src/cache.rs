//! Unpacked images, each made once however many processes ask.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandkit_core::Result;
use sandkit_core::driver::Home;

use crate::Image;
use crate::image::unusable;
use crate::unpack::{remove_tree, unpack};

/// The cache of images.
#[derive(Debug, Clone)]
pub struct Store {
    home: Home,
}

impl Store {
    /// The cache in `home`.
    pub fn new(home: Home) -> Self {
        Self { home }
    }

    /// A folder that holds `image` with every file owned by this user. It must not be changed. Blocks.
    pub fn unpacked(&self, image: &Image) -> Result<PathBuf> {
        let root = self.home.cache_folder("roots-v1")?.join(&image.key);
        if !root.exists() {
            make_once(&root, |partial| unpack(&image.layers, partial)).map_err(|cause| unusable(&image.name, cause))?;
        }
        Ok(root)
    }
}

/// Has `make` build `path` under another name, so that it is there whole or not at all.
fn make_once(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let lock = File::create(path.with_extension("lock"))?;
    lock.lock()?;
    if path.exists() {
        return Ok(());
    }
    let partial = path.with_extension("partial");
    remove_tree(&partial)?;
    make(&partial).and_then(|()| fs::rename(&partial, path)).inspect_err(|_| drop(remove_tree(&partial)))
}
