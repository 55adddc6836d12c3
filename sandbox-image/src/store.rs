//! The cache of images. Each is made once however many processes ask, and is there whole or not at all.
//!
//! ```text
//! images-v1/lock          shared by whoever adds, exclusive to prune
//!           blobs/HEX     verified downloads
//!           tags/HEX      the key of the root that a reference last meant
//!           roots/KEY/    `files`, and `image.json`; a shared lock on `files` means "in use"
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::driver::{Home, Reporter, blocking};
use sandkit_core::{ByteSize, Error, ImageInfo, Result};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::failure::unusable;
use crate::manifest::{Image, own_architecture};
use crate::registry::{Pull, with_retries};
use crate::unpack::{remove_tree, unpack};
use crate::{Config, Local, Remote, Source, layout};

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

/// An unpacked image, with every file owned by this user. It is not pruned while this lives.
#[derive(Debug)]
pub struct Root {
    /// Its folder, which must not be changed.
    pub path: PathBuf,
    /// How it runs.
    pub config: Config,
    /// Its name and size.
    pub info: ImageInfo,
    _in_use: File,
}

#[derive(Serialize, Deserialize)]
struct Description {
    name: String,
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
}

/// The store's folder, with a lock that keeps a prune away.
struct Opened {
    folder: PathBuf,
    _lock: File,
}

impl Store {
    /// The cache in `home`, for the use of `backend`. Nothing is made yet.
    pub fn new(home: Home, backend: &'static str) -> Self {
        Self { home, backend }
    }

    async fn open(&self, lock: fn(&File) -> io::Result<()>) -> Result<Opened> {
        let home = self.home.clone();
        blocking(move || {
            let folder = home.cache_folder("images-v1")?;
            let prepare = || {
                ["blobs", "tags", "roots"].iter().try_for_each(|part| fs::create_dir_all(folder.join(part)))?;
                let file = File::options().append(true).create(true).open(folder.join("lock"))?;
                lock(&file).map(|()| file)
            };
            Ok(Opened { _lock: prepare().map_err(failed_in(&folder))?, folder })
        })
        .await
    }

    /// The image `name`, pulled and unpacked if need be.
    pub async fn root(&self, name: &str, freshness: Freshness, progress: &Reporter) -> Result<Root> {
        let (source, store) = (Source::parse(name).await?, self.open(File::lock_shared).await?);
        let entry = match source {
            Source::Remote(remote) => store.pulled(&remote, freshness, progress).await?,
            Source::Local(Local { path, key, .. }) => {
                let shown = path.display().to_string();
                store
                    .unpack_once(name, shown, &key, progress, move |scratch| {
                        layout::read(&path, scratch, own_architecture())
                    })
                    .await?
            }
        };
        let open = || {
            let (description, path) = (Description::read(&entry)?, entry.join(FILES));
            let in_use = File::open(&path)?;
            in_use.lock_shared()?;
            Ok(Root { path, info: description.info(self.backend), config: description.config, _in_use: in_use })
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
        lock_beside(&folder.join(Digest::of(task).hex())).await.map_err(failed_in(&folder))
    }

    /// The unpacked images.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let (store, backend) = (self.open(File::lock_shared).await?, self.backend);
        blocking(move || {
            let entries = store.entries("roots").map_err(failed_in(&store.folder))?;
            Ok(entries.iter().filter_map(|entry| Some(Description::read(entry).ok()?.info(backend))).collect())
        })
        .await
    }

    /// Removes every download, and every image that is not in use.
    pub async fn prune(&self) -> Result<Vec<ImageInfo>> {
        let (store, backend) = (self.open(File::lock).await?, self.backend);
        blocking(move || store.prune(backend).map_err(failed_in(&store.folder))).await
    }
}

impl Opened {
    fn entries(&self, part: &str) -> io::Result<Vec<PathBuf>> {
        self.folder.join(part).read_dir()?.map(|entry| Ok(entry?.path())).collect()
    }

    fn root_of_tag(&self, tag: &Path) -> Option<PathBuf> {
        Some(self.folder.join("roots").join(fs::read_to_string(tag).ok()?))
            .filter(|entry| entry.join(DESCRIPTION).exists())
    }

    async fn pulled(&self, remote: &Remote, freshness: Freshness, progress: &Reporter) -> Result<PathBuf> {
        let tag = self.folder.join("tags").join(Digest::of(remote.reference.whole()).hex());
        let cached = || self.root_of_tag(&tag).filter(|_| freshness == Freshness::Cached);
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let _turn = lock_beside(&tag).await.map_err(unusable(&remote.name))?;
        if let Some(entry) = cached() {
            return Ok(entry);
        }
        let attempt = || async {
            let (pull, resolved) = Pull::resolve(remote).await?;
            let entry = self.folder.join("roots").join(resolved.digest.hex());
            if entry.exists() {
                return Ok(entry);
            }
            let image = pull.download(&resolved, &self.folder.join("blobs"), progress).await?;
            self.unpack_once(&remote.name, remote.name.clone(), resolved.digest.hex(), progress, |_| Ok(image)).await
        };
        let entry = with_retries(attempt).await?;
        let noted = tag.with_extension("partial");
        let key = entry.file_name().unwrap_or_default().as_encoded_bytes();
        fs::write(&noted, key).and_then(|()| fs::rename(&noted, &tag)).map_err(unusable(&remote.name))?;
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
        let entry = self.folder.join("roots").join(key);
        if entry.exists() {
            return Ok(entry);
        }
        // The work goes on if the caller leaves, so it holds both locks itself.
        let locks =
            (lock_beside(&entry).await.map_err(unusable(name))?, self._lock.try_clone().map_err(unusable(name))?);
        let (name, progress) = (name.to_owned(), progress.clone());
        blocking(move || {
            let _held = locks;
            let make = |scratch: &Path| {
                let (image, made, step) =
                    (read(&scratch.join("members"))?, scratch.join("entry"), format!("unpacking {name}"));
                let size = unpack(&image.layers, &made.join(FILES), |done| progress.report(&step, done, None))?;
                fs::write(
                    made.join(DESCRIPTION),
                    serde_json::to_vec(&Description { name: shown, size, config: image.config })?,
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

    fn prune(&self, backend: &str) -> io::Result<Vec<ImageInfo>> {
        let mut removed = Vec::new();
        for entry in self.entries("roots")? {
            if File::open(entry.join(FILES)).is_ok_and(|files| files.try_lock().is_err()) {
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
        let stale_tags = self.entries("tags")?.into_iter().filter(|tag| self.root_of_tag(tag).is_none());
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
    move |cause| Error::io(format_args!("cannot use the image cache in {}", folder.display()), cause)
}
