//! The cache of images. Each is made once however many processes ask, and is there whole or not at all.
//!
//! ```text
//! images-v1/lock          shared by whoever adds, exclusive to prune
//!           blobs/HEX     verified downloads
//!           tags/HEX      the key of the root that a reference last meant
//!           roots/KEY/    `files`, and `image.json`; a shared lock on `files` means "in use"
//!           owned/KEY/    the same, where files keep the owners that the image gives them
//!           disks/KEY/    the same, where `files` is an ext4 disk that has them in `/files`
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::driver::{Layer, Reporter};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{ByteSize, Error, ImageInfo, Result};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::failure::unusable;
use crate::manifest::{Image, own_architecture};
use crate::registry::{Pull, with_retries};
use crate::unpack::{Unpacked, remove_tree, unpack};
use crate::{Config, DiskTools, Local, Remote, Source, disk, layout, require_base};

const ROOTS: [&str; 3] = ["roots", "owned", "disks"];
const FILES: &str = "files";
const DESCRIPTION: &str = "image.json";

/// Whether a tag that is cached will do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// It will.
    Cached,
    /// Ask the registry.
    Latest,
}

/// How a runtime takes an image.
#[derive(Debug, Clone)]
pub enum Form {
    /// As a folder whose files are all this user's.
    Folder,
    /// As a folder whose files have their own owners, which needs root.
    FolderWithOwners,
    /// As a disk, whose files have their own owners.
    Disk(DiskTools),
}

/// An unpacked image. It is not pruned while this lives.
#[derive(Debug)]
pub struct Root {
    /// Its folder or disk, which must not be changed.
    pub path: PathBuf,
    /// The reference that was asked for, or its absolute path.
    pub name: String,
    /// Its [identity](Config::identity).
    pub id: String,
    /// How it runs.
    pub config: Config,
    /// Its name and size.
    pub info: ImageInfo,
    _in_use: File,
}

#[derive(Serialize, Deserialize)]
struct Description {
    name: String,
    id: String,
    size: u64,
    config: Config,
}

impl Description {
    fn read(entry: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(entry.join(DESCRIPTION))?)?)
    }

    fn info(&self, backend: &str) -> ImageInfo {
        ImageInfo::new(backend, &self.name, ByteSize::bytes(self.size))
    }
}

/// The cache in one home.
#[derive(Debug, Clone)]
pub struct Store {
    home: Home,
    backend: &'static str,
    form: Form,
}

/// The store's folder, with a lock that keeps a prune away.
struct Opened {
    folder: PathBuf,
    form: Form,
    _lock: File,
}

impl Store {
    /// The cache in `home`, for the use of `backend`. Nothing is made yet.
    pub fn new(home: Home, backend: &'static str) -> Self {
        Self {
            home,
            backend,
            form: Form::Folder,
        }
    }

    /// Keeps images in `form`, and not as plain folders.
    #[must_use]
    pub fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    async fn open(&self, lock: fn(&File) -> io::Result<()>) -> Result<Opened> {
        let (home, form) = (self.home.clone(), self.form.clone());
        blocking(move || {
            let folder = home.cache_folder("images-v1")?;
            let prepare = || {
                ["blobs", "tags"]
                    .iter()
                    .chain(&ROOTS)
                    .try_for_each(|part| fs::create_dir_all(folder.join(part)))?;
                let file = File::options().append(true).create(true).open(folder.join("lock"))?;
                lock(&file).map(|()| file)
            };
            Ok(Opened {
                _lock: prepare().map_err(failed_in(&folder))?,
                folder,
                form,
            })
        })
        .await
    }

    /// The image `name`, pulled and unpacked if need be.
    pub async fn root(&self, name: &str, freshness: Freshness, progress: &Reporter) -> Result<Root> {
        let (source, store) = (Source::parse(name).await?, self.open(File::lock_shared).await?);
        match source {
            Source::Remote(remote) => self.hold(&store.pulled(&remote, freshness, progress).await?, name),
            Source::Local(Local { path, key, .. }) => {
                let shown = path.display().to_string();
                let read = move |scratch: &Path| layout::read(&path, scratch, own_architecture());
                self.hold(
                    &store.unpack_once(name, shown.clone(), &key, progress, read).await?,
                    &shown,
                )
            }
        }
    }

