//! The interface of the image cache. The `cache` module has the layout on disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use sandkit_core::driver::Reporter;
use sandkit_core::internal::{Home, blocking, lock_beside};
use sandkit_core::{ImageInfo, Result};

use crate::cache::{Cache, CacheLock, FILES, Freshness, ImageFormat, with_scratch_folder};
use crate::committed::CommittedImages;
use crate::config::{BaseImage, Config, check_base_image};
use crate::config_fields::SOURCE_LABEL;
use crate::digest::Digest;
use crate::docker_archive::{self, ArchiveOptions};
use crate::entry_metadata::EntryMetadata;
use crate::error::{cache_error, image_error};
use crate::local;
use crate::source::{LocalImage, Source};

/// An image in the cache. The image is not pruned while this value lives.
#[derive(Debug)]
pub struct UnpackedImage {
    /// A shared lock on this path keeps the image from being pruned.
    pub path: PathBuf,
    /// The image's disk, or the folders of its layers, topmost first. They must not be changed.
    pub layers: Vec<PathBuf>,
    /// The reference that was asked for, or a local image's absolute path.
    pub name: String,
    /// The image's [identity](Config::identity).
    pub id: String,
    /// The image's configuration, of which [`Store::whole_config`] may know more.
    pub config: Config,
    pub(crate) has_whole_config: bool,
    /// The name and size under which the image is listed.
    pub info: ImageInfo,
    /// The highest uid and the highest gid to which the image gives a file.
    pub highest_owner: (u32, u32),
    _in_use_lock: File,
}

/// The image cache of one home folder.
#[derive(Debug, Clone)]
pub struct Store {
    pub(crate) home: Home,
    pub(crate) backend: &'static str,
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

    /// Like [`Source::parse`], but a committed image comes first.
    pub async fn resolve(&self, name: &str) -> Result<Source> {
        let committed = CommittedImages::new(self.home.clone());
        let owned_name = name.to_owned();
        match blocking(move || committed.find(&owned_name)).await? {
            Some(image) => Ok(Source::Local(image)),
            None => Source::parse(name).await,
        }
    }

    /// Returns the image `name`, after pulling and unpacking it if need be.
    pub async fn ensure(&self, name: &str, freshness: Freshness, progress: &Reporter) -> Result<UnpackedImage> {
        let source = self.resolve(name).await?;
        let cache = self.open_cache(CacheLock::Shared).await?;
        match source {
            Source::Remote(image) => {
                let entry = cache.ensure_pulled(&image, freshness, progress).await?;
                self.open_entry(&entry, name)
            }
            Source::Local(image) => {
                let entry = cache.ensure_local(&image, progress).await?;
                self.open_entry(&entry, &image.listed_name)
            }
        }
    }

    /// Returns the image `name` for a new sandbox.
    ///
    /// Saved files need the very `base` image on which they were saved. That image is looked up by its identity first,
    /// in case the tag has moved since.
    pub async fn for_sandbox(
        &self,
        name: &str,
        base: Option<&BaseImage>,
        progress: &Reporter,
    ) -> Result<UnpackedImage> {
        if let Some(image) = self.find_base_of(name, base).await? {
            return Ok(image);
        }
        let image = self.ensure(name, Freshness::Cached, progress).await?;
        check_base_image(base, name, &image.id)?;
        Ok(image)
    }

    /// Like [`for_sandbox`](Self::for_sandbox), but needs neither a registry nor the image's source.
    pub async fn find_cached(&self, name: &str, base: Option<&BaseImage>) -> Result<Option<UnpackedImage>> {
        if base.is_some() {
            return self.find_base_of(name, base).await;
        }
        let Ok(Source::Remote(image)) = self.resolve(name).await else {
            return Ok(None);
        };
        let cache = self.open_cache(CacheLock::Shared).await?;
        let entry = cache.find_by_reference(&image);
        entry.map(|entry| self.open_entry(&entry, name)).transpose()
    }

    /// The cached image `base`, if `name` is the name that it had.
    async fn find_base_of(&self, name: &str, base: Option<&BaseImage>) -> Result<Option<UnpackedImage>> {
        let Some(base) = base.filter(|base| base.name == name) else {
            return Ok(None);
        };
        let identity = base.identity.clone();
        let listed_name = name.to_owned();
        let cache = self.open_cache(CacheLock::Shared).await?;
        // The cache comes back from the closure, because its lock must last until the entry is open.
        let (entry, _cache) = blocking(move || Ok((cache.find_by_identity(&identity, &listed_name)?, cache))).await?;
        tracing::debug!(image = ?name, is_cached = entry.is_some(), "looked for the saved layer's base image");
        entry.map(|entry| self.open_entry(&entry, name)).transpose()
    }

    /// Writes a local image as an archive that a Docker engine loads under `tag`.
    ///
    /// The image gets the label [`SOURCE_LABEL`], whose value is the image's listed name.
    pub async fn docker_archive(&self, image: &LocalImage, architecture: &str, tag: &str) -> Result<File> {
        let cache = self.open_cache(CacheLock::Shared).await?;
        let image = image.clone();
        let options = ArchiveOptions {
            architecture: architecture.to_owned(),
            tag: Some(tag.to_owned()),
            labels: [(SOURCE_LABEL, image.listed_name.clone())].into(),
        };
        let work_path = cache.archive_work_path(&image);
        let archive_lock = lock_beside(&work_path).await.map_err(image_error(&image.name))?;
        blocking(move || {
            let _locks = (cache, archive_lock);
            with_scratch_folder(&work_path, &ImageFormat::Folder, |scratch| {
                let content = local::read(&image.path, &scratch.join("members"), &options.architecture)?;
                docker_archive::write(&content, tempfile::tempfile_in(scratch)?, &options)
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

    /// Lists the unpacked and the committed images.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let cache = self.open_cache(CacheLock::Shared).await?;
        let backend = self.backend;
        let committed = CommittedImages::new(self.home.clone());
        blocking(move || {
            let mut images = cache.list(backend)?;
            committed.add_to_listing(backend, &mut images);
            Ok(images)
        })
        .await
    }

    /// Removes every download, and every image that is neither in use nor among `needed_identities`.
    pub async fn prune(&self, needed_identities: Vec<String>) -> Result<Vec<ImageInfo>> {
        let cache = self.open_cache(CacheLock::Exclusive).await?;
        let backend = self.backend;
        blocking(move || cache.prune(backend, &needed_identities)).await
    }

    /// Removes the unpacked copies of the image `name` that are neither in use nor among `needed_identities`.
    pub async fn remove_copies(&self, name: String, needed_identities: Vec<String>) -> Result<()> {
        let cache = self.open_cache(CacheLock::Exclusive).await?;
        let backend = self.backend;
        blocking(move || cache.remove_copies(backend, &needed_identities, &name)).await
    }

    pub(crate) async fn open_cache(&self, lock: CacheLock) -> Result<Cache> {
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
            layers: metadata.layer_folders(entry),
            name: name.to_owned(),
            info: metadata.info(self.backend),
            id: metadata.identity,
            config: metadata.config,
            has_whole_config: metadata.has_whole_config,
            highest_owner: metadata.highest_owner,
            _in_use_lock: in_use_lock,
        })
    }
}
