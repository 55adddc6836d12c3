//! Reads an image's whole configuration, and copies an image to a local name or to an archive.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use sandkit_core::driver::{InspectImageRequest, Reporter};
use sandkit_core::internal::{blocking, lock_beside, with_default_tag};
use sandkit_core::{ByteSize, Error, ErrorKind, ImageDetails, ImageInfo, Result};
use sandkit_support::LogFailure;

use crate::cache::{CacheLock, ImageFormat, with_scratch_folder};
use crate::committed::{CommittedImages, not_named_error};
use crate::config::Config;
use crate::docker_archive::{self, ArchiveOptions};
use crate::entry_metadata::EntryMetadata;
use crate::error::image_error;
use crate::local;
use crate::manifest::{Image, own_architecture};
use crate::pull::pull_from_any;
use crate::registry::RegistryClient;
use crate::source::{RegistryImage, Source};
use crate::store::{Store, UnpackedImage};

/// Asks the registry for an image's configuration, and downloads no layer.
pub async fn fetch_config(image: &RegistryImage) -> Result<Config> {
    let scratch = tempfile::tempdir().map_err(image_error(&image.name))?;
    let folder = scratch.path();
    pull_from_any(image, |source| async move {
        let (registry, manifest) = RegistryClient::resolve(&source).await?;
        Ok(registry.download_config(&manifest, folder, &|_| ()).await?.config)
    })
    .await
}

impl Store {
    /// Describes the image that has the local name `name`, if one does. Unpacks nothing.
    pub async fn inspect_committed(&self, name: &str) -> Result<Option<ImageDetails>> {
        let committed = CommittedImages::new(self.home.clone());
        let name = name.to_owned();
        blocking(move || {
            let Some(found) = committed.find(&name)? else {
                return Ok(None);
            };
            // A folder is read in place, so no scratch folder is made.
            let image = local::read(&found.path, Path::new(""), own_architecture()).map_err(image_error(&name))?;
            let identity = image.config.identity(&image.stated_layer_digests().unwrap_or_default());
            Ok(Some(ImageDetails::new(identity, image.config.into())))
        })
        .await
    }

    /// Answers `request` if a local name is enough for that. `None` if the backend must look for the image itself.
    pub async fn inspect_by_local_name(&self, request: &InspectImageRequest) -> Result<Option<ImageDetails>> {
        let found = self.inspect_committed(&request.image).await?;
        if found.is_none() && request.is_named_only {
            CommittedImages::check_name(&request.image)?;
            return Err(not_named_error(&request.image));
        }
        Ok(found)
    }

    /// The configuration of `image`. If the cache has only a part of it, the registry is asked, once.
    pub async fn whole_config(&self, image: &UnpackedImage) -> Result<Config> {
        if image.has_whole_config {
            return Ok(image.config.clone());
        }
        let Source::Remote(remote) = self.resolve(&image.name).await? else {
            let message = format!(
                "an earlier sandkit unpacked `{}`, and did not keep its entry point",
                image.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("start a new sandbox from the image"));
        };
        let entry = image.path.parent().unwrap_or(&image.path);
        let manifest_digest = entry.file_name().unwrap_or_default().to_string_lossy();
        let config = fetch_config(&remote.pinned_to(&manifest_digest)).await?;
        let completed = EntryMetadata::read(entry).map(|metadata| EntryMetadata {
            config: config.clone(),
            has_whole_config: true,
            ..metadata
        });
        completed
            .and_then(|metadata| metadata.replace(entry))
            .log_failure("keep an image's configuration");
        Ok(config)
    }

    /// Stores a copy of `source` under the local `name`.
    pub async fn tag(&self, source: Source, name: String, progress: &Reporter) -> Result<ImageInfo> {
        CommittedImages::check_name(&name)?;
        let committed = CommittedImages::new(self.home.clone());
        let backend = self.backend;
        self.with_layers(source, progress, move |image| {
            let size = committed.add_copy(&name, image).map_err(image_error(&name))?;
            Ok(ImageInfo::new(backend, name, ByteSize::bytes(size)))
        })
        .await
    }

    /// Writes `source` to `file`, as an archive that Docker loads under `name`, if that is a repository with any tag.
    pub async fn save(&self, source: Source, name: &str, file: PathBuf, progress: &Reporter) -> Result<()> {
        if file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            let message = format!(
                "cannot save an image to {}, which is not a regular file",
                file.display()
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let options = ArchiveOptions {
            architecture: own_architecture().to_owned(),
            tag: CommittedImages::check_name(name)
                .is_ok()
                .then(|| with_default_tag(name)),
            labels: BTreeMap::new(),
        };
        let step = format!("saving {name}");
        let reporter = progress.clone();
        self.with_layers(source, progress, move |image| {
            reporter.report(&step, 0, None);
            write_whole(image, &file, &options)
                .map_err(|cause| Error::io(format_args!("cannot save the image to {}", file.display()), cause))
        })
        .await
    }

    /// Runs the blocking `work` on the layers of `source`, as they were before any unpacking.
    async fn with_layers<T: Send + 'static>(
        &self,
        source: Source,
        progress: &Reporter,
        work: impl FnOnce(&Image) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cache = self.open_cache(CacheLock::Shared).await?;
        match source {
            Source::Remote(remote) => {
                let image = cache.ensure_downloaded(&remote, progress).await?;
                blocking(move || {
                    let _lock = cache;
                    work(&image)
                })
                .await
            }
            Source::Local(found) => {
                let work_path = cache.archive_work_path(&found);
                let scratch_lock = lock_beside(&work_path).await.map_err(image_error(&found.name))?;
                blocking(move || {
                    let _locks = (cache, scratch_lock);
                    let read_and_work = |scratch: &Path| {
                        local::read(&found.path, &scratch.join("members"), own_architecture()).map(|image| work(&image))
                    };
                    with_scratch_folder(&work_path, &ImageFormat::Folder, read_and_work)
                        .map_err(image_error(&found.name))?
                })
                .await
            }
        }
    }
}

/// Replaces `file` only once the archive is complete.
fn write_whole(image: &Image, file: &Path, options: &ArchiveOptions) -> io::Result<()> {
    let file = std::path::absolute(file)?;
    let partial = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    docker_archive::write(image, partial.reopen()?, options)?.sync_all()?;
    partial.persist(file)?;
    Ok(())
}