    /// The image `name` for a sandbox. Under a layer that names it, that is the image which the
    /// name meant then, if the cache still has it.
    pub async fn base(&self, name: &str, layer: Option<&Layer>, progress: &Reporter) -> Result<Root> {
        if let Some(id) = layer
            .filter(|layer| layer.image == name)
            .map(|layer| layer.image_id.clone())
        {
            let store = self.open(File::lock_shared).await?;
            let is_it = move |entry: &PathBuf| Description::read(entry).is_ok_and(|found| found.id == id);
            if let (Some(entry), _store) =
                blocking(move || Ok((store.own_entries()?.into_iter().find(is_it), store))).await?
            {
                return self.hold(&entry, name);
            }
        }
        let root = self.root(name, Freshness::Cached, progress).await?;
        require_base(layer, name, &root.id).map(|()| root)
    }

    fn hold(&self, entry: &Path, name: &str) -> Result<Root> {
        let open = || {
            let (description, path) = (Description::read(entry)?, entry.join(FILES));
            let in_use = File::open(&path)?;
            in_use.lock_shared()?;
            let info = description.info(self.backend);
            Ok(Root {
                path,
                name: name.to_owned(),
                id: description.id,
                info,
                config: description.config,
                _in_use: in_use,
            })
        };
        open().map_err(unusable(name))
    }

    /// A local image as an archive for a Docker engine to load under `tag`, with one label.
    pub async fn docker_archive(
        &self,
        local: &Local,
        architecture: &str,
        tag: &str,
        label: &'static str,
    ) -> Result<File> {
        let store = self.open(File::lock_shared).await?;
        let (local, architecture, tag) = (local.clone(), architecture.to_owned(), tag.to_owned());
        let scratch = store.folder.join("roots").join(format!("{}-archive", local.key));
        let turn = lock_beside(&scratch).await.map_err(unusable(&local.name))?;
        blocking(move || {
            let _held = (store, turn);
            let saved = in_scratch(&scratch.with_extension("partial"), |scratch| {
                let image = layout::read(&local.path, &scratch.join("members"), &architecture)?;
                crate::save::save(
                    &image,
                    &scratch.join("archive"),
                    &architecture,
                    &tag,
                    (label, &local.path.to_string_lossy()),
                )
            });
            saved.map_err(unusable(&local.name))
        })
        .await
    }

    /// Waits until no other process on this machine is doing `task`, and holds that turn until dropped.
    pub async fn turn(&self, task: &str) -> Result<File> {
        let home = self.home.clone();
        let folder = blocking(move || home.cache_folder("turns")).await?;
        lock_beside(&folder.join(Digest::of(task).hex()))
            .await
            .map_err(failed_in(&folder))
    }

    /// The unpacked images.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let (store, backend) = (self.open(File::lock_shared).await?, self.backend);
        blocking(move || {
            let entries = store.own_entries()?;
            Ok(entries
                .iter()
                .filter_map(|entry| Some(Description::read(entry).ok()?.info(backend)))
                .collect())
        })
        .await
    }

    /// Removes every download, and every image that is not in use and whose identity is not `needed`.
    pub async fn prune(&self, needed: Vec<String>) -> Result<Vec<ImageInfo>> {
        let (store, backend) = (self.open(File::lock).await?, self.backend);
        blocking(move || store.prune(backend, &needed).map_err(failed_in(&store.folder))).await
    }
}

impl Opened {
    fn entries(&self, part: &str) -> io::Result<Vec<PathBuf>> {
        self.folder
            .join(part)
            .read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect()
    }

