//! The image cache on disk. An entry is made once, however many processes ask for it, and appears atomically.
//!
//! ```text
//! images-v1/lock          locked shared to add or read, and exclusively to prune
//!           blobs/HEX     verified downloads, and in `KEY.list` the names of one image's
//!           tags/HEX      the key of the entry to which a reference last resolved
//!           roots/KEY/    an entry: `files` and `image.json`; a shared lock on `files` means "in use"
//!           owned/KEY/    an entry whose files keep the owners that the image gives them
//!           mapped-MAP/KEY/  the same, with the subordinate ids of one id map
//!           disks/KEY/    an entry whose `files` is an ext4 disk, with the image in its `/files`
//!           stacks-FORMAT/KEY/    an entry whose `image.json` names its layers, and whose `files` has only its volumes
//!           layers-FORMAT/CHAIN/  a layer's `files` and `summary.json`, shared by every stack with the same layers up to there
//!           trash-FORMAT/NAME/    an entry or a layer that is being deleted
//! ```
//!
//! An entry's key is the digest of its manifest, or a local image's fingerprint. An image that has layers becomes a
//! stack. A plain root file system, and every image that release 0.1.0 unpacked, is one folder.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandkit_core::driver::Reporter;
use sandkit_core::internal::{Home, blocking, lock_beside};
use sandkit_core::{ImageInfo, Result};
use sandkit_support::LogFailure;

use crate::digest::Digest;
use crate::disk::DiskTools;
use crate::entry_builder::EntryBuilder;
use crate::entry_metadata::{EntryMetadata, METADATA};
use crate::error::{cache_error, image_error};
use crate::local;
use crate::manifest::{Image, own_architecture};
use crate::namespace_runner::NamespaceRunner;
use crate::pull::pull_from_any;
use crate::registry::{PlatformManifest, RegistryClient};
use crate::source::{LocalImage, RegistryImage};
use crate::unpack::remove_tree;

const BLOBS: &str = "blobs";
const TAGS: &str = "tags";
const FOLDER_ENTRIES: &str = "roots";
const OWNED_ENTRIES: &str = "owned";
const DISK_ENTRIES: &str = "disks";
const MAPPED_ENTRIES_PREFIX: &str = "mapped-";
const STACKS_PREFIX: &str = "stacks-";
const LAYERS_PREFIX: &str = "layers-";
const TRASH_PREFIX: &str = "trash-";
pub(crate) const FILES: &str = "files";
/// The extension of anything that is still being written or removed.
const PARTIAL: &str = "partial";

/// Whether a cached tag may be used without asking the registry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// Use the cached image, if there is one.
    Cached,
    /// Ask the registry what the tag means now.
    Latest,
}

/// The form in which a runtime needs an image.
#[derive(Debug, Clone)]
pub enum ImageFormat {
    /// A folder whose files all belong to the current user.
    Folder,
    /// A folder whose files keep the image's owners. Making one needs root.
    FolderWithOwners,
    /// A folder whose files keep the image's owners, as an ordinary user's subordinate ids.
    FolderWithMappedOwners(NamespaceRunner),
    /// An ext4 disk whose files keep the image's owners.
    Disk(DiskTools),
}

impl ImageFormat {
    /// The name of the cache's folder for entries of this format.
    fn folder_name(&self) -> String {
        match self {
            Self::Folder => FOLDER_ENTRIES.into(),
            Self::FolderWithOwners => OWNED_ENTRIES.into(),
            Self::FolderWithMappedOwners(runner) => format!("{MAPPED_ENTRIES_PREFIX}{}", runner.key()),
            Self::Disk(_) => DISK_ENTRIES.into(),
        }
    }

    /// Whether a backend that uses this format also lists and prunes the entries in the folder `name`.
    ///
    /// A backend that keeps owners falls back to plain folders, and has one folder for each id map that it has used.
    fn covers(&self, name: &str) -> bool {
        match self {
            Self::Folder | Self::Disk(_) => name == self.folder_name(),
            Self::FolderWithOwners => name == OWNED_ENTRIES || name == FOLDER_ENTRIES,
            Self::FolderWithMappedOwners(_) => name.starts_with(MAPPED_ENTRIES_PREFIX) || name == FOLDER_ENTRIES,
        }
    }

