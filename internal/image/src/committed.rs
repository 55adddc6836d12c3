//! The images that commits, builds and tags have named. They are the user's data, so they are state and no cache.
//!
//! ```text
//! images-v1/KEY.json       a name's description; the key is the digest of the whole reference
//!           FINGERPRINT/   an image as `docker save` lays it out, whose layers are hard links shared with other images
//! ```
//!
//! Whoever changes a name holds a `flock` on the folder, and then removes every image that has no name.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{ByteSize, Error, ErrorKind, ImageInfo, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::Config;
use crate::digest::{Digest, HashingWriter};
use crate::error::cache_error;
use crate::layer::ImageLayer;
use crate::manifest::{Image, own_architecture};
use crate::recognise::DOCKER_MANIFEST_FILE;
use crate::reference;
use crate::source::{LocalImage, Source};
use crate::unpack::remove_tree;

/// The name carries the format's version.
const FOLDER: &str = "images-v1";
const PARTIAL: &str = "partial";
/// An image with so many layers is flattened when a commit builds on it, since engines take few more than a hundred.
const MAX_BASE_LAYERS: usize = 64;

/// Writes one layer as a tar.
pub type LayerSource<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

/// The image on which a commit builds.
#[derive(Debug)]
pub struct CommitBase {
    /// The image's [identity](Config::identity).
    pub identity: String,
    /// Names the kind of sandbox that reads the image's files. Only those of one kind see the same files and owners.
    pub reader: String,
}

impl CommitBase {
    fn flattened_key(&self) -> String {
        format!("{} {}", self.identity, self.reader)
    }
}

/// A name's `KEY.json`.
#[derive(Serialize, Deserialize)]
struct Description {
    name: String,
    fingerprint: String,
    size: u64,
    /// The digests of the layers, lowest first.
    layers: Vec<String>,
    identity: String,
    /// Names the [`CommitBase`] whose files the first layer has.
    flattened_identity: String,
}

/// The committed images of one home folder. Every method blocks.
#[derive(Debug, Clone)]
pub struct CommittedImages {
    home: Home,
}

impl CommittedImages {
    /// Creates nothing on disk yet.
    pub fn new(home: Home) -> Self {
        Self { home }
    }

    /// Fails unless an image can be given this name.
    pub fn check_name(name: &str) -> Result<()> {
        key_of(name).map(drop).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("`{name}` cannot be an image's name"))
                .with_fix("use REPOSITORY[:TAG] in lower case, such as my-env:1")
        })
    }

    pub(crate) fn find(&self, name: &str) -> Result<Option<LocalImage>> {
        let folder = self.home.state_path(FOLDER);
        let Some(path) = key_of(name).map(|key| folder.join(key)).filter(|path| path.exists()) else {
            return Ok(None);
        };
        let description = read_description(&path).map_err(|cause| {
            Error::new(
                ErrorKind::InvalidImage,
                format!("the image `{name}` is damaged: {cause}"),
            )
            .with_fix("build or commit it again")
        })?;
        Ok(Some(LocalImage {
            name: name.to_owned(),
            listed_name: description.name,
            path: folder.join(&description.fingerprint),
            fingerprint: description.fingerprint,
        }))
    }

    /// Adds each committed image to `images`, unless an image of that name is there.
    pub fn add_to_listing(&self, backend: &str, images: &mut Vec<ImageInfo>) {
        for description in descriptions(&self.home.state_path(FOLDER)) {
            if !images.iter().any(|image| image.name == description.name) {
                images.push(ImageInfo::new(
                    backend,
                    description.name,
                    ByteSize::bytes(description.size),
                ));
            }
        }
    }

    /// Whether a commit on `base` can share the layers of an earlier commit.
    pub fn has_base(&self, base: &CommitBase) -> bool {
        find_base(&self.home.state_path(FOLDER), base).is_some()
    }

    /// Stores the image `name`, whose layers are those of `base` and then `changes`. Returns its size.
    ///
    /// `flattened_base` is needed unless [`has_base`](Self::has_base) holds.
    pub fn add(
        &self,
        name: &str,
        config: &Config,
        base: &CommitBase,
        flattened_base: Option<LayerSource>,
        changes: LayerSource,
    ) -> io::Result<u64> {
        self.store(name, config, |folder, scratch| {
            let (mut layers, flattened_identity) = match (find_base(folder, base), flattened_base) {
                (Some(base), _) => (link_layers(folder, &base, scratch)?, base.flattened_identity),
                (None, Some(files)) => (vec![write_layer(scratch, files)?], base.flattened_key()),
                (None, None) => return Err(io::Error::other("its base image was removed meanwhile")),
            };
            layers.push(write_layer(scratch, changes)?);
            Ok((layers, flattened_identity))
        })
    }

    /// Stores `image`, with its own layers, as `name`. Returns its size.
    pub(crate) fn add_copy(&self, name: &str, image: &Image) -> io::Result<u64> {
        self.store(name, &image.config, |folder, scratch| {
            let digests = image.stated_layer_digests();
            if let Some(twin) = descriptions(folder).find(|other| Some(&other.layers) == digests.as_ref()) {
                return Ok((link_layers(folder, &twin, scratch)?, twin.flattened_identity));
            }
            let copy = |layer: &ImageLayer| {
                write_layer(scratch, &|output| layer.read_entries(output, |_, _| Ok(())).map(drop))
            };
            Ok((image.layers.iter().map(copy).collect::<io::Result<_>>()?, String::new()))
        })
    }

    /// `write_layers` is given the images' folder and the new image's. It returns the layers' digests, and the
    /// [`flattened_identity`](Description::flattened_identity).
    fn store(
        &self,
        name: &str,
        config: &Config,
        write_layers: impl FnOnce(&Path, &Path) -> io::Result<(Vec<String>, String)>,
    ) -> io::Result<u64> {
        let folder = self.home.state_folder(FOLDER).map_err(io::Error::other)?;
        change_names(&folder, || {
            let scratch = folder.join(PARTIAL);
            remove_tree(&scratch)?;
            fs::create_dir(&scratch)?;
            let (layers, flattened_identity) = write_layers(&folder, &scratch)?;
            let config_digest = write_manifest(&scratch, config, &layers)?;
            let size_of = |layer: &String| Ok(scratch.join(layer_file(layer)).metadata()?.len());
            let description = Description {
                name: name.to_owned(),
                fingerprint: Digest::of(format!("{name} {config_digest}")).hex().to_owned(),
                size: layers.iter().map(size_of).sum::<io::Result<_>>()?,
                identity: config.identity(&layers),
                layers,
                flattened_identity,
            };
            // The name's earlier image is about to go, so this one must survive a power failure.
            if !folder.join(&description.fingerprint).exists() {
                scratch
                    .read_dir()?
                    .try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
                fs::rename(&scratch, folder.join(&description.fingerprint))?;
            }
            let path = folder.join(key_of(name).ok_or(io::ErrorKind::InvalidInput)?);
            fs::write(path.with_extension(PARTIAL), serde_json::to_vec(&description)?)?;
            File::open(path.with_extension(PARTIAL))?.sync_all()?;
            fs::rename(path.with_extension(PARTIAL), path)?;
            File::open(&folder)?.sync_all()?;
            Ok(description.size)
        })
    }

    /// Removes the image `name`.
    pub fn remove(&self, name: &str) -> Result<()> {
        let folder = self.home.state_path(FOLDER);
        let Some(path) = key_of(name).map(|key| folder.join(key)).filter(|path| path.exists()) else {
            return Err(not_named_error(name).with_fix("`sandkit images prune` removes the copies of other images"));
        };
        change_names(&folder, || fs::remove_file(path)).map_err(cache_error(&folder))
    }
}