    fn roots(&self) -> &'static str {
        match self.form {
            Form::Folder => ROOTS[0],
            Form::FolderWithOwners => ROOTS[1],
            Form::Disk(_) => ROOTS[2],
        }
    }

    fn own_entries(&self) -> Result<Vec<PathBuf>> {
        self.entries(self.roots()).map_err(failed_in(&self.folder))
    }

    fn root_of_tag(&self, roots: &str, tag: &Path) -> Option<PathBuf> {
        Some(self.folder.join(roots).join(fs::read_to_string(tag).ok()?))
            .filter(|entry| entry.join(DESCRIPTION).exists())
    }

    async fn pulled(&self, remote: &Remote, freshness: Freshness, progress: &Reporter) -> Result<PathBuf> {
        let tag = self
            .folder
            .join("tags")
            .join(Digest::of(remote.reference.whole()).hex());
        let cached = || {
            self.root_of_tag(self.roots(), &tag)
                .filter(|_| freshness == Freshness::Cached)
        };
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let _turn = lock_beside(&tag).await.map_err(unusable(&remote.name))?;
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let attempt = || async {
            let (pull, resolved) = Pull::resolve(remote).await?;
            let entry = self.folder.join(self.roots()).join(resolved.digest.hex());
            if entry.exists() {
                return Ok(entry);
            }
            let image = pull.download(&resolved, &self.folder.join("blobs"), progress).await?;
            self.unpack_once(
                &remote.name,
                remote.name.clone(),
                resolved.digest.hex(),
                progress,
                |_| Ok(image),
            )
            .await
        };
        let entry = with_retries(attempt).await?;
        let noted = tag.with_extension("partial");
        let key = entry.file_name().unwrap_or_default().as_encoded_bytes();
        fs::write(&noted, key)
            .and_then(|()| fs::rename(&noted, &tag))
            .map_err(unusable(&remote.name))?;
        Ok(entry)
    }

    /// `read` may use the scratch folder that it is given. `shown` is the name to list.
    async fn unpack_once(
        &self,
        name: &str,
        shown: String,
        key: &str,
        progress: &Reporter,
        read: impl FnOnce(&Path) -> io::Result<Image> + Send + 'static,
    ) -> Result<PathBuf> {
        let entry = self.folder.join(self.roots()).join(key);
        if entry.exists() {
            return Ok(entry);
        }
        // The work goes on if the caller leaves, so it holds both locks itself.
        let locks = (
            lock_beside(&entry).await.map_err(unusable(name))?,
            self._lock.try_clone().map_err(unusable(name))?,
        );
        let (name, progress, form) = (name.to_owned(), progress.clone(), self.form.clone());
        blocking(move || {
            let _held = locks;
            let make = |scratch: &Path| {
                let (image, made, step) = (
                    read(&scratch.join("members"))?,
                    scratch.join("entry"),
                    format!("unpacking {name}"),
                );
                let tree = if let Form::Disk(_) = form {
                    scratch.join("tree")
                } else {
                    made.clone()
                };
                let keep_owners = matches!(form, Form::FolderWithOwners);
                let Unpacked {
                    size,
                    layer_digests,
                    owners,
                } = unpack(&image.layers, &tree.join(FILES), keep_owners, |done| {
                    progress.report(&step, done, None)
                })?;
                if let Form::Disk(tools) = &form {
                    progress.report(format_args!("making a disk of {name}"), 0, None);
                    disk::require_mount_points(&tree.join(FILES))?;
                    fs::create_dir(&made)?;
                    disk::write(tools, &tree, &owners, &made.join(FILES))?;
                }
                fs::write(
                    made.join(DESCRIPTION),
                    serde_json::to_vec(&Description {
                        name: shown,
                        id: image.config.identity(&layer_digests),
                        size,
                        config: image.config,
                    })?,
                )?;
                fs::rename(made, &entry)
            };
            if !entry.exists() {
                in_scratch(&entry.with_extension("partial"), make).map_err(unusable(&name))?;
            }
            Ok(entry)
        })
        .await
    }

    fn prune(&self, backend: &str, needed: &[String]) -> io::Result<Vec<ImageInfo>> {
        let mut removed = Vec::new();
        for entry in self.entries(self.roots())? {
            let is_needed = Description::read(&entry).is_ok_and(|found| needed.contains(&found.id));
            if is_needed || File::open(entry.join(FILES)).is_ok_and(|files| files.try_lock().is_err()) {
                continue;
            }
            removed.extend(Description::read(&entry).map(|description| description.info(backend)));
            // Renamed first, so that a removal that is interrupted leaves no half image.
            let doomed = entry.with_extension("partial");
            if entry.is_dir() && entry != doomed {
                remove_tree(&doomed)?;
                fs::rename(&entry, &doomed)?;
            }
            remove_tree(&doomed).and_then(|()| remove_tree(&entry))?;
        }
        let stale_tags = self
            .entries("tags")?
            .into_iter()
            .filter(|tag| ROOTS.iter().all(|roots| self.root_of_tag(roots, tag).is_none()));
        stale_tags.chain(self.entries("blobs")?).try_for_each(fs::remove_file)?;
        Ok(removed)
    }
}

/// Gives `work` an empty folder, and removes that whatever happens.
fn in_scratch<T>(scratch: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    remove_tree(scratch)?;
    let done = fs::create_dir(scratch).and_then(|()| work(scratch));
    let removed = remove_tree(scratch);
    done.and_then(|value| removed.map(|()| value))
}

/// Polls, so that hundreds of waiting spawns do not use up the threads that the holder needs.
pub(crate) async fn lock_beside(path: &Path) -> io::Result<File> {
    let file = File::create(path.with_extension("lock"))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(fs::TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(fs::TryLockError::Error(cause)) => return Err(cause),
        }
    }
}

fn failed_in(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::io(
            format_args!("cannot use the image cache in {}", folder.display()),
            cause,
        )
    }
}