    /// Removes whatever is at `path`, which may hold files of this format.
    pub(crate) fn remove_tree(&self, path: &Path) -> io::Result<()> {
        match self {
            Self::FolderWithMappedOwners(runner) if path.is_dir() => runner.remove(path),
            _ => remove_tree(path),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum CacheLock {
    /// To read or add entries. Keeps a prune from running.
    Shared,
    /// To prune.
    Exclusive,
}

/// The cache's folder, locked for as long as this value lives.
pub(crate) struct Cache {
    folder: PathBuf,
    format: ImageFormat,
    lock: File,
}

impl Cache {
    /// Blocks until it has the lock.
    pub(crate) fn open(home: &Home, format: ImageFormat, lock: CacheLock) -> Result<Self> {
        let folder = home.cache_folder("images-v1")?;
        let lock = create_and_lock(&folder, &format, lock).map_err(cache_error(&folder))?;
        Ok(Self { folder, format, lock })
    }

    /// Returns the entry for a registry's image, after pulling the image if need be.
    pub(crate) async fn ensure_pulled(
        &self,
        image: &RegistryImage,
        freshness: Freshness,
        progress: &Reporter,
    ) -> Result<PathBuf> {
        let tag_file = self.tag_file(image);
        let cached_entry = || match freshness {
            Freshness::Cached => self.find_by_reference(image),
            Freshness::Latest => None,
        };
        if let Some(entry) = cached_entry() {
            tracing::debug!(image = ?image.name, "the image is in the cache");
            return Ok(entry);
        }
        let _tag_lock = lock_beside(&tag_file).await.map_err(image_error(&image.name))?;
        if let Some(entry) = cached_entry() {
            tracing::debug!(image = ?image.name, "another spawn has pulled the image");
            return Ok(entry);
        }
        if freshness == Freshness::Cached
            && let Some((key, content)) = self.find_downloaded(&tag_file)
        {
            tracing::debug!(image = ?image.name, "the image was pulled in another format, whose downloads are used");
            return self
                .ensure_unpacked(&key, &image.name, None, progress, |_| Ok(content))
                .await;
        }
        let entry = pull_from_any(image, |source| self.pull(source, progress)).await?;
        write_tag(&tag_file, &entry).map_err(image_error(&image.name))?;
        Ok(entry)
    }

    fn tag_file(&self, image: &RegistryImage) -> PathBuf {
        self.folder.join(TAGS).join(Digest::of(image.reference.whole()).hex())
    }

    /// The entry to which the image's reference last resolved, if the cache has it.
    pub(crate) fn find_by_reference(&self, image: &RegistryImage) -> Option<PathBuf> {
        let tag_file = self.tag_file(image);
        self.entry_folders()
            .iter()
            .find_map(|folder| entry_of_tag(folder, &tag_file))
    }

    /// The file that names an image's downloads, one on a line: the configuration, and then the layers.
    fn blob_list(&self, key: &str) -> PathBuf {
        self.folder.join(BLOBS).join(key).with_extension("list")
    }

    /// The key and the content of the image to which a tag last resolved, if its downloads have not been pruned.
    fn find_downloaded(&self, tag_file: &Path) -> Option<(String, Image)> {
        let key = fs::read_to_string(tag_file).ok()?;
        let names = fs::read_to_string(self.blob_list(&key)).ok()?;
        let mut blobs = names.lines().map(|name| self.folder.join(BLOBS).join(name));
        let config_json = fs::read(blobs.next()?).ok()?;
        let image = Image::new(&config_json, blobs.collect(), own_architecture()).ok()?;
        Some((key, image))
    }

    async fn pull(&self, image: RegistryImage, progress: &Reporter) -> Result<PathBuf> {
        let (registry, manifest) = RegistryClient::resolve(&image).await?;
        if let Some(entry) = find_entry(&self.entry_folders(), manifest.digest.hex()) {
            tracing::debug!(image = ?image.name, "the cached image is up to date");
            return Ok(entry);
        }
        let content = self.download(&registry, &manifest, progress).await?;
        self.ensure_unpacked(manifest.digest.hex(), &image.name, None, progress, |_| Ok(content))
            .await
    }

    async fn download(
        &self,
        registry: &RegistryClient<'_>,
        manifest: &PlatformManifest,
        progress: &Reporter,
    ) -> Result<Image> {
        let content = registry.download(manifest, &self.folder.join(BLOBS), progress).await?;
        let blobs = std::iter::once(&manifest.config).chain(&manifest.layers);
        let names: String = blobs.map(|blob| format!("{}\n", blob.digest.hex())).collect();
        fs::write(self.blob_list(manifest.digest.hex()), names).map_err(cache_error(&self.folder))?;
        Ok(content)
    }

    /// The layers of the image that a spawn from this reference would get, as they were downloaded.
    pub(crate) async fn ensure_downloaded(&self, image: &RegistryImage, progress: &Reporter) -> Result<Image> {
        let tag_file = self.tag_file(image);
        if let Some((_, content)) = self.find_downloaded(&tag_file) {
            return Ok(content);
        }
        let image = fs::read_to_string(tag_file).map_or_else(|_| image.clone(), |key| image.pinned_to(&key));
        pull_from_any(&image, |source| async move {
            let (registry, manifest) = RegistryClient::resolve(&source).await?;
            self.download(&registry, &manifest, progress).await
        })
        .await
    }

    /// Returns the entry for a local image, after unpacking the image if need be.
    pub(crate) async fn ensure_local(&self, image: &LocalImage, progress: &Reporter) -> Result<PathBuf> {
        let path = image.path.clone();
        let read_image = move |scratch: &Path| local::read(&path, scratch, own_architecture());
        self.ensure_unpacked(&image.fingerprint, &image.name, Some(image), progress, read_image)
            .await
    }

    /// Makes the entry `key` unless it exists. `read_image` is given a path at which it may make a scratch folder.
    async fn ensure_unpacked(
        &self,
        key: &str,
        name: &str,
        local: Option<&LocalImage>,
        progress: &Reporter,
        read_image: impl FnOnce(&Path) -> io::Result<Image> + Send + 'static,
    ) -> Result<PathBuf> {
        let entry_folders = self.entry_folders();
        if let Some(entry) = find_entry(&entry_folders, key) {
            tracing::debug!(image = ?name, "the image is in the cache");
            return Ok(entry);
        }
        let format_name = self.format.folder_name();
        let builder = EntryBuilder {
            name: name.to_owned(),
            listed_name: local.map_or(name, |local| &local.listed_name).to_owned(),
            is_of_named_image: local.is_some_and(|local| !local.listed_name.starts_with('/')),
            format: self.format.clone(),
            progress: progress.clone(),
            cache: self.folder.clone(),
            flat_entry: Path::new(&format_name).join(key),
            stack_entry: Path::new(&format!("{STACKS_PREFIX}{format_name}")).join(key),
            shared_layers: format!("{LAYERS_PREFIX}{format_name}").into(),
        };
        let work_path = self.folder.join(&builder.flat_entry);
        let entry_lock = lock_beside(&work_path).await.map_err(image_error(name))?;
        let cache_lock = self.lock.try_clone().map_err(image_error(name))?;
        let key = key.to_owned();
        blocking(move || {
            // This work goes on if the caller is cancelled, so it must hold both locks itself.
            let _locks = (entry_lock, cache_lock);
            if let Some(entry) = find_entry(&entry_folders, &key) {
                return Ok(entry);
            }
            let build = |scratch: &Path| builder.build(read_image(&scratch.join("members"))?, scratch);
            with_scratch_folder(&work_path, &builder.format, build).map_err(image_error(&builder.name))
        })
        .await
    }

    /// The path beside which a Docker archive of `image` is locked and built. A prune removes what is left there.
    pub(crate) fn archive_work_path(&self, image: &LocalImage) -> PathBuf {
        self.folder
            .join(FOLDER_ENTRIES)
            .join(format!("{}-archive", image.fingerprint))
    }

    /// Images with one identity may differ in their entry point, so the newest entry that has `name` is preferred.
    pub(crate) fn find_by_identity(&self, identity: &str, name: &str) -> Result<Option<PathBuf>> {
        let rank_if_match = |entry: PathBuf| {
            let metadata = EntryMetadata::read(&entry)
                .ok()
                .filter(|metadata| metadata.identity == identity)?;
            let made_at = entry.metadata().and_then(|folder| folder.modified()).ok();
            Some((metadata.name == name, made_at, entry))
        };
        let list = |folder: &PathBuf| list_folder(folder).map_err(cache_error(&self.folder));
        let entries = self.entry_folders().iter().map(list).collect::<Result<Vec<_>>>()?;
        let best = entries.into_iter().flatten().filter_map(rank_if_match).max();
        Ok(best.map(|(.., entry)| entry))
    }

    pub(crate) fn list(&self, backend: &str) -> Result<Vec<ImageInfo>> {
        let entries = self.entries()?;
        let readable = entries.iter().filter_map(|entry| EntryMetadata::read(entry).ok());
        let readable = readable.filter(|metadata| !metadata.is_of_named_image);
        let mut identities = HashSet::new();
        let distinct =
            readable.filter(|metadata| identities.insert((metadata.name.clone(), metadata.identity.clone())));
        Ok(distinct.map(|metadata| metadata.info(backend)).collect())
    }

    /// Needs [`CacheLock::Exclusive`]. Returns the images that were removed.
    pub(crate) fn prune(&self, backend: &str, needed_identities: &[String]) -> Result<Vec<ImageInfo>> {
        let removed = self.remove_entries(backend, needed_identities, None, |entry| {
            remove_entry(entry, &self.format)
        })?;
        for leftover in self.list_covered(&[TRASH_PREFIX])? {
            self.format.remove_tree(&leftover).map_err(cache_error(&self.folder))?;
        }
        self.remove_stale_tags_and_all_blobs()
            .map_err(cache_error(&self.folder))?;
        Ok(removed)
    }

    /// Like [`prune`](Self::prune), for the entries of the image `name`. Deleting files is slow, so that happens after
    /// the exclusive lock has been given up, while sandboxes can start again.
    pub(crate) fn remove_copies(self, backend: &str, needed_identities: &[String], name: &str) -> Result<()> {
        let trash = self.folder.join(format!("{TRASH_PREFIX}{}", self.format.folder_name()));
        let trash = fs::create_dir_all(&trash).and_then(|()| tempfile::tempdir_in(&trash));
        let trash = trash.map_err(cache_error(&self.folder))?.keep();
        let mut count = 0;
        self.remove_entries(backend, needed_identities, Some(name), |entry| {
            count += 1;
            fs::rename(entry, trash.join(count.to_string()))
        })?;
        let removed = self.lock.lock_shared().and_then(|()| self.format.remove_tree(&trash));
        removed.map_err(cache_error(&self.folder))
    }

    /// Calls `remove` with each entry and layer that nothing needs. With `only_name`, leaves the images of other names.
    fn remove_entries(
        &self,
        backend: &str,
        needed_identities: &[String],
        only_name: Option<&str>,
        mut remove: impl FnMut(&Path) -> io::Result<()>,
    ) -> Result<Vec<ImageInfo>> {
        let mut removed = Vec::new();
        for entry in self.entries()? {
            let metadata = EntryMetadata::read(&entry).ok();
            if only_name.is_some() && metadata.as_ref().map(|metadata| &*metadata.name) != only_name {
                continue;
            }
            let is_needed = metadata
                .as_ref()
                .is_some_and(|metadata| needed_identities.contains(&metadata.identity));
            if is_needed || is_in_use(&entry) {
                continue;
            }
            remove(&entry).map_err(cache_error(&self.folder))?;
            removed.extend(metadata.map(|metadata| metadata.info(backend)));
        }
        self.remove_unused_layers(remove)?;
        Ok(removed)
    }

    fn remove_unused_layers(&self, mut remove: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
        let layers_of = |entry: &PathBuf| Some(EntryMetadata::read(entry).ok()?.layer_folders(entry));
        let used: HashSet<_> = self.entries()?.iter().filter_map(layers_of).flatten().collect();
        for layer in self.list_covered(&[LAYERS_PREFIX])? {
            if !used.contains(&layer.join(FILES)) {
                remove(&layer).map_err(cache_error(&self.folder))?;
            }
        }
        Ok(())
    }

    fn remove_stale_tags_and_all_blobs(&self) -> io::Result<()> {
        let subfolders = list_folder(&self.folder)?;
        for tag_file in list_folder(&self.folder.join(TAGS))? {
            if !subfolders
                .iter()
                .any(|folder| entry_of_tag(folder, &tag_file).is_some())
            {
                fs::remove_file(&tag_file)?;
            }
        }
        list_folder(&self.folder.join(BLOBS))?
            .into_iter()
            .try_for_each(fs::remove_file)
    }

    /// The folders of the entries in this cache's format.
    fn entry_folders(&self) -> [PathBuf; 2] {
        ["", STACKS_PREFIX].map(|prefix| self.folder.join(format!("{prefix}{}", self.format.folder_name())))
    }

    /// Everything in the folders that this cache's format [covers](ImageFormat::covers), including lock files and
    /// partial entries.
    fn entries(&self) -> Result<Vec<PathBuf>> {
        self.list_covered(&["", STACKS_PREFIX])
    }

    fn list_covered(&self, prefixes: &[&str]) -> Result<Vec<PathBuf>> {
        let list = || {
            let mut entries = Vec::new();
            for folder in list_folder(&self.folder)? {
                let name = folder.file_name().unwrap_or_default().to_string_lossy();
                let mut format_names = prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix));
                if format_names.any(|name| self.format.covers(name)) {
                    entries.extend(list_folder(&folder)?);
                }
            }
            Ok(entries)
        };
        list().map_err(cache_error(&self.folder))
    }
}

fn create_and_lock(folder: &Path, format: &ImageFormat, lock: CacheLock) -> io::Result<File> {
    let [entries, stacks, layers] =
        ["", STACKS_PREFIX, LAYERS_PREFIX].map(|prefix| format!("{prefix}{}", format.folder_name()));
    for subfolder in [BLOBS, TAGS, FOLDER_ENTRIES, &entries, &stacks, &layers] {
        fs::create_dir_all(folder.join(subfolder))?;
    }
    let file = File::options().append(true).create(true).open(folder.join("lock"))?;
    match lock {
        CacheLock::Shared => file.lock_shared()?,
        CacheLock::Exclusive => file.lock()?,
    }
    Ok(file)
}

fn list_folder(folder: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}

fn find_entry(entry_folders: &[PathBuf], key: &str) -> Option<PathBuf> {
    entry_folders
        .iter()
        .map(|folder| folder.join(key))
        .find(|entry| entry.exists())
}

/// The entry that a tag's file names, if `entries_folder` has that entry.
fn entry_of_tag(entries_folder: &Path, tag_file: &Path) -> Option<PathBuf> {
    let key = fs::read_to_string(tag_file).ok()?;
    Some(entries_folder.join(key)).filter(|entry| entry.join(METADATA).exists())
}

fn write_tag(tag_file: &Path, entry: &Path) -> io::Result<()> {
    let partial = tag_file.with_extension(PARTIAL);
    fs::write(&partial, entry.file_name().unwrap_or_default().as_encoded_bytes())?;
    fs::rename(&partial, tag_file)
}

fn is_in_use(entry: &Path) -> bool {
    File::open(entry.join(FILES)).is_ok_and(|files| files.try_lock().is_err())
}

/// Renames a folder before removing it, so that an interrupted removal leaves no half image under the entry's name.
fn remove_entry(entry: &Path, format: &ImageFormat) -> io::Result<()> {
    let partial = entry.with_extension(PARTIAL);
    if entry.is_dir() && entry != partial {
        format.remove_tree(&partial)?;
        fs::rename(entry, &partial)?;
    }
    format.remove_tree(&partial)?;
    remove_tree(entry)
}

/// Gives `work` an empty folder beside `path`, and removes that folder whether or not the work succeeds.
pub(crate) fn with_scratch_folder<T>(
    path: &Path,
    format: &ImageFormat,
    work: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let scratch = path.with_extension(PARTIAL);
    format.remove_tree(&scratch)?;
    let result = fs::create_dir(&scratch).and_then(|()| work(&scratch));
    let removal = format.remove_tree(&scratch);
    if result.is_ok() {
        removal?;
    } else {
        removal.log_failure("remove an image's scratch folder");
    }
    result
}