pub(crate) fn not_named_error(name: &str) -> Error {
    Error::new(
        ErrorKind::ImageNotFound,
        format!("no build, commit or tag has named an image `{name}`"),
    )
}

/// The file name of the description. `app` and `app:latest` are the same name.
fn key_of(name: &str) -> Option<String> {
    if name == "host" || !Source::could_be_reference(name) {
        return None;
    }
    let reference = reference::parse(name)
        .ok()
        .filter(|reference| reference.digest().is_none())?;
    Some(format!("{}.json", Digest::of(reference.whole()).hex()))
}

fn read_description(path: &Path) -> io::Result<Description> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn description_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some("json".as_ref()))
}

fn descriptions(folder: &Path) -> impl Iterator<Item = Description> {
    description_files(folder).filter_map(|path| read_description(&path).ok())
}

/// An image that has the files of `base`, cut down to the layers that hold them.
fn find_base(folder: &Path, base: &CommitBase) -> Option<Description> {
    descriptions(folder).find_map(|mut image| {
        if image.flattened_identity == base.flattened_key() {
            image.layers.truncate(1);
            return Some(image);
        }
        (image.identity == base.identity && image.layers.len() < MAX_BASE_LAYERS).then_some(image)
    })
}

/// Runs `change` under the lock, and then removes what has no name.
fn change_names<T>(folder: &Path, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let lock = File::open(folder)?;
    lock.lock()?;
    let outcome = change();
    remove_tree(&folder.join(PARTIAL))?;
    // A description that cannot be read may name any image.
    let named: io::Result<Vec<_>> = description_files(folder).map(|path| read_description(&path)).collect();
    if let Ok(named) = named {
        for entry in folder.read_dir()? {
            let path = entry?.path();
            if path.is_dir() && !named.iter().any(|image| path.ends_with(&image.fingerprint)) {
                remove_tree(&path)?;
            }
        }
    }
    outcome
}

fn layer_file(digest: &str) -> String {
    format!("{}.tar", digest.trim_start_matches("sha256:"))
}

fn link_layers(folder: &Path, base: &Description, target: &Path) -> io::Result<Vec<String>> {
    for name in base.layers.iter().map(|digest| layer_file(digest)) {
        let source = folder.join(&base.fingerprint).join(&name);
        // An image may have one layer twice.
        if !target.join(&name).exists() {
            fs::hard_link(&source, target.join(&name)).or_else(|_| fs::copy(&source, target.join(&name)).map(drop))?;
        }
    }
    Ok(base.layers.clone())
}

/// Returns the layer's digest.
fn write_layer(folder: &Path, source: LayerSource) -> io::Result<String> {
    let partial = folder.join(PARTIAL);
    let mut output = HashingWriter::new(BufWriter::new(File::create(&partial)?));
    source(&mut output)?;
    output.flush()?;
    let digest = output.digest().to_string();
    fs::rename(partial, folder.join(layer_file(&digest)))?;
    Ok(digest)
}

/// Returns the digest of the image's configuration.
fn write_manifest(folder: &Path, config: &Config, layers: &[String]) -> io::Result<Digest> {
    let rootfs = json!({"type": "layers", "diff_ids": layers});
    let config =
        json!({"os": "linux", "architecture": own_architecture(), "config": config, "rootfs": rootfs}).to_string();
    let digest = Digest::of(&config);
    let config_file = format!("{}.json", digest.hex());
    fs::write(folder.join(&config_file), config)?;
    let layer_files = Vec::from_iter(layers.iter().map(|layer| layer_file(layer)));
    fs::write(
        folder.join(DOCKER_MANIFEST_FILE),
        json!([{"Config": config_file, "Layers": layer_files}]).to_string(),
    )?;
    Ok(digest)
}
