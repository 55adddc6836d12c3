//! The interface of the image cache. The `cache` module has the layout on disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use sandkit_core::driver::{Layer, Reporter};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{ImageInfo, Result};

use crate::cache::{Cache, CacheLock, EntryMetadata, FILES, Freshness, ImageFormat, with_scratch_folder};
use crate::config::{Config, check_layer_matches_image};
use crate::digest::Digest;
use crate::docker_archive::{self, ArchiveOptions};
use crate::error::{cache_error, image_error};
use crate::file_lock::lock_beside;
use crate::local;
use crate::source::{LocalImage, Source};

/// An image in the cache. The image is not pruned while this value lives.
#[derive(Debug)]
pub struct UnpackedImage {
    /// The image's folder or disk, which must not be changed.
    pub path: PathBuf,
    /// The reference that was asked for, or a local image's absolute path.
    pub name: String,
    /// The image's [identity](Config::identity).
    pub id: String,
    /// The image's variables, user and working directory.
    pub config: Config,
    /// The name and size under which the image is listed.
    pub info: ImageInfo,
    /// The highest uid and the highest gid to which the image gives a file.
    pub highest_owner: (u32, u32),
    _in_use_lock: File,
}

/// The image cache of one home folder.
#[derive(Debug, Clone)]
pub struct Store {
    home: Home,
    backend: &'static str,
    format: ImageFormat,
}

impl Store {
    /// The cache in `home`, for use by `backend`. Nothing is created on disk yet.
    pub fn new(home: Home, backend: &'static str) -> Self {
        Self {
            home,
            backend,
            format: ImageFormat::Folder,
        }
    }

    /// Keeps images in `format` instead of as plain folders.
    #[must_use]
    pub fn with_format(self, format: ImageFormat) -> Self {
        Self { format, ..self }
    }

    /// Returns the image `name`, after pulling and unpacking it if need be.
    pub async fn ensure(&self, name: &str, freshness: Freshness, progress: &Reporter) -> Result<UnpackedImage> {
        let source = Source::parse(name).await?;
        let cache = self.open_cache(CacheLock::Shared).await?;
        match source {
            Source::Remote(image) => {
                let entry = cache.ensure_pulled(&image, freshness, progress).await?;
                self.open_entry(&entry, name)
            }
            Source::Local(image) => {
                let entry = cache.ensure_local(&image, progress).await?;
                self.open_entry(&entry, &image.path.display().to_string())
            }
        }
    }

    /// Returns the image `name` for a new sandbox.
    ///
    /// A `saved_layer` needs the very image on which it was saved. That image is looked up by its identity first,
    /// in case the tag has moved since.
    pub async fn for_sandbox(
        &self,
        name: &str,
        saved_layer: Option<&Layer>,
        progress: &Reporter,
    ) -> Result<UnpackedImage> {
        if let Some(image) = self.find_base_of(name, saved_layer).await? {
            return Ok(image);
        }
        let image = self.ensure(name, Freshness::Cached, progress).await?;
        check_layer_matches_image(saved_layer, name, &image.id)?;
        Ok(image)
    }

    /// Like [`for_sandbox`](Self::for_sandbox), but needs neither a registry nor the image's source.
    pub async fn find_cached(&self, name: &str, saved_layer: Option<&Layer>) -> Result<Option<UnpackedImage>> {
        if saved_layer.is_some() {
            return self.find_base_of(name, saved_layer).await;
        }
        let Ok(Source::Remote(image)) = Source::parse(name).await else {
            return Ok(None);
        };
        let cache = self.open_cache(CacheLock::Shared).await?;
        let entry = cache.find_by_reference(&image);
        entry.map(|entry| self.open_entry(&entry, name)).transpose()
    }

    /// The cached image on which `saved_layer` was saved, if the layer knows that image as `name`.
    async fn find_base_of(&self, name: &str, saved_layer: Option<&Layer>) -> Result<Option<UnpackedImage>> {
        let Some(layer) = saved_layer.filter(|layer| layer.image == name) else {
            return Ok(None);
        };
        let identity = layer.image_id.clone();
        let cache = self.open_cache(CacheLock::Shared).await?;
        // The cache comes back from the closure, because its lock must last until the entry is open.
        let (entry, _cache) = blocking(move || Ok((cache.find_by_identity(&identity)?, cache))).await?;
        tracing::debug!(image = ?name, is_cached = entry.is_some(), "looked for the saved layer's base image");
        entry.map(|entry| self.open_entry(&entry, name)).transpose()
    }

    /// Writes a local image as an archive that a Docker engine loads under `tag`.
    ///
    /// The image gets the label `source_label`, whose value is the image's path.
    pub async fn docker_archive(
        &self,
        image: &LocalImage,
        architecture: &str,
        tag: &str,
        source_label: &'static str,
    ) -> Result<File> {
        let cache = self.open_cache(CacheLock::Shared).await?;
        let image = image.clone();
        let options = ArchiveOptions {
            architecture: architecture.to_owned(),
            tag: tag.to_owned(),
            labels: [(source_label, image.path.to_string_lossy().into_owned())].into(),
        };
        let work_path = cache.archive_work_path(&image);
        let archive_lock = lock_beside(&work_path).await.map_err(image_error(&image.name))?;
        blocking(move || {
            let _locks = (cache, archive_lock);
            with_scratch_folder(&work_path, &ImageFormat::Folder, |scratch| {
                let content = local::read(&image.path, &scratch.join("members"), &options.architecture)?;
                docker_archive::write(&content, &scratch.join("archive"), &options)
            })
            .map_err(image_error(&image.name))
        })
        .await
    }

    /// Waits until no other process on this machine is doing `task`. Dropping the returned file releases the lock.
    pub async fn lock_task(&self, task: &str) -> Result<File> {
        let home = self.home.clone();
        let folder = blocking(move || home.cache_folder("turns")).await?;
        lock_beside(&folder.join(Digest::of(task).hex()))
            .await
            .map_err(cache_error(&folder))
    }

    /// Lists the unpacked images.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let cache = self.open_cache(CacheLock::Shared).await?;
        let backend = self.backend;
        blocking(move || cache.list(backend)).await
    }

    /// Removes every download, and every image that is neither in use nor among `needed_identities`.
    pub async fn prune(&self, needed_identities: Vec<String>) -> Result<Vec<ImageInfo>> {
        let cache = self.open_cache(CacheLock::Exclusive).await?;
        let backend = self.backend;
        blocking(move || cache.prune(backend, &needed_identities)).await
    }

    async fn open_cache(&self, lock: CacheLock) -> Result<Cache> {
        let home = self.home.clone();
        let format = self.format.clone();
        blocking(move || Cache::open(&home, format, lock)).await
    }

    /// Reads a cache entry, and marks it as in use.
    fn open_entry(&self, entry: &Path, name: &str) -> Result<UnpackedImage> {
        let metadata = EntryMetadata::read(entry).map_err(image_error(name))?;
        let path = entry.join(FILES);
        let in_use_lock = File::open(&path).map_err(image_error(name))?;
        in_use_lock.lock_shared().map_err(image_error(name))?;
        Ok(UnpackedImage {
            path,
            name: name.to_owned(),
            info: metadata.info(self.backend),
            id: metadata.identity,
            config: metadata.config,
            highest_owner: metadata.highest_owner,
            _in_use_lock: in_use_lock,
        })
    }
}
