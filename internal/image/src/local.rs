//! Reads an image that is a path: a root file system, a `docker save` archive or an OCI layout.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::config::Config;
use crate::digest::Digest;
use crate::error::invalid;
use crate::layer::ImageLayer;
use crate::links::{host_path, resolve_links};
use crate::manifest::{self, Image, MAX_INDEX_DEPTH, MAX_JSON_BYTES, Manifest};
use crate::recognise::{self, Content, DOCKER_MANIFEST_FILE, OCI_LAYOUT_FILE};
use crate::unpack::{Ownership, unpack};

const OCI_INDEX_FILE: &str = "index.json";

/// Reads the image at `path`. An image archive is extracted into `scratch`, which must outlive the result.
pub(crate) fn read(path: &Path, scratch: &Path, architecture: &str) -> io::Result<Image> {
    let (as_layer, content) = if path.is_dir() {
        (ImageLayer::Folder(path.to_owned()), recognise::folder(path)?)
    } else {
        let tar = ImageLayer::Tar {
            path: path.to_owned(),
            digest: None,
        };
        let content = recognise::archive(&tar)?;
        (tar, content)
    };
    let folder = match content {
        Content::RootFileSystem => return Ok(root_file_system(as_layer)),
        Content::ImageFiles(_) if path.is_dir() => path.to_owned(),
        Content::ImageFiles(top) => {
            unpack(
                std::slice::from_ref(&as_layer),
                &[],
                scratch,
                Ownership::CurrentUser,
                &[],
                |_| (),
            )?;
            host_path(scratch, &resolve_links(&top, |path| host_path(scratch, path))?)
        }
    };
    let image_folder = ImageFolder { path: &folder };
    // Docker's manifest is preferred, because the OCI index beside it may name platforms that were not saved.
    if let Some(manifests) = image_folder.docker_manifests() {
        image_folder.read_docker_save(&manifests, architecture)
    } else if folder.join(OCI_LAYOUT_FILE).exists() {
        image_folder.read_oci_layout(architecture)
    } else {
        Ok(root_file_system(as_layer))
    }
}

fn root_file_system(layer: ImageLayer) -> Image {
    Image {
        layers: vec![layer],
        config: Config::default(),
    }
}

/// Whether `path` is plainly an image in any of the three forms, or something that is mistaken for one.
pub(crate) fn looks_like_image(path: &Path) -> bool {
    let has_marker = [OCI_LAYOUT_FILE, "usr", "sbin"]
        .iter()
        .any(|name| path.join(name).exists());
    has_marker
        || ImageFolder { path }.docker_manifests().is_some()
        || recognise::folder(path).is_err()
        || recognise::is_archive_or_dockerfile(path)
}

/// One image in the `manifest.json` that `docker save` writes. The fields name files in the archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifest {
    config: String,
    layers: Vec<String>,
}

/// A folder that may hold an OCI layout or an extracted `docker save` archive.
struct ImageFolder<'a> {
    path: &'a Path,
}

impl ImageFolder<'_> {
    /// Returns the path of the file `name`. Neither `..` nor a symbolic link can lead out of the folder.
    fn file(&self, name: &str) -> io::Result<PathBuf> {
        let resolved = resolve_links(name.as_ref(), |path| host_path(self.path, path))?;
        let path = host_path(self.path, &resolved);
        if !path.is_file() {
            return Err(invalid(format!("it lacks {name}")));
        }
        Ok(path)
    }

    fn read_json(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut json = Vec::new();
        File::open(self.file(name)?)?
            .take(MAX_JSON_BYTES)
            .read_to_end(&mut json)?;
        Ok(json)
    }

    fn read_json_blob(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        let json = self.read_json(&blob_name(digest))?;
        digest.verify(&Digest::of(&json))?;
        Ok(json)
    }

    /// A `manifest.json` that does not parse is no error, because many other files have that name.
    fn docker_manifests(&self) -> Option<Vec<DockerManifest>> {
        let json = self.read_json(DOCKER_MANIFEST_FILE).ok()?;
        let manifests: Vec<_> = serde_json::from_slice(&json).ok()?;
        if manifests.is_empty() { None } else { Some(manifests) }
    }

    fn read_docker_save(&self, manifests: &[DockerManifest], architecture: &str) -> io::Result<Image> {
        let [manifest] = manifests else {
            return Err(manifest::several_images_error());
        };
        let config_json = self.read_json(&manifest.config)?;
        // Docker names the configuration's file by its digest.
        let file_name = manifest.config.rsplit(['/', ':']).next().unwrap_or_default();
        if let Ok(digest) = Digest::try_from(format!("sha256:{}", file_name.trim_end_matches(".json"))) {
            digest.verify(&Digest::of(&config_json))?;
        }
        let layer_files = manifest
            .layers
            .iter()
            .map(|name| self.file(name))
            .collect::<io::Result<_>>()?;
        Image::new(&config_json, layer_files, architecture)
    }

    fn read_oci_layout(&self, architecture: &str) -> io::Result<Image> {
        let mut json = self.read_json(OCI_INDEX_FILE)?;
        for depth in 0..=MAX_INDEX_DEPTH {
            match manifest::parse(&json, "manifest")? {
                Manifest::Index { manifests } => {
                    let chosen = manifest::choose_for_platform(&manifests, architecture)?;
                    // A layout's own index lists whatever was saved in it, and any other lists one image's builds.
                    if depth == 0 {
                        manifest::refuse_other_images(&manifests, chosen)?;
                    }
                    json = self.read_json_blob(&chosen.digest)?;
                }
                Manifest::Image { config, layers } => {
                    let layer_files = layers.iter().map(|layer| self.file(&blob_name(&layer.digest)));
                    let layer_files = layer_files.collect::<io::Result<_>>()?;
                    return Image::new(&self.read_json_blob(&config.digest)?, layer_files, architecture);
                }
            }
        }
        Err(invalid("its indexes nest too deeply"))
    }
}

fn blob_name(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}
