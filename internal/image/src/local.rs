//! Reads an image that is a path: a root file system, a `docker save` archive or an OCI layout.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Config;
use crate::digest::Digest;
use crate::failure::invalid;
use crate::layer::Layer;
use crate::links::{resolve_links, under};
use crate::manifest::{self, Image, MAX_INDEXES, MAX_JSON, Manifest};
use crate::unpack::unpack;

const OCI_MARK: &str = "oci-layout";
const DOCKER_LIST: &str = "manifest.json";

/// The members of an archive are unpacked into `scratch`, which must outlive the result.
pub(crate) fn read(path: &Path, scratch: &Path, architecture: &str) -> io::Result<Image> {
    let whole = if path.is_dir() {
        Layer::Folder(path.to_owned())
    } else {
        Layer::Tar(path.to_owned(), None)
    };
    let folder = if path.is_dir() {
        path
    } else if may_hold_layers(&whole)? {
        unpack(std::slice::from_ref(&whole), scratch, false, |_| ())?;
        scratch
    } else {
        return Ok(Image {
            layers: vec![whole],
            config: Config::default(),
        });
    };
    let members = Members(folder);
    // Docker's own list comes first: the index beside it may name platforms that were not saved.
    match members.docker_list() {
        Some(list) => members.saved(&list, architecture),
        None if folder.join(OCI_MARK).exists() => members.layout(architecture),
        None => Ok(Image {
            layers: vec![whole],
            config: Config::default(),
        }),
    }
}

/// Whether a folder is plainly an image of some form.
pub(crate) fn looks_like_image(folder: &Path) -> bool {
    [OCI_MARK, "usr", "sbin"].iter().any(|name| folder.join(name).exists()) || Members(folder).docker_list().is_some()
}

/// A root file system gives itself away with its first name, so this reads little of one.
fn may_hold_layers(whole: &Layer) -> io::Result<bool> {
    let mut archive = tar::Archive::new(whole.open()?);
    for entry in archive.entries()?.map_while(Result::ok) {
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let Some(top) = name.split('/').find(|part| !matches!(*part, "" | ".")) else {
            continue;
        };
        let is_digest = top
            .trim_start_matches("sha256:")
            .bytes()
            .take_while(u8::is_ascii_hexdigit)
            .count()
            == 64;
        return Ok(is_digest || [OCI_MARK, DOCKER_LIST, "blobs", "index.json", "ingest", "repositories"].contains(&top));
    }
    Ok(false)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

struct Members<'a>(&'a Path);

impl Members<'_> {
    /// No name or link leads out of the folder.
    fn file(&self, name: &str) -> io::Result<PathBuf> {
        let path = under(self.0, &resolve_links(name.as_ref(), |path| under(self.0, path))?);
        if path.is_file() {
            Ok(path)
        } else {
            Err(invalid(format!("it lacks {name}")))
        }
    }

    fn json(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut json = Vec::new();
        File::open(self.file(name)?)?.take(MAX_JSON).read_to_end(&mut json)?;
        Ok(json)
    }

    /// Other things are named `manifest.json` too.
    fn docker_list(&self) -> Option<Vec<Saved>> {
        serde_json::from_slice::<Vec<Saved>>(&self.json(DOCKER_LIST).ok()?)
            .ok()
            .filter(|list| !list.is_empty())
    }

    fn verified_json(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        let json = self.json(&blob(digest))?;
        digest.verify(&Digest::of(&json)).map(|()| json)
    }

    fn saved(&self, list: &[Saved], architecture: &str) -> io::Result<Image> {
        let [saved] = list else {
            return Err(manifest::several_images());
        };
        let configuration = self.json(&saved.config)?;
        // The file is named by its digest.
        let stem = saved
            .config
            .rsplit(['/', ':'])
            .next()
            .unwrap_or_default()
            .trim_end_matches(".json");
        if let Ok(digest) = Digest::try_from(format!("sha256:{stem}")) {
            digest.verify(&Digest::of(&configuration))?;
        }
        Image::new(
            &configuration,
            saved
                .layers
                .iter()
                .map(|name| self.file(name))
                .collect::<io::Result<_>>()?,
            architecture,
        )
    }

    fn layout(&self, architecture: &str) -> io::Result<Image> {
        let mut json = self.json("index.json")?;
        for _ in 0..=MAX_INDEXES {
            match manifest::parse(&json, "manifest")? {
                Manifest::Index { manifests } => {
                    json = self.verified_json(&manifest::choose(&manifests, architecture)?.digest)?
                }
                Manifest::Image { config, layers } => {
                    let files = layers
                        .iter()
                        .map(|layer| self.file(&blob(&layer.digest)))
                        .collect::<io::Result<_>>()?;
                    return Image::new(&self.verified_json(&config.digest)?, files, architecture);
                }
            }
        }
        Err(invalid("its indexes nest too deeply"))
    }
}

fn blob(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}
